"""Receives batch metadata from the sampler, and sends it new plans."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memguard.batches.signature import Example
from memguard.diagnostics.ledger import SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.loop import Loop
from memguard.patches import Patches
from memguard.planning.cursor import BatchInfo, Cursor
from memguard.planning.plan import Plan
from memguard.sampling.batch_info import CollateWithInfo, point_at_sampler, unpack
from memguard.sampling.fusion import is_fused, join_each_batch, shrink_together
from memguard.sampling.loaders import SamplerSite
from memguard.sampling.lookback import Lookback
from memguard.sampling.plan_file import PlanFile
from memguard.sampling.progress import DataProgress


@dataclass(frozen=True)
class Arrival:
    """A batch as the DataLoader gave it, and what the sampler knows of it."""

    batch: Any = None
    info: BatchInfo | None = None
    worker: int = 0


class SamplerChannel:
    """The training loop's pass over the DataLoader is kept apart from any that the user's code makes beside it.

    A DataLoader has one iterator if its workers persist, and any new pass would reset it. So except while the loop is
    fetching, the loader makes iterators with workers of their own, which give plain batches.
    """

    def __init__(
        self,
        site: SamplerSite,
        loop: Loop,
        notices: Notices,
        skips: SkipCounter,
        patches: Patches,
        plan_file: Callable[[int], PlanFile],
        *,
        keeps_sizes: bool,
    ) -> None:
        self.site = site
        self.feeds = site.feeds
        #: It speaks for all on the epoch and the ranks.
        self.feed = self.feeds[0]
        self._loop, self._notices, self._skips = loop, notices, skips
        self._last_received: dict[int, Cursor] = {}
        self.is_fetching = False

        loader = site.loader
        for index, feed in enumerate(self.feeds):
            feed.steer(keeps_sizes=keeps_sizes)
            patches.callback(feed.release)
            feed.is_training_pass = lambda: self.is_fetching
            feed.plan_file = plan_file(index) if site.workers else None
        shrink_together(site.sampler)
        if is_fused(site.sampler) and not site.is_in_dataset:
            join_each_batch(site.sampler, patches)
        collate_fn = CollateWithInfo(loader.collate_fn, site.sampler) if site.is_in_dataset else loader.collate_fn
        self._loader_settings = {
            True: {"collate_fn": collate_fn, "persistent_workers": loader.persistent_workers},
            False: {"collate_fn": loader.collate_fn, "persistent_workers": False},
        }
        outlives_epochs = site.is_in_dataset and self._enter_dataset(patches)
        if site.workers:
            self._replace_workers()  # Those of an earlier pass hold a sampler that no guard steers.
        for name, value in self._loader_settings[False].items():
            patches.set(loader, name, value)
        self.progress = DataProgress(loop, notices, self.feeds, site.workers, outlives_epochs=outlives_epochs)

    @property
    def is_shared(self) -> bool:
        """Whether the ranks share one stream, and so must change plans at the same step."""
        return self.feed.placement()[0] > 1

    def set_fetching(self, is_fetching: bool) -> None:
        self.is_fetching, site = is_fetching, self.site
        vars(site.loader).update(self._loader_settings[is_fetching])
        if is_fetching and site.is_in_dataset and not site.workers:
            point_at_sampler(site.loader.dataset)

    def receive(self, batch: Any) -> Arrival:
        self.set_fetching(False)
        batch, wrapped = unpack(batch)
        if wrapped is not None:
            for draw in wrapped.draw.draws:
                self._check_follows(wrapped.worker, draw)
                self._check_workers_differ(wrapped.worker, draw)
            self._report(wrapped.set_aside, wrapped.draw.cursor)
            return Arrival(batch, wrapped.draw, wrapped.worker)
        info = self.feed.draws.popleft() if self.feed.draws and not self.site.is_in_dataset else None
        self._report_set_aside()
        return Arrival(batch, info)

    def send(self, sampler: int, plan: Plan, step: int = 0) -> None:
        self.feeds[sampler].schedule(plan, step)
        self._post()

    def begin(self, state: dict[str, Any] | None, *, resumes_data: bool, is_own: bool) -> list[bool]:
        """Go on from ``state``, if there is one. Returns for each sampler whether the saved plan holds for it."""
        feed, progress, users_epoch = self.feed, self.progress, self.feed.epoch
        saved = [state["feed"], *state.get("other_feeds", ())] if state else [None] * len(self.feeds)
        takes_plans = [bool(own and each.load_state_dict(own)) for each, own in zip(self.feeds, saved, strict=True)]
        if state is not None and resumes_data:
            progress.load_state_dict(state, is_own=is_own)
        elif state is None and not self.site.workers:  # The user may have given the sampler its own state.
            progress.amend(cursors={index: each.cursor for index, each in enumerate(self.feeds) if each.cursor})
        if state is not None and not self._loop.sets_epoch and (self.site.is_in_dataset or self.site.wrapper is None):
            self._obey_epoch(users_epoch)
        cursors = progress.seen.cursors
        if self.site.is_in_dataset:
            self._anchor(cursors)
            if not cursors and self._loop.sets_epoch:
                self._set_epoch(max(feed.epoch, self._loop.epoch))
        for index, cursor in () if self.site.workers else cursors.items():
            self.feeds[index].resume(cursor)
        return takes_plans

    def end_pass(self) -> None:
        progress = self.progress
        self._report_set_aside()
        self._last_received.clear()
        if progress.seen.next_epoch is not None:
            progress.amend(cursors={})
        if self.site.is_in_dataset:  # No loop tells such a sampler of the next epoch.
            self._anchor(progress.seen.cursors if progress.outlives_epochs else {})
            self._set_epoch(max(progress.seen.next_epoch or 0, self.feed.epoch))
            for feed in self.feeds:
                feed.schedule(feed.plan, feed.next_step)

    def before_iterating(self) -> None:
        """Workers must start from the latest anchors. If those cannot be written, new workers inherit them."""
        if not self._post():
            self._replace_workers()

    def _obey_epoch(self, epoch: int) -> None:
        """Where the user sets the sampler's epoch, a later one than the state's is meant."""
        cursors = self.progress.seen.cursors
        if cursors and epoch > self.feed.epoch:
            if not self.progress.is_at_end:
                headline = f"the saved state is inside epoch {self.feed.epoch}, but the sampler was set to {epoch}."
                self._notices.notice("resume", headline, "The rest of that epoch is not trained.", by_all_ranks=True)
            self.progress.amend(cursors={})
        if not self.progress.seen.cursors:
            self._set_epoch(max(epoch, self.feed.epoch) if self.site.is_in_dataset else epoch)

    def _set_epoch(self, epoch: int) -> None:
        for feed in self.feeds:
            feed.set_epoch(epoch)

    def _post(self) -> bool:
        with self._notices.best_effort("sending a plan to the DataLoader's workers"):
            for feed in self.feeds:
                if feed.plan_file is not None:
                    feed.plan_file.post(feed.plan, feed.epoch, feed.anchors)
            return True
        return False

    def _replace_workers(self) -> None:
        self.site.loader._iterator = None  # There is no public way.

    def _enter_dataset(self, patches: Patches) -> bool:
        """Returns whether the dataset keeps its stream from one epoch to the next, as Lhotse's wrapper does."""
        loader, workers = self.site.loader, self.site.workers
        if getattr(loader.dataset, "reset_on_iter", True):
            return False
        # The wrapper would go on after what was prefetched. The sampler goes on after what was trained.
        patches.set(loader.dataset, "reset_on_iter", True)
        for feed in self.feeds:
            feed.lookback = Lookback(workers * (loader.prefetch_factor or 0) + 4)
        return loader.persistent_workers or not workers

    def _anchor(self, cursors: dict[int, Cursor]) -> None:
        for index, feed in enumerate(self.feeds):
            feed.anchors = self.progress.of_sampler(cursors, index)

    def _check_follows(self, worker: int, draw: BatchInfo) -> None:
        cursor, slot = draw.cursor, self.progress.slot(worker, draw.sampler)
        last, self._last_received[slot] = self._last_received.get(slot), cursor
        # A dataset other than Lhotse's wrapper may pass over batches on purpose.
        if last and cursor.step != last.step + 1 and hasattr(self.site.loader.dataset, "reset_on_iter"):
            raise MemGuardError(
                f"{self.feed.config.name} went from batch {last.step} to batch {cursor.step} within an epoch, so "
                "examples would be lost or repeated. Another iterator over the training DataLoader is open, and its "
                "dataset holds one stream. Give it a DataLoader of its own."
            )

    def _check_workers_differ(self, worker: int, draw: BatchInfo) -> None:
        cursor, copies = draw.cursor, self.progress.of_sampler(self._last_received, draw.sampler)
        others = (other for owner, other in copies.items() if owner != worker)
        if any((other.checksum, other.seed) == (cursor.checksum, cursor.seed) for other in others):
            self._notices.notice(
                "twin_workers",
                "warning: the DataLoader's workers read the same cuts with the same seed, so batches come twice.",
                "Split the cuts by worker, as CutSet.from_shar(split_for_dataloading=True) does.",
                once=True,
            )

    def _report_set_aside(self) -> None:
        for feed in self.feeds:
            self._report(feed.take_set_aside(), feed.cursor)

    def _report(self, examples: list[Example], cursor: Cursor | None) -> None:
        # Ranks that share a stream all set the same examples aside.
        if examples and (self.feed.placement()[1] == 0 or not self._skips.is_allowed):
            self._skips.set_aside(examples, among=cursor.read if cursor else 0)
