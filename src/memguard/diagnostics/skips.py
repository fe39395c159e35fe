"""Examples that GPU and host cannot hold: counting them, and knowing when to stop."""

from collections.abc import Sequence

import torch

from memguard.batches.signature import Example
from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.options import Options
from memguard.units import counted

_LEAST_SEEN = 100  # So that one early skip is not half of the data.


class DoesNotFitError(MemGuardError, torch.OutOfMemoryError):
    """The run stopped for a lack of memory that smaller batches cannot cure."""


class SkipCounter:
    """Counts the training examples that are left out, by the guard or by the sampler, against those seen."""

    def __init__(self, options: Options, ledger: Ledger, notices: Notices) -> None:
        self._options, self._ledger, self._notices = options, ledger, notices
        self._set_aside = self._skipped = 0
        self._trained_before = ledger.stats.examples

    @property
    def is_allowed(self) -> bool:
        return self._options.on_unfit == "skip"

    def skip(self, example: Example) -> None:
        """It is left out of the batch in hand."""
        self._skipped += 1
        self._record([example], "failed alone")
        self._check(self._skipped, self._seen)

    def set_aside(self, examples: Sequence[Example], among: int) -> None:
        """The sampler left them out, having read ``among`` examples."""
        ids = ", ".join(str(example.id) for example in examples[:10]) + (", ..." if len(examples) > 10 else "")
        text = f"{counted(len(examples), 'example')} can never fit, by the memory model: {ids}."
        if not self.is_allowed:
            raise DoesNotFitError(f'{text} Cut such examples shorter, or pass on_unfit="skip".')
        self._set_aside += len(examples)
        self._record(examples, "set aside")
        self._notices.show(
            "set_aside",
            text,
            f"Left out before loading; {self._notices.log.path} has the ids.",
            "If your Dataset crops them, pass set_aside=False.",
        )
        self._check(self._set_aside, max(among, self._seen * self._notices.world_size))

    @property
    def _seen(self) -> int:
        return self._ledger.stats.examples - self._trained_before + self._skipped

    def _record(self, examples: Sequence[Example], how: str) -> None:
        self._ledger.stats.skipped_examples += len(examples)
        self._ledger.skipped_ids.extend(example.id for example in examples if example.id is not None)
        self._notices.log.skip(examples, step=self._notices.step, stage="train", how=how)

    def _check(self, skipped: int, seen: int) -> None:
        allowed = self._options.max_skipped_fraction
        if skipped > allowed * max(seen, _LEAST_SEEN):
            raise DoesNotFitError(
                f"{skipped} of {seen} examples do not fit even alone, which is past max_skipped_fraction={allowed:g}. "
                f"{self._notices.log.path} lists them. Cut them shorter, use a larger GPU, or raise the fraction."
            )
