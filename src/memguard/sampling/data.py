"""The training data under the guard: their sampler, whenever the loop loads them, and its state.

With no memguard sampler in the DataLoader, a step runs nothing of this package but this file.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

from memguard.diagnostics.ledger import Ledger, SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.errors import MemGuardError
from memguard.log import say
from memguard.loop import Loop
from memguard.options import Options
from memguard.patches import Patches
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import BatchInfo
from memguard.planning.plan import UNLIMITED
from memguard.planning.planner import Measurement, Planner
from memguard.ranks import RankGroup
from memguard.rescue.stage import Stage, Step
from memguard.sampling.channel import SamplerChannel
from memguard.sampling.controller import BatchSizeController
from memguard.sampling.core import SamplerCore, UnsteeredPass
from memguard.sampling.loaders import SamplerLocation, check_loader, find_sampler, why_unsteered
from memguard.sampling.position import DataPosition, Place, at_epoch_start, sampler_states
from memguard.units import counted

# The budget answers these causes, so they say nothing against the batch's bucket.
_NOT_THE_BUCKET = ("other_process", "outside_allocator", "leak", "fragmentation")


@dataclass(frozen=True)
class FetchedBatch:
    """A batch as the DataLoader gave it, and what the sampler knows of it."""

    batch: Any = None
    info: BatchInfo | None = None


class TrainingData:
    """Steers the sampler of the loop's DataLoader, and carries its state over to the next. With no sampler to steer,
    every method passes its batch through or does nothing."""

    def __init__(
        self,
        loop: Loop,
        options: Options,
        stage: Stage,
        skips: SkipCounter,
        ledger: Ledger,
        notices: Notices,
        before_save: Callable[[], None],
    ) -> None:
        self._loop, self._options, self._stage, self._before_save = loop, options, stage, before_save
        self._skips, self._ledger, self._notices = skips, ledger, notices
        #: Set while a sampler is steered. Where there are several, ``core`` is the first.
        self.controller: BatchSizeController | None = None
        self.position: DataPosition | None = None
        self.location: SamplerLocation | None = None
        self.core: SamplerCore | None = None
        #: That sampler's DataLoader as the loop has it, and what is undone as soon as another takes its place.
        self._loader: Any = None
        self._patches = Patches()
        self._group: RankGroup | None = None
        #: The state that the next sampler starts from, and whose it is: a "checkpoint", an earlier "run" or a "loader".
        self._saved: dict[str, Any] | None = None
        self._saved_by: str | None = None
        #: The loop's progress where the last DataLoader was left.
        self._saved_counters: Any = None
        #: The loop goes on with the epoch in which the earlier run stopped.
        self.continues_epoch = False
        #: A sampler has no ceiling, so its planner needs each step's forward measured apart.
        self.fills_budget = False
        self._is_fetching = False

    @property
    def counters(self) -> Any:
        """The loop's progress that goes with ``state_dict``, if it is known."""
        return self.position.trained.counters if self.position and self._saved_by != "checkpoint" else None

    # The DataLoader.

    def attach(self, loader: Any, accepts: Callable[[SamplerLocation], bool] = lambda _: True) -> bool:
        """Steer the loader's sampler, before its first batch is drawn. Returns whether it has one to steer."""
        if self.position is not None and loader is self._loader and self._saved_by != "checkpoint":
            self.position.begin_pass()
        else:
            self.detach()
            if (location := find_sampler(loader, self._options.adopt_sampler, self._patches)) is None:
                self.name_unsteered(loader)
            if location is None or not accepts(location):
                return False
            check_loader(location, self._notices.world_size)
            self.controller = self._steer(location)
            self._loader, self.location = loader, location
            self.position, self.core = self.controller.channel.position, location.cores[0]
            self.fills_budget = not all(core.config.ceiling.sets_batches for core in location.cores)
        assert self.controller is not None
        self.controller.channel.begin_pass()
        self.controller.channel.set_fetching(self._is_fetching)
        return True

    def name_unsteered(self, loader: Any) -> None:
        if headline := why_unsteered(loader, self._options.adopt_sampler):
            detail = "It keeps its own batch sizes, and the guard's state has no place in its data."
            self._notices.notice("unsteered", f"warning: {headline}", detail, once=True, by_all_ranks=True)

    def detach(self) -> None:
        if self.position is not None and self._saved_by != "checkpoint":
            self._saved, self._saved_by = self._state_at(self.position.seen), "loader"
            self._saved_counters = self.position.seen.counters
        self._release()

    def close(self) -> None:
        try:
            self._release()
        finally:
            if self._group is not None:
                self._group.close()

    def fetching(self, *, is_new_pass: bool = False) -> AbstractContextManager[None]:
        """Around the loop's own use of the DataLoader. It ends early, once a batch has been received.

        A DataLoader may be attached inside one that ``is_new_pass``.
        """
        return self._fetching(is_new_pass) if self.controller is not None or is_new_pass else nullcontext()

    # A batch.

    def receive(self, batch: Any) -> FetchedBatch:
        return FetchedBatch(*self.controller.channel.receive(batch)) if self.controller else FetchedBatch(batch)

    def advance(self, fetched: FetchedBatch, step: int | None) -> None:
        """A step begins on it, after ``step`` updates."""
        if self.position is not None and fetched.info is not None:
            self.position.advance(fetched.info, step)

    def pass_over(self, fetched: FetchedBatch) -> None:
        """The loop ran no step on this batch. The other ranks count it all the same."""
        self.advance(fetched, None)
        if self.controller is not None and fetched.info is not None:
            self.controller.after_batch(fetched.info, is_last=self._loop.is_last_batch)

    def weights_updated(self) -> None:
        """An optimizer has stepped, which the loop may not have counted yet."""
        if self.position is not None:
            self.position.settle()

    def wants_watching(self, step: Step) -> bool:
        """Whether the batch's tensors may come near a kernel's index limit, so that their sizes should be seen.

        Or it was prefetched before the allocator's trouble lowered the budget, and would meet that trouble again.
        """
        if self.controller is None or (info := step.facts.info) is None:
            return False
        budget = self._stage.tracker.budget
        if budget.backoff and budget.is_well_over(step.forecast.predicted_bytes or 0):
            return self.controller.channel.core.is_resized
        return any(self.controller.planners[draw.sampler].index_limit.is_unsure(draw.shape) for draw in info.draws)

    def learn(self, step: Step, leak_rate: float, largest_elements: int) -> None:
        """Teach the planner what the batch needed. This rank does so alone. Only a watched step counts elements."""
        info, tracker, cause = step.facts.info, self._stage.tracker, step.diagnosis and step.diagnosis.cause
        if self.controller is None or info is None or self._options.keep_batches:
            return
        tracker.budget.leak_rate = leak_rate
        if self.fills_budget:
            tracker.expect_full_gpu()
        if cause == "outlier" or step.is_skipped:
            return
        need_bytes = (step.microbatches and tracker.predict(step.facts.signature)) or tracker.batch_need_bytes
        measured = Measurement(
            step_bytes=need_bytes - tracker.resting_bytes,
            forward_bytes=tracker.needs.get("forward", 0) - tracker.resting_bytes,
            held_gradient_bytes=tracker.opening_gradient_bytes,
            gradient_bytes=tracker.model.fixed_bytes,
            elements=largest_elements,
            is_estimate=step.microbatches > 0,
            is_opening=not tracker.has_usual_start and not step.microbatches,
            is_oom=cause not in _NOT_THE_BUCKET and need_bytes > tracker.budget.gpu.usable_bytes,
        )
        self.controller.observe(info, measured)

    def replan(self, step: Step) -> None:
        """All ranks do this together."""
        if self.controller is not None and step.facts.info is not None:
            self.controller.after_batch(step.facts.info, is_last=self._loop.is_last_batch)

    def end_epoch(self, *, is_exhausted: bool) -> None:
        if self.controller is not None:
            self.controller.channel.position.end_epoch(is_exhausted=is_exhausted)
            if is_exhausted:
                self.controller.note_end_of_data()

    def end_pass(self) -> None:
        if self.controller is not None:
            self.controller.channel.end_pass()
            self.controller.channel.position.end_pass()

    # The saved state.

    def state_dict(self) -> dict[str, Any] | None:
        if self.position is None or self._saved_by == "checkpoint":
            return self._saved
        return self._state_at(self.position.place_to_save())

    def load_state_dict(self, state: dict[str, Any] | None, *, saved_by: str = "checkpoint") -> None:
        """It takes effect when a DataLoader is next attached."""
        self._saved, self._saved_by = state, saved_by

    def _state_at(self, place: Place) -> dict[str, Any]:
        assert self.controller is not None
        first, *others = (planner.state_dict() for planner in self.controller.planners)
        return {"link": self.controller.channel.position.state_dict(place), "planner": first, "other_planners": others}

    def _sampler_state(self, channel: SamplerChannel, index: int, drawn: dict[str, Any]) -> dict[str, Any]:
        """For a loop that saves ``sampler.state_dict()``."""
        # A loader that asks while it fetches, as torchdata's does, keeps track of what was prefetched itself.
        if channel.is_fetching and hasattr(channel.location.loader, "state_dict"):
            return drawn
        self._before_save()
        if channel.location.workers:
            headline = "warning: the sampler runs in DataLoader workers, so its own state has no place in the epoch."
            self._notices.notice("state_in_workers", headline, "Save guard.state_dict() instead.", once=True)
        return channel.position.sampler_state(index, channel.position.place_to_save())

    def _take_saved(self, location: SamplerLocation) -> tuple[dict[str, Any] | None, str | None]:
        """The state that holds for these samplers, if any does, and whose it is."""
        state, saved_by, self._saved_by, cores = self._saved, self._saved_by, None, location.cores
        tell = partial(self._notices.notice, "resume", by_all_ranks=True)
        if state is not None and (count := len(sampler_states(state["link"]))) != len(cores):
            if saved_by == "checkpoint":
                headline = f"the checkpoint has {counted(count, 'sampler')}, and this run has {len(cores)}."
                tell(headline, "The epoch starts again, with new plans.")
            state = None
        if saved_by != "checkpoint" and any(core.has_loaded_place for core in cores):
            state = None
        if state is None and any(core.config.drops_loaded_state for core in cores):
            headline = "the adopted sampler had loaded a state of its own, whose batches cannot be reproduced."
            tell(headline, "Its epoch starts again. The guard's state resumes exactly from now on.", once_for="adopted")
        if state is None or saved_by != "run":
            return state, saved_by
        if Buckets.from_dict(state["link"]["feed"]["buckets"]).edges != cores[0].buckets.edges:
            return None, saved_by  # It was learned on other data.
        if self.continues_epoch:
            return state, "loader"
        return {**state, "link": at_epoch_start(state["link"], self._loop.epoch)}, saved_by

    # Taking a sampler over, and letting it go.

    def _steer(self, location: SamplerLocation) -> BatchSizeController:
        loop, options, notices, patches = self._loop, self._options, self._notices, self._patches
        state, saved_by = self._take_saved(location)
        position, is_own = DataPosition(location, loop, notices), saved_by == "loader"
        channel = SamplerChannel(position, notices, self._skips, patches, keeps_sizes=options.keep_batches)
        resumes_data = options.resume_data and (not is_own or location.is_in_dataset or loop.sets_epoch)
        takes_plans = position.restore(state and state["link"], resumes_data=resumes_data, saved_by=saved_by)
        position.amend(counters=self._saved_counters if is_own else None)
        if state is not None and saved_by == "checkpoint":
            location.set_wrapper_epoch(position.epoch)
            if hasattr(location.loader, "next_iter_state"):
                # torchdata's StatefulDataLoader would skip to its own saved place as well.
                location.loader.next_iter_state = None
                patches.wrap(location.loader, "load_state_dict", lambda *_: None)
        for index, core in enumerate(location.cores):
            core.trained_state = partial(self._sampler_state, channel, index)
        planners = list(map(self._make_planner, location.cores))
        if notices.world_size > 1 and self._group is None:
            self._group = RankGroup(loop.device)
            if not self._group.is_on_host:
                headline = "gloo could not connect the ranks, so they agree on batch sizes through the default group."
                notices.notice("no_gloo", headline, "Each agreement then waits for the GPU.", by_all_ranks=True)
        controller = BatchSizeController(channel, planners, self._group, self._ledger, notices, patches)
        if state is not None and any(takes_plans):
            saved = [state["planner"], *state.get("other_planners", ())]
            for planner, own in compress(zip(planners, saved, strict=True), takes_plans):
                planner.load_state_dict(own)
            controller.replan()
        return controller

    def _make_planner(self, core: SamplerCore) -> Planner:
        if not self._options.set_aside:  # A frozen or a saved plan may do so.
            core.schedule(replace(core.plan, unfit_bytes=UNLIMITED))
        return Planner(
            core.buckets,
            core.plan,
            self._stage.tracker.budget,
            sets_aside=self._options.set_aside,
            has_peers=self._notices.world_size > 1,
            most_bytes=self._stage.most_bytes,
        )

    def _release(self) -> None:
        """A loop may save its sampler's state afterwards, as when it handles an exception outside the guard."""
        position = self.position
        self._loader = self.controller = self.position = self.location = self.core = None
        self._patches.close()
        if position is not None:
            for index, core in enumerate(position.location.cores):
                trained = position.sampler_state(index, position.trained)
                core.trained_state = partial(_unless_moved, core.state_at(core.cursor), trained)

    @contextmanager
    def _fetching(self, is_new_pass: bool) -> Iterator[None]:
        self._is_fetching = True
        if self.controller is not None:
            self.controller.channel.set_fetching(True)
            if is_new_pass:
                self.controller.channel.begin_pass()
        try:
            yield
        finally:
            self._is_fetching = False
            if self.controller is not None:
                self.controller.channel.set_fetching(False)


