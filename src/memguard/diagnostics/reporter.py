"""Writing up what did not fit: its incident, its diagnosis, its dump, its event in the run log and its notice.

The GPU waits while a rescued step is written up, so what takes long is remembered or left to those that are dumped.
"""

import os
import platform
import sys
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from memguard._version import __version__
from memguard.batches.registry import Measurer
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.diagnosis import OUTSIDE_PHASES, Setup, diagnose, is_model_too_large, static_diagnosis
from memguard.diagnostics.examples import with_ids
from memguard.diagnostics.ledger import Ledger, Recorder
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind, classify, error_text, parse_figures, without_quotes
from memguard.diagnostics.places import OPTIMIZER, caller_in, format_frames, place_in
from memguard.formats.dump import dump_document
from memguard.formats.files import DumpFolder, NoRoomError
from memguard.formats.incident import Diagnosis, ErrorRecord, Incident, MemoryState, PastStep
from memguard.formats.runlog import OomEvent
from memguard.loop import Loop
from memguard.memory.budget import Budget
from memguard.memory.footprint import footprint_of, is_sharded, size_of, state_tensors, without_gradient
from memguard.memory.meter import Footprint, Meter
from memguard.memory.model import MemoryModel
from memguard.memory.peaks import OUTSIDE, PeakTracker
from memguard.options import Options
from memguard.planning.cursor import BatchInfo
from memguard.units import KIB, format_bytes

_METADATA_BYTES = 32 * KIB
_STAGES = {"train": "", "validate": "validation ", "test": "test ", "predict": "prediction "}


@dataclass
class BatchFacts:
    """A batch, and where in the run it came."""

    stage: str
    batch: Any = None
    signature: Signature | None = None
    #: From a memguard sampler.
    info: BatchInfo | None = None
    batch_idx: int = 0
    dataloader_idx: int | None = None
    #: Tells apart the losses of a loop that has several, such as a GAN's.
    loss: Hashable = None
    #: The loop's count of optimizer steps when its step began. A rescued step may be reported after its update.
    step: int | None = None
    #: A shallow copy of a dict batch. The step may pop its labels, and the dump is written afterwards.
    as_given: dict[Any, Any] | None = None


@dataclass(frozen=True)
class Failure:
    """A step that did not fit, or an error that is taken for that, and the GPU as it was then."""

    kind: ErrorKind
    phase: str
    error: ErrorRecord
    memory: MemoryState
    #: An error ends the run, or the step was rescued, or that was predicted and so is no OOM.
    how: Literal["raised", "rescued", "foreseen"] = "raised"
    #: The rows that the batch runs without.
    left_out: tuple[int, ...] = ()
    #: The step from which more layers have been trained.
    unfrozen_at: int | None = None


def examine(exception: Exception, tracker: PeakTracker, predicted_bytes: int | None = None) -> Failure | None:
    """The ``Failure`` behind ``exception``, which is being handled. None if it has nothing to do with memory."""
    kind, reading = classify(exception), tracker.fold()
    gpu = tracker.meter.gpu(reading.reserved_bytes)
    message = error_text(exception)
    if kind in (ErrorKind.OTHER, ErrorKind.PERHAPS_OOM):
        # torchaudio and k2 hide the allocator's error behind one of their own, but its counter moves.
        is_hidden = reading.ooms > tracker.known_ooms and isinstance(exception, RuntimeError)
        is_full = reading.peak_reserved_bytes > 0.9 * gpu.usable_bytes
        if kind is ErrorKind.OTHER and not is_hidden:
            return None
        if kind is ErrorKind.OTHER:
            message = "(Its text is left out: it does not speak of memory, and may quote the batch.)"
        if is_hidden or is_full:
            kind, exception.memguard_oom = ErrorKind.OOM, True  # type: ignore[attr-defined]
    if kind in (ErrorKind.OOM, ErrorKind.INDEX_LIMIT) and not tracker.meter.is_alive():
        kind = ErrorKind.DEVICE_FAULT

    # By now the frames that failed have let go of some tensors, so the message knows better what was held. But it
    # takes the host reserve for the GPU's.
    figures = parse_figures(message)
    allocated_bytes, reserved_bytes = reading.allocated_bytes, reading.reserved_bytes
    if not tracker.meter.reserve.size_bytes:
        allocated_bytes = figures.allocated_bytes or allocated_bytes
        reserved_bytes = figures.reserved_bytes or reserved_bytes
    else:
        allocated_bytes = max(allocated_bytes, min(reading.peak_allocated_bytes, figures.allocated_bytes or 0))
    memory = MemoryState(
        **asdict(gpu),
        allocated_bytes=allocated_bytes + tracker.dropped_bytes,
        reserved_bytes=reserved_bytes,
        peak_allocated_bytes=reading.peak_allocated_bytes + tracker.dropped_bytes,
        requested_bytes=min(figures.requested_bytes or 0, 2**62),
        resting_bytes=tracker.resting_bytes,
        predicted_bytes=predicted_bytes,
        allocator_retries=reading.retries,
    )
    tracker.budget.update(gpu, tracker.budget.resting_bytes)
    frames = format_frames(traceback.walk_tb(exception.__traceback__))
    return Failure(kind, tracker.phase, ErrorRecord(type(exception).__name__, kind.value, message, frames), memory)


