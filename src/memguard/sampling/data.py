"""The training data under the guard: their sampler, whenever the loop loads them, and its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from tempfile import TemporaryDirectory
from typing import Any

from memguard.diagnostics.ledger import Ledger, SkipCounter
from memguard.diagnostics.notices import Notices
from memguard.loop import Loop
from memguard.options import Options
from memguard.patches import Patches, Wrapped
from memguard.planning.buckets import Buckets
from memguard.planning.cursor import BatchInfo
from memguard.planning.plan import UNLIMITED
from memguard.planning.planner import Measurement, Planner
from memguard.ranks import RankGroup
from memguard.sampling.channel import Arrival, SamplerChannel
from memguard.sampling.controller import BatchSizeController
from memguard.sampling.feed import Feed
from memguard.sampling.loaders import SamplerSite, check_loader, find_sampler, why_unsteered
from memguard.sampling.plan_file import PlanFile
from memguard.sampling.progress import DataProgress
from memguard.stage import Stage, Step
from memguard.units import counted

# The budget answers these causes, so they say nothing against the batch's bucket.
_NOT_THE_BUCKET = ("other_process", "outside_allocator", "leak", "fragmentation")


class TrainingData:
    """With no memguard sampler in the DataLoader, every method passes its batch through or does nothing."""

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
        self._before_save = before_save
        self.controller: BatchSizeController | None = None
        self._loop, self._options, self._stage = loop, options, stage
        self._skips, self._ledger, self._notices = skips, ledger, notices
        #: What is undone when the run ends, and what is undone as soon as another DataLoader takes this one's place.
        self._run_patches, self._loader_patches = Patches(), Patches()
        self._loader: Any = None
        self._group: RankGroup | None = None
        self._plan_files: dict[int, PlanFile] = {}
        #: The state that the next sampler starts from, and whose it is: a "checkpoint", an earlier "run" or a "loader".
        self._saved: dict[str, Any] | None = None
        self._saved_by: str | None = None
        #: The loop's progress where the last DataLoader was left.
        self._saved_counters: Any = None
        #: The loop goes on with the epoch in which the earlier run stopped.
        self.continues_epoch = False
        self._is_fetching = False

    @property
    def progress(self) -> DataProgress | None:
        return self.controller.channel.progress if self.controller else None

    @property
    def counters(self) -> Any:
        """The loop's progress that goes with ``state_dict``, if it is known."""
        return self.progress.trained.counters if self.progress and self._saved_by != "checkpoint" else None

    def attach(self, loader: Any, accepts: Callable[[SamplerSite], bool] = lambda _: True) -> bool:
        """Steer the loader's sampler, before its first batch is drawn. Returns whether it has one to steer."""
        if self.controller is not None and loader is self._loader and self._saved_by != "checkpoint":
            progress = self.controller.channel.progress
            if not progress.outlives_epochs:
                progress.amend(cursors={})
            return True
        self.detach()
        site = find_sampler(loader, self._options.adopt_sampler, self._loader_patches)
        if site is None:
            self.name_unsteered(loader)
        if site is None or not accepts(site):
            return False
        check_loader(site, self._notices.world_size)
        self._loader, self.controller = loader, self._steer(site)
        self.controller.channel.set_fetching(self._is_fetching)
        return True

    def name_unsteered(self, loader: Any) -> None:
        if headline := why_unsteered(loader, self._options.adopt_sampler):
            detail = "It keeps its own batch sizes, and the guard's state has no place in its data."
            self._notices.notice("unsteered", f"warning: {headline}", detail, once=True, by_all_ranks=True)

    def detach(self) -> None:
        if self.controller is not None and self._saved_by != "checkpoint":
            self._saved, self._saved_by = self._state(self.controller, is_checkpoint=False), "loader"
            self._saved_counters = self.controller.channel.progress.seen.counters
        self._release()

    @contextmanager
    def fetching(self, *, is_new_pass: bool = False) -> Iterator[None]:
        """Around the loop's own use of the DataLoader. It ends early, once a batch has been received."""
        self._is_fetching = True
        if self.controller is not None:
            self.controller.channel.set_fetching(True)
            if is_new_pass:
                self.controller.channel.before_iterating()
        try:
            yield
        finally:
            self._is_fetching = False
            if self.controller is not None:
                self.controller.channel.set_fetching(False)

    def receive(self, batch: Any) -> Arrival:
        return self.controller.channel.receive(batch) if self.controller else Arrival(batch)

    def advance(self, arrival: Arrival, step: int | None) -> None:
        if self.progress is not None and arrival.info is not None:
            self.progress.advance(arrival.worker, arrival.info, step)

    def commit(self) -> None:
        if self.progress is not None:
            self.progress.commit()

    def pass_over(self, arrival: Arrival) -> None:
        """The loop ran no step on this batch. The other ranks count it all the same."""
        self.advance(arrival, None)
        if self.controller is not None and arrival.info is not None:
            self.controller.after_batch(arrival.info, is_last=self._loop.is_last_batch)

    def wants_watching(self, info: BatchInfo | None) -> bool:
        """Whether the batch's tensors may come near a kernel's index limit, so that their sizes should be seen."""
        if self.controller is None or info is None:
            return False
        return any(self.controller.planners[draw.sampler].index_limit.is_unsure(draw.shape) for draw in info.draws)

    def learn(self, step: Step, leak_rate: float, largest_elements: int) -> None:
        """Teach the planner what the batch needed. This rank does so alone. Only a watched step counts elements."""
        info, tracker, cause = step.facts.info, self._stage.tracker, step.diagnosis and step.diagnosis.cause
        if self.controller is None or info is None or self._options.keep_batches:
            return
        tracker.budget.leak_rate = leak_rate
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
            is_opening=not tracker.is_usual and not step.microbatches,
            is_oom=cause not in _NOT_THE_BUCKET and need_bytes > tracker.budget.gpu.usable_bytes,
        )
        self.controller.observe(info, measured)

    def replan(self, step: Step) -> None:
        """All ranks do this together."""
        if self.controller is not None and step.facts.info is not None:
            self.controller.after_batch(step.facts.info, is_last=self._loop.is_last_batch)

    def end_epoch(self, *, is_exhausted: bool) -> None:
        if self.controller is not None:
            self.controller.channel.progress.end_epoch(is_exhausted=is_exhausted)
            if is_exhausted:
                self.controller.note_end_of_data()

    def end_pass(self) -> None:
        if self.controller is not None:
            self.controller.channel.end_pass()

    def state_dict(self) -> dict[str, Any] | None:
        if self.controller is None or self._saved_by == "checkpoint":
            return self._saved
        return self._state(self.controller, is_checkpoint=True)

    def load_state_dict(self, state: dict[str, Any] | None, *, saved_by: str = "checkpoint") -> None:
        """It takes effect when a DataLoader is next attached."""
        self._saved, self._saved_by = state, saved_by

    def close(self) -> None:
        with self._run_patches:
            self._release()

    def _release(self) -> None:
        """A loop may save its sampler's state afterwards, as when it handles an exception outside the guard."""
        controller, self._loader, self.controller = self.controller, None, None
        self._loader_patches.close()
        if controller is None:
            return
        for index, feed in enumerate(controller.channel.feeds):
            trained = self._trained_state(controller.channel, index)
            feed.trained_state = partial(_unless_moved, feed.state_at(feed.cursor), trained)

    def _steer(self, site: SamplerSite) -> BatchSizeController:
        loop, options, notices, patches = self._loop, self._options, self._notices, self._loader_patches
        state, saved_by, self._saved_by = self._saved, self._saved_by, None
        if state is not None and (count := 1 + len(state.get("other_planners", ()))) != len(site.feeds):
            if saved_by == "checkpoint":
                headline = f"the checkpoint has {counted(count, 'sampler')}, and this run has {len(site.feeds)}."
                notices.notice("resume", headline, "The epoch starts again, with new plans.", by_all_ranks=True)
            state = None
        if state is None and any(feed.config.drops_loaded_state for feed in site.feeds):
            headline = "the adopted sampler had loaded a state of its own, whose batches cannot be reproduced."
            detail = "Its epoch starts again. The guard's state resumes exactly from now on."
            notices.notice("resume", headline, detail, once_for="adopted", by_all_ranks=True)
        if state is not None and saved_by == "run":
            at_start = _at_epoch_start(state, site.feeds[0], loop.epoch)
            state, saved_by = (state, "loader") if at_start and self.continues_epoch else (at_start, "run")
        if state is not None and saved_by == "checkpoint" and hasattr(site.loader, "next_iter_state"):
            # torchdata's StatefulDataLoader would skip to its own saved place as well.
            stateful: Any = site.loader
            stateful.next_iter_state = None
            patches.set(site.loader, "load_state_dict", Wrapped(stateful.load_state_dict, lambda *_: None))
        channel = SamplerChannel(
            site,
            loop,
            notices,
            self._skips,
            patches,
            self._get_plan_file,
            keeps_sizes=options.keep_batches,
        )
        is_own = saved_by == "loader"
        resumes_data = options.resume_data and (not is_own or site.is_in_dataset or loop.sets_epoch)
        takes_plans = channel.begin(state and state["link"], resumes_data=resumes_data, is_own=is_own)
        channel.progress.amend(counters=self._saved_counters if is_own else None)
        if state is not None and saved_by == "checkpoint":
            site.set_wrapper_epoch(channel.feed.epoch)
        for index, feed in enumerate(channel.feeds):
            feed.trained_state = partial(self._sampler_state, channel, index)
        planners = list(map(self._make_planner, channel.feeds))
        if notices.world_size > 1 and self._group is None:
            self._group = RankGroup(loop.device)
            self._run_patches.callback(self._group.close)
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

    def _make_planner(self, feed: Feed[Any]) -> Planner:
        if not self._options.set_aside:  # A frozen or a saved plan may do so.
            feed.schedule(replace(feed.plan, unfit_bytes=UNLIMITED))
        return Planner(
            feed.buckets,
            feed.plan,
            self._stage.tracker.budget,
            sets_aside=self._options.set_aside,
            has_peers=self._notices.world_size > 1,
            most_bytes=self._stage.most_bytes,
        )

    def _state(self, controller: BatchSizeController, *, is_checkpoint: bool) -> dict[str, Any]:
        progress = controller.channel.progress
        position = progress.trained if is_checkpoint else progress.seen
        first, *others = (planner.state_dict() for planner in controller.planners)
        return {"link": progress.state_dict(position), "planner": first, "other_planners": others}

    def _sampler_state(self, channel: SamplerChannel, index: int, drawn: dict[str, Any]) -> dict[str, Any]:
        """For a loop that saves ``sampler.state_dict()``, as icefall's does."""
        # A loader that asks while it fetches, as torchdata's does, keeps track of what was prefetched itself.
        if channel.is_fetching and hasattr(channel.site.loader, "state_dict"):
            return drawn
        self._before_save()
        if channel.site.workers:
            headline = "warning: the sampler runs in DataLoader workers, so its own state has no place in the epoch."
            self._notices.notice("state_in_workers", headline, "Save guard.state_dict() instead.", once=True)
        return self._trained_state(channel, index)

    def _trained_state(self, channel: SamplerChannel, index: int) -> dict[str, Any]:
        site, state = channel.site, channel.progress.state_dict(channel.progress.trained)
        cursor = None if site.workers else dict(state["cursors"]).get(index)
        is_users_epoch = not (site.is_in_dataset or site.wrapper is not None or self._loop.sets_epoch)
        own = [state["feed"], *state["other_feeds"]][index]
        epoch = min(own["epoch"], channel.feed.epoch) if is_users_epoch else own["epoch"]
        return {**own, "epoch": epoch, "cursor": cursor}

    def _get_plan_file(self, sampler: int) -> PlanFile:
        if sampler not in self._plan_files:
            folder = TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True)
            self._plan_files[sampler] = PlanFile(self._run_patches.enter_context(folder))
        return self._plan_files[sampler]


def _unless_moved(was_drawn: dict[str, Any], trained: dict[str, Any], drawn: dict[str, Any]) -> dict[str, Any]:
    return trained if drawn == was_drawn else drawn


def _at_epoch_start(state: dict[str, Any], feed: Feed[Any], epoch: int) -> dict[str, Any] | None:
    """A new run reads its data anew. None if the state was learned on other data."""
    link = state["link"]
    if Buckets.from_dict(link["feed"]["buckets"]).edges != feed.buckets.edges:
        return None
    first, *others = ({**saved, "epoch": epoch} for saved in (link["feed"], *link.get("other_feeds", ())))
    return {**state, "link": {**link, "feed": first, "other_feeds": others, "cursors": []}}
