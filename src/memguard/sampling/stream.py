"""One epoch of batches, each example exactly once however the plan changes.

1. An example leaves the pool only in a step, so none is lost or repeated.
2. A packing depends on nothing but the pool and the cursor, so a resumed run and every rank compute the same steps.
3. Stored cursors must go on giving the same batches, so the random numbers are drawn as they always were.
"""

import zlib
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from memguard.batches.signature import Example, Signature
from memguard.planning.cursor import BatchInfo, Cursor, pack_positions
from memguard.planning.plan import Plan
from memguard.sampling import packer
from memguard.sampling.packer import Batch, Flags, Packer, choose_groups
from memguard.sampling.reader import NO_ROWS, Ints, RowReader, Rows, StreamChangedError, compact

#: A batch for each rank.
_Step = list[Batch]

_CHECKSUM_ITEMS = 256
_FEW_STEPS = 32
#: A rare group's batch goes out partly filled once its examples have waited this many pools.
_MAX_WAIT_POOLS = 8


@dataclass(frozen=True)
class Settings:
    """How a stream orders its examples, and for which rank."""

    shuffle: bool
    drop_last: bool
    sync_buckets: bool
    buffer_size: int = 64_000
    world_size: int = 1
    rank: int = 0
    #: Set where ranks read different data, to make them go through short and long batches together all the same.
    shared_seed: int | None = None
    #: The pool starts at this size and grows by what it gives out, so that the first step does not wait for all of it.
    first_buffer_size: int | None = None
    #: False for batches of examples as they come, whatever their lengths.
    sorts: bool = True


