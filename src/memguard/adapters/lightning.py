"""``MemGuard``, the Lightning callback: its options, its runs, and the hooks that it hands to the session.

Everything is taken from the running Trainer, since ``pytorch_lightning`` and ``lightning.pytorch`` may both be
installed, in different versions. What no hook shows is in ``lightning_loop.py``.
"""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

from memguard.adapters.base import BaseGuard
from memguard.adapters.lightning_data import Steering
from memguard.adapters.lightning_loop import LightningLoop, LoopPatches, Saves
from memguard.adapters.lightning_resume import Counters, UnfinishedEpoch
from memguard.errors import MemGuardError
from memguard.options import checked_options
from memguard.patches import Patches
from memguard.private.lightning import TEARDOWN
from memguard.private.torch import takes_step_hooks
from memguard.updates import innermost


def _callback_classes() -> tuple[type, ...]:
    """Each Trainer and each CLI checks for its own package's class, so the guard inherits from all."""
    # Both packages send their messages through this one logger, which the later import would take from the user's.
    log = getattr(rank_zero, "log", None)
    classes = []
    with suppress(ImportError):
        classes.append(import_module("lightning.pytorch").Callback)
    classes.append(import_module("pytorch_lightning").Callback)
    if log is not None and log.name != rank_zero.__name__:
        rank_zero.log = log
    return tuple(reversed(classes))


if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    Callback = type("Callback", _callback_classes(), {"__module__": __name__})


