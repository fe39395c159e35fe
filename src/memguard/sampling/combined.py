"""Samplers inside Lhotse's ``RoundRobinSampler`` and ``ZipSampler``, however those are nested, with a guard or without.

1. Whose turn it is goes into each sampler's cursor, and so follows whichever place is saved. The round robins are set
   to it before each step. What they hold themselves is past what was prefetched, and any new pass resets it.
2. Where the first sampler to run out ends the epoch, each packs the user's batches and gives them in parts that fit.
   The turn passes only when a batch has been given whole, so the same examples are trained as on an endless GPU.
3. Samplers that draw in the same step divide their batches alike.
4. A subclass may combine them by any rule. So its turns are left alone, and rule 2 gives way to keeping the sizes.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memguard.batches.signature import Signature
from memguard.errors import MemGuardError
from memguard.planning.cursor import Cursor, Turn
from memguard.planning.plan import Ceiling
from memguard.private import lhotse
from memguard.private.lhotse import is_fused
from memguard.sampling.core import SamplerCore
from memguard.sampling.samplers import callers_in, requesting

_MODULES = {"lhotse.dataset.sampling.round_robin", "lhotse.dataset.sampling.zip"}


def is_ours(sampler: object) -> bool:
    return isinstance(getattr(sampler, "__dict__", {}).get("core"), SamplerCore)


def members_of(sampler: Any) -> list[Any]:
    """The samplers that make the batches, each once."""
    return [each for each in _tree(sampler) if not is_fused(each)]


def own_batching(sampler: object) -> list[str]:
    """The methods by which a subclass may make other batches than Lhotse does, here or in a sampler inside."""
    combiners = [each for each in _tree(sampler) if each is sampler or is_fused(each)]
    classes = dict.fromkeys(cls for each in combiners for cls in type(each).__mro__)
    subclasses = [cls for cls in classes if cls.__module__.split(".")[0] not in ("lhotse", "torch")]
    return [f"{cls.__name__}.{name}" for cls in subclasses for name in lhotse.BATCHING_METHODS if name in vars(cls)]


def follow_turns(member: object) -> None:
    """Call as ``member`` begins a pass. Only the call stack shows whether it is combined with others."""
    around = [caller for caller in callers_in(_MODULES) if member in members_of(caller)]
    for sampler in around:
        lhotse.set_next_batch(sampler, _Steps(sampler) if sampler is around[-1] and not own_batching(sampler) else None)


def choose_how_to_shrink(root: Any) -> None:
    """Tell the steered samplers to which rule 2 applies, or refuse zipped ones to which it cannot.

    One with no ceiling has no batches of the user's to keep to. A round robin with it passes the turn at every step.
    """
    for sampler in filter(is_fused, reversed(_tree(root))):  # Outer ones have the last word.
        cores = [member.core for member in members_of(sampler)]
        if min(len(cores), len(sampler.samplers)) < 2:
            continue
        if not _is_zip(sampler):
            if sampler.stop_early and _can_divide(sampler):
                for core in cores:
                    core.steering.divides = True
        elif _can_divide(sampler):
            is_alike = all(core.is_resized for core in cores) and len({c.buckets.frames_per_second for c in cores}) == 1
            is_merged = is_alike and all(each.merge_batches for each in filter(_is_zip, _tree(sampler)))
            for core in cores:
                core.steering.divides, core.steering.is_merged = True, is_merged
        elif any(core.is_resized for core in cores) and _may_cut_short(cores):
            raise MemGuardError(
                "These zipped samplers would be resized one by one, so the first to run out would end the epoch with "
                "the others' examples untrained. Zip separate samplers, each with a max_duration (or adopt them with "
                'adopt_sampler="shrink"); or repeat the data of all but one endlessly.'
            )
    if own_batching(root):  # Rule 4.
        for steering in (member.core.steering for member in members_of(root)):
            steering.keeps_sizes |= steering.divides
            steering.divides = False


def progress_of(sampler: Any, cursors: dict[SamplerCore, Cursor]) -> tuple[int, float]:
    """How many examples it has given, and about how many it will have at its end. That is NaN where it is not known."""
    if not is_fused(sampler):
        source, cursor = sampler.core.source, cursors.get(sampler.core)
        if (size := math.inf if source.is_endless else source.kept_size) is None:
            size = math.nan
        return (cursor.consumed, cursor.consumed if cursor.done else size) if cursor else (0, size)
    parts = [progress_of(inner, cursors) for inner in sampler.samplers]
    given, size = sum(given for given, _ in parts), sum(size for _, size in parts)
    if math.isnan(size) or not (_is_zip(sampler) or sampler.stop_early):
        return given, size
    share = max(given / (size or 1) for given, size in parts)  # The first to run out ends it.
    return given, given / share if share else min(size for _, size in parts) * len(parts)


class _Steps:
    """Makes each batch of the outermost combining sampler, by that sampler's own method."""

    def __init__(self, root: Any) -> None:
        tree = _tree(root)
        self._root, self._is_in_step, self._has_begun = root, False, False
        self._cores: list[SamplerCore] = [each.core for each in tree if is_ours(each)]
        self._robins = [each for each in tree if is_fused(each) and not _is_zip(each)]

    def __call__(self) -> Any:
        # A round robin calls its method again when a sampler has run out.
        if self._is_in_step or not all(core.steering.is_fetching for core in self._cores):
            return lhotse.next_batch(self._root)
        try:
            self._is_in_step = True
            with requesting(self._cores):
                return self._step()
        except StopIteration:
            self._cores[0].end_unsteered()
            raise
        finally:
            self._is_in_step = False

    def _step(self) -> Any:
        """The end leaves the turn as it is, so a DataLoader that asks again gets the end again."""
        number, kept = self._take_turn() + 1, None
        if self._cores[0].steering.is_on:
            if not (drawing := _next_to_draw(self._root)):
                raise StopIteration
            if _divide_together([core for core in dict.fromkeys(drawing) if core.steering.divides]):
                kept = self._state()
        batch = lhotse.next_batch(self._root)
        turn = Turn(number, kept or self._state())
        for core in self._cores:
            core.turn = turn
        if not self._cores[0].steering.is_on and (cursors := [at for core in self._cores if (at := core.cursor)]):
            is_done = sum(cursor.done for cursor in cursors) == len(self._cores)
            self._cores[0].note_unsteered(replace(cursors[0], first_step=number, taken=0, done=is_done))
        return batch

    def _take_turn(self) -> int:
        """Set the round robins to the latest turn that a sampler knows. Returns its number."""
        turn = self._latest_turn() if self._has_begun else None
        turn, self._has_begun = turn or self._opening_turn(), True
        for robin, own in zip(self._robins, json.loads(turn.state)[1], strict=True):
            lhotse.set_turn(robin, *own)
        for core in self._cores:
            core.turn = turn
        return turn.number

    def _latest_turn(self) -> Turn | None:
        return max((core.turn for core in self._cores if core.turn), default=None)

    def _opening_turn(self) -> Turn:
        """The one that was saved, if it holds for these samplers and their data."""
        # After a whole epoch, torchdata moves only those on that have run out.
        next_epoch = max((core.epoch for core in self._cores if not core.cursor), default=0)
        for core in self._cores:
            if core.cursor and core.epoch == next_epoch - 1:
                core.resume(None)
                core.set_epoch(next_epoch)
            core.find_place()  # One that does not draw again would take that place into the next epoch.
        turn, number = self._latest_turn(), sum(cursor.step for core in self._cores if (cursor := core.cursor))
        if turn is not None and self._holds(turn):
            return turn
        # Without one, the round robins' own may count: that of an older state, or of Lhotse's samplers among ours.
        if turn is not None or not (number or len(members_of(self._root)) > len(self._cores)):
            for robin in self._robins:
                lhotse.set_first_turn(robin, self._cores[0].epoch)
        return Turn(turn.number if turn else number, self._state())

    def _holds(self, turn: Turn) -> bool:
        """Not if the samplers are arranged in another way now, or one that had run out starts its epoch again."""
        sizes, turns = json.loads(turn.state)
        if sizes != self._sizes():
            return False
        lefts = zip(self._robins, (left for left, *_ in turns), strict=True)
        ended = (inner for robin, left in lefts for index, inner in enumerate(robin.samplers) if index not in left)
        return all(member.core.cursor for inner in ended for member in members_of(inner) if is_ours(member))

    def _sizes(self) -> list[int]:
        return [len(robin.samplers) for robin in self._robins]

    def _state(self) -> str:
        return json.dumps([self._sizes(), list(map(lhotse.turn_of, self._robins))])


