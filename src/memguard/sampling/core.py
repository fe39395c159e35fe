"""What both samplers are inside, and the handle by which a guard steers one.

1. A sampler knows only how far it has drawn. What has been trained is known to the guard's ``DataPosition``, which
   tells the sampler where a pass begins.
2. A new plan takes effect at a numbered step, so that ranks which have prefetched unequally still pack alike.
3. A pass that the user's code makes beside the training loop's gets a copy of the core, and disturbs nothing.
"""

import copy
import os
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from memguard.batches.signature import Example, Signature
from memguard.errors import MemGuardError
from memguard.log import say
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import BatchInfo, Bookmark, Cursor, Turn
from memguard.planning.plan import Ceiling, Plan
from memguard.records import SAMPLER_STATE_VERSION, check_version, stored
from memguard.sampling.reader import Source, StreamChangedError
from memguard.sampling.stream import Settings, Stream
from memguard.units import optional_whole_number

_OPENING_SIZE = 16
#: Counting an epoch's steps reads its manifests.
_MOST_COUNTED = 3_000_000
_INDICES_A_RANK = 1000
_LEAST_BUFFER, _MOST_BUFFER, _BUFFER_SECONDS = 20_000, 64_000, 70 * 3600


@dataclass
class SamplerConfig:
    """A sampler's arguments, in the packer's units."""

    #: The sampler's class and its ceiling's argument, for messages.
    name: str
    ceiling_name: str
    settings: Settings
    ceiling: Ceiling
    frozen: Plan | None
    buffer_size: int | None
    world_size: int | None
    rank: int | None
    gives_indices: bool = False
    #: What an export has to know of the user's constraint, by the names of its fields.
    constraint_fields: dict[str, Any] = field(default_factory=dict)
    #: It stands in for a sampler that had loaded a place in the data, which it cannot go on from.
    drops_loaded_state: bool = False

    def __post_init__(self) -> None:
        self.world_size = optional_whole_number("world_size", self.world_size, least=1)
        self.rank = optional_whole_number("rank", self.rank, least=0)


class Orders(NamedTuple):
    """What a guard last told a sampler that runs inside a dataset. A higher ``serial`` is newer."""

    serial: int
    plan: Plan
    epoch: int
    #: Where each worker's next pass goes on from. A worker without one starts the epoch.
    starts: dict[int, Cursor]


@dataclass
class Steering:
    """All that a guard sets on a sampler. It is plain data, and is copied into DataLoader workers with the sampler."""

    is_on: bool = False
    keeps_sizes: bool = False
    #: False while it is not the training loop that draws.
    is_fetching: bool = True
    #: It packs the user's batches, so that it runs out as on an endless GPU, and gives each in parts that fit.
    divides: bool = False
    #: Its batches become one with others', so its plan is for the whole of that.
    is_merged: bool = False
    #: How many draws are kept in case they were only prefetched, for a stream that outlives its DataLoader's iterator.
    #: Reading it again up to the last trained batch would do, but an endless one would take longer each time.
    lookback: int = 0
    orders: Orders | None = None
    #: Where workers find newer orders. A path, unlike shared memory, means the same after fork, spawn or dill.
    orders_file: Path | None = None

    def receive_orders(self) -> bool:
        """Returns whether there were newer ones. Where they cannot be read, the last still hold."""
        if self.orders_file is None or self.orders is None or get_worker_info() is None:
            return False
        with suppress(OSError):
            if (found := pickle.loads(self.orders_file.read_bytes())).serial > self.orders.serial:
                self.orders = found
                return True
        return False


@dataclass
class UnsteeredPass:
    """How many of its epoch's steps a pass has drawn, where no guard steers it. A guard counts those trained."""

    #: The pass that drew a batch last in this process, until a training step has claimed that.
    latest: ClassVar["UnsteeredPass | None"] = None

    name: str
    cursor: Cursor
    trained: int


class _Draw(NamedTuple):
    """One batch as the sampler drew it, with its metadata."""

    items: list[Any]
    info: BatchInfo
    #: What was set aside on the way to this draw.
    set_aside: list[Example]
    #: It is the first of so many parts of what was left of a batch.
    parts: int


