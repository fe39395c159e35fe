"""Receives batch metadata from the sampler, and sends it new plans."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memguard.batches.signature import Example
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.execution.skips import SkipCounter
from memguard.loop import Loop
from memguard.patches import Patches
from memguard.planning.plan import Plan
from memguard.sampling.batch_info import BatchWithInfo, CollateWithInfo, point_at_sampler, unpack
from memguard.sampling.cursor import Cursor
from memguard.sampling.feed import Feed
from memguard.sampling.lookback import Lookback
from memguard.sampling.plan_file import PlanFile
from memguard.sampling.stream import BatchInfo
from memguard.steering.loaders import SamplerSite
from memguard.steering.progress import DataProgress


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
        plan_file: Callable[[], PlanFile],
        *,
        starts_small: bool,
    ) -> None:
        self.site = site
        self.feed: Feed[Any] = site.sampler.feed
        self._loop, self._notices, self._skips = loop, notices, skips
        #: Where each copy of a sampler inside a dataset goes on from, whenever a new iterator is made.
        self._anchors: dict[int, Cursor] = {}
        self._last_received: dict[int, Cursor] = {}
        self.is_fetching = False

        loader = site.loader
        self.feed.steer(starts_small=starts_small)
        patches.callback(self.feed.release)
        self.feed.is_training_pass = lambda: self.is_fetching
        collate_fn = CollateWithInfo(loader.collate_fn, site.sampler) if site.is_in_dataset else loader.collate_fn
        self._loader_settings = {
            True: {"collate_fn": collate_fn, "persistent_workers": loader.persistent_workers},
            False: {"collate_fn": loader.collate_fn, "persistent_workers": False},
        }
        outlives_epochs = site.is_in_dataset and self._enter_dataset(patches)
        if site.workers:
            self.feed.plan_file = plan_file()
            self._replace_workers()  # Those of an earlier pass hold a sampler that no guard steers.
        for name, value in self._loader_settings[False].items():
            patches.set(loader, name, value)
        self.progress = DataProgress(loop, notices, self.feed, site.workers, outlives_epochs=outlives_epochs)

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
            self._check_follows(wrapped)
            self._check_workers_differ(wrapped)
            self._report(wrapped.set_aside, wrapped.draw.cursor)
            return Arrival(batch, wrapped.draw, wrapped.worker)
        info = self.feed.draws.popleft() if self.feed.draws and not self.site.is_in_dataset else None
        self._report_set_aside()
        return Arrival(batch, info)

    def send(self, plan: Plan, step: int = 0) -> None:
        self.feed.schedule(plan, step)
        self._post()

    def begin(self, state: dict[str, Any] | None, *, resumes_data: bool, is_own: bool) -> bool:
        """Go on from ``state``, if there is one. Returns whether its plan holds for this sampler."""
        feed, progress, users_epoch = self.feed, self.progress, self.feed.epoch
        takes_plan = state is not None and feed.load_state_dict(state["feed"])
        if state is not None and resumes_data:
            progress.load_state_dict(state, is_own=is_own)
        elif state is None and feed.cursor is not None:  # The user gave the sampler its own state.
            progress.amend(cursors={} if self.site.workers else {0: feed.cursor})
        if state is not None and not self._loop.sets_epoch and (self.site.is_in_dataset or self.site.wrapper is None):
            self._obey_epoch(users_epoch)
        cursors = progress.seen.cursors
        if self.site.is_in_dataset:
            self._anchor(cursors)
            if not cursors and self._loop.sets_epoch:
                feed.set_epoch(max(feed.epoch, self._loop.epoch))
        if cursors and not self.site.workers:
            feed.resume(cursors[0])
        return takes_plan

    def end_pass(self) -> None:
        progress = self.progress
        self._report_set_aside()
        self._last_received.clear()
        if progress.seen.next_epoch is not None:
            progress.amend(cursors={})
        if self.site.is_in_dataset:  # No loop tells such a sampler of the next epoch.
            self._anchor(progress.seen.cursors if progress.outlives_epochs else {})
            self.feed.set_epoch(max(progress.seen.next_epoch or 0, self.feed.epoch))
            self.feed.schedule(self.feed.plan, self.feed.next_step)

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
            self.feed.set_epoch(max(epoch, self.feed.epoch) if self.site.is_in_dataset else epoch)

    def _post(self) -> bool:
        with self._notices.best_effort("sending a plan to the DataLoader's workers"):
            if self.feed.plan_file is not None:
                self.feed.plan_file.post(self.feed.plan, self.feed.epoch, self._anchors)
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
        self.feed.lookback = Lookback(workers * (loader.prefetch_factor or 0) + 4)
        return loader.persistent_workers or not workers

    def _anchor(self, cursors: dict[int, Cursor]) -> None:
        self._anchors = dict(cursors)
        self.feed.anchor = None if self.site.workers else cursors.get(0)

    def _check_follows(self, wrapped: BatchWithInfo) -> None:
        cursor, last = wrapped.draw.cursor, self._last_received.get(wrapped.worker)
        self._last_received[wrapped.worker] = cursor
        # A dataset other than Lhotse's wrapper may pass over batches on purpose.
        if last and cursor.step != last.step + 1 and hasattr(self.site.loader.dataset, "reset_on_iter"):
            raise MemGuardError(
                f"{self.feed.config.name} went from batch {last.step} to batch {cursor.step} within an epoch, so "
                "examples would be lost or repeated. Another iterator over the training DataLoader is open, and its "
                "dataset holds one stream. Give it a DataLoader of its own."
            )

    def _check_workers_differ(self, wrapped: BatchWithInfo) -> None:
        cursor = wrapped.draw.cursor
        others = (other for worker, other in self._last_received.items() if worker != wrapped.worker)
        if any((other.checksum, other.seed) == (cursor.checksum, cursor.seed) for other in others):
            self._notices.notice(
                "twin_workers",
                "warning: the DataLoader's workers read the same cuts with the same seed, so batches come twice.",
                "Split the cuts by worker, as CutSet.from_shar(split_for_dataloading=True) does.",
                once=True,
            )

    def _report_set_aside(self) -> None:
        examples, self.feed.set_aside = self.feed.set_aside, []
        self._report(examples, self.feed.cursor)

    def _report(self, examples: list[Example], cursor: Cursor | None) -> None:
        # Ranks that share a stream all set the same examples aside.
        if examples and (self.feed.placement()[1] == 0 or not self._skips.is_allowed):
            self._skips.set_aside(examples, among=cursor.read if cursor else 0)
