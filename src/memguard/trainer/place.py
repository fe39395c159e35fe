"""Where in the data training stands. The sampler runs ahead, so that is after the last draw that was trained."""

from typing import Any

from memguard.sampling.cursor import Cursor
from memguard.sampling.feed import Feed
from memguard.trainer.context import Context


class Place:
    """With ``outlives_epochs``, a stream goes on where ``limit_train_batches`` ended an epoch."""

    def __init__(self, context: Context, feed: Feed[Any], workers: int, *, outlives_epochs: bool) -> None:
        #: By worker, or under 0 for a sampler in this process.
        self.cursors: dict[int, Cursor] = {}
        #: Set once the next pass is to be a new epoch.
        self.next_epoch: int | None = None
        self.outlives_epochs = outlives_epochs
        self._context, self._feed, self._workers = context, feed, workers

    @property
    def is_at_end(self) -> bool:
        return sum(cursor.done for cursor in self.cursors.values()) == max(self._workers, 1)

    def mark_trained(self, worker: int, cursor: Cursor) -> None:
        trainer = self._context.trainer
        self.cursors[worker], self.next_epoch = cursor, None
        if not trainer.is_last_batch:
            return
        is_cut_short = not self.is_at_end and self._context.seam.batch_idx + 1 >= trainer.num_training_batches
        if is_cut_short and not self.outlives_epochs:
            self._warn_of_the_unread()
        if not (is_cut_short and self.outlives_epochs):
            self.mark_over()

    def mark_over(self) -> None:
        epochs = [cursor.epoch for cursor in self.cursors.values()] or [self._feed.epoch]
        self.next_epoch = max(self._context.trainer.current_epoch, *epochs) + 1

    def state_dict(self) -> dict[str, Any]:
        trained = {} if self.next_epoch is not None else self.cursors
        state = self._feed.state_at(None)
        epoch = next((cursor.epoch for cursor in trained.values()), self.next_epoch or state["epoch"])
        cursors = [[worker, cursor.to_dict()] for worker, cursor in trained.items()]
        return {"feed": {**state, "epoch": epoch}, "workers": self._workers, "cursors": cursors}

    def load_state_dict(self, state: dict[str, Any], *, is_reload: bool) -> None:
        """Take the saved cursors if they hold for this run, and say what that means for the epoch.

        After a reload of the DataLoader the state is this rank's own, not a checkpoint's.
        """
        cursors = {worker: Cursor.from_dict(cursor) for worker, cursor in state["cursors"]}
        if not cursors or not self._context.options.resume_data:
            return
        journal, epoch = self._context.journal, self._feed.epoch
        was, world_size = next(iter(cursors.values())).world_size, self._feed.placement()[0]
        if obstacle := self._resume_obstacle(state["workers"], is_others=not is_reload and world_size == 1):
            headline = f"epoch {epoch} starts again, so its first examples are trained twice: {obstacle}."
            journal.notice("resume", headline, by_all_ranks=True)
            return
        self.cursors = cursors
        if was != world_size:
            journal.notice(
                "resume",
                f"the checkpoint was made with a world size of {was}, and this run has {world_size}.",
                f"The rest of epoch {epoch} is shared among the new ranks, with nothing lost or repeated. It takes a "
                "different number of steps, each with a different effective batch size.",
                by_all_ranks=True,
            )

    def _resume_obstacle(self, saved_workers: int, *, is_others: bool) -> str | None:
        if self._context.journal.world_size > 1 and is_others:
            return "each rank reads its own data, and a checkpoint holds only the first rank's place"
        if max(saved_workers, 1) != max(self._workers, 1):
            return f"each of {saved_workers} workers had its own data, and now there are {self._workers}"
        return None

    def _warn_of_the_unread(self) -> None:
        if not self._feed.config.is_shuffled_whole and self._context.trainer.max_epochs != 1:
            self._context.journal.notice(
                "unread",
                "warning: limit_train_batches ended the epoch, and the next reads the data from their start again.",
                "Unless their order changes, the later examples are never trained. Use max_steps, with "
                "val_check_interval.",
                once=True,
                by_all_ranks=True,
            )