def _next_to_draw(sampler: Any) -> list[SamplerCore]:
    """Those that make its next batch, or none at its end. A round robin drops those that have run out on the way."""
    if not is_fused(sampler):
        return [sampler.core] if sampler.core.has_batch() else []
    if _is_zip(sampler):
        parts = list(map(_next_to_draw, sampler.samplers))
        return [core for part in parts for core in part] if all(parts) else []
    while (inner := lhotse.next_in_turn(sampler)) is not None:
        if (cores := _next_to_draw(inner)) or sampler.stop_early:
            return cores
        lhotse.drop_from_turns(sampler)
    return []


def _divide_together(cores: Sequence[SamplerCore]) -> bool:
    """Each is to give the same share of its next batch: the most that all their plans allow, or one example.

    Returns whether that leaves a rest.
    """
    parts = next((core.settled_parts for core in cores if core.settled_parts), None)
    if parts is None:
        parts = _parts_to_fit(cores) if any(core.is_resized for core in cores) else 1
    for core in cores:
        core.divide_next_batch(parts)
    return parts > 1


def _parts_to_fit(cores: Sequence[SamplerCore]) -> int:
    shapes, possible, plans = zip(*(core.peek() for core in cores), strict=True)
    if all(core.steering.is_merged for core in cores):
        merged = list(map(_merged, zip(*shapes, strict=True)))
        plans, shapes = tuple(replace(plan, ceiling=Ceiling()) for plan in plans), (merged,) * len(plans)
    needed = max(
        math.ceil(shape.batch_size / plan.batch_size(shape.frames, shape.tokens))
        for plan, own in zip(plans, shapes, strict=True)
        for shape in own
    )
    return int(min(needed, *possible))


