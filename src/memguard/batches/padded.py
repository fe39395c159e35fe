"""Tuples, lists, dicts and objects of padded tensors: NeMo's, SpeechBrain's and most people's own."""

from collections.abc import Sequence
from typing import Any

from memguard.batches.layout import Layout
from memguard.batches.signature import Example, Signature
from memguard.batches.table import Table


class PaddedLayout(Layout):
    """The layout of last resort: it matches anything, and says why when it cannot read a batch."""

    def matches(self, batch: Any) -> bool:
        return True

    def signature(self, batch: Any) -> Signature:
        return Table(batch).signature()

    def examples(self, batch: Any) -> list[Example]:
        return self.table(batch).examples()

    def take(self, batch: Any, rows: Sequence[int], *, trims_start: bool = True) -> Any:
        return self.table(batch).take(rows, trims_start=trims_start)

    def table(self, batch: Any) -> Table:
        return Table(batch)