class Stream:
    """Keeps a pool of examples, packs it into steps of one batch per rank, and gives them out in random order.

    When they run out, or the plan changes, the pool is refilled and packed again. Each rank takes its own batch of
    each step.
    """

    def __init__(self, reader: RowReader, settings: Settings, plan: Plan, epoch: int, seed: int) -> None:
        #: Examples that the plan says can never fit, and examples that ``drop_last`` dropped. The owner empties both.
        self.set_aside: list[tuple[Any, Example]] = []
        self.dropped: list[Any] = []
        self._reader, self._settings, self._plan = reader, settings, plan
        #: The pool as it was last packed: in the stream's order, and the indices that sort it.
        self._pool, self._order = NO_ROWS, NO_ROWS.positions
        self._is_waiting = np.ones(0, dtype=bool)
        self._ahead: list[Rows] = []
        self._ahead_count = 0
        self._packer: Packer | None = None
        self._steps: deque[_Step] = deque()
        self._packed_steps = 0
        self.has_ended = self._is_last_packing = self._is_all_read = self._is_pool_small = False
        self.cursor = Cursor(epoch, seed, settings.world_size, plan, -1, 0, 0, "", 0, "")

    @property
    def step(self) -> int:
        """The number of the next step to be given out."""
        return self.cursor.step

    def seek(self, cursor: Cursor) -> "Stream":
        """Go to ``cursor`` on a new stream."""
        positions, plan = cursor.positions(cursor.waiting), self._plan
        self._set_pool(self._reader.seek(cursor, positions))
        if len(self._pool) != len(positions) or self._checksum() != cursor.checksum:
            raise StreamChangedError
        self._plan, self.cursor = cursor.plan, cursor
        self._pack_pool()
        is_left = np.isin(positions, cursor.positions(cursor.left))
        self._pass_over_taken(is_left)
        is_same_packing, self._is_waiting = np.array_equal(is_left, self._is_waiting), is_left
        if not is_same_packing or cursor.world_size != self._settings.world_size:
            self._discard_steps()
        self.use(plan)
        return self

    def use(self, plan: Plan) -> None:
        """Follow ``plan`` from the next step on."""
        if plan == self._plan:
            return
        old, self._plan = self._plan, plan
        # A run whose batches all fit stays the same run, in the same order, whatever the guard learns.
        is_same_packing = old.ceiling == plan.ceiling and not (self._packer and self._packer.was_limited_by_memory)
        if not (is_same_packing and all(self._obeys(batch) for step in self._steps for batch in step)):
            self._discard_steps()

    def draw(self) -> tuple[list[Any], BatchInfo] | None:
        """This rank's next batch, or None at the end of the epoch."""
        if not self._steps and not self.make_steps():
            self.dropped += self._pool.items[self._is_waiting].tolist()
            self._is_waiting[:], self.has_ended = False, True
            return None
        step, settings, pool = self._steps.popleft(), self._settings, self._pool
        positions = self._remove(step)
        self.cursor = cursor = self.cursor.after_step(positions, done=self._is_last_packing and not self._steps)
        wanted = settings.buffer_size
        if self._reader.is_slow:
            # Reading as much as is given out spreads the cost evenly, and keeps the number of examples held level.
            left_pool = cursor.read - len(pool)
            is_growing = (settings.first_buffer_size or wanted) + left_pool < wanted
            wanted = min(self._ahead_count + len(positions) * (1 + is_growing), wanted)
        if wanted > self._ahead_count and not self._is_all_read:
            self._read_ahead(wanted)
        start, end, frames, tokens = batch = step[settings.rank]
        rows = self._order[start:end]
        items = pool.items[rows].tolist()
        return items, BatchInfo(
            ids=tuple(map(self._reader.measurer.name, items)),
            frames=tuple(pool.frames[rows].tolist()),
            tokens=tuple(pool.tokens[rows].tolist()),
            shape=Signature(end - start, frames, tokens),
            bucket=bisect_left(self._plan.edges, frames),
            cursor=cursor,
            is_repeat=cursor.done and batch in step[: settings.rank],
            is_ending=self._is_all_read or self._is_pool_small,
        )

    def peek(self) -> tuple[list[Signature], int]:
        """Each rank's batch of the next step, and into how many parts all of them can be divided."""
        self.make_steps()
        assert self._packer is not None
        shapes = [Signature(end - start, frames, tokens) for start, end, frames, tokens in self._steps[0]]
        return shapes, min(map(self._packer.most_parts, self._steps[0]))

    def divide_next_step(self, parts: int) -> None:
        """Make the first of so many parts a step of its own, before the rest."""
        assert self._packer is not None
        first, rest = zip(*(self._packer.first_part(batch, parts) for batch in self._steps.popleft()), strict=True)
        self._steps.extendleft([list(rest), list(first)])

    def count_steps(self) -> int:
        """The steps of the whole epoch under the present plan. It uses the stream up."""
        while self.make_steps():
            self.cursor = replace(self.cursor, taken=self.cursor.taken + len(self._steps))
            while self._steps:
                self._remove(self._steps.popleft())
        return self.step

    def make_steps(self) -> bool:
        """Returns whether the epoch has another."""
        size = self._settings.buffer_size
        if not self._steps and self._settings.first_buffer_size:
            size = min(size, self._settings.first_buffer_size + self.cursor.read - int(self._is_waiting.sum()))
        while not self._steps and not self._is_last_packing:
            self._refill_pool(size)
            self._pack_pool()
            size = 2 * max(size, len(self._pool)) if self._pool else size  # A step of many ranks can outgrow it.
        return bool(self._steps)

    def _remove(self, step: _Step) -> Ints:
        """Returns the positions of its examples."""
        starts, ends = [batch[0] for batch in step], [batch[1] for batch in step]
        spans = [(starts[0], ends[-1])] if starts[1:] == ends[:-1] else zip(starts, ends, strict=True)
        indices = np.concatenate([self._order[start:end] for start, end in spans])
        self._is_waiting[indices] = False
        return self._pool.positions.take(indices)

    def _pass_over_taken(self, is_left: Flags) -> None:
        """Remove the first steps as far as their examples are gone. The last of them may have been divided."""
        assert self._packer is not None
        gone = np.concatenate([[0], np.cumsum(~is_left[self._order])]).tolist()
        while self._steps:
            spans = [(start, start + gone[end] - gone[start], end) for start, end, _, _ in self._steps[0]]
            if not all(middle > start for start, middle, _ in spans):
                return
            self._steps.popleft()
            self._remove([(start, middle, 0, 0) for start, middle, _ in spans])
            if all(middle < end for _, middle, end in spans):
                self._steps.appendleft([self._packer.batch(middle, end) for _, middle, end in spans])

    def _discard_steps(self) -> None:
        self._steps.clear()
        self._is_last_packing = self.cursor.done

    def _read_ahead(self, count: int) -> None:
        if count > self._ahead_count:
            self._ahead.append(rows := self._reader.read(count - self._ahead_count))
            self._ahead_count += len(rows)
            self._is_all_read |= self._ahead_count < count

    def _set_pool(self, pool: Rows) -> None:
        self._pool, self._is_waiting = pool, np.ones(len(pool), dtype=bool)

    def _refill_pool(self, size: int) -> None:
        cursor, left = self.cursor, self._pool[self._is_waiting]
        wanted = max(size - len(left), 0)
        self._read_ahead(wanted + 1)
        if cursor.read == 0 and self._settings.shuffle and self._ahead_count > wanted:
            # Pools then begin at other positions of the stream in every epoch.
            wanted -= int(np.random.default_rng([cursor.seed, cursor.epoch]).integers(wanted // 2 + 1))
        rows, wanted = Rows.join([left, *self._ahead]), min(wanted, self._ahead_count)
        # A copy, since a slice would keep the whole pool's examples alive.
        self._ahead, self._ahead_count = [rows[np.arange(len(left) + wanted, len(rows))]], self._ahead_count - wanted
        self._set_pool(self._without_unfit(rows[: len(left) + wanted]))
        read = cursor.read + wanted
        waiting = pack_positions(self._pool.positions, read)
        self.cursor = replace(
            cursor,
            world_size=self._settings.world_size,
            plan=self._plan,
            num_packings=cursor.num_packings + 1,
            first_step=self.step,
            added_steps=cursor.added_steps + max(cursor.taken - self._packed_steps, 0),
            read=read,
            waiting=waiting,
            checksum=self._checksum(),
            taken=0,
            left=waiting,
            landmarks=tuple(self._reader.landmarks[: read.bit_length()]),
            bookmark=self._reader.bookmark_before(int(self._pool.positions.min(initial=read))),
        )

    def _without_unfit(self, rows: Rows) -> Rows:
        if self._plan.pairs_unfit or not (is_unfit := _unfit_flags(rows, self._plan)).any():
            return rows
        for index in np.flatnonzero(is_unfit).tolist():
            item, frames, tokens = rows.items.item(index), rows.frames.item(index), rows.tokens.item(index)
            self.set_aside.append((item, Example(frames, tokens, self._reader.measurer.name(item))))
        return rows[~is_unfit]

    def _pack_pool(self) -> None:
        """Pack the pool into steps."""
        cursor, settings, ranks = self.cursor, self._settings, self.cursor.world_size
        self._read_ahead(1)
        self._is_last_packing = not self._ahead_count
        rng = np.random.default_rng([cursor.seed, cursor.epoch, cursor.num_packings + 1])
        # One end of the sorted pool is left for the next packing, so it must not always be the same end.
        is_reversed = settings.sorts and (cursor.num_packings + cursor.epoch * settings.shuffle) % 2 == 1
        self._order = self._sort_pool(rng)[:: -1 if is_reversed else 1]
        batches, partial = self._pack_groups()

        whole = len(batches) // ranks * ranks
        batches, tail = batches[:whole], batches[whole:] + partial
        if not settings.sync_buckets and settings.sorts:
            batches = [batches[i] for i in rng.permutation(whole)]
        steps = [batches[start : start + ranks] for start in range(0, whole, ranks)]
        steps = self._order_steps(steps[::-1] if is_reversed else steps, rng)
        is_only_step = not steps and not cursor.first_step  # Dropping it would leave every epoch empty.
        if tail and self._is_last_packing and (is_only_step or not settings.drop_last):
            assert self._packer is not None
            steps += self._packer.split_among_ranks(tail, ranks)
        self._steps, self._packed_steps = deque(steps), len(steps)
        self._is_pool_small = len(steps) < _FEW_STEPS

    def _pack_groups(self) -> tuple[list[Batch], list[Batch]]:
        """The batches that are ready, and those that wait to be filled: at most one of each group."""
        pool, order, plan, limiter = self._pool, self._order, self.cursor.plan, self._reader.limiter
        bounds, takes = [0, *(np.flatnonzero(np.diff(pool.groups[order])) + 1).tolist(), len(pool)], None
        if (anchors := _anchor_flags(pool, plan)) is not None:
            for start, end in pairwise(bounds):
                order[start:end] = order[start:end][packer.spread(anchors[order[start:end]])]
            anchors = anchors[order]
        if limiter is not None:
            items = pool.items[order]

            def takes(start: int, end: int) -> int:
                return limiter.takes(items[start:end])

        self._packer = Packer(compact(pool.frames)[order], compact(pool.tokens)[order], plan, takes, anchors)
        overdue = self.cursor.read - _MAX_WAIT_POOLS * max(self._settings.buffer_size, len(pool))
        ready, partial = [], []
        for start, end in pairwise(bounds if len(pool) else ()):
            ready += self._packer.pack(start, end)
            first, _, frames, tokens = ready[-1]
            is_ready = end - first >= plan.batch_size(frames, tokens)
            if limiter is not None and not is_ready:
                is_overdue = pool.positions[order[first:end]].min() < overdue
                is_ready = is_overdue or limiter.takes([*items[first:end], items[end - 1]]) <= end - first
            if not is_ready:
                partial.append(ready.pop())
        if anchors is not None and not self._is_last_packing:  # Later pools may bring one for those that have none.
            ready = [
                b for b in ready if anchors[b[0] : b[1]].any() or pool.positions[order[b[0] : b[1]]].min() < overdue
            ]
        return ready, partial

    def _sort_pool(self, rng: np.random.Generator) -> Ints:
        pool, settings = self._pool, self._settings
        if settings.sorts:
            is_whole = self._is_last_packing and self.cursor.read <= settings.buffer_size
            noise = settings.shuffle * (packer.NOISE_IN_WHOLE if is_whole else packer.NOISE_IN_PART)
            groups = choose_groups(pool.frames, pool.tokens, self.cursor.plan)
            order = packer.line_up(pool.frames, pool.tokens, groups, rng, noise)
        else:
            order = rng.permutation(len(pool)) if settings.shuffle else np.arange(len(pool))
        return order[np.argsort(pool.groups[order], kind="stable")] if pool.groups.any() else order

    def _order_steps(self, steps: list[_Step], rng: np.random.Generator) -> list[_Step]:
        if not self._settings.shuffle:
            order = self._order.tolist()
            return sorted(steps, key=lambda step: min(min(order[start:end]) for start, end, _, _ in step))
        if self._settings.shared_seed is None:
            places = rng.random(len(steps))
        else:  # One long sequence, entered at this step, so that ranks agree even if they pack at different times.
            start = self.cursor.first_step - self.cursor.added_steps
            sequence = np.random.PCG64([self._settings.shared_seed, self.cursor.epoch]).advance(start)
            places = np.random.Generator(sequence).random(len(steps))
        return [steps.pop(int(place * len(steps))) for place in places]

    def _obeys(self, batch: Batch) -> bool:
        start, end, frames, tokens = batch
        return end - start <= self._plan.batch_size(frames, tokens) and not self._plan.is_unfit(frames, tokens)

    def _checksum(self) -> int:
        pool = self._pool
        items = pool.items[:: len(pool) // _CHECKSUM_ITEMS + 1].tolist()
        fingerprints = ascii(list(map(self._reader.measurer.fingerprint, items)))
        checksum = zlib.crc32(fingerprints.encode())
        for lengths in (pool.frames, pool.tokens):
            checksum = zlib.crc32(np.ascontiguousarray(lengths, dtype="<i8").data, checksum)
        return checksum


def _unfit_flags(rows: Rows, plan: Plan) -> Flags:
    if not plan.knows_unfit:
        return np.zeros(len(rows), dtype=bool)
    flags: Flags = (rows.frames > plan.measured[0]) | (rows.tokens > plan.measured[1])
    flags[flags] = list(map(plan.is_unfit, rows.frames[flags].tolist(), rows.tokens[flags].tolist()))
    return flags


def _anchor_flags(rows: Rows, plan: Plan) -> Flags | None:
    """The examples of which a batch needs one, or None if any will do.

    NeMo's speech LMs raise on conversations of which none has audio, and an unfit example may be left out of its batch.
    """
    flags = ~_unfit_flags(rows, plan)
    if rows.items.dtype == object and any(hasattr(cls, "has_audio_turns") for cls in set(map(type, rows.items))):
        has_audio = np.array([getattr(item, "has_audio_turns", True) for item in rows.items])
        flags &= has_audio | ~has_audio.any()
    return flags if flags.any() and not flags.all() else None