def versions() -> dict[str, str]:
    names = ("torch", "pytorch_lightning", "lightning", "lhotse")
    found = {name: str(getattr(sys.modules[name], "__version__", "")) for name in names if name in sys.modules}
    return {"memguard": __version__, "python": platform.python_version(), **found}


class OOMReporter:
    """Writes up the failures of one run on one rank, and warns of those that can be seen before it starts."""

    def __init__(
        self,
        loop: Loop,
        options: Options,
        meter: Meter,
        measurer: Measurer,
        ledger: Ledger,
        notices: Notices,
        recorder: Recorder,
    ) -> None:
        #: How many of the sampler's frames make a second, once a sampler is steered and knows.
        self.frames_per_second: int | None = None
        self.has_sampler = False
        self._loop, self._options, self._meter, self._measurer = loop, options, meter, measurer
        self._ledger, self._notices, self._recorder = ledger, notices, recorder
        self._folder = DumpFolder(notices.log.path.parent, options.max_dumps, options.max_dump_bytes)
        self._folder.sweep()
        #: A failure has been raised. Only the first is dumped past max_dumps, since a loop may catch them and go on.
        self._has_stopped = False
        #: The ids of the parameters that the first backward left without a gradient.
        self._unused: set[int] | None = None
        #: The count of batches, and the optimizers' state, when training began.
        self._first_count, self._first_state_bytes = ledger.stats.steps, 0
        #: By stage: the resting memory when the tensors were last listed, their footprint, and their part in it.
        self._listed: dict[str, tuple[int, Footprint, int]] = {}
        #: The rescues so far by stage and remedy, and the reasons for a missing dump that have been told.
        self._rescues, self._told_lacks = Counter[tuple[str, str]](), {""}
        #: The remedy that was given for an overflow outside a step, until its place has been seen.
        self._guessed_remedy = ""

    def note_gradients(self) -> None:
        """Call after a backward."""
        if self._unused is None:
            self._unused = without_gradient(self._loop.module)

    def warn_at_start(self, budget: Budget) -> None:
        """Of what can be seen to be wrong before the first step."""
        loop, notices, gpu, footprint = self._loop, self._notices, budget.gpu, self._footprint()
        notices.log.write(footprint)
        self._first_state_bytes = size_of(state_tensors(loop.optimizers))
        if loop.world_size > 1 and self._is_sharded:
            return  # A sharding strategy holds a part of this, and knows better which.
        may_use_host = self._options.offload != "never" and self._options.on_oom != "raise"
        may_use_host &= self._meter.reserve.obstacle is None
        if may_use_host and 0 < footprint.total_bytes - gpu.usable_bytes < footprint.optimizer_bytes:
            return  # Some of the optimizer's state will stay on the host, which has a notice of its own.
        if is_model_too_large(footprint, gpu):
            diagnosis = static_diagnosis(footprint, gpu, is_sharded=self._is_sharded)
            headline = f"warning: the model cannot fit (static): {diagnosis.evidence}"
            doubt = "That counts all the optimizer's parameters. Give those that run under no_grad requires_grad=False."
            if may_use_host:
                headline += " If the host can hold the rest, training goes on, more slowly."
            notices.notice("static", headline, diagnosis.remedy, doubt, by_all_ranks=True)
        elif footprint.total_bytes + gpu.foreign_bytes > budget.target_bytes:
            notices.notice(
                "no_room",
                f"warning: {notices.who or 'the GPU '}has no room for batches under "
                f"memory_fraction={budget.fraction:g} ({format_bytes(budget.target_bytes)}).",
                f"The model holds {footprint}; {format_bytes(gpu.foreign_bytes)} more is taken.",
                "A memguard sampler will make batches of one. Raise memory_fraction.",
            )

    def report(
        self, failure: Failure, facts: BatchFacts, history: Sequence[PastStep], model: MemoryModel, *outcome: str
    ) -> Diagnosis:
        """Diagnoses, dumps, logs and tells one failure. ``outcome`` says what became of the batch, in sentences."""
        batch, notices = facts.as_given or facts.batch, self._notices
        diagnosis = Diagnosis("unknown", "memguard could not diagnose it.", "The dump has the figures.")
        with notices.best_effort("diagnosing"):
            incident = self._incident(failure, facts, batch, history, model)
            with notices.best_effort("diagnosing"):
                diagnosis = diagnose(incident, setup=self._setup(failure, facts.stage, batch))
            is_first_stop = failure.how == "raised" and not self._has_stopped
            self._has_stopped |= is_first_stop
            folder = self._folder.allowing_any_count() if is_first_stop else self._folder
            path, saved, lack = self._dump(folder, incident, diagnosis, batch)
            event = OomEvent(
                count=self._ledger.stats.steps,
                step=incident.step,
                stage=incident.stage,
                phase=incident.phase,
                signature=incident.signature,
                needed_bytes=incident.memory.needed_bytes,
                outcome=" ".join(outcome),
                dump=path.name if path else None,
                bucket=facts.info.bucket if facts.info else None,
                **vars(diagnosis),
            )
            notices.log.write(event)
            self._tell(failure, incident, diagnosis, (*outcome[:-1], f"{outcome[-1]} {saved}"), lack)
        return diagnosis

    def name_place(self, frames: str, phase: str) -> None:
        """Tells where an overflow outside a step recurred. The first was not watched, and so had no traceback."""
        if not self._guessed_remedy or phase not in OUTSIDE_PHASES:
            return
        if place := place_in(frames) or caller_in(frames):
            if place.remedy != self._guessed_remedy:
                headline = f"{self._notices.who}ran out of memory again {place.where}."
                self._notices.notice("place", headline, place.remedy)
            self._guessed_remedy = ""

    def _incident(
        self, failure: Failure, facts: BatchFacts, batch: Any, history: Sequence[PastStep], model: MemoryModel
    ) -> Incident:
        loop, info, signature = self._loop, facts.info, facts.signature
        examples: tuple[Example, ...] = ()
        with suppress(Exception), self._meter.unwatched():  # A dead device or an odd batch must not cost the dump.
            signature = signature or self._measurer.signature(batch)
            examples = with_ids(self._measurer.examples(batch), info.examples if info else ())
        frames_per_second = None
        if info and examples and self.frames_per_second:
            frames_per_second = self.frames_per_second * max(e.frames for e in examples) / info.shape.frames
        footprint, kept_bytes = self._held(failure, facts.stage)
        return Incident(
            stage=facts.stage,
            phase=failure.phase,
            step=loop.step if facts.step is None else facts.step,
            error=failure.error,
            memory=replace(failure.memory, leaked_bytes=self._recorder.leaked_bytes(), kept_bytes=kept_bytes),
            epoch=loop.epoch,
            batch_idx=facts.batch_idx,
            dataloader_idx=facts.dataloader_idx,
            rank=self._notices.rank,
            world_size=self._notices.world_size,
            device=self._meter.name,
            precision=loop.precision,
            accumulate_grad_batches=loop.accumulation,
            time=time.time(),
            signature=signature,
            examples=examples or (info.examples if info else ()),
            failed_alone=failure.left_out,
            footprint=footprint,
            history=tuple(history),
            trained_frames=None if facts.stage == "train" else self._ledger.most_frames or None,
            slopes=model.fit.slopes if model.has_measurements else Incident.slopes,
            frames_per_second=frames_per_second,
            versions=versions(),
        )

    def _held(self, failure: Failure, stage: str) -> tuple[Footprint, int]:
        """The footprint, and what the step found held beside the weights and the optimizers' state of that time.

        Listing the model's tensors takes a tenth of a step, so it is done again only if resting memory has moved.
        """
        loop, resting_bytes, is_update = self._loop, failure.memory.resting_bytes, failure.phase == "optimizer"
        listed = self._listed.get(stage)
        if not listed or is_update or abs(resting_bytes - listed[0]) > failure.memory.capacity_bytes // 100:
            footprint = self._footprint()
            is_first_update = is_update and self._ledger.stats.steps - self._first_count <= loop.accumulation
            state_bytes = self._first_state_bytes if is_first_update else size_of(state_tensors(loop.optimizers))
            # Only training's resting memory leaves the gradients out.
            gradient_bytes = 0 if stage == "train" else size_of(each.grad for each in loop.module.parameters())
            listed = self._listed[stage] = (
                resting_bytes,
                footprint,
                footprint.weight_bytes + state_bytes + gradient_bytes,
            )
        # A sharding strategy keeps buffers and copies of the weights that nothing lists.
        return listed[1], 0 if self._is_sharded else max(resting_bytes - listed[2], 0)

    def _footprint(self) -> Footprint:
        with self._notices.best_effort("measuring"):
            return footprint_of(self._loop.module, self._loop.optimizers, self._unused or ())
        return Footprint()

    @cached_property
    def _is_sharded(self) -> bool:
        return is_sharded(self._loop.model)

    def _setup(self, failure: Failure, stage: str, batch: Any) -> Setup:
        return Setup(
            has_expandable_segments=self._meter.has_expandable_segments,
            has_auto_allocator=self._options.allocator == "auto",
            has_sampler=self.has_sampler and stage == "train",
            has_signature_fn=self._options.signature_fn is not None,
            has_batch=self._loop.calls_step or batch is not None,
            is_stopping=failure.how == "raised",
            is_sharded=self._is_sharded,
            unfrozen_at=failure.unfrozen_at,
            host_reserve_bytes=self._meter.reserve.size_bytes,
            has_blocking_launches=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        )

    def _dump(
        self, folder: DumpFolder, incident: Incident, diagnosis: Diagnosis, batch: Any
    ) -> tuple[Path | None, str, str]:
        """The file, a sentence about it, and what it lacks, if anything."""
        options, meter = self._options, self._meter
        if options.dump_contents == "metadata":
            incident = replace(incident, error=replace(incident.error, message=without_quotes(incident.error.message)))
        try:
            with meter.unwatched():
                free_bytes, tensors, lack = folder.free_bytes(), tensors_in(batch), ""
                wants_batch = options.dump_contents == "batch" and batch is not None
                if wants_batch and not meter.is_alive() and any(tensor.device.type != "cpu" for tensor in tensors):
                    lack = " without the batch, which can no longer be read from the device"
                elif wants_batch and size_of(tensors) + _METADATA_BYTES > free_bytes:
                    lack = " without the batch, which would pass max_dump_bytes"
                snapshot = meter.snapshot() if options.dump_snapshot else None
                with_batch = wants_batch and not lack
                document = dump_document(incident, diagnosis, batch, with_batch=with_batch, snapshot=snapshot)
                folder.write(document, path := folder.new_path(incident.step, incident.rank))
                shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        except NoRoomError as error:
            return None, f"No dump: {error}.", "no room"
        except Exception as error:  # A full disk is a RuntimeError in torch.save.
            return None, f"Warning: could not write the dump to {folder.path} ({error}).", "not written"
        return path, f"Saved {shown}{lack}.", lack

    def _tell(self, failure: Failure, incident: Incident, found: Diagnosis, outcome: Sequence[str], lack: str) -> None:
        """Of rescues that are alike, the console gets the first, each culprit, and each reason for a missing dump."""
        notices, shape = self._notices, f" ({incident.signature})" if incident.signature else ""
        headline = f"{notices.who}{_what_happened(failure, incident.stage, found)} at step {incident.step}{shape}."
        candidates = f" It may be: {', '.join(found.candidates)}." if found.candidates else ""
        cause = f"Cause ({found.cause}): {found.evidence}{candidates}"
        is_rescue = failure.how != "raised" and not failure.left_out
        self._rescues[key := (incident.stage, found.remedy)] += is_rescue
        if not is_rescue or self._rescues[key] == 1:
            is_outside = found.cause == "outside_step" or found.remedy == OPTIMIZER.remedy
            self._guessed_remedy = found.remedy if is_outside and not incident.error.traceback else ""
            notices.show(f"oom_{found.cause}_{is_rescue}", headline, cause, *outcome, found.remedy)
        elif lack not in self._told_lacks:
            notices.show("dump", f"{headline} {cause}", outcome[-1])
        elif found.culprits:
            notices.show("culprit", f"{headline} {cause}")
        elif str(count := self._rescues[key]).rstrip("0") == "1":
            notices.show("rescues", f"{headline} That makes {count:,} such rescues; {notices.log.path} has each.")
        self._told_lacks.add(lack)


def _what_happened(failure: Failure, stage: str, diagnosis: Diagnosis) -> str:
    batch = f"a {_STAGES[stage]}batch"
    if failure.how == "foreseen":
        return f"foresaw that {batch} would not fit"
    what = "met an error that is no memory problem" if diagnosis.cause == "not_oom" else "ran out of memory"
    what = "passed a kernel's size limit" if failure.kind is ErrorKind.INDEX_LIMIT else what
    return (
        f"{what} {OUTSIDE}" if failure.phase == OUTSIDE else f"{what} in {failure.phase if stage == 'train' else batch}"
    )
