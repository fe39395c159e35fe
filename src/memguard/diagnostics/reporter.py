"""Writing up a failure: its incident, its dump, its line in the run log and its notice."""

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
from typing import Any

from memguard._version import __version__
from memguard.batches.registry import Measurer
from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import tensors_in
from memguard.diagnostics.case import OUTSIDE_PHASES
from memguard.diagnostics.diagnosis import diagnose, static_diagnosis
from memguard.diagnostics.examples import with_ids
from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind, classify, error_text, parse_figures, without_quotes
from memguard.diagnostics.places import OPTIMIZER, caller_in, format_frames, place_in
from memguard.diagnostics.setup import Setup
from memguard.diagnostics.trends import Trends
from memguard.formats.dump import dump_document
from memguard.formats.files import DumpFolder, NoRoomError
from memguard.formats.incident import Diagnosis, ErrorRecord, Incident, MemoryState, PastStep
from memguard.loop import Loop
from memguard.memory.budget import Budget
from memguard.memory.footprint import footprint_of, is_sharded, size_of, state_tensors, without_gradient
from memguard.memory.meter import Footprint, Meter
from memguard.memory.model import MemoryModel
from memguard.memory.peaks import OUTSIDE, PeakTracker
from memguard.options import Options
from memguard.planning.cursor import BatchInfo
from memguard.units import KIB, format_bytes, format_compared


@dataclass(frozen=True)
class Failure:
    """A step that did not fit, or an error that is taken for that, and the GPU as it was then."""

    kind: ErrorKind
    phase: str
    error: ErrorRecord
    memory: MemoryState


def examine(exception: Exception, tracker: PeakTracker, predicted_bytes: int | None = None) -> Failure | None:
    """Call while ``exception`` is being handled. None if it has nothing to do with memory."""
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


def overflow(
    tracker: PeakTracker,
    phase: str,
    needed_bytes: int,
    predicted_bytes: int | None,
    frames: str = "",
    refused_bytes: int = 0,
) -> Failure:
    """For a step that was rescued. A watched one shows where it first ran out, and the largest request that failed."""
    reading = tracker.meter.read()
    gpu = tracker.meter.gpu(reading.reserved_bytes)
    needed, usable = format_compared(needed_bytes, gpu.usable_bytes)
    held_bytes = min(max(needed_bytes - refused_bytes, 0), gpu.usable_bytes)
    memory = MemoryState(
        **asdict(gpu),
        allocated_bytes=held_bytes,
        reserved_bytes=held_bytes,
        requested_bytes=refused_bytes,
        peak_allocated_bytes=needed_bytes,
        resting_bytes=tracker.resting_bytes,
        predicted_bytes=predicted_bytes,
        allocator_retries=reading.retries,
    )
    message = f"Averted. The step needed {needed}, and the device had {usable} for it."
    return Failure(ErrorKind.OOM, phase, ErrorRecord("OutOfMemoryError", ErrorKind.OOM.value, message, frames), memory)


_METADATA_BYTES = 32 * KIB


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
    #: The loop's count of optimizer steps when its step began. A rescued step is reported after its update.
    step: int | None = None
    #: A shallow copy of a dict batch. The step may pop its labels, and the dump is written afterwards.
    as_given: dict[Any, Any] | None = None


@dataclass(frozen=True)
class SavedDump:
    path: Path | None
    #: For the notice.
    text: str
    #: Why it is missing or has no batch, which is told once even where the rescue is not.
    lack: str = ""


def versions() -> dict[str, str]:
    names = ("torch", "pytorch_lightning", "lightning", "lhotse")
    found = {name: str(getattr(sys.modules[name], "__version__", "")) for name in names if name in sys.modules}
    return {"memguard": __version__, "python": platform.python_version(), **found}


