"""The one owner of the place in the data. The sampler runs ahead of the steps, and the steps ahead of the weights.

1. A batch is seen once a step begins on it, or the loop passes over it.
2. It is trained once an optimizer has stepped since, the loop has counted an update (as for one that a GradScaler
   skipped), or the loop will never use its gradients.
3. Checkpoints hold the trained place. A pass goes on from the seen one, which the samplers are told.
4. A pass in which no batch was seen moves nothing, so a look at the first batch does not lose a loaded place.
5. A loop that saved after its pass, as during validation, may come back to that epoch. Nothing is left of it.
"""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.diagnostics.notices import Notices
from memguard.loop import Loop
from memguard.planning.cursor import BatchInfo, Cursor
from memguard.sampling.combined import progress_of
from memguard.sampling.loaders import SamplerLocation


@dataclass(frozen=True)
class Place:
    """A point in the data. It is only ever replaced, so a signal handler that saves at any line finds it whole."""

    #: By ``DataPosition.slot``. That is 0 for one sampler in this process.
    cursors: dict[int, Cursor] = field(default_factory=dict)
    #: Set once the next pass is to be a new epoch.
    next_epoch: int | None = None
    #: The loop's own progress at this point.
    counters: Any = None

    @property
    def consumed(self) -> int:
        return sum(cursor.consumed for cursor in self.cursors.values())


