"""A model whose memory is mostly saved activations, as an encoder's is, with the losses that speech models use."""

import torch
from torch import nn
from torch.nn import functional

from memguard import MemGuard
from tests.toy import FEATURES, ROOMY, VOCABULARY, lengths, loader, pl, trainer

#: Those for which some weighting of micro-batches gives the whole batch's gradient, and those for which none does.
EXACT_LOSSES = ("ctc", "ctc_sum", "ctc_by_tokens", "attention")
INEXACT_LOSSES = ("ctc_and_attention", "contrastive")
BATCH_SIZE, LONG_AT = 6, 5


class Block(nn.Module):
    def __init__(self, width, dropout, batch_norm):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()

    def forward(self, hidden):
        return hidden + self.dropout(self.norm(self.linear(hidden).mT).mT.tanh())


class Network(nn.Module):
    """Called with a batch, it returns the loss."""

    def __init__(self, loss="attention", *, width=48, layers=12, dropout=0.0, batch_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.loss_name = loss
        self.front = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(Block(width, dropout, batch_norm) for _ in range(layers)))
        if "ctc" in loss:
            self.ctc = nn.Linear(width, VOCABULARY)
        if "attention" in loss:
            self.embed, self.decoder = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)

    def forward(self, batch):
        hidden = self.blocks(self.front(batch["features"].to(self.front.weight.dtype)))
        frames, tokens, token_lens = batch["feature_lens"], batch["tokens"], batch["token_lens"]
        is_real = torch.arange(hidden.shape[1], device=hidden.device) < frames[:, None]
        context, losses = (hidden * is_real[..., None]).sum(1) / frames[:, None], {}
        if "ctc" in self.loss_name:
            scores = self.ctc(hidden).float().log_softmax(-1).transpose(0, 1)
            each = functional.ctc_loss(scores, tokens, frames, token_lens, reduction="none") / 20
            losses |= {"ctc": each.mean(), "ctc_sum": each.sum(), "ctc_by_tokens": each.sum() / token_lens.sum()}
        if "attention" in self.loss_name:
            previous = self.embed(functional.pad(tokens, (1, 0))[:, :-1])
            logits = self.decoder((previous + context[:, None]).tanh()).float()
            losses["attention"] = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=0)
        if self.loss_name == "contrastive":
            return (context @ context.T / 10).logsumexp(1).mean()
        return losses["ctc"] + losses["attention"] if self.loss_name == "ctc_and_attention" else losses[self.loss_name]


class Deep(pl.LightningModule):
    def __init__(self, loss="attention", **options):
        super().__init__()
        self.network = Network(loss, **options)

    def training_step(self, batch, batch_idx):
        return self.network(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def sizes_with_a_long_batch(*, seed=0, scale=1, is_long=True):
    """Seven batches, of which the one at ``LONG_AT`` is three times as long as the others."""
    sizes = lengths(7 * BATCH_SIZE, seed, frames=(20 * scale, 40 * scale), tokens_a_frame=(0.05 / scale, 0.3 / scale))
    rows = range(LONG_AT * BATCH_SIZE, (LONG_AT + 1) * BATCH_SIZE) if is_long else ()
    return [(frames * (3 if row in rows else 1), tokens) for row, (frames, tokens) in enumerate(sizes)]


def train(folder, model, limit=ROOMY, guard=None, data=None, **options):
    """Returns the guard's stats. With ``limit=None`` there is no guard."""
    callbacks = [MemGuard(memory_limit=limit, **(guard or {}))] if limit else []
    data = loader(sizes_with_a_long_batch(), BATCH_SIZE) if data is None else data
    torch.manual_seed(1)
    trainer(folder, *callbacks, **options).fit(model, data)
    return callbacks[0].stats if limit else None


def compare(folder, make_model, share=0.6, guard=None, data=None, **options):
    """Train with room and then under ``share`` of that run's peak. Returns both models and the capped run's stats."""
    reference, model = make_model(), make_model()
    roomy = train(folder / "roomy", reference, ROOMY, guard, data, **options)
    assert (roomy.ooms, roomy.splits, roomy.offloads, roomy.recomputes) == (0, 0, 0, 0)
    return reference, model, train(folder, model, int(share * roomy.peak_allocated_bytes), guard, data, **options)


def assert_same_weights(model, reference, *, to_the_bit):
    tolerances = {"rtol": 0, "atol": 0} if to_the_bit else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerances)


def weights_of(model):
    """This rank's share of them, where they are sharded."""
    shares = (getattr(p, "ds_tensor", p) for p in model.parameters())
    return torch.cat([(p.to_local() if hasattr(p, "to_local") else p).detach().flatten().cpu() for p in shares])


def shard(network, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*network.blocks, network):
        fully_shard(module, mesh=mesh)
