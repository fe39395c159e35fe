"""The guard's line to the samplers in a DataLoader: each batch's metadata comes back, and plans go out.

1. A sampler in this process queues its metadata. One inside a dataset, and so perhaps inside workers, sends it with
   the batch, and gets ``Orders``.
2. The training loop's pass is kept apart from any that the user's code makes beside it. A DataLoader has one iterator
   if its workers persist, and any new pass would reset it. So except while the loop is fetching, the loader makes
   iterators with workers of their own, which give plain batches.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.utils.data import get_worker_info

from memguard.batches.signature import Example, Signature
from memguard.batches.tensors import Kind, children, kind, rebuild
from memguard.diagnostics.ledger import SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.formats.files import atomic_write
from memguard.patches import Patches
from memguard.planning.cursor import BatchInfo, Cursor
from memguard.planning.plan import Plan
from memguard.private import lhotse
from memguard.private.lhotse import is_fused
from memguard.private.torch import pin_memory
from memguard.sampling.combined import choose_how_to_shrink, members_of, own_batching
from memguard.sampling.core import Orders, SamplerCore
from memguard.sampling.loaders import replace_workers
from memguard.sampling.position import DataPosition

#: Besides its workers' prefetching, a loop may hold this many batches that it has not trained.
_HELD_BATCHES = 4


class SamplerChannel:
    """Steers the samplers of one DataLoader, until ``patches`` are undone."""

    def __init__(
        self, position: DataPosition, notices: Notices, skips: SkipCounter, patches: Patches, *, keeps_sizes: bool
    ) -> None:
        self.position, self.location = position, position.location
        #: The first speaks for all on the epoch and the ranks.
        self.cores, self.core = self.location.cores, self.location.cores[0]
        self._notices, self._skips, self._patches = notices, skips, patches
        self._last_received: dict[int, Cursor] = {}

        location, loader = self.location, self.location.loader
        for core in self.cores:
            core.steer(keeps_sizes=keeps_sizes)
            patches.callback(core.release)
        if is_fused(location.sampler):
            self._steer_combined(location.sampler, keeps_sizes=keeps_sizes)
        if location.keeps_stream:
            # The wrapper would go on after what was prefetched. The sampler goes on after what was seen.
            patches.set(loader.dataset, "reset_on_iter", True)
            for core in self.cores:
                core.steering.lookback = location.workers * (loader.prefetch_factor or 0) + _HELD_BATCHES
        if location.workers:
            replace_workers(loader, patches)
            folder = patches.enter_context(TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True))
            for index, core in enumerate(self.cores):
                core.steering.orders_file = Path(folder, f"orders-{index}")
                core.resume(None)  # Each worker has a place of its own, from its orders or a StatefulDataLoader.
        collate_fn = loader.collate_fn
        self._beside_training = {"collate_fn": collate_fn, "persistent_workers": False}
        self._for_training = {
            "collate_fn": _CollateWithInfo(collate_fn, location.sampler) if location.is_in_dataset else collate_fn,
            "persistent_workers": loader.persistent_workers,
        }
        for name, value in self._beside_training.items():
            patches.set(loader, name, value)

    @property
    def is_shared(self) -> bool:
        """Whether the ranks share one stream, and so must change plans at the same step."""
        return self.core.placement()[0] > 1

    @property
    def is_fetching(self) -> bool:
        return self.core.steering.is_fetching

    def set_fetching(self, is_fetching: bool) -> None:
        location = self.location
        for core in self.cores:
            core.steering.is_fetching = is_fetching
        vars(location.loader).update(self._for_training if is_fetching else self._beside_training)
        if is_fetching and location.is_in_wrapper and not location.workers:
            lhotse.set_iterator(location.loader.dataset, location.sampler)

    def receive(self, batch: Any) -> tuple[Any, BatchInfo | None]:
        """The batch as the user's DataLoader would have given it, and what the sampler knows of it."""
        self.set_fetching(False)
        if not self.location.is_in_dataset:
            self._report_set_aside()
            return batch, self.core.draws.popleft() if self.core.draws else None
        batch, wrapped = _unpack(batch)
        if wrapped is None:  # It failed to load, and some worker's count of batches will have a gap.
            self._last_received.clear()
            return batch, None
        for draw in wrapped.info.draws:
            self._check_draw(wrapped.info.worker, draw)
        self._report(wrapped.set_aside, wrapped.info.cursor)
        return batch, wrapped.info

    def send(self, sampler: int, plan: Plan, step: int = 0) -> None:
        core = self.cores[sampler]
        core.schedule(plan, step)
        if core.steering.orders is not None:
            self._give_orders(core, core.steering.orders.starts)

    def begin_pass(self) -> None:
        """Tell samplers inside a dataset where to go on. If that cannot be written, new workers inherit it."""
        position = self.position
        for index, core in enumerate(self.cores if self.location.is_in_dataset else ()):
            if not self._give_orders(core, position.of_sampler(position.seen.cursors, index)):
                replace_workers(self.location.loader, self._patches)

    def end_pass(self) -> None:
        self._report_set_aside()
        self._last_received.clear()

    def _steer_combined(self, sampler: Any, *, keeps_sizes: bool) -> None:
        choose_how_to_shrink(sampler)
        if not keeps_sizes and any(core.steering.keeps_sizes for core in self.cores):
            methods = " and ".join(own_batching(sampler))
            headline = f"these samplers keep their batch sizes, since smaller ones may lose examples in {methods}."
            detail = "What does not fit is rescued."
            self._notices.notice("own_batching", headline, detail, once=True, by_all_ranks=True)
        self._patches.callback(lhotse.set_next_batch, sampler, None)
        if not self.location.is_in_dataset:  # Its transforms run once for each batch.
            lhotse.transforms_of(sampler).append(join := partial(_join_draws, self.cores))
            self._patches.callback(lhotse.transforms_of(sampler).remove, join)

    def _give_orders(self, core: SamplerCore, starts: dict[int, Cursor]) -> bool:
        """Returns whether running workers can read them."""
        steering = core.steering
        steering.orders = Orders(steering.orders.serial + 1 if steering.orders else 0, core.plan, core.epoch, starts)
        with self._notices.best_effort("sending a plan to the DataLoader's workers"):
            if steering.orders_file is not None:
                with atomic_write(steering.orders_file, private=True, sync=False) as draft:
                    draft.write_bytes(pickle.dumps(steering.orders))
            return True
        return False

    def _check_draw(self, worker: int, draw: BatchInfo) -> None:
        cursor, slot = draw.cursor, self.position.slot(worker, draw.sampler)
        last, self._last_received[slot] = self._last_received.get(slot), cursor
        # A dataset other than Lhotse's wrapper may pass over batches on purpose.
        if last and cursor.step != last.step + 1 and self.location.is_in_wrapper:
            raise MemGuardError(
                f"{self.core.config.name} went from batch {last.step} to batch {cursor.step} within an epoch, so "
                "examples would be lost or repeated. Another iterator over the training DataLoader is open, and its "
                "dataset holds one stream. Give it a DataLoader of its own."
            )
        copies = self.position.of_sampler(self._last_received, draw.sampler).values()
        if [(each.checksum, each.seed) for each in copies].count((cursor.checksum, cursor.seed)) > 1:
            self._notices.notice(
                "twin_workers",
                "warning: the DataLoader's workers read the same cuts with the same seed, so batches come twice.",
                "Split the cuts by worker, as CutSet.from_shar(split_for_dataloading=True) does.",
                once=True,
            )

    def _report_set_aside(self) -> None:
        for core in self.cores:
            if core.set_aside:
                self._report(core.take_set_aside(), core.cursor)

    def _report(self, examples: list[Example], cursor: Cursor | None) -> None:
        # Ranks that share a stream all set the same examples aside.
        if examples and (self.core.placement()[1] == 0 or not self._skips.is_allowed):
            self._skips.set_aside(examples, among=cursor.read if cursor else 0)