def _merged(shapes: Sequence[Signature]) -> Signature:
    sizes, frames, tokens = zip(*((each.batch_size, each.frames, each.tokens) for each in shapes), strict=True)
    return Signature(sum(sizes), max(frames), max(tokens))


def _tree(sampler: Any) -> list[Any]:
    """``sampler`` and all inside it, each once, and outer ones first."""
    inside = (each for inner in sampler.samplers for each in _tree(inner)) if is_fused(sampler) else ()
    return list({id(each): each for each in (sampler, *inside)}.values())


def _is_zip(sampler: object) -> bool:
    return lhotse.is_instance(sampler, "dataset.ZipSampler")


def _can_divide(sampler: Any) -> bool:
    """Whether all its samplers have sizes of their own, and none draws twice in a step."""
    zips = filter(_is_zip, _tree(sampler))
    draws_once = all(sum(len(members_of(inner)) for inner in each.samplers) == len(members_of(each)) for each in zips)
    return draws_once and all(member.core.has_own_sizes for member in members_of(sampler))


def _may_cut_short(cores: list[SamplerCore]) -> bool:
    """Whether one of them is known to end, and another may."""
    ending = [core.source for core in cores if not core.source.is_endless]
    return len(ending) > 1 and any(source.is_finite for source in ending)
