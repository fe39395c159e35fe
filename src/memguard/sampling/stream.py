"""One epoch of batches, each example exactly once however the plan changes."""

import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Generic, Protocol, TypeVar

import numpy as np

from memguard.batches.signature import Example, Signature
from memguard.planning.plan import Plan
from memguard.sampling import packer
from memguard.sampling.cursor import Cursor, pack_positions
from memguard.sampling.packer import group_edges

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


#: An item's position in the stream, the item, its frames and its tokens. A record would cost as much as the packing.
_Entry = tuple[int, T, int, int]
_CHECKSUM_ITEMS = 256
_FEW_STEPS = 32


class Measurer(Protocol[T_contra]):
    def measure(self, item: T_contra) -> tuple[int, int]:
        """Frames and tokens."""

    def name(self, item: T_contra) -> str: ...

    def fingerprint(self, item: T_contra) -> str:
        """What tells items of one length apart, and is the same at every reading."""


@dataclass(frozen=True)
class Settings:
    shuffle: bool
    drop_last: bool
    sync_buckets: bool
    buffer_size: int = 64_000
    world_size: int = 1
    rank: int = 0
    #: Set where ranks read different data, to make them go through short and long batches together all the same.
    shared_seed: int | None = None


@dataclass(frozen=True)
class BatchInfo:
    """One rank's batch of one step, in the sampler's units."""

    ids: Sequence[str]
    frames: Sequence[int]
    tokens: Sequence[int]
    shape: Signature
    bucket: int
    #: The position just after this step.
    cursor: Cursor
    #: It pads the epoch's last step with an example that an earlier rank has.
    is_repeat: bool = False
    #: The end may be within a few steps.
    is_ending: bool = False

    @property
    def examples(self) -> tuple[Example, ...]:
        return tuple(map(Example, self.frames, self.tokens, self.ids))


class StreamChangedError(Exception):
    """The data are not what a cursor was taken from."""


