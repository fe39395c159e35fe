"""What both samplers are inside: epochs, ranks, saved state, and the controls that the guard steers by."""

import copy
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from memguard.batches.signature import Example, Signature
from memguard.errors import MemGuardError
from memguard.log import say
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import BatchInfo, Bookmark, Cursor
from memguard.planning.plan import Ceiling, Plan
from memguard.records import SAMPLER_STATE_VERSION, check_version, stored
from memguard.sampling.config import SamplerConfig, Source
from memguard.sampling.lookback import Drawn, Lookback
from memguard.sampling.passes import UnsteeredPass
from memguard.sampling.plan_file import PlanFile
from memguard.sampling.reader import StreamChangedError
from memguard.sampling.stream import Stream

T = TypeVar("T")

_OPENING_SIZE = 16
#: Counting an epoch's steps reads its manifests.
_MOST_COUNTED = 3_000_000
_INDICES_A_RANK = 1000
_LEAST_BUFFER, _MOST_BUFFER, _BUFFER_SECONDS = 20_000, 64_000, 70 * 3600


class Feed(Generic[T]):
    """The state that both samplers share: the epoch, the rank, the plan, and the place after the last draw."""

    def __init__(self, source: Source[T], config: SamplerConfig) -> None:
        self.config = config
        self.epoch = 0
        #: Set by the guard where this feed is copied into DataLoader workers.
        self.plan_file: PlanFile | None = None
        #: What the guard has not received yet: the metadata of batches, and the examples that were set aside.
        self.draws: deque[BatchInfo] = deque()
        self.set_aside: list[Example] = []
        self.is_steered = self.keeps_sizes = False
        #: The last batch pads the epoch's last step with an example that another rank has too.
        self.is_repeat = False
        #: Set by the guard: where each worker's new passes go on from, and what spares reading up to there.
        self.anchors: dict[int, Cursor] = {}
        self.lookback: Lookback[T] = Lookback()
        #: Set by the guard. It tells the training loop's own pass from one that the user's code makes beside it.
        self.is_training_pass: Callable[[], bool] | None = None
        #: Set by the guard: from the state after the last draw, that after the last batch that the weights hold.
        self.trained_state: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        #: Set by the guard: the feeds that are zipped together, this one among them.
        self.partners: list[Feed[Any]] = []
        #: Their batches become one, so each one's plan is for the whole of that.
        self.is_merged = False
        self._source = source
        #: The newest plan, and the one that the next batch obeys.
        self._plan: Plan | None = None
        self._plan_in_force: Plan | None = None
        self._scheduled: deque[tuple[int, Plan]] = deque()
        self._resume_at: Cursor | None = None
        self._stream: Stream[T] | None = None
        self._pass: UnsteeredPass | None = None
        self._is_fresh = self._has_ended = False
        self._step_counts: dict[tuple[int, int], int] = {}

    @cached_property
    def buckets(self) -> Buckets:
        return self._source.estimate_buckets(self.config)

    @property
    def buffer_size(self) -> int:
        """Short cuts make few, large batches, so it takes more of them to have several token groups a bucket."""
        config = self.config
        if not config.buffer_size and config.count is not None:  # What is left over of a pool is packed again.
            return max(_MOST_BUFFER, _INDICES_A_RANK * self.placement()[0])
        if config.buffer_size or not self.buckets.frames_per_second:
            return config.buffer_size or _MOST_BUFFER
        fitting = _BUFFER_SECONDS * self.buckets.frames_per_second // self.buckets.mean_frames
        return min(max(fitting, _LEAST_BUFFER), _MOST_BUFFER)

    @property
    def plan(self) -> Plan:
        """The newest plan, whether or not it has taken effect."""
        if self._plan is None:
            self._plan = self._opening_plan()
        return self._plan

    @property
    def next_step(self) -> int:
        """The first step that a new plan can change. Drawing the end settles that too, by dropping what is left."""
        return self._stream.step + self._has_ended if self._stream and not self._is_fresh else 0

    @property
    def cursor(self) -> Cursor | None:
        """The place just after the last draw."""
        cursor = self._resume_at if self._stream is None or self._is_fresh else self._stream.cursor
        return cursor if cursor and cursor.epoch == self.epoch else None

    @property
    def has_own_sizes(self) -> bool:
        return self.config.frozen is not None or self.config.ceiling.limits_batches

    @property
    def knows_sizes(self) -> bool:
        return self.is_steered or self._plan is not None or self.has_own_sizes

    @property
    def is_resized(self) -> bool:
        """Whether a guard may change its batch sizes."""
        return self.config.frozen is None and not self.keeps_sizes

    @property
    def size(self) -> int | None:
        """How many examples the data hold, if that is known without reading them."""
        return self._source.size

    @property
    def can_count_steps(self) -> bool:
        if not self.config.has_fixed_seed or self._source.is_in_memory:
            return self.config.has_fixed_seed
        is_repeatable = not self.reads_its_own and not self._source.is_random
        return is_repeatable and self.size is not None and self.size <= _MOST_COUNTED

    @property
    def has_length(self) -> bool:
        return self.keeps_sizes and self.can_count_steps

    def count_steps(self, epoch: int) -> int:
        """Under the present plan, by packing the whole epoch."""
        key, cursor = (epoch, self.placement()[0]), self.cursor if epoch == self.epoch else None
        if key not in self._step_counts or not self.keeps_sizes:
            side = self._side_copy()
            side.epoch, side._resume_at = epoch, cursor  # A resumed epoch may have begun under other sizes.
            side.start()
            side._seek()
            assert side._stream is not None
            self._step_counts[key] = side._stream.count_steps()
        return self._step_counts[key]

    def count_own_steps(self) -> int:
        """Of the first epoch, if memory were no concern."""
        side = self._side_copy()
        side._plan, side._step_counts = None, {}
        side.epoch = 0
        return side.count_steps(0)

    def allowed_size(self, frames: int) -> int:
        """About the batch size at that length if memory were no concern."""
        return self.buckets.within_constraint(self.plan.allowed_size(frames), frames)

    def take_set_aside(self) -> list[Example]:
        examples, self.set_aside = self.set_aside, []
        return examples

    def placement(self) -> tuple[int, int]:
        """World size and rank. They are read late, since a script builds its sampler before Lightning starts ranks."""
        if dist.is_available() and dist.is_initialized():
            found = dist.get_world_size(), dist.get_rank()
        else:
            found = (int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])) if _in_a_launcher() else (1, 0)
        world_size = self.config.world_size or found[0]
        rank = self.config.rank if self.config.rank is not None else found[1] if world_size > 1 else 0
        if rank >= world_size:
            raise ValueError(f"{self.config.name} has rank={rank}, which must be below world_size={world_size}.")
        return world_size, rank

    def steer(self, *, keeps_sizes: bool = False) -> None:
        """Come under a guard, from the opening plan."""
        if keeps_sizes and not self.has_own_sizes:
            raise MemGuardError(
                f"keep_batches=True trains each batch as it comes, so {self.config.name} needs a size for them. Give "
                f'it {self.config.ceiling_name}=, or adopt a sampler with adopt_sampler="shrink".'
            )
        self.keeps_sizes, self._step_counts = keeps_sizes, {}
        self.is_steered, self._stream, self.anchors = True, None, {}
        if self._resume_at is None or keeps_sizes:
            self._plan = None
        self._scheduled.clear()

    def release(self) -> None:
        """Go on alone, with the last plan."""
        self.is_steered = self.keeps_sizes = self.is_merged = False
        self.lookback, self.partners, self.anchors = Lookback(), [], {}
        self.plan_file = self.is_training_pass = self.trained_state = None
        self.draws.clear()

    def schedule(self, plan: Plan, step: int = 0) -> None:
        """Follow ``plan`` from ``step`` of this epoch on, and in later epochs."""
        self._plan = plan
        if self._stream is not None:
            self._scheduled.append((step, plan))

    def resume(self, cursor: Cursor) -> None:
        """Make the next pass go on from ``cursor``."""
        self._resume_at, self._stream, self.epoch, self._step_counts = cursor, None, cursor.epoch, {}

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and self._stream is None:
            self._resume_at = None
        self.epoch = epoch

    @property
    def is_beside_training(self) -> bool:
        return self.is_training_pass is not None and not self.is_training_pass()

    def side_pass(self) -> Iterator[list[T]] | None:
        """The epoch on a stream of its own, if a pass that began now would disturb the training loop's."""
        if not self.is_beside_training:
            return None
        return iter(self._side_copy().next_batch, None)

    def start(self) -> None:
        """Begin a pass. A DataLoader may call this twice before it draws."""
        worker = get_worker_info()
        if self.plan_file is not None and worker is not None:
            self._plan, epoch, self.anchors = self.plan_file.read()
            self.epoch, self._resume_at = max(self.epoch, epoch), None
        anchor = self.anchors.get(worker.id if worker else 0)
        self._scheduled.clear()
        self.draws.clear()
        if self.lookback.rewind(anchor if self._stream else None):
            self.schedule(self.plan)
            return
        self._resume_at, self._pass = self._resume_at or anchor, None
        self._stream, self._is_fresh, self._has_ended = self._open(self._resume_at), True, False

    def next_batch(self) -> list[T] | None:
        self._begin()
        drawn = self.lookback.again() or self._draw()
        if drawn is None:
            return None
        self.is_repeat = drawn.draw.is_repeat
        if self.is_steered:
            self.draws.append(drawn.draw)
            self.set_aside += drawn.set_aside
        else:
            cursor = drawn.draw.cursor
            self._pass = self._pass or UnsteeredPass(self.config.name, cursor.epoch, trained=cursor.step - 1)
            self._pass.note_draw(cursor.step, is_last=cursor.done)
        return drawn.items

    def _begin(self) -> None:
        if self._stream is None:
            self.start()
        if self._is_fresh:
            self._seek()

    def _follow_plan(self) -> Stream[T]:
        self._begin()
        assert self._stream is not None
        stream = self._stream
        if self.plan_file is not None and get_worker_info() is not None and self.plan_file.has_news():
            self.schedule(self.plan_file.read()[0])
        while self._scheduled and self._scheduled[0][0] <= stream.step:
            self._plan_in_force = self._scheduled.popleft()[1]
            stream.use(self._packing_plan(self._plan_in_force))
        return stream

    def _packing_plan(self, plan: Plan) -> Plan:
        """Partners pack the user's batches, and so run out as they would on an endless GPU."""
        return Plan.opening(plan.edges, plan.ceiling) if self.partners and self.is_resized else plan

    def _shrink_with_partners(self) -> None:
        """Each gives the same share of its next batch: the most that all their plans allow, or one example."""
        streams = [feed._follow_plan() for feed in self.partners]
        shapes, possible = zip(*(stream.peek() for stream in streams), strict=True)
        if min(possible) < 2:
            return
        plans = [feed._plan_in_force or feed.plan for feed in self.partners]
        if self.is_merged:
            merged = list(map(_merged, zip(*shapes, strict=True)))
            plans, shapes = [replace(plan, ceiling=Ceiling()) for plan in plans], (merged,) * len(plans)
        needed = max(
            math.ceil(shape.batch_size / plan.batch_size(shape.frames, shape.tokens))
            for plan, own in zip(plans, shapes, strict=True)
            for shape in own
        )
        for stream in streams if needed > 1 else ():
            stream.divide_next_step(min(needed, *possible))

    def _draw(self) -> Drawn[T] | None:
        if self.partners and self is self.partners[0]:  # It is the first to draw.
            self._shrink_with_partners()
        stream = self._follow_plan()
        found, set_aside = stream.draw(), self._account_for_losses(stream)
        if found is not None:
            self.lookback.keep(drawn := Drawn(*found, set_aside))
            return drawn
        self._has_ended, self.set_aside = True, self.set_aside + set_aside
        if self.is_steered and stream.step == 0 and get_worker_info() is None:
            # Lightning would go through empty epochs for ever, on its way to max_steps.
            raise MemGuardError(f"{self.config.name} has no examples: its data are empty, or all were left out.")
        return None

    def state_dict(self) -> dict[str, Any]:
        drawn = self.state_at(self.cursor)
        return self.trained_state(drawn) if self.trained_state else drawn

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
        if "version" not in state and {"epoch", "diagnostics"} <= state.keys():
            self._take_over_from_lhotse(state)
            return False
        check_version(state.get("version"), SAMPLER_STATE_VERSION, f"This {self.config.name} state")
        config, saved, plan = self.config, Buckets.from_dict(state["buckets"]), Plan.from_dict(state["plan"])
        if config.frozen is None:
            self._source.measure_as(saved)
        takes_plan = config.frozen is None and self._keeps_edges(saved)
        if takes_plan:
            self.buckets = replace(saved, allowed=self.buckets.allowed)
            is_same_kind = plan.ceiling.sets_batches == config.ceiling.sets_batches and not self.keeps_sizes
            self.schedule(replace(plan, ceiling=config.ceiling) if is_same_kind else self._opening_plan())
        self.epoch, self._resume_at, self._stream = state["epoch"], None, None
        if state["cursor"] is not None:
            self.resume(Cursor.from_dict(state["cursor"]))
        return takes_plan

    def __getstate__(self) -> dict[str, Any]:
        # An open stream cannot be pickled.
        return {
            **vars(self),
            "_stream": None,
            "_resume_at": self.cursor,
            "is_training_pass": None,
            "trained_state": None,
        }

    def _side_copy(self) -> "Feed[T]":
        side = copy.copy(self)
        side.draws, side._scheduled, side._resume_at, side._plan = deque(), deque(), None, self.plan
        side._pass = None
        side.release()
        return side

    def _take_over_from_lhotse(self, state: dict[str, Any]) -> None:
        self.epoch, self._resume_at, self._stream = int(state["epoch"]), None, None
        say(
            f"{self.config.name} was given the state of one of Lhotse's samplers, whose batches it cannot reproduce.",
            f"Epoch {self.epoch} starts from its beginning, so what was trained of it is trained again. Checkpoints "
            "from now on resume exactly.",
        )

    def _keeps_edges(self, saved: Buckets) -> bool:
        """Estimates from a shuffled stream differ a little at each start, and what was learned holds all the same."""
        now = self.buckets
        is_alike = saved.edges == now.edges or (self.config.edges is None and len(saved) == len(now))
        return is_alike and saved.frames_per_second == now.frames_per_second

    def _opening_plan(self) -> Plan:
        config = self.config
        if config.frozen is not None:
            return replace(config.frozen, ceiling=config.frozen.ceiling.within(config.ceiling))
        plan = Plan.opening(self.buckets.edges, config.ceiling)
        if self.keeps_sizes or config.ceiling.sets_batches:
            return plan
        if self.is_steered:  # About one of the longest examples, or the like in short ones.
            reach_frames = (self.buckets.usual[-1][0],) * len(self.buckets)
            return replace(plan, reach_frames=reach_frames, reach_size=_OPENING_SIZE)
        if config.ceiling.limits_batches:
            return plan
        raise MemGuardError(
            f"{config.name} does not know how large a batch may be. Give it {config.ceiling_name}= or plan=, or make "
            "it the sampler of the only training DataLoader of a Trainer with a MemGuard callback, or of one that goes "
            "through Guard.batches (on a CPU, with memory_limit=)."
        )

    @property
    def reads_its_own(self) -> bool:
        """Whether other processes run copies of this feed that must not see the same order."""
        return get_worker_info() is not None or (self.placement()[0] == 1 and _has_peers())

    def _open(self, cursor: Cursor | None, bookmark: Bookmark | None = None) -> Stream[T]:
        (world_size, rank), _ = self.placement(), self.buckets  # The sample settles the units.
        settings = replace(self.config.settings, world_size=world_size, rank=rank, buffer_size=self.buffer_size)
        if world_size > 1 and not self.config.has_fixed_seed:
            raise MemGuardError(
                f"{self.config.name} shares its data among {world_size} ranks, so all need the same integer seed. "
                "If each rank reads its own data, pass world_size=1 and rank=0."
            )
        worker = get_worker_info()
        if settings.sync_buckets and self.reads_its_own:
            settings = replace(settings, shared_seed=worker.id if worker else 0)
        epoch, seed = (cursor.epoch, cursor.seed) if cursor else (self.epoch, self._source.resolve_seed())
        self._plan_in_force = self.plan
        return Stream(self._source.open(epoch, seed, bookmark), settings, self._packing_plan(self.plan), epoch, seed)

    def _seek(self) -> None:
        assert self._stream is not None
        cursor, self._resume_at, self._is_fresh = self._resume_at, None, False
        if cursor is None:
            return
        if cursor.bookmark is not None:
            with suppress(Exception):  # Another release of Lhotse may not know the state. Reading always works.
                (stream := self._open(cursor, cursor.bookmark)).seek(cursor)
                self._stream = stream
                return
        try:
            self._stream.seek(cursor)
        except StreamChangedError:
            self._stream = self._open(None)
            if self._source.is_random:
                say(
                    f"the data are read with a random seed, so epoch {cursor.epoch} starts again in a new order.",
                    "That loses nothing of an endless stream. To resume a finite one exactly, use an integer seed.",
                )
                return
            warnings.warn(
                f"{self.config.name} cannot find its place in epoch {cursor.epoch}: the data, or their order, are not "
                "those of the checkpoint. The epoch starts again, so its first examples are trained twice. To resume "
                "exactly, read the data in an order that depends only on the seed and the epoch.",
                stacklevel=2,
            )

    def _account_for_losses(self, stream: Stream[T]) -> list[Example]:
        """Returns the examples that were set aside, if a guard is to report them."""
        if not (stream.set_aside or stream.dropped):
            return []
        self._source.discard([item for item, _ in stream.set_aside] + stream.dropped)
        examples = [example for _, example in stream.set_aside]
        stream.set_aside, stream.dropped = [], []
        if self.is_steered:
            return examples
        if examples:
            ids = ", ".join(ascii(example.id) for example in examples)
            warnings.warn(f"{self.config.name} left out what its plan says can never fit: {ids}", stacklevel=2)
        return []


def _merged(shapes: Sequence[Signature]) -> Signature:
    sizes, frames, tokens = zip(*((each.batch_size, each.frames, each.tokens) for each in shapes), strict=True)
    return Signature(sum(sizes), max(frames), max(tokens))


def _in_a_launcher() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