class MemGuard(BaseGuard, Callback):
    """Measures every step, finishes a batch that does not fit, and sizes a memguard sampler's batches.

    Args:
        memory_fraction: The share of the GPU that everything on it should stay under. A target, not a hard cap.
        memory_limit: A hard cap that stands in for the GPU's capacity: a size such as ``"24GiB"``, or a GPU such as
            ``"v100-32gb"``. On a CPU it turns on the CPU meter.
        on_oom: ``"auto"`` runs a batch that does not fit whole, with blocks recomputed and host memory in reserve.
            ``"split"`` cuts it into micro-batches, exact or not. ``"raise"`` dumps the batch and raises.
        offload: ``"auto"`` keeps a reserve on the host, which grows in steps whose need is not known. ``"always"`` lets
            it grow in every step, at a cost in time. ``False`` takes no memory of the host's.
        max_offload_bytes: The most that the reserve may hold. By default, half of this rank's share of the free RAM.
        recompute: Whether a step that does not fit may compute some of the model's blocks again in backward.
        keep_batches: Train each batch as it comes, in the fastest micro-batches that fit the budget, and resize no
            sampler. With ``"repeatable"`` the micro-batches do not depend on measured times.
        tune_attention: Time some steps without cuDNN's attention kernel, and leave it off if they are faster.
        on_unfit: For an example that GPU and host cannot hold: ``"skip"`` it and record its id, or ``"raise"``.
        max_skipped_fraction: The run stops when more than this share of its examples was skipped.
        loss_reduction: How the loss is reduced over a batch: ``"mean"``, ``"token_mean"``, ``"sum"``, or a function
            that gives a micro-batch's weight. ``"auto"`` finds out at the first split.
        dump_dir: For dumps and the run log. By default ``memguard`` in the Trainer's ``default_root_dir``.
        max_dumps: The most dumps in that folder. Later ones are not written.
        max_dump_bytes: The most that they may hold together.
        dump_contents: ``"batch"``, or ``"metadata"`` to keep audio and text off the disk.
        dump_snapshot: Add torch's memory snapshot to each dump. Recording for it slows every step.
        allocator: ``"auto"`` sets up the CUDA allocator against fragmentation, unless you did. ``"keep"`` does not.
        adopt_sampler: Take over Lhotse's ``DynamicBucketingSampler`` or ``DynamicCutSampler``: ``"shrink"`` keeps its
            sizes as a ceiling, and ``"grow"`` fills the budget.
        set_aside: Have the sampler leave out, unloaded, examples that by their given lengths can never fit.
        resume_data: On resuming, go on from the checkpoint's place in the epoch. That reads the manifest up to it.
        signature_fn: For a batch layout that memguard does not know: from a batch to its ``Signature``.
        split_fn: Likewise: from a batch and a count to a list of that many batches.
    """

    def __init__(
        self,
        *,
        memory_fraction: float | str = 0.85,
        memory_limit: int | float | str | None = None,
        on_oom: str = "auto",
        offload: str | bool = "auto",
        max_offload_bytes: int | float | str | None = None,
        recompute: bool = True,
        keep_batches: bool | str = False,
        tune_attention: bool = False,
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
        set_aside: bool = False,
        resume_data: bool = True,
        signature_fn: str | Callable[..., Any] | None = None,
        split_fn: str | Callable[..., Any] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(checked_options(**options))
        self._error: BaseException | None = None
        #: The Trainer of the last fit, and its progress at the last batch that the weights hold.
        self._last_fit: tuple[weakref.ref[Any], Counters | None] | None = None
        self._unfinished: UnfinishedEpoch | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        if sum(isinstance(callback, MemGuard) for callback in trainer.callbacks) > 1:
            raise MemGuardError("The Trainer has more than one MemGuard. Keep one.")
        patches = Patches()
        patches.wrap(trainer, TEARDOWN, partial(self._tear_down, patches))
        loop = LightningLoop(trainer)
        # Lightning loads a run's checkpoint after this hook, so what is loaded by now was for an earlier run.
        if (session := self._open(str(getattr(stage, "value", stage)), loop, takes_loaded_state=False)) is None:
            return
        LoopPatches(self, self.options, session, loop, Saves(trainer, session, lambda: self._is_mid_update))
        if loop.is_fit:
            self._unfinished = UnfinishedEpoch(trainer, session, self._counters_of(trainer))
            Steering(self.options, session, loop, self._unfinished)

    def on_after_setup(self, fabric: Any, **_: Any) -> None:
        """The one hook that Fabric calls by itself."""
        raise MemGuardError(
            "MemGuard is a callback for Lightning's Trainer, and Fabric runs no step that it could guard. Use "
            "Guard(model, optimizer, backward=fabric.backward), and call guard.backward(batch, compute_loss)."
        )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if session := self._session:
            session.training_started()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if session := self._session:
            session.backward_started()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if (session := self._session) and session.step:
            session.update_started(innermost(optimizer))
            if not takes_step_hooks(innermost(optimizer)):
                session.updates.begin(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if session := self._session:
            session.updates.release_signals()  # Only now have the schedulers stepped too.

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        progress = self._session.data.position if self._session else None
        if progress and (counters := progress.seen.counters) and counters.is_last_batch:
            progress.amend(counters=replace(counters, is_validated=True))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if session := self._session:
            session.epoch_ended()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._error = exception if self._session else None
        if (session := self._session) and isinstance(exception, Exception):
            session.explain(exception)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (counters := self._counters_of(trainer)) is not None and "loops" in checkpoint:
            ended_epochs = trainer.fit_loop.epoch_progress.current.processed
            counters.save(checkpoint["loops"]["fit_loop"], ended_epochs=ended_epochs)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._unfinished is not None and "loops" in checkpoint:
            self._unfinished.reopen(checkpoint["loops"]["fit_loop"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_error": None, "_last_fit": None, "_unfinished": None}

    def _counters_of(self, trainer: Any) -> Counters | None:
        """Its progress at the last batch that the weights hold, in this fit or else in its last."""
        if self._session and self._unfinished:
            return self._session.data.counters if self.options.resume_data else None
        return self._last_fit[1] if self._last_fit and self._last_fit[0]() is trainer else None

    def _tear_down(self, patches: Patches, tear_down: Callable[[], None]) -> None:
        """``Callback.teardown`` would not do, since it is skipped after an exception."""
        ending = sys.exc_info()[1]
        try:
            tear_down()
        except Exception:
            if ending is None:  # Lightning's teardown fails after an error in the DataLoader, and would hide that.
                raise
        finally:
            patches.close()
            for name in ("log", "log_dict"):  # Lightning gives each callback these methods of the module.
                vars(self).pop(name, None)
            self._end_run()

    def _end_run(self) -> None:
        if self._unfinished is not None:
            self._last_fit = weakref.ref(self._unfinished.trainer), self._counters_of(self._unfinished.trainer)
        error, self._error, self._unfinished = self._error, None, None
        self._close(error)