def _unless_moved(was_drawn: dict[str, Any], trained: dict[str, Any], drawn: dict[str, Any]) -> dict[str, Any]:
    return trained if drawn == was_drawn else drawn


class RepeatCheck:
    """Refuses to resume a loop that iterates its DataLoader itself, if that would train batches a second time.

    It also says so if the sampler goes on past batches that no step had.
    """

    def __init__(self) -> None:
        self._pass: UnsteeredPass | None = None
        self._saved: dict[str, Any] | None = None
        UnsteeredPass.latest = None

    def note_step(self, *, resumes_data: bool) -> None:
        """A step begins on a batch that no steered sampler drew."""
        now, UnsteeredPass.latest = UnsteeredPass.latest or self._pass, None
        saved, self._pass = self._saved, now
        if now and saved and now.cursor.epoch == saved["epoch"] and resumes_data:
            self._check_place(now, saved)
        self._saved = None
        if now is not None:
            now.trained = min(now.trained + 1, now.cursor.step)

    @staticmethod
    def _check_place(now: UnsteeredPass, saved: dict[str, Any]) -> None:
        """At the first step. Workers draw ahead, so a loop that skips to its place is past what was drawn then."""
        drawn = saved["trained"] if now.cursor.done else saved.get("drawn", saved["trained"])
        if now.trained < saved["trained"] and now.cursor.step <= drawn:
            raise MemGuardError(
                f"The guard's state was saved after {saved['trained']} batches of epoch {saved['epoch']}, and "
                f"{now.name} is giving them again: the state holds a place in the data only if the loop iterates "
                "guard.batches(loader). Do that from now on, and pass resume_data=False this once to start the epoch "
                "again; or load the sampler's own state."
            )
        if now.trained > saved["trained"]:
            say(
                f"warning: {now.name} goes on after {now.trained} batches of epoch {saved['epoch']}, of which the "
                f"guard saw {saved['trained']} trained.",
                "If the loop had fetched the others ahead, they are lost. Iterate guard.batches(loader) to keep them.",
            )

    def state_dict(self) -> dict[str, Any] | None:
        if (now := self._pass) is None:
            return self._saved
        is_all_trained = now.cursor.done and now.trained == now.cursor.step
        return None if is_all_trained else {"epoch": now.cursor.epoch, "trained": now.trained, "drawn": now.cursor.step}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved, self._pass = state, None