class OOMReporter:
    def __init__(
        self,
        loop: Loop,
        options: Options,
        meter: Meter,
        measurer: Measurer,
        ledger: Ledger,
        notices: Notices,
        trends: Trends,
    ) -> None:
        #: How many of the sampler's frames make a second, once a sampler is steered and knows.
        self.frames_per_second: int | None = None
        self.has_sampler = False
        self._has_batch = True
        self._loop, self._options, self._meter, self._measurer = loop, options, meter, measurer
        self._ledger, self._notices, self._trends = ledger, notices, trends
        self._folder = DumpFolder(notices.log.path.parent, options.max_dumps, options.max_dump_bytes)
        self._folder.sweep()
        #: The ids of the parameters that the first backward left without a gradient.
        self._unused: set[int] | None = None
        #: The count of batches, and the optimizers' state, when training began.
        self._first_count, self._first_state_bytes = ledger.stats.steps, 0
        #: The rescues so far, by stage and remedy.
        self._rescues = Counter[tuple[str, str]]()
        #: The remedy that was given for an overflow outside a step, until its place has been seen.
        self._guessed_remedy = ""
        self._told_lacks = {""}
        #: The footprint and the optimizers' state as they were last listed, and the resting memory then.
        self._listed, self._listed_at_bytes = (Footprint(), 0), -1

    def note_gradients(self) -> None:
        """Call after a backward."""
        if self._unused is None:
            self._unused = without_gradient(self._loop.module)

    def footprint(self) -> Footprint:
        with self._notices.best_effort("measuring"):
            return footprint_of(self._loop.module, self._loop.optimizers, self._unused or ())
        return Footprint()

    def warn_at_start(self, budget: Budget) -> None:
        """Of what can be seen to be wrong before the first step."""
        loop, notices, gpu, footprint = self._loop, self._notices, budget.gpu, self.footprint()
        notices.log.footprint(footprint)
        self._first_state_bytes = size_of(state_tensors(loop.optimizers))
        if loop.world_size > 1 and is_sharded(loop.model):
            return  # A sharding strategy holds a part of this, and knows better which.
        may_use_host = self._options.offload != "never" and self._options.on_oom != "raise"
        may_use_host &= self._meter.reserve.obstacle is None
        if may_use_host and 0 < footprint.total_bytes - gpu.usable_bytes < footprint.optimizer_bytes:
            return  # Some of the optimizer's state will stay on the host, which has a notice of its own.
        if footprint.total_bytes > gpu.capacity_bytes - gpu.outside_bytes:
            diagnosis = static_diagnosis(footprint, gpu.capacity_bytes, gpu.outside_bytes, setup=self._setup("train"))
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

    def incident(
        self, failure: Failure, facts: BatchFacts, history: Sequence[PastStep], model: MemoryModel
    ) -> Incident:
        loop, info, signature = self._loop, facts.info, facts.signature
        examples: tuple[Example, ...] = ()
        self._has_batch = loop.calls_step or facts.batch is not None
        # A dead device or an odd batch must not cost the dump.
        with suppress(Exception), self._meter.unwatched():
            signature = signature or self._measurer.signature(facts.batch)
            examples = with_ids(self._measurer.examples(facts.batch), info.examples if info else ())
        frames_per_second = None
        if info and examples and self.frames_per_second:
            frames_per_second = self.frames_per_second * max(e.frames for e in examples) / info.shape.frames
        footprint, trained = self._footprint_at(failure), self._ledger.table() if facts.stage != "train" else []
        kept_bytes = self._kept_bytes(failure, facts.stage, footprint)
        return Incident(
            stage=facts.stage,
            phase=failure.phase,
            step=loop.step if facts.step is None else facts.step,
            error=failure.error,
            memory=replace(failure.memory, leaked_bytes=self._trends.leaked_bytes, kept_bytes=kept_bytes),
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
            footprint=footprint,
            history=tuple(history),
            trained_frames=max((row.signature.frames for row in trained), default=None),
            slopes=model.fit.slopes if model.has_measurements else (0.0,) * 6,
            frames_per_second=frames_per_second,
            versions=versions(),
        )

    def diagnose(self, incident: Incident, *, is_stopping: bool = False) -> Diagnosis:
        with self._notices.best_effort("diagnosing"):
            setup = replace(self._setup(incident.stage), is_stopping=is_stopping)
            return diagnose(incident, setup=setup)
        return Diagnosis("unknown", "memguard could not diagnose it.", "The dump has the figures.")

    def save(self, incident: Incident, diagnosis: Diagnosis, batch: Any) -> SavedDump:
        try:
            with self._meter.unwatched():
                return self._save(incident, diagnosis, batch)
        except NoRoomError as error:
            text, lack = f"No dump: {error}.", "no room"
        except Exception as error:  # A full disk is a RuntimeError in torch.save.
            text, lack = f"Warning: could not write the dump to {self._folder.path} ({error}).", "not written"
        return SavedDump(None, text, lack)

    def tell(
        self,
        incident: Incident,
        diagnosis: Diagnosis,
        info: BatchInfo | None,
        saved: SavedDump,
        *outcome: str,
        is_rescue: bool = False,
    ) -> None:
        """The run log gets every one. Of rescues that are alike, the console gets the first, and then each culprit."""
        notices = self._notices
        with notices.best_effort("logging"):
            count, bucket = self._ledger.stats.steps, info.bucket if info else None
            notices.log.oom(incident, diagnosis, count=count, bucket=bucket, outcome=" ".join(outcome), dump=saved.path)
        what = "met an error that is no memory problem" if diagnosis.cause == "not_oom" else "ran out of memory"
        what = "passed a kernel's size limit" if incident.error.kind == ErrorKind.INDEX_LIMIT.value else what
        stage = {"validate": "validation", "predict": "prediction"}.get(incident.stage, incident.stage)
        where = incident.phase if incident.phase == OUTSIDE else f"in {incident.phase}"
        where = where if incident.stage == "train" or incident.phase == OUTSIDE else f"in a {stage} batch"
        shape = f" ({incident.signature})" if incident.signature else ""
        candidates = f" It may be: {', '.join(diagnosis.candidates)}." if diagnosis.candidates else ""
        headline = f"{notices.who}{what} {where} at step {incident.step}{shape}."
        cause = f"Cause ({diagnosis.cause}): {diagnosis.evidence}{candidates}"
        self._rescues[key := (incident.stage, diagnosis.remedy)] += is_rescue
        count = self._rescues[key]
        if not is_rescue or count == 1:
            is_outside = diagnosis.cause == "outside_step" or diagnosis.remedy == OPTIMIZER.remedy
            self._guessed_remedy = diagnosis.remedy if is_outside and not incident.error.traceback else ""
            ending = f"{outcome[-1]} {saved.text}"
            notices.show(f"oom_{diagnosis.cause}_{is_rescue}", headline, cause, *outcome[:-1], ending, diagnosis.remedy)
        elif saved.lack not in self._told_lacks:
            notices.show("dump", f"{headline} {cause}", saved.text)
        elif diagnosis.culprits:
            notices.show("culprit", f"{headline} {cause}")
        elif str(count).rstrip("0") == "1":
            notices.show("rescues", f"{headline} That makes {count:,} such rescues; {notices.log.path} has each.")
        self._told_lacks.add(saved.lack)

    def name_place(self, frames: str, phase: str) -> None:
        """The standing reserve shows no place. The steps after it are watched, and do."""
        if not self._guessed_remedy or phase not in OUTSIDE_PHASES:
            return
        if place := place_in(frames) or caller_in(frames):
            if place.remedy != self._guessed_remedy:
                headline = f"{self._notices.who}ran out of memory again {place.where}."
                self._notices.notice("place", headline, place.remedy)
            self._guessed_remedy = ""

    @cached_property
    def _is_sharded(self) -> bool:
        return is_sharded(self._loop.model)

    def _footprint_at(self, failure: Failure) -> Footprint:
        """Listing the model's tensors takes a tenth of a step, so it is done again only if resting memory has moved."""
        resting_bytes = failure.memory.resting_bytes
        if abs(resting_bytes - self._listed_at_bytes) > resting_bytes // 100 or failure.phase == "optimizer":
            self._listed_at_bytes = resting_bytes
            self._listed = self.footprint(), size_of(state_tensors(self._loop.optimizers))
        return self._listed[0]

    def _kept_bytes(self, failure: Failure, stage: str, footprint: Footprint) -> int:
        """What the step found held, less the weights and the optimizers' state that there was then."""
        loop = self._loop
        if self._is_sharded:  # Its strategy keeps buffers and copies of the weights that nothing lists.
            return 0
        is_first_update = (
            failure.phase == "optimizer" and self._ledger.stats.steps - self._first_count <= loop.accumulation
        )
        state_bytes = self._first_state_bytes if is_first_update else self._listed[1]
        # Only training's resting memory leaves the gradients out.
        gradient_bytes = 0 if stage == "train" else size_of(parameter.grad for parameter in loop.module.parameters())
        return max(failure.memory.resting_bytes - footprint.weight_bytes - state_bytes - gradient_bytes, 0)

    def _setup(self, stage: str) -> Setup:
        return Setup(
            has_expandable_segments=self._meter.has_expandable_segments,
            has_auto_allocator=self._options.allocator == "auto",
            has_signature_fn=self._options.signature_fn is not None,
            has_batch=self._has_batch,
            is_sharded=self._is_sharded,
            has_blocking_launches=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            host_reserve_bytes=self._meter.reserve.size_bytes,
            has_sampler=self.has_sampler and stage == "train",
        )

    def _save(self, incident: Incident, diagnosis: Diagnosis, batch: Any) -> SavedDump:
        if self._options.dump_contents == "metadata":
            incident = replace(incident, error=replace(incident.error, message=without_quotes(incident.error.message)))
        free_bytes = self._folder.free_bytes()
        wants_batch = self._options.dump_contents == "batch" and batch is not None
        is_readable = self._meter.is_alive() or all(tensor.device.type == "cpu" for tensor in tensors_in(batch))
        with_batch = wants_batch and is_readable and size_of(tensors_in(batch)) + _METADATA_BYTES <= free_bytes
        snapshot = self._meter.snapshot() if self._options.dump_snapshot else None
        document = dump_document(incident, diagnosis, batch, with_batch=with_batch, snapshot=snapshot)
        path = self._folder.new_path(incident.step, incident.rank)
        self._folder.write(document, path)
        reason = "would pass max_dump_bytes" if is_readable else "can no longer be read from the device"
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        without = f" without the batch, which {reason}" if wants_batch and not with_batch else ""
        return SavedDump(path, f"Saved {shown}{without}.", without)