class DataPosition:
    """Tracks two places in a DataLoader's data: after the last batch seen, and after the last that was trained."""

    def __init__(self, location: SamplerLocation, loop: Loop, notices: Notices) -> None:
        self.location, self._loop, self._notices = location, loop, notices
        self._cores, self._outlives_epochs = location.cores, location.outlives_epochs
        self._slots = max(location.workers, 1) * len(self._cores)
        self.seen = self._trained = Place()
        #: The loop's count of updates when the last batch was seen, and whether that was in this pass.
        self._seen_at, self._has_moved = loop.step, False
        #: How many examples the last whole epoch had, and when this one's first step began and where that left it.
        self._epoch_size: int | None = None
        self._timed_from: tuple[float, Place] | None = None
        #: The loop has come back to an epoch that is all trained, and the samplers stand at the next.
        self.is_pass_empty = False

    @property
    def trained(self) -> Place:
        return self._trained if self._loop.step == self._seen_at else self.seen

    @property
    def epoch(self) -> int:
        """The one that the samplers are set to."""
        return self._cores[0].epoch

    @property
    def is_at_end(self) -> bool:
        return [cursor.done for cursor in self.seen.cursors.values()].count(True) == self._slots

    @property
    def share(self) -> float | None:
        """How much of the epoch's data steps have begun on. None where its size is not known."""
        return self._share_at(self.seen)

    @property
    def seconds_left(self) -> float | None:
        """Of the epoch, at its pace so far."""
        if self._timed_from is None or (share := self.share) is None:
            return None
        start, place = self._timed_from
        gained = share - (self._share_at(place) or 0)
        return (time.monotonic() - start) * (1 - share) / gained if gained > 0 else None

    def slot(self, worker: int, sampler: int) -> int:
        """Each worker has a copy of each sampler."""
        return worker * len(self._cores) + sampler

    def of_sampler(self, cursors: dict[int, Cursor], sampler: int) -> dict[int, Cursor]:
        """By worker."""
        count = len(self._cores)
        return {slot // count: cursor for slot, cursor in cursors.items() if slot % count == sampler}

    # What the loop does.

    def begin_pass(self) -> None:
        """The loop takes the same DataLoader up again."""
        if not self._has_moved and self.seen.cursors:
            self._go_on(users_epoch=self.epoch)
        elif not self._outlives_epochs:
            self.amend(cursors={})
        self._has_moved = self.is_pass_empty = False

    def advance(self, info: BatchInfo, step: int | None) -> None:
        """A step began on this batch after ``step`` updates. None if the loop passed over the batch."""
        loop, last = self._loop, self.seen
        self._trained = self.trained
        self._seen_at, self._has_moved = loop.step if step is None else step, True
        cursors = {self.slot(info.worker, draw.sampler): draw.cursor for draw in info.draws}
        self.seen = Place(last.cursors | cursors, None, loop.counters())
        if not last.cursors or self._timed_from is None:
            self._timed_from = time.monotonic(), self.seen
        if self.is_at_end:
            self._epoch_size = self.seen.consumed
        if loop.is_last_batch:
            self._see_last_batch()
        if step is None and self._trained is last:
            self._trained = self.seen

    def settle(self) -> None:
        """The weights now hold every batch seen, or never will."""
        self._trained = self.seen

    def amend(self, **changes: Any) -> None:
        """A change that no batch brings. It waits for the optimizer only if some batch does."""
        is_settled = self.trained is self.seen
        self.seen = replace(self.seen, **changes)
        if is_settled:
            self.settle()

    def end_epoch(self, *, is_exhausted: bool) -> None:
        """The loop has left the epoch, perhaps before its data ran out."""
        if is_exhausted and not self._has_moved:  # Accelerate does not count an empty pass.
            self.location.set_wrapper_epoch(self.epoch + 1)
        is_over = is_exhausted or not self._outlives_epochs
        next_epoch = self.seen.next_epoch or (self._following_epoch() if is_over else None)
        self.amend(next_epoch=next_epoch, counters=self._loop.counters(is_epoch_over=True))
        if not self._loop.will_use_gradients(is_epoch_over=True):
            self.settle()

    def end_pass(self) -> None:
        if self.seen.next_epoch is not None:
            self.amend(cursors={})
        if self.location.is_in_dataset:  # No loop tells such a sampler of the next epoch.
            self._set_epoch(max(self.seen.next_epoch or 0, self.epoch))

    # The saved state.

    def place_to_save(self) -> Place:
        """The trained place, once the loop has been asked about its gradients. That may wait for the device."""
        if self.trained is not self.seen and not self._loop.will_use_gradients():
            self.settle()
        return self.trained

    def state_dict(self, place: Place) -> dict[str, Any]:
        cursors = {} if place.next_epoch is not None else place.cursors
        # While the weights hold nothing of this run, a dataset may already have moved its sampler on an epoch.
        first_epoch = min([self.epoch, *(cursor.epoch for cursor in self.seen.cursors.values())])
        epoch = next((cursor.epoch for cursor in cursors.values()), place.next_epoch or first_epoch)
        first, *others = ({**core.state_at(None), "epoch": epoch} for core in self._cores)
        stored = [[slot, cursor.to_dict()] for slot, cursor in cursors.items()]
        state = {"feed": first, "other_feeds": others, "workers": self.location.workers, "cursors": stored}
        return state | {"epoch_size": self._epoch_size}

    def sampler_state(self, index: int, place: Place) -> dict[str, Any]:
        """``place`` as that sampler's own state, for a loop that saves that, as icefall's does."""
        location, core, state = self.location, self._cores[index], self.state_dict(place)
        own = sampler_states(state)[index]
        if own["epoch"] > core.epoch and not (location.is_in_dataset or location.wrapper or self._loop.sets_epoch):
            # The user moves it on.
            return core.state_at(core.cursor if core.is_epoch_given and core.cursor and core.cursor.done else None)
        return {**own, "cursor": None if location.workers else dict(state["cursors"]).get(index)}

    def restore(self, state: dict[str, Any] | None, *, resumes_data: bool, saved_by: str | None) -> list[bool]:
        """Go on from ``state``, if there is one. It is a "checkpoint"'s, an earlier "run"'s or the last "loader"'s.

        Returns for each sampler whether the saved plan holds for it.
        """
        cores, users_epoch, takes_plans = self._cores, None if state is None else self.epoch, []
        if state is not None:
            takes_plans = [core.load_state_dict(own) for core, own in zip(cores, sampler_states(state), strict=True)]
            is_endless = any(core.source.is_endless for core in cores)
            if resumes_data and saved_by == "checkpoint" and self.share is None and not is_endless:
                self._epoch_size = state.get("epoch_size")
            if resumes_data and state["cursors"]:
                self._take_cursors(state, is_own=saved_by == "loader")
            elif resumes_data and saved_by == "checkpoint" and cores[0].is_epoch_given and not self._loop.sets_epoch:
                self.is_pass_empty = users_epoch == self.epoch - 1
        elif not self.location.workers:  # The user may have given the sampler its own state.
            self.amend(cursors={index: core.cursor for index, core in enumerate(cores) if core.cursor})
        if self.is_pass_empty:
            self._tell(f"the checkpoint was made after the last batch of epoch {users_epoch}, so this pass is empty.")
        self._go_on(None if self.is_pass_empty else users_epoch)
        return takes_plans

    def _take_cursors(self, state: dict[str, Any], *, is_own: bool) -> None:
        """If they hold for this run. Either way, say what that means for the epoch."""
        cursors = {slot: Cursor.from_dict(cursor) for slot, cursor in state["cursors"]}
        was, world_size = next(iter(cursors.values())).world_size, self._cores[0].placement()[0]
        again, workers = f"epoch {self.epoch} starts again, so its first examples are trained twice", state["workers"]
        if self._notices.world_size > 1 and world_size == 1 and not is_own:
            self._tell(f"{again}: each rank reads its own data, and a checkpoint holds only the first rank's place.")
        elif max(workers, 1) != max(self.location.workers, 1):
            self._tell(
                f"{again}: each of {workers} workers had its own data, and now there are {self.location.workers}."
            )
        else:
            self.amend(cursors=cursors)
            if was != world_size:
                self._tell(
                    f"the checkpoint was made with a world size of {was}, and this run has {world_size}.",
                    f"The rest of epoch {self.epoch} is shared among the new ranks, with nothing lost or repeated. It "
                    "takes a different number of steps, each with a different effective batch size.",
                )

    def _go_on(self, users_epoch: int | None) -> None:
        """Make the next pass begin at the seen place. Samplers inside a dataset get it with their orders."""
        location, loop = self.location, self._loop
        if users_epoch is not None and not loop.sets_epoch and (location.is_in_dataset or location.wrapper is None):
            self._obey_epoch(users_epoch)
        if location.is_in_dataset and loop.sets_epoch and not self.seen.cursors:
            self._set_epoch(max(self.epoch, loop.epoch))
        for index, cursor in () if location.workers else self.seen.cursors.items():
            self._cores[index].resume(cursor)
            location.set_wrapper_epoch(cursor.epoch)

    def _obey_epoch(self, epoch: int) -> None:
        """Where the user sets the sampler's epoch, a later one than the state's is meant."""
        saved = next((cursor.epoch for cursor in self.seen.cursors.values()), epoch)
        if epoch > saved:
            if not self.is_at_end:
                headline = f"the saved state is inside epoch {saved}, but the sampler was set to {epoch}."
                self._tell(headline, "The rest of that epoch is not trained.")
            self.amend(cursors={})
        if not self.seen.cursors:
            self._set_epoch(max(epoch, self.epoch) if self.location.is_in_dataset else epoch)

    def _see_last_batch(self) -> None:
        is_cut_short = not self.is_at_end and self._loop.is_at_batch_limit
        if is_cut_short and self._outlives_epochs:
            return
        self.seen = replace(self.seen, next_epoch=self._following_epoch())
        is_shuffled_whole = all(core.source.shuffle and core.source.is_in_memory for core in self._cores)
        if is_cut_short and not is_shuffled_whole and not self._loop.has_one_epoch:
            self._notices.notice(
                "unread",
                "warning: limit_train_batches ended the epoch, and the next reads the data from their start again.",
                "Unless their order changes, the later examples are never trained. Use max_steps, with "
                "val_check_interval.",
                once=True,
                by_all_ranks=True,
            )

    def _share_at(self, place: Place) -> float | None:
        # Workers each read a part of their sampler's data, or all of it: only a whole epoch shows which.
        given, size = place.consumed, self._epoch_size or math.nan
        if self._epoch_size is None and self.location.workers <= 1 and not self._cores[0].reads_its_own:
            cursors = {self._cores[slot]: cursor for slot, cursor in place.cursors.items()}
            given, size = progress_of(self.location.sampler, cursors)
        return min(given / size, 1.0) if 0 < size < math.inf else None

    def _following_epoch(self) -> int:
        epochs = [cursor.epoch for cursor in self.seen.cursors.values()] or [self.epoch]
        return max(self._loop.epoch * self._loop.sets_epoch, *epochs) + 1

    def _set_epoch(self, epoch: int) -> None:
        for core in self._cores:
            core.set_epoch(epoch)

    def _tell(self, *lines: str) -> None:
        self._notices.notice("resume", *lines, by_all_ranks=True)


def sampler_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Each sampler's part of a ``DataPosition``'s state."""
    return [state["feed"], *state.get("other_feeds", ())]


def at_epoch_start(state: dict[str, Any], epoch: int) -> dict[str, Any]:
    """A ``DataPosition``'s state with the same plans, for a run that reads its data anew."""
    first, *others = ({**own, "epoch": epoch} for own in sampler_states(state))
    return {**state, "feed": first, "other_feeds": others, "cursors": []}
