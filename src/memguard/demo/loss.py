"""The transducer (RNN-T) loss of Graves (2012), in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLANK = 0


def transducer_loss(logits: Tensor, tokens: Tensor, frame_lens: Tensor, token_lens: Tensor) -> Tensor:
    """Each example's negative log-likelihood, summed over all of its alignments.

    Args:
        logits: (batch, frames, tokens + 1, vocabulary). Index 0 of the vocabulary is the blank.
        tokens: (batch, tokens), padded with any index of the vocabulary.
    """
    following = pad(tokens.long(), (0, 1))
    moves = torch.stack([torch.full_like(following, BLANK), following], dim=-1)
    blank, emit = logits.log_softmax(-1).gather(-1, moves[:, None].expand(-1, logits.shape[1], -1, -1)).unbind(-1)

    # A path enters token u at some frame s and reaches frame t by blanks alone, which score waited[t] - waited[s].
    # So the sum over s is a cumulative one, and only the tokens need a loop.
    waited = (blank.cumsum(1) - blank).unbind(2)
    alphas = [waited[0]]
    for emitted, wait in zip(emit.unbind(2)[:-1], waited[1:], strict=True):
        alphas.append(wait + (alphas[-1] + emitted - wait).logcumsumexp(1))

    ends = torch.stack(alphas, dim=2) + blank
    return -ends[torch.arange(len(ends), device=ends.device), frame_lens.long() - 1, token_lens.long()]