class Stream(Generic[T]):
    """Keeps a pool of examples, packs it into steps of one batch per rank, and gives them out in random order.

    When they run out, or the plan changes, the pool is refilled and packed again. An example leaves the pool only in a
    step, so none is lost or repeated. Every rank computes the same steps, and takes its own batch of each step.
    """

    def __init__(
        self, items: Iterable[T], measurer: Measurer[T], settings: Settings, plan: Plan, epoch: int, seed: int
    ) -> None:
        #: Examples that the plan says can never fit, and examples that ``drop_last`` dropped. The owner empties both.
        self.set_aside: list[tuple[T, Example]] = []
        self.dropped: list[T] = []
        self._source = enumerate(items)
        self._measurer = measurer
        self._settings = settings
        self._plan = plan
        self._pool: dict[int, _Entry[T]] = {}
        self._ahead: deque[_Entry[T]] = deque()
        self._steps: deque[list[list[_Entry[T]]]] = deque()
        self._is_last_packing = self._is_all_read = self._is_pool_small = False
        self._is_limited_by_memory = False
        self.cursor = Cursor(epoch, seed, settings.world_size, plan, -1, 0, 0, "", 0, "")

    @property
    def step(self) -> int:
        """The number of the next step to be given out."""
        return self.cursor.step

    def seek(self, cursor: Cursor) -> None:
        """Go to ``cursor`` on a new stream, reading but not measuring what was trained before it."""
        positions, plan = cursor.positions(cursor.waiting), self._plan
        for position, item in islice(self._source, cursor.read):
            if position in positions:
                self._pool[position] = (position, item, *self._measurer.measure(item))
        if len(self._pool) != len(positions) or self._checksum() != cursor.checksum:
            raise StreamChangedError
        self._plan, self.cursor = cursor.plan, cursor
        self._pack_pool()
        taken = (self._steps.popleft() for _ in range(min(cursor.taken, len(self._steps))))
        left = cursor.positions(cursor.left)
        is_same_packing = positions - left == {entry[0] for step in taken for batch in step for entry in batch}
        self._pool = {position: entry for position, entry in self._pool.items() if position in left}
        if not is_same_packing or cursor.world_size != self._settings.world_size:
            self._discard_steps()
        self.use(plan)

    def use(self, plan: Plan) -> None:
        """Follow ``plan`` from the next step on."""
        if plan == self._plan:
            return
        old, self._plan = self._plan, plan
        # A run whose batches all fit stays the same run, in the same order, whatever the guard learns.
        is_same_packing = not self._is_limited_by_memory and old.ceiling == plan.ceiling
        if not (is_same_packing and all(self._obeys(batch) for step in self._steps for batch in step)):
            self._discard_steps()

    def draw(self) -> tuple[list[T], BatchInfo] | None:
        """This rank's next batch, or None at the end of the epoch."""
        size = self._settings.buffer_size
        while not self._steps and not self._is_last_packing:
            self._refill_pool(size)
            self._pack_pool()
            size = 2 * max(size, len(self._pool)) if self._pool else size  # A step of many ranks can outgrow it.
        if not self._steps:
            self.dropped += [item for _, item, _, _ in self._pool.values()]
            self._pool.clear()
            return None
        step = self._take()
        # Reading as much as is given out spreads the cost evenly, and keeps the number of examples held level.
        self._read_ahead(min(len(self._ahead) + sum(map(len, step)), self._settings.buffer_size))
        batch = step[self._settings.rank]
        _, items, frames, tokens = zip(*batch, strict=True)
        is_repeat = self.cursor.done and any(batch[0] is other[0] for other in step[: self._settings.rank])
        shape = Signature(len(batch), max(frames), max(tokens))
        ids, bucket = tuple(map(self._measurer.name, items)), bisect_left(self._plan.edges, shape.frames)
        is_ending = self._is_all_read or self._is_pool_small
        return list(items), BatchInfo(ids, frames, tokens, shape, bucket, self.cursor, is_repeat, is_ending)

    def _take(self) -> list[list[_Entry[T]]]:
        step = self._steps.popleft()
        positions = [entry[0] for entry in chain.from_iterable(step)]
        for position in positions:
            self._pool.pop(position, None)
        self.cursor = self.cursor.after_step(positions, done=self._is_last_packing and not self._steps)
        return step

    def _discard_steps(self) -> None:
        self._steps.clear()
        self._is_last_packing = self.cursor.done

    def _read_ahead(self, count: int) -> None:
        items, measure = islice(self._source, max(count - len(self._ahead), 0)), self._measurer.measure
        self._ahead.extend([(position, item, *measure(item)) for position, item in items])
        self._is_all_read |= len(self._ahead) < count

    def _refill_pool(self, size: int) -> None:
        cursor = self.cursor
        wanted = max(size - len(self._pool), 0)
        self._read_ahead(wanted + 1)
        if cursor.read == 0 and self._settings.shuffle and len(self._ahead) > wanted:
            # Pools then begin at other positions of the stream in every epoch.
            wanted -= int(np.random.default_rng([cursor.seed, cursor.epoch]).integers(wanted // 2 + 1))
        entries = [self._ahead.popleft() for _ in range(min(wanted, len(self._ahead)))]
        self._pool.update({entry[0]: entry for entry in entries})
        for position, item, frames, tokens in list(self._pool.values()) if self._plan.sets_aside else ():
            if self._plan.is_unfit(frames, tokens):
                self.set_aside.append((item, Example(frames, tokens, self._measurer.name(item))))
                del self._pool[position]
        read = cursor.read + len(entries)
        waiting = pack_positions(list(self._pool), read)
        self.cursor = replace(
            cursor,
            world_size=self._settings.world_size,
            plan=self._plan,
            cuts=cursor.cuts + 1,
            first_step=self.step,
            read=read,
            waiting=waiting,
            checksum=self._checksum(),
            taken=0,
            left=waiting,
        )

    def _pack_pool(self) -> None:
        """Pack the pool into steps. This depends on nothing but the pool and the cursor."""
        cursor, settings, ranks = self.cursor, self._settings, self.cursor.world_size
        self._read_ahead(1)
        self._is_last_packing = not self._ahead
        entries = list(self._pool.values())
        frames, tokens = _lengths(entries)
        rng = np.random.default_rng([cursor.seed, cursor.epoch, cursor.cuts + 1])
        order = self._sort_pool(np.array(frames), np.array(tokens), rng)
        # One end of the sorted pool is left for the next packing, so it must not always be the same end.
        is_reversed = (cursor.cuts + cursor.epoch * settings.shuffle) % 2 == 1
        batches, shapes = packer.pack((order[::-1] if is_reversed else order).tolist(), frames, tokens, cursor.plan)
        self._is_limited_by_memory = any(
            cursor.plan.batch_size(*s) < cursor.plan.allowed_size(s[0]) for s in set(shapes)
        )

        is_tail_full = bool(batches) and len(batches[-1]) >= cursor.plan.batch_size(*shapes[-1])
        whole = (len(batches) - (not is_tail_full)) // ranks * ranks if batches else 0
        batches, tail = batches[:whole], batches[whole:]
        if not settings.sync_buckets:
            batches = [batches[i] for i in rng.permutation(whole)]
        steps = [batches[start : start + ranks] for start in range(0, whole, ranks)]
        steps = self._order_steps(steps[::-1] if is_reversed else steps, rng)
        is_only_step = not steps and not cursor.first_step  # Dropping it would leave every epoch empty.
        if tail and self._is_last_packing and (is_only_step or not settings.drop_last):
            steps += packer.split_among_ranks(
                tail, ranks, lambda batch: _fits([entries[i] for i in batch], cursor.plan)
            )
        self._steps = deque([[entries[i] for i in batch] for batch in step] for step in steps)
        self._is_pool_small = len(steps) < _FEW_STEPS

    def _sort_pool(self, frames: packer.Ints, tokens: packer.Ints, rng: np.random.Generator) -> packer.Ints:
        is_whole = self._is_last_packing and self.cursor.read <= self._settings.buffer_size
        noise = self._settings.shuffle * (packer.NOISE_IN_WHOLE if is_whole else packer.NOISE_IN_PART)
        return packer.line_up(frames, tokens, group_edges(frames, tokens, self.cursor.plan), rng, noise)

    def _order_steps(self, steps: list[list[packer.Batch]], rng: np.random.Generator) -> list[list[packer.Batch]]:
        if not self._settings.shuffle:
            return sorted(steps, key=lambda step: min(map(min, step)))
        if self._settings.shared_seed is None:
            places = rng.random(len(steps))
        else:  # One long sequence, entered at this step, so that ranks agree even if they pack at different times.
            sequence = np.random.PCG64([self._settings.shared_seed, self.cursor.epoch]).advance(self.cursor.first_step)
            places = np.random.Generator(sequence).random(len(steps))
        return [steps.pop(int(place * len(steps))) for place in places]

    def _obeys(self, batch: list[_Entry[T]]) -> bool:
        return _fits(batch, self._plan) and not self._plan.is_unfit(*map(max, _lengths(batch)))

    def _checksum(self) -> int:
        entries = list(self._pool.values())
        fingerprints = [
            self._measurer.fingerprint(item) for _, item, _, _ in entries[:: len(entries) // _CHECKSUM_ITEMS + 1]
        ]
        return zlib.crc32(np.array(_lengths(entries), dtype="<i8").tobytes(), zlib.crc32(ascii(fingerprints).encode()))


def _fits(batch: list[_Entry[T]], plan: Plan) -> bool:
    return len(batch) <= plan.batch_size(*map(max, _lengths(batch)))


def _lengths(entries: list[_Entry[T]]) -> tuple[list[int], list[int]]:
    return [entry[2] for entry in entries], [entry[3] for entry in entries]
