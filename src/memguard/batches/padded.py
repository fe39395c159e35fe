"""Tuples, lists, dicts and objects of padded tensors: NeMo's, SpeechBrain's and most people's own."""

from typing import Any

from memguard.batches.layout import ReadingLayout
from memguard.batches.signature import Signature
from memguard.batches.table import Table


class PaddedLayout(ReadingLayout):
    """The layout of last resort: it matches anything, and says why when it cannot read a batch."""

    def matches(self, batch: Any) -> bool:
        return True

    def signature(self, batch: Any) -> Signature:
        return Table(batch).signature()

    def reader(self, batch: Any) -> Table:
        return Table(batch)
