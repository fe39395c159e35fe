"""Running a dump through a model again, to see whether it fails and which examples it takes."""

from contextlib import closing
from dataclasses import dataclass, field

import torch

from memguard.batches.registry import examples_of, take
from memguard.batches.signature import Example
from memguard.batches.tensors import copy_batch
from memguard.diagnostics.examples import costliest_first
from memguard.errors import UnknownLayoutError
from memguard.formats.dump import Dump
from memguard.memory.choose import open_meter
from memguard.memory.meter import Footprint, Meter
from memguard.tools.replay.bench import Bench, ReplayError
from memguard.tools.replay.subsets import Rows, SubsetSearch
from memguard.tools.replay.trials import Outcome, Replayer
from memguard.units import format_bytes


@dataclass
class Replay:
    device: str
    capacity_bytes: int
    examples: tuple[Example, ...]
    whole: Outcome = field(init=False)
    #: Each run of a subset, in order.
    subsets: dict[Rows, Outcome] = field(default_factory=dict)
    #: None where there was no search.
    smallest_failing: Rows | None = None
    largest_fitting: Rows | None = None
    footprint: Footprint = field(default_factory=Footprint)
    ballast_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    def outcome_of(self, rows: Rows) -> Outcome:
        return self.subsets.get(rows, self.whole)


def replay_dump(dump: Dump, bench: Bench, *, limit_bytes: int | None, accumulates: bool) -> Replay:
    """An error of the model's that is no OOM is raised as it is."""
    incident, device, batch = dump.incident, bench.device, dump.batch
    with closing(_meter(device, limit_bytes, incident.memory.capacity_bytes)) as meter:
        replay = Replay(meter.name, meter.gpu(meter.read().reserved_bytes).capacity_bytes, incident.examples)
        replayer = Replayer(bench, meter, incident, accumulates=accumulates)

        def work() -> None:
            replay.whole = replayer.prepare()
            if replay.whole.fits:
                replay.whole = replayer.run(copy_batch(batch))
            if replay.whole.phase in ("setup", "optimizer"):
                replay.notes.append("The model and its optimizer do not fit, whatever the batch.")
            elif not replay.whole.fits:
                _search(dump, replayer, replay)
            if incident.stage == "train" and not bench.optimizers:
                replay.notes.append(
                    "The factory gave no optimizer, so none was stepped. Its state counts among what else the run held."
                )

        try:
            bench.run(batch, work)
        except Exception as error:
            replay.whole = replayer.failure_of(error)
            replay.notes.append("It ran out of memory before the step, so no subset was tried.")
    replay.footprint, replay.ballast_bytes = replayer.footprint, replayer.ballast_bytes
    replay.notes += _differences(dump, replay, is_limit_given=limit_bytes is not None)
    return replay


def _meter(device: torch.device, limit_bytes: int | None, dumped_bytes: int) -> Meter:
    try:
        meter = open_meter(device, limit_bytes or dumped_bytes)
    except ValueError as error:  # The GPU is smaller than that.
        if limit_bytes is not None:
            raise ReplayError(str(error)) from None
        meter = open_meter(device, None)
    assert meter is not None
    return meter


def _search(dump: Dump, replayer: Replayer, replay: Replay) -> None:
    try:
        examples = tuple(examples_of(dump.batch))
    except UnknownLayoutError:
        replay.notes.append(
            "The batch's layout is unknown, so no subset was tried. Call memguard.register_layout in the factory."
        )
        return
    # The dump's own rows have the ids that the sampler drew.
    suspects = dump.culprits if len(examples) == len(replay.examples) else ()
    replay.examples = replay.examples if len(examples) == len(replay.examples) else examples

    def fits(rows: Rows) -> bool:
        replay.subsets[rows] = replayer.run(take(dump.batch, rows))
        return replay.subsets[rows].fits

    order = list(dict.fromkeys([*suspects, *costliest_first(replay.examples, dump.incident.slopes)]))
    search = SubsetSearch(replay.examples, order, fits)
    replay.smallest_failing, replay.largest_fitting = search.smallest_failing(), search.largest_fitting()


def _differences(dump: Dump, replay: Replay, *, is_limit_given: bool) -> list[str]:
    """How the replay is unlike the run, where that may change the result."""
    notes, then = [], dump.incident
    if not is_limit_given and replay.capacity_bytes < 0.99 * then.memory.capacity_bytes:
        notes.append(f"This GPU is smaller than the run's {format_bytes(then.memory.capacity_bytes)}.")
    weight_bytes = replay.footprint.weight_bytes
    if weight_bytes and abs(weight_bytes - then.footprint.weight_bytes) > 0.01 * weight_bytes:
        notes.append(
            f"This model has {format_bytes(weight_bytes)} of weights; the run's had "
            f"{format_bytes(then.footprint.weight_bytes)}."
        )
    if replay.whole.fits and not is_limit_given:
        notes.append(
            f"The run's diagnosis was {dump.diagnosis.cause}. A replay has no leak, fragmentation or other process."
        )
    return notes
