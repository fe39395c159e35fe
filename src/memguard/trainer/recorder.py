"""Keeping account of each training step: the ledger, the run log, the Trainer's loggers and the warnings."""

from collections import deque

import torch

from memguard.diagnostics.ledger import StepRecord
from memguard.diagnostics.pace import Pace
from memguard.formats.incident import PastStep
from memguard.formats.runlog import is_logged
from memguard.memory.meter import Stopwatch
from memguard.trainer.context import Context
from memguard.units import GIB

_MANY_SHAPES = 5


class Recorder:
    def __init__(self, context: Context) -> None:
        self.pace = Pace()
        self._context = context
        #: Steps whose time the device has yet to tell.
        self._untimed: deque[tuple[StepRecord, Stopwatch]] = deque()
        self._accumulated_examples = 0
        self._highest_share = 0.0

    def add(self, record: StepRecord, stopwatch: Stopwatch, *, is_resizing: bool) -> None:
        context = self._context
        context.ledger.add(record)
        if record.signature is not None and not record.pieces and not record.ooms:
            past = PastStep(record.step, record.signature, record.resting_bytes, record.batch_peak_bytes)
            context.remember("train", past)
        for finding in context.trends.add(record, is_resizing=is_resizing):
            where = f"on {context.journal.who.strip()}, " if context.journal.who else ""
            context.journal.notice(finding.kind, where + finding.text, finding.remedy)
        self._log_metrics(record)
        self._untimed.append((record, stopwatch))
        self.flush()

    def flush(self, *, is_last: bool = False) -> None:
        while self._untimed:
            record, stopwatch = self._untimed[0]
            seconds = stopwatch.seconds()
            if seconds is None and not is_last and len(self._untimed) < 64:
                return
            self._untimed.popleft()
            self._write(record, seconds)

    def _write(self, record: StepRecord, seconds: float | None) -> None:
        is_new_shape = None
        if seconds is not None and record.signature is not None and not record.pieces:
            is_new_shape = self._context.ledger.add_time(record.signature, seconds)
            if record.count:  # The first step also loads kernels and makes the optimizer's state.
                step_bytes = record.batch_peak_bytes - record.resting_bytes
                self.pace.add(seconds, step_bytes, is_new_shape=is_new_shape, retried=record.retries > 0)
            if is_new_shape and self.pace.new_shapes.count == _MANY_SHAPES and torch.backends.cudnn.benchmark:
                self._context.journal.notice(
                    "cudnn_benchmark",
                    "warning: cudnn.benchmark is on, and batches vary in shape.",
                    "cuDNN then times its kernels again for each new shape, which is slow, takes memory, and picks "
                    "differently from run to run. Use Trainer(benchmark=False).",
                    once=True,
                    by_all_ranks=True,
                )
        is_record = record.share > self._highest_share
        self._highest_share = max(record.share, self._highest_share + 0.001 * is_record)
        if is_logged(record.count) or record.ooms or is_record:
            shapes = {
                "signature": record.signature and vars(record.signature),
                "shape": record.shape and vars(record.shape),
            }
            self._context.journal.log.write("step", **vars(record) | shapes, seconds=seconds, is_new_shape=is_new_shape)

    def _log_metrics(self, record: StepRecord) -> None:
        trainer, stats = self._context.trainer, self._context.ledger.stats
        shape = record.signature or record.shape
        self._accumulated_examples += shape.batch_size if shape else 0
        if trainer.global_step == record.step:
            return
        examples, self._accumulated_examples = self._accumulated_examples, 0
        if not trainer.loggers or (step := self._context.seam.logging_step()) is None:
            return
        metrics = {
            "peak_allocated_gib": record.peak_allocated_bytes / GIB,
            "peak_reserved_gib": record.peak_reserved_bytes / GIB,
            "share_of_capacity": record.share,
            "batch_size": shape.batch_size if shape else 0,
            # The ranks' batches are alike, so this stands for a sum that would need a collective.
            "effective_batch_size": examples * trainer.world_size,
            **{name: getattr(stats, name) for name in ("ooms", "splits", "skipped_examples", "plan_changes")},
        }
        for logger in trainer.loggers:
            logger.log_metrics({f"memguard/{name}": value for name, value in metrics.items()}, step=step)
