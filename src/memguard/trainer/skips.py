"""Examples that do not fit even alone: counting them, and knowing when to stop."""

from collections.abc import Sequence

import torch

from memguard.batches.signature import Example
from memguard.diagnostics.ledger import Ledger
from memguard.errors import MemGuardError
from memguard.options import Options
from memguard.trainer.journal import Journal
from memguard.units import counted

_LEAST_SEEN = 100  # So that one early skip is not half of the data.
_HOPELESS_STREAK = 3


class DoesNotFitError(MemGuardError, torch.OutOfMemoryError):
    """The run stopped for a lack of memory that smaller batches cannot cure."""


class Skips:
    def __init__(self, options: Options, ledger: Ledger, journal: Journal) -> None:
        #: Ordinary examples that have failed alone since anything last fitted.
        self.streak = 0
        self._options, self._ledger, self._journal = options, ledger, journal
        self._set_aside = 0

    @property
    def is_hopeless(self) -> bool:
        return self.streak >= _HOPELESS_STREAK

    def add(self, examples: Sequence[Example], stage: str, among: int) -> None:
        """They failed alone, in a batch of ``among`` that is not counted yet."""
        self._record(examples, stage, "failed alone")
        stats = self._ledger.stats
        self._check(stats.skipped_examples - self._set_aside, stats.examples + among)

    def set_aside(self, examples: Sequence[Example], among: int) -> None:
        """The sampler left them out, having read ``among`` examples."""
        ids = ", ".join(str(example.id) for example in examples[:10]) + (", ..." if len(examples) > 10 else "")
        text = f"{counted(len(examples), 'example')} can never fit, by the memory model: {ids}."
        if self._options.on_unfit == "raise":
            raise DoesNotFitError(f'{text} Cut such examples shorter, or pass on_unfit="skip".')
        self._set_aside += len(examples)
        self._record(examples, "train", "set aside")
        self._journal.show(
            "set_aside",
            text,
            f"Left out before loading; {self._journal.log.path} has the ids.",
            "If your Dataset crops them, pass set_aside=False.",
        )
        self._check(self._set_aside, max(among, self._ledger.stats.examples * self._journal.world_size))

    def _record(self, examples: Sequence[Example], stage: str, how: str) -> None:
        self._ledger.stats.skipped_examples += len(examples)
        self._ledger.skipped_ids.extend(example.id for example in examples if example.id is not None)
        rows = [{"id": example.id, "frames": example.frames, "tokens": example.tokens} for example in examples]
        self._journal.log.write("skip", step=self._journal.step, stage=stage, how=how, examples=rows)

    def _check(self, skipped: int, seen: int) -> None:
        allowed = self._options.max_skipped_fraction
        if skipped > allowed * max(seen, _LEAST_SEEN):
            raise DoesNotFitError(
                f"{skipped} of {seen} examples do not fit even alone, which is past max_skipped_fraction={allowed:g}. "
                f"{self._journal.log.path} lists them. Cut them shorter, use a larger GPU, or raise the fraction."
            )