@dataclass(frozen=True)
class _BatchWithInfo:
    """A batch on its way from a dataset that holds its sampler."""

    batch: Any
    info: BatchInfo
    set_aside: list[Example]

    def pin_memory(self) -> "_BatchWithInfo":
        return replace(self, batch=pin_memory(self.batch))


@dataclass(frozen=True)
class _CollateWithInfo:
    """A ``collate_fn``. It travels to a worker together with the dataset, so ``sampler`` is that worker's copy."""

    collate_fn: Callable[[Any], Any]
    sampler: Any

    def __call__(self, batch: Any) -> _BatchWithInfo:
        cores, worker = [member.core for member in members_of(self.sampler)], get_worker_info()
        if is_fused(self.sampler):
            _join_draws(cores)
        info = replace(cores[0].draws.pop(), worker=worker.id if worker else 0)
        cores[0].draws.clear()
        return _BatchWithInfo(self.collate_fn(batch), info, [each for core in cores for each in core.take_set_aside()])


def _unpack(batch: Any) -> tuple[Any, _BatchWithInfo | None]:
    """Lightning nests a batch as the user nested its DataLoader, as in ``{"speech": loader}``."""
    if isinstance(batch, _BatchWithInfo):
        return batch.batch, batch
    if kind(batch) in (Kind.MAPPING, Kind.SEQUENCE) and len(batch) == 1:
        ((key, child),) = children(batch)
        inner, wrapped = _unpack(child)
        if wrapped is not None:
            return rebuild(batch, {key: inner}), wrapped
    return batch, None


def _join_draws(cores: Sequence[SamplerCore], batch: Any = None) -> Any:
    """Replace what the samplers drew for ``batch`` by one record, which the first holds. Returns ``batch``."""
    parts: list[BatchInfo] = []
    for index, core in enumerate(cores):
        own = []
        while core.draws and not core.draws[-1].parts:
            draw = core.draws.pop()
            own.append(replace(draw, sampler=index, cursor=replace(draw.cursor, turn=core.turn)))
        parts += reversed(own)
    if not parts:
        return batch
    rows = (row for part in parts for row in zip(part.ids, part.frames, part.tokens, strict=True))
    ids, frames, tokens = zip(*rows, strict=True)
    buckets = cores[0].buckets  # The run's tables list these.
    is_one_unit = all(cores[part.sampler].buckets.frames_per_second == buckets.frames_per_second for part in parts)
    joined = replace(
        parts[0],
        ids=ids,
        frames=frames,
        tokens=tokens,
        shape=Signature(len(ids), max(frames), max(tokens)),
        bucket=buckets.index(max(frames)) if is_one_unit else None,
        is_ending=any(part.is_ending for part in parts),
        parts=tuple(parts),
    )
    cores[0].draws.append(joined)
    return batch