class SamplerCore:
    """The state that both samplers share: the epoch, the rank, the plan, and the stream. It draws each batch."""

    def __init__(self, source: Source, config: SamplerConfig) -> None:
        self.source, self.config, self.steering, self.epoch = source, config, Steering(), 0
        #: Whether the user's loop calls ``set_epoch``. If not, each of its passes is epoch 0.
        self.is_epoch_given = False
        #: The user has loaded a place, and no pass has begun there yet.
        self.has_loaded_place = False
        #: What the guard has not received yet: the metadata of batches, and the examples that were set aside.
        self.draws: deque[BatchInfo] = deque()
        self.set_aside: list[Example] = []
        #: Set by a guard: from the state after the last draw, that after the last batch that the weights hold.
        self.trained_state: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        #: With no guard to steer it: the place after the last batch that the loop got, and after each request since.
        self.prefetched: deque[Cursor | None] = deque(maxlen=0)
        #: Where it is combined with others, after their last step.
        self.turn: Turn | None = None
        #: The newest plan, the one that the next batch obeys, and those that wait for their step.
        self._plan: Plan | None = None
        self._plan_in_force: Plan | None = None
        self._scheduled: deque[tuple[int, Plan]] = deque()
        #: The open pass, and the place that it, or else the next, has to find before its first draw.
        self._stream: Stream | None = None
        self._resume_at: Cursor | None = None
        self._recent: deque[_Draw] = deque(maxlen=0)
        self._again: deque[_Draw] = deque()
        self._next_parts = 1
        self._unsteered: UnsteeredPass | None = None
        self._step_counts: dict[tuple[int, int], int] = {}
        if config.world_size is not None and config.rank is not None:
            self.placement()

    # The data and the ranks.

    @cached_property
    def buckets(self) -> Buckets:
        return self.source.estimate_buckets()

    @property
    def buffer_size(self) -> int:
        """Short cuts make few, large batches, so it takes more of them to have several token groups a bucket."""
        if self.config.buffer_size:
            return self.config.buffer_size
        if self.config.gives_indices:  # What is left over of a pool is packed again.
            return max(_MOST_BUFFER, _INDICES_A_RANK * self.placement()[0])
        if not self.buckets.frames_per_second:
            return _MOST_BUFFER
        fitting = _BUFFER_SECONDS * self.buckets.frames_per_second // self.buckets.mean_frames
        return min(max(fitting, _LEAST_BUFFER), _MOST_BUFFER)

    def placement(self) -> tuple[int, int]:
        """World size and rank. They are read late, since a script builds its sampler before Lightning starts ranks."""
        found = 1, 0
        if dist.is_available() and dist.is_initialized():
            found = dist.get_world_size(), dist.get_rank()
        elif "WORLD_SIZE" in os.environ and "RANK" in os.environ:
            found = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        world_size = self.config.world_size or found[0]
        rank = self.config.rank if self.config.rank is not None else found[1] if world_size > 1 else 0
        if rank >= world_size:
            raise ValueError(f"{self.config.name} has rank={rank}, which must be below world_size={world_size}.")
        return world_size, rank

    @property
    def reads_its_own(self) -> bool:
        """Whether other processes run copies of this sampler that must not see the same order."""
        return get_worker_info() is not None or (self.placement()[0] == 1 and has_peers())

    # The plan.

    @property
    def plan(self) -> Plan:
        """The newest plan, whether or not it has taken effect."""
        if self._plan is None:
            self._plan = self._opening_plan()
        return self._plan

    @property
    def has_own_sizes(self) -> bool:
        return self.config.frozen is not None or self.config.ceiling.limits_batches

    @property
    def knows_sizes(self) -> bool:
        return self.steering.is_on or self._plan is not None or self.has_own_sizes

    @property
    def is_resized(self) -> bool:
        """Whether a guard may change its batch sizes."""
        return self.config.frozen is None and not self.steering.keeps_sizes

    @property
    def next_step(self) -> int:
        """The first step that a new plan can change. Drawing the end settles that too, by dropping what is left."""
        return self._stream.step + self._stream.has_ended if self._stream else 0

    def allowed_size(self, frames: int) -> int:
        """About the batch size at that length if memory were no concern."""
        return self.buckets.within_constraint(self.plan.allowed_size(frames), frames)

    def schedule(self, plan: Plan, step: int = 0) -> None:
        """Follow ``plan`` from ``step`` of this epoch on, and in later epochs."""
        self._plan = plan
        if self._stream is not None:
            self._scheduled.append((step, plan))

    def steer(self, *, keeps_sizes: bool = False) -> None:
        """Come under a guard, from the opening plan unless a state was loaded."""
        if keeps_sizes and not self.has_own_sizes:
            raise MemGuardError(
                f"keep_batches=True trains each batch as it comes, so {self.config.name} needs a size for them. Give "
                f'it {self.config.ceiling_name}=, or adopt a sampler with adopt_sampler="shrink".'
            )
        self.steering = Steering(is_on=True, keeps_sizes=keeps_sizes)
        self.resume(self._resume_at)
        if self._resume_at is None or keeps_sizes:
            self._plan = None

    def release(self) -> None:
        """Go on alone, with the last plan."""
        self.steering, self.trained_state = Steering(), None
        self.draws, self._recent, self._again = deque(), deque(maxlen=0), deque()

    def _opening_plan(self) -> Plan:
        config = self.config
        if config.frozen is not None:
            return replace(config.frozen, ceiling=config.frozen.ceiling.within(config.ceiling))
        plan = Plan.opening(self.buckets.edges, config.ceiling)
        if self.steering.is_on and self.is_resized and not config.ceiling.sets_batches:
            # About one of the longest examples, or the like in short ones.
            reach_frames = (self.buckets.usual[-1][0],) * len(self.buckets)
            return replace(plan, reach_frames=reach_frames, reach_size=_OPENING_SIZE)
        if config.ceiling.limits_batches:
            return plan
        raise MemGuardError(
            f"{config.name} does not know how large a batch may be. Give it {config.ceiling_name}= or plan=, or make "
            "it the sampler of the only training DataLoader of a Trainer with a MemGuard callback, or of one that goes "
            "through Guard.batches (on a CPU, with memory_limit=)."
        )

    # The length of an epoch.

    @property
    def can_count_steps(self) -> bool:
        source = self.source
        if not source.has_fixed_seed or source.is_in_memory:
            return source.has_fixed_seed
        is_repeatable = not self.reads_its_own and not source.is_random
        return is_repeatable and source.size is not None and source.size <= _MOST_COUNTED

    def count_steps(self, epoch: int) -> int:
        """Under the present plan, by packing the whole epoch."""
        key = epoch, self.placement()[0]
        if key not in self._step_counts or not self.steering.keeps_sizes:
            side = self._side_copy(self.plan, epoch)
            side.resume(self.cursor if epoch == self.epoch else None)  # It may have begun under other sizes.
            side.start()
            self._step_counts[key] = side._current_stream().count_steps()
        return self._step_counts[key]

    def count_own_steps(self) -> int:
        """Of the first epoch, if memory were no concern."""
        return self._side_copy(None, 0).count_steps(0)

    # A pass.

    @property
    def cursor(self) -> Cursor | None:
        """The place just after the last draw."""
        cursor = self._resume_at or (self._stream.cursor if self._stream else None)
        if cursor is None or cursor.epoch != self.epoch or cursor.num_packings < 0:
            return None
        return replace(cursor, turn=self.turn) if self.turn else cursor

    @property
    def given_cursor(self) -> Cursor | None:
        """The same, but for the draws that a DataLoader's workers have only prefetched."""
        return self.prefetched[0] if self.prefetched and self.cursor else self.cursor

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and self._stream is None:
            self._resume_at = None
        self.epoch = epoch

    def resume(self, cursor: Cursor | None) -> None:
        """End the open pass, and make the next go on from ``cursor``."""
        self._resume_at, self._stream, self._step_counts = cursor, None, {}
        self.epoch, self.prefetched = cursor.epoch if cursor else self.epoch, deque(maxlen=0)
        self.turn = cursor.turn if cursor else None

    def side_pass(self) -> Iterator[list[Any]] | None:
        """The epoch on a stream of its own, if a pass that began now would disturb the training loop's."""
        return None if self.steering.is_fetching else iter(self._side_copy(self.plan, self.epoch).next_batch, None)

    def start(self) -> None:
        """Begin a pass. It reads nothing yet, since a DataLoader may call this twice before it draws."""
        self.steering.receive_orders()
        self.has_loaded_place = False
        orders, worker = self.steering.orders, get_worker_info()
        if orders is not None and worker is not None:
            self._plan, self.epoch = orders.plan, max(self.epoch, orders.epoch)
        start = orders.starts.get(worker.id if worker else 0) if orders else None
        self._scheduled.clear()
        self.draws.clear()
        self.prefetched = deque(maxlen=0)
        recent = [draw.info.cursor for draw in self._recent]
        if self._stream is not None and start is not None and start in recent:
            self._again = deque(list(self._recent)[recent.index(start) + 1 :])
            self.schedule(self.plan)
        else:
            self._recent, self._again = deque(maxlen=self.steering.lookback), deque()
            self._resume_at = start = self._resume_at or start
            self._stream, self._unsteered = self._open(start), None
        self.turn = start.turn if start else None

    def find_place(self) -> None:
        """Read up to the place where this pass goes on, without waiting for the first draw."""
        if self._stream is None or self._resume_at is not None:
            self._current_stream()

    def has_batch(self) -> bool:
        """Whether the pass has another batch. If not, this ends it as a draw would."""
        return self._current_stream().make_steps() or bool(self._again) or self.next_batch() is not None

    def next_batch(self) -> list[Any] | None:
        """This rank's next examples, or None at the end of the pass."""
        if (draw := self._again.popleft() if self._again and self._stream else self._draw()) is None:
            return None
        if self.steering.is_on:
            self.draws.append(draw.info)
            self.set_aside += draw.set_aside
        elif self.turn is None:  # Combined samplers count their steps together.
            self.note_unsteered(draw.info.cursor)
        return self.source.mark_as_repeat(draw.items) if draw.info.is_repeat else draw.items

    def peek(self) -> tuple[list[Signature], int, Plan]:
        """Each rank's next batch, the most parts into which all of them divide, and the plan that parts must obey."""
        return *self._current_stream().peek(), self._plan_in_force or self.plan

    @property
    def settled_parts(self) -> int | None:
        """Into how many parts the next batch was divided, if it has been drawn before and only prefetched."""
        return self._again[0].parts if self._again else None

    def divide_next_batch(self, parts: int) -> None:
        self._next_parts = parts
        if parts > 1 and not self._again:
            self._current_stream().divide_next_step(parts)

    def note_unsteered(self, cursor: Cursor) -> None:
        self._unsteered = self._unsteered or UnsteeredPass(self.config.name, cursor, trained=cursor.step - 1)
        self._unsteered.cursor, UnsteeredPass.latest = cursor, self._unsteered

    def end_unsteered(self) -> None:
        if self._unsteered is not None:
            self._unsteered.cursor = replace(self._unsteered.cursor, done=True)

    def take_set_aside(self) -> list[Example]:
        examples, self.set_aside = self.set_aside, []
        return examples

    def _draw(self) -> _Draw | None:
        stream = self._current_stream()
        found = stream.draw()
        set_aside = self._account_for_losses(stream) if stream.set_aside or stream.dropped else []
        if found is not None:
            self._recent.append(draw := _Draw(*found, set_aside, self._next_parts))
            return draw
        self.set_aside += set_aside
        if self.steering.is_on and stream.step == 0 and get_worker_info() is None:
            # Lightning would go through empty epochs for ever, on its way to max_steps.
            raise MemGuardError(f"{self.config.name} has no examples: its data are empty, or all were left out.")
        return None

    def _current_stream(self) -> Stream:
        """At its place, and under the plan that is due."""
        if self._stream is None:
            self.start()
        if (cursor := self._resume_at) is not None:
            self._resume_at = None
            self._stream = self._find(cursor)
        assert self._stream is not None
        if self.steering.orders is not None and self.steering.receive_orders():
            self.schedule(self.steering.orders.plan)
        while self._scheduled and self._scheduled[0][0] <= self._stream.step:
            self._stream.use(self._put_in_force(self._scheduled.popleft()[1]))
        return self._stream

    def _put_in_force(self, plan: Plan) -> Plan:
        """Returns the plan to pack by."""
        self._plan_in_force = plan
        return Plan.opening(plan.edges, plan.ceiling) if self.steering.divides and self.is_resized else plan

    def _open(self, cursor: Cursor | None, bookmark: Bookmark | None = None) -> Stream:
        (world_size, rank), _ = self.placement(), self.buckets  # The sample settles the units.
        settings = replace(self.config.settings, world_size=world_size, rank=rank, buffer_size=self.buffer_size)
        if world_size > 1 and not self.source.has_fixed_seed:
            raise MemGuardError(
                f"{self.config.name} shares its data among {world_size} ranks, so all need the same integer seed. "
                "If each rank reads its own data, pass world_size=1 and rank=0."
            )
        if settings.sync_buckets and self.reads_its_own:
            settings = replace(settings, shared_seed=worker.id if (worker := get_worker_info()) else 0)
        epoch, seed = (cursor.epoch, cursor.seed) if cursor else (self.epoch, self.source.resolve_seed())
        return Stream(self.source.open(epoch, seed, bookmark), settings, self._put_in_force(self.plan), epoch, seed)

    def _find(self, cursor: Cursor) -> Stream:
        """A stream at ``cursor``. If the data have changed, one at the epoch's start, and the user is told."""
        if cursor.bookmark is not None:
            with suppress(Exception):  # Another release of Lhotse may not know the state. Reading always works.
                return self._open(cursor, cursor.bookmark).seek(cursor)
        assert self._stream is not None
        with suppress(StreamChangedError):
            return self._stream.seek(cursor)
        if self.source.is_random:
            say(
                f"the data are read with a random seed, so epoch {cursor.epoch} starts again in a new order.",
                "That loses nothing of an endless stream. To resume a finite one exactly, use an integer seed.",
            )
        else:
            warnings.warn(
                f"{self.config.name} cannot find its place in epoch {cursor.epoch}: the data, or their order, are not "
                "those of the checkpoint. The epoch starts again, so its first examples are trained twice. To resume "
                "exactly, read the data in an order that depends only on the seed and the epoch, and seed any "
                "generator given to cuts.shuffle(), as in random.Random(0).",
                stacklevel=2,
            )
        return self._open(None)

    def _account_for_losses(self, stream: Stream) -> list[Example]:
        """Returns the examples that were set aside, if a guard is to report them."""
        self.source.discard([item for item, _ in stream.set_aside] + stream.dropped)
        examples = [example for _, example in stream.set_aside]
        stream.set_aside, stream.dropped = [], []
        if examples and not self.steering.is_on:
            ids = ", ".join(ascii(example.id) for example in examples)
            warnings.warn(f"{self.config.name} left out what its plan says can never fit: {ids}", stacklevel=2)
        return examples if self.steering.is_on else []

    def _side_copy(self, plan: Plan | None, epoch: int) -> "SamplerCore":
        side = copy.copy(self)
        side.release()
        side.resume(None)
        side._plan, side._scheduled, side.set_aside, side.epoch = plan, deque(), [], epoch
        return side

    # The saved state.

    def state_at(self, cursor: Cursor | None) -> dict[str, Any]:
        return {
            "version": SAMPLER_STATE_VERSION,
            "epoch": self.epoch,
            "buckets": stored(self.buckets),
            "plan": self.plan.to_dict(),
            "cursor": cursor and cursor.to_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether the saved plan was taken, which it is unless the sampler's arguments now rule it out."""
        config = self.config
        if "version" not in state and {"epoch", "diagnostics"} <= state.keys():
            self.epoch = int(state["epoch"])
            self.resume(None)
            say(
                f"{config.name} was given the state of one of Lhotse's samplers, whose batches it cannot reproduce.",
                f"Epoch {self.epoch} starts from its beginning, so what was trained of it is trained again. "
                "Checkpoints from now on resume exactly.",
            )
            return False
        check_version(state.get("version"), SAMPLER_STATE_VERSION, f"This {config.name} state")
        saved, plan = Buckets.from_dict(state["buckets"]), Plan.from_dict(state["plan"])
        takes_plan = config.frozen is None and self._takes_buckets(saved)
        if takes_plan:
            self.buckets = replace(saved, allowed=self.buckets.allowed)
            is_same_kind = plan.ceiling.sets_batches == config.ceiling.sets_batches and self.is_resized
            self._plan = replace(plan, ceiling=config.ceiling) if is_same_kind else self._opening_plan()
        self.epoch = state["epoch"]
        self.resume(state["cursor"] and Cursor.from_dict(state["cursor"]))
        return takes_plan

    def _takes_buckets(self, saved: Buckets) -> bool:
        """Estimates from a shuffled stream differ a little at each start, and what was learned holds all the same."""
        self.source.measure_as(saved)
        now = self.buckets
        is_alike = saved.edges == now.edges or (self.source.bucketing.edges is None and len(saved) == len(now))
        return is_alike and saved.frames_per_second == now.frames_per_second

    def __getstate__(self) -> dict[str, Any]:
        # An open stream cannot be pickled.
        return {**vars(self), "_stream": None, "_resume_at": self.cursor, "trained_state": None}


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
