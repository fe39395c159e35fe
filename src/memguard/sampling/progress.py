"""Where in the data training stands. The sampler runs ahead of the steps, and the steps ahead of the weights.

1. A batch is seen once a step begins on it.
2. It is trained once the loop's count of updates has moved on, also by an update that a GradScaler skipped.
3. ``commit`` is for what that count does not show: weights that have changed before the loop has counted the update,
   and gradients that no update will use.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.diagnostics.notices import Notices
from memguard.loop import Loop
from memguard.planning.cursor import BatchInfo, Cursor
from memguard.sampling.feed import Feed


@dataclass(frozen=True)
class Position:
    """Never edited, only replaced, so that a signal handler that saves at any line finds it whole."""

    #: By ``DataProgress.slot``. That is 0 for one sampler in this process.
    cursors: dict[int, Cursor] = field(default_factory=dict)
    #: Set once the next pass is to be a new epoch.
    next_epoch: int | None = None
    #: The loop's own progress at this point.
    counters: Any = None


class DataProgress:
    """Tracks two places in the data: the last batch seen, and the last that was trained. Checkpoints save the second.

    With ``outlives_epochs``, a stream goes on where the loop ended an epoch.
    """

    def __init__(
        self, loop: Loop, notices: Notices, feeds: Sequence[Feed[Any]], workers: int, *, outlives_epochs: bool
    ) -> None:
        self.seen = self._trained = Position()
        #: The loop's count of updates when the last batch was seen.
        self._seen_at = loop.step
        self.outlives_epochs = outlives_epochs
        self._loop, self._notices, self._feeds, self._workers = loop, notices, feeds, workers
        self._feed = feeds[0]
        #: How many examples the last whole epoch had, and when this one's first step began and where that left it.
        self._epoch_size: int | None = None
        self._timed_from: tuple[float, Position] | None = None

    @property
    def trained(self) -> Position:
        return self._trained if self._loop.step == self._seen_at else self.seen

    @property
    def is_at_end(self) -> bool:
        return sum(cursor.done for cursor in self.seen.cursors.values()) == max(self._workers, 1) * len(self._feeds)

    @property
    def share(self) -> float | None:
        """How much of the epoch's data steps have begun on. None where its size is not known."""
        return self._share_at(self.seen)

    @property
    def seconds_left(self) -> float | None:
        """Of the epoch, at its pace so far."""
        if self._timed_from is None or (share := self.share) is None:
            return None
        start, position = self._timed_from
        gained = share - (self._share_at(position) or 0)
        return (time.monotonic() - start) * (1 - share) / gained if gained > 0 else None

    def slot(self, worker: int, sampler: int) -> int:
        """Each worker has a copy of each sampler."""
        return worker * len(self._feeds) + sampler

    def of_sampler(self, cursors: dict[int, Cursor], sampler: int) -> dict[int, Cursor]:
        """By worker."""
        count = len(self._feeds)
        return {slot // count: cursor for slot, cursor in cursors.items() if slot % count == sampler}

    def advance(self, worker: int, info: BatchInfo, step: int | None) -> None:
        """A step began on this batch after ``step`` updates. None if the loop passed over the batch."""
        self._trained = self.trained
        is_settled, self._seen_at = self._trained is self.seen, self._loop.step if step is None else step
        self._see(worker, info)
        if step is None and is_settled:
            self.commit()

    def _see(self, worker: int, info: BatchInfo) -> None:
        loop, cursors = self._loop, {self.slot(worker, draw.sampler): draw.cursor for draw in info.draws}
        is_first, self.seen = not self.seen.cursors, Position({**self.seen.cursors, **cursors}, None, loop.counters())
        if is_first or self._timed_from is None:
            self._timed_from = time.monotonic(), self.seen
        if self.is_at_end:
            self._epoch_size = _consumed(self.seen)
        if not loop.is_last_batch:
            return
        is_cut_short = not self.is_at_end and loop.is_at_batch_limit
        if is_cut_short and not self.outlives_epochs:
            self._warn_of_the_unread()
        if not (is_cut_short and self.outlives_epochs):
            self.seen = replace(self.seen, next_epoch=self._following_epoch())

    def commit(self) -> None:
        """The weights now hold every batch seen, or never will."""
        self._trained = self.seen

    def amend(self, **changes: Any) -> None:
        """A change that no batch brings. It waits for the optimizer only if some batch does."""
        is_committed = self.trained is self.seen
        self.seen = replace(self.seen, **changes)
        if is_committed:
            self.commit()

    def end_epoch(self, *, is_exhausted: bool) -> None:
        """The loop has left the epoch, perhaps before its data ran out."""
        is_over = is_exhausted or not self.outlives_epochs
        next_epoch = self.seen.next_epoch or (self._following_epoch() if is_over else None)
        self.amend(next_epoch=next_epoch, counters=self._loop.counters(is_epoch_over=True))

    def state_dict(self, position: Position) -> dict[str, Any]:
        trained = {} if position.next_epoch is not None else position.cursors
        state, *others = (feed.state_at(None) for feed in self._feeds)
        epoch = next((cursor.epoch for cursor in trained.values()), position.next_epoch or self._first_epoch(state))
        cursors = [[slot, cursor.to_dict()] for slot, cursor in trained.items()]
        return {
            "feed": {**state, "epoch": epoch},
            "other_feeds": [{**other, "epoch": epoch} for other in others],
            "workers": self._workers,
            "cursors": cursors,
        }

    def load_state_dict(self, state: dict[str, Any], *, is_own: bool) -> None:
        """Take the saved cursors if they hold for this run, and say what that means for the epoch.

        ``is_own`` says that the state is this rank's, and not a checkpoint's.
        """
        cursors = {slot: Cursor.from_dict(cursor) for slot, cursor in state["cursors"]}
        if not cursors:
            return
        epoch = self._feed.epoch
        was, world_size = next(iter(cursors.values())).world_size, self._feed.placement()[0]
        if obstacle := self._resume_obstacle(state["workers"], is_others=not is_own and world_size == 1):
            headline = f"epoch {epoch} starts again, so its first examples are trained twice: {obstacle}."
            self._notices.notice("resume", headline, by_all_ranks=True)
            return
        self.amend(cursors=cursors)
        if was != world_size:
            self._notices.notice(
                "resume",
                f"the checkpoint was made with a world size of {was}, and this run has {world_size}.",
                f"The rest of epoch {epoch} is shared among the new ranks, with nothing lost or repeated. It takes a "
                "different number of steps, each with a different effective batch size.",
                by_all_ranks=True,
            )

    def _share_at(self, position: Position) -> float | None:
        # Workers each read a part of their sampler's data, or all of it: only a whole epoch shows which.
        if (size := self._epoch_size) is None and self._workers <= 1 and not self._feed.reads_its_own:
            sizes = [feed.size for feed in self._feeds]
            size = None if None in sizes else sum(filter(None, sizes))
        return min(_consumed(position) / size, 1.0) if size else None

    def _first_epoch(self, state: dict[str, Any]) -> int:
        """While the weights hold nothing of this run. By then a dataset may have moved its sampler on an epoch."""
        return int(min([state["epoch"], *(cursor.epoch for cursor in self.seen.cursors.values())]))

    def _following_epoch(self) -> int:
        epochs = [cursor.epoch for cursor in self.seen.cursors.values()] or [self._feed.epoch]
        return max(self._loop.epoch * self._loop.sets_epoch, *epochs) + 1

    def _resume_obstacle(self, saved_workers: int, *, is_others: bool) -> str | None:
        if self._notices.world_size > 1 and is_others:
            return "each rank reads its own data, and a checkpoint holds only the first rank's place"
        if max(saved_workers, 1) != max(self._workers, 1):
            return f"each of {saved_workers} workers had its own data, and now there are {self._workers}"
        return None

    def _warn_of_the_unread(self) -> None:
        if not all(feed.config.is_shuffled_whole for feed in self._feeds) and not self._loop.has_one_epoch:
            self._notices.notice(
                "unread",
                "warning: limit_train_batches ended the epoch, and the next reads the data from their start again.",
                "Unless their order changes, the later examples are never trained. Use max_steps, with "
                "val_check_interval.",
                once=True,
                by_all_ranks=True,
            )


def _consumed(position: Position) -> int:
    return sum(cursor.consumed for cursor in position.cursors.values())
