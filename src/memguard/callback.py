"""The callback: its options, its hooks, and the loop that each training step goes round."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from memguard import options as check
from memguard.diagnostics.console import say
from memguard.diagnostics.ledger import Ledger, SignatureRow, Stats
from memguard.errors import MemGuardError
from memguard.memory.choose import open_meter
from memguard.memory.limits import parse_limit
from memguard.trainer.base import Callback
from memguard.trainer.lesson import Lesson
from memguard.trainer.run import Run
from memguard.trainer.state import check_version
from memguard.trainer.training import Training
from memguard.units import whole_number


class MemGuard(Callback):
    """Measures every step, trains a batch that runs out of memory in micro-batches, and sizes a memguard sampler's batches.

    Args:
        memory_fraction: The share of the GPU that everything on it should stay under. A target, not a hard cap.
        memory_limit: A hard cap that stands in for the GPU's capacity: a size such as ``"24GiB"``, or a GPU such as
            ``"v100-32gb"``. On a CPU it turns on the CPU meter.
        on_oom: ``"split"`` dumps the batch and trains it in micro-batches. ``"raise"`` dumps it and raises.
        on_unfit: For an example that fails even alone: ``"skip"`` it and record its id, or ``"raise"``.
        max_skipped_fraction: The run stops when more than this share of its examples was skipped.
        loss_reduction: How the loss is reduced over a batch: ``"mean"``, ``"token_mean"``, ``"sum"``, or a function
            that gives a micro-batch's weight. ``"auto"`` finds out at the first split.
        dump_dir: For dumps and the run log. By default ``memguard`` in the Trainer's ``default_root_dir``.
        max_dumps: The most dumps in that folder. Later ones are not written.
        max_dump_bytes: The most that they may hold together.
        dump_contents: ``"batch"``, or ``"metadata"`` to keep audio and text off the disk.
        dump_snapshot: Add torch's memory snapshot to each dump. Recording for it slows every step.
        allocator: ``"auto"`` sets up the CUDA allocator against fragmentation, unless you did. ``"keep"`` does not.
        adopt_sampler: Take over a Lhotse ``DynamicBucketingSampler``: ``"shrink"`` keeps its sizes as a ceiling, and
            ``"grow"`` fills the budget.
        set_aside: Have the sampler leave out, unloaded, examples that are predicted never to fit.
        resume_data: On resuming, go on from the checkpoint's place in the epoch. That reads the manifest up to it.
        signature_fn: For a batch layout that memguard does not know: from a batch to its ``Signature``.
        split_fn: Likewise: from a batch and a count to a list of that many batches.
    """

    def __init__(
        self,
        *,
        memory_fraction: float | str = 0.85,
        memory_limit: int | float | str | None = None,
        on_oom: str = "split",
        on_unfit: str = "skip",
        max_skipped_fraction: float | str = 0.05,
        loss_reduction: str | Callable[[Any], float] = "auto",
        dump_dir: str | os.PathLike[str] | None = None,
        max_dumps: int = 20,
        max_dump_bytes: int | float | str = "4GiB",
        dump_contents: str = "batch",
        dump_snapshot: bool = False,
        allocator: str = "auto",
        adopt_sampler: str | bool = False,
        set_aside: bool = True,
        resume_data: bool = True,
        signature_fn: str | Callable[..., Any] | None = None,
        split_fn: str | Callable[..., Any] | None = None,
    ) -> None:
        self.options = check.Options(
            memory_fraction=check.share("memory_fraction", memory_fraction),
            limit_bytes=None if memory_limit is None else parse_limit(memory_limit),
            on_oom=check.choice("on_oom", on_oom, ("split", "raise")),
            on_unfit=check.choice("on_unfit", on_unfit, ("skip", "raise")),
            max_skipped_fraction=check.share("max_skipped_fraction", max_skipped_fraction, may_be_zero=True),
            loss_reduction=check.reduction(loss_reduction),
            dump_dir=check.folder("dump_dir", dump_dir),
            max_dumps=whole_number("max_dumps", max_dumps, least=0),
            max_dump_bytes=check.size("max_dump_bytes", max_dump_bytes),
            dump_contents=check.choice("dump_contents", dump_contents, ("batch", "metadata")),
            dump_snapshot=check.flag("dump_snapshot", dump_snapshot),
            allocator=check.choice("allocator", allocator, ("auto", "keep")),
            adopt_sampler=check.adoption(adopt_sampler),
            set_aside=check.flag("set_aside", set_aside),
            resume_data=check.flag("resume_data", resume_data),
            signature_fn=check.function("signature_fn", signature_fn),
            split_fn=check.function("split_fn", split_fn),
        )
        self._ledger = Ledger()
        self._run: Run | None = None
        self._state: dict[str, Any] = {}
        self._lesson: Lesson | None = None
        self._is_torn = self._has_said_idle = False

    @property
    def stats(self) -> Stats:
        """This rank's counts, over all that this callback has guarded."""
        return self._ledger.stats

    @property
    def skipped_ids(self) -> list[str]:
        """The latest examples that did not fit even alone. The run log has all."""
        return list(self._ledger.skipped_ids)

    def table(self) -> list[SignatureRow]:
        """A row for each training signature seen, up to the 10,000 latest."""
        return self._ledger.table()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        self._is_torn &= stage != "fit"
        if sum(isinstance(callback, MemGuard) for callback in trainer.callbacks) > 1:
            raise MemGuardError("The Trainer has more than one MemGuard. Keep one.")
        device = trainer.strategy.root_device
        meter = open_meter(device, self.options.limit_bytes, tune_allocator=self.options.allocator == "auto")
        if meter is not None:
            self._run = Run(trainer, self, self.options, meter, self._ledger, on_close=self._close)
            self._run.wrap_training_step(partial(self._guard_step, self._run.training))
            if self._run.is_fit and self._lesson and self._lesson.holds_for(trainer):
                self._run.take_up(self._lesson)
        elif trainer.is_global_zero and not self._has_said_idle:
            self._has_said_idle = True
            hint = " Give memory_limit= to turn on the CPU meter." if device.type == "cpu" else ""
            say(f"idle: it does not measure memory on {device.type}.{hint}")

    @staticmethod
    def _guard_step(training: Training, run_step: Callable[..., Any], *args: Any) -> Any:
        step = training.open(kwargs=args[-1])  # The batch's signature, and its predicted peak.
        with training.recovering(step):  # Split first if it will not fit. On an OOM: dump, split, run again.
            output = run_step(*args)
        training.learn(step)
        training.record(step)
        training.replan(step)
        return output

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_training()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._run:
            self._run.training.before_backward()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._run:
            self._run.training.before_optimizer_step(optimizer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_epoch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_evaluation()

    on_test_start = on_predict_start = on_validation_start

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run:
            self._run.interrupt(exception)
            self._is_torn = self._run.training.is_torn

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_torn:
            raise MemGuardError("Not saved: the optimizer ran out of memory half-way through updating these weights.")

    def state_dict(self) -> dict[str, Any]:
        return self._run.state_dict() if self._run and self._run.is_fit else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        self._state = state_dict
        if self._run and self._run.is_fit:
            self._run.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_lesson": None}

    def _close(self) -> None:
        if self._run:
            self._state = self.state_dict()
            run, self._run = self._run, None
            self._lesson = Lesson(run.trainer, self._state) if run.is_fit else self._lesson
            run.close()
