"""fairseq's sample: a dict with ``net_input``, whose targets often come with a count of tokens but no lengths."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from memguard.batches.lengths import Span, bounds_of
from memguard.batches.padded import PaddedReader
from memguard.batches.structure import PaddedLayout


class FairseqLayout(PaddedLayout):
    def matches(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and isinstance(batch.get("net_input"), Mapping)

    def reader(self, batch: Any) -> PaddedReader:
        span = _target_span(batch)
        if span is None:
            return PaddedReader(batch)
        known: dict[tuple[str, ...], Span] = {("target",): span}
        if getattr(batch["net_input"].get("prev_output_tokens"), "shape", None) == batch["target"].shape:
            known["net_input", "prev_output_tokens"] = span
        return PaddedReader(batch, known=known)


def _target_span(batch: Any) -> Span | None:
    """The batch does not say which id is padding, but it is the one that leaves ``ntokens`` others."""
    target = batch.get("target")
    if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point() or not target.numel():
        return None
    ids = target.cpu().numpy()
    for pad in [None, *sorted({*ids[:, 0], *ids[:, -1]})]:
        real = ids != pad
        starts, ends = bounds_of(real)
        if real.sum() == (ends - starts).sum() == int(batch.get("ntokens", -1)):
            return Span(1, starts, ends, ends - starts)
    return None
