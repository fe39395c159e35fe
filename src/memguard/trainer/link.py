"""The guard's line to its sampler: draws come up it, and plans go down."""

from tempfile import TemporaryDirectory
from typing import Any

from memguard.batches.signature import Example
from memguard.errors import MemGuardError
from memguard.planning.plan import Plan
from memguard.sampling.batch_info import BatchWithInfo, unpack
from memguard.sampling.cursor import Cursor
from memguard.sampling.feed import Feed
from memguard.sampling.lookback import Lookback
from memguard.sampling.plan_file import PlanFile
from memguard.sampling.stream import BatchInfo
from memguard.trainer.context import Context
from memguard.trainer.loaders import Found
from memguard.trainer.place import Place
from memguard.trainer.turn import Turn

#: A true value for Lhotse's ``reset_on_iter``, by which a second look tells that the user's was false.
_RESETS_FOR_THE_GUARD = "memguard"


class Link:
    def __init__(self, context: Context, found: Found) -> None:
        self.feed: Feed[Any] = found.sampler.feed
        self._context, self._found = context, found
        self._worker = 0
        #: Where each copy of a sampler inside a dataset goes on from, whenever a new iterator is made.
        self._anchors: dict[int, Cursor] = {}
        self._last_received: dict[int, Cursor] = {}

        self.feed.steer()
        context.patches.callback(self.feed.release)
        self.turn = Turn(found, context.patches)
        self.feed.is_trainers_pass = self.turn.is_trainers
        outlives_epochs = found.is_in_dataset and self._enter_dataset()
        self.place = Place(context, self.feed, found.workers, outlives_epochs=outlives_epochs)

    @property
    def is_shared(self) -> bool:
        """Whether the ranks cut one stream between them, and so must change plans at the same step."""
        return self.feed.placement()[0] > 1

    def receive(self, batch: Any) -> tuple[Any, BatchInfo | None]:
        """The batch as the user knows it, and the draw that it was made from."""
        self.turn.set(is_trainers=False)
        batch, parcel = unpack(batch)
        if parcel is not None:
            self._worker = parcel.worker
            self._check_follows(parcel)
            self._check_workers_differ(parcel)
            self._report(parcel.set_aside, parcel.draw.cursor)
            return batch, parcel.draw
        draw = self.feed.draws.popleft() if self.feed.draws and not self._found.is_in_dataset else None
        self._report_set_aside()
        return batch, draw

    def mark_trained(self, draw: BatchInfo) -> None:
        self.place.mark_trained(self._worker, draw.cursor)

    def send(self, plan: Plan, step: int = 0) -> None:
        self.feed.schedule(plan, step)
        if self.feed.plan_file is not None:
            self.feed.plan_file.post(plan, self.feed.epoch, self._anchors)

    def end_epoch(self) -> None:
        place = self.place
        self._report_set_aside()
        self._last_received.clear()
        if place.next_epoch is not None:
            place.cursors.clear()
        if self._found.is_in_dataset:  # Lightning does not tell such a sampler of the next epoch.
            self._anchor(place.cursors if place.outlives_epochs else {})
            self.feed.set_epoch(place.next_epoch or self.feed.epoch)
            self.send(self.feed.plan, self.feed.next_step)

    def begin(self, state: dict[str, Any] | None, *, is_reload: bool) -> bool:
        """Go on from ``state``, if there is one. Returns whether its plan holds for this sampler."""
        takes_plan = state is not None and self.feed.load_state_dict(state["feed"])
        if state is not None:
            self.place.load_state_dict(state, is_reload=is_reload)
        if self._found.is_in_dataset:
            self._anchor(self.place.cursors)
            if not self.place.cursors:
                self.feed.set_epoch(max(self.feed.epoch, self._context.trainer.current_epoch))
        if self.place.cursors and not self._found.workers:
            self.feed.resume(self.place.cursors[0])
        return takes_plan

    def _enter_dataset(self) -> bool:
        """Returns whether the dataset keeps its stream from one epoch to the next, as Lhotse's wrapper does."""
        context, loader, workers = self._context, self._found.loader, self._found.workers
        if workers:
            if context.plan_file is None:
                context.plan_file = PlanFile(context.patches.enter_context(TemporaryDirectory(prefix="memguard-")))
            self.feed.plan_file = context.plan_file
        if getattr(loader.dataset, "reset_on_iter", True) not in (False, _RESETS_FOR_THE_GUARD):
            return False
        # The wrapper would go on after what was prefetched. The sampler goes on after what was trained.
        context.patches.set(loader.dataset, "reset_on_iter", _RESETS_FOR_THE_GUARD)
        self.feed.lookback = Lookback(workers * (loader.prefetch_factor or 0) + 4)
        return loader.persistent_workers or not workers

    def _anchor(self, cursors: dict[int, Cursor]) -> None:
        self._anchors = dict(cursors)
        self.feed.anchor = None if self._found.workers else cursors.get(0)

    def _check_follows(self, parcel: BatchWithInfo) -> None:
        cursor, last = parcel.draw.cursor, self._last_received.get(parcel.worker)
        self._last_received[parcel.worker] = cursor
        # A dataset other than Lhotse's wrapper may pass over batches on purpose.
        if last and cursor.step != last.step + 1 and hasattr(self._found.loader.dataset, "reset_on_iter"):
            raise MemGuardError(
                f"{self.feed.config.name} went from batch {last.step} to batch {cursor.step} within an epoch, so "
                "examples would be lost or repeated. Another iterator over the training DataLoader is open, and its "
                "dataset holds one stream. Give it a DataLoader of its own."
            )

    def _check_workers_differ(self, parcel: BatchWithInfo) -> None:
        cursor = parcel.draw.cursor
        twins = (other for worker, other in self.place.cursors.items() if worker != parcel.worker)
        if any((other.checksum, other.seed) == (cursor.checksum, cursor.seed) for other in twins):
            self._context.journal.notice(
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
        if examples and (self.feed.placement()[1] == 0 or self._context.options.on_unfit == "raise"):
            self._context.skips.set_aside(examples, among=cursor.read if cursor else 0)
