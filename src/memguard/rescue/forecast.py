"""Telling, before a step, whether it will fit and what help it should get."""

import math
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter

from torch import Tensor, nn

from memguard.batches.signature import Signature
from memguard.memory.bounds import Bounds
from memguard.memory.footprint import parameters_of, size_of
from memguard.memory.peaks import PeakTracker
from memguard.rescue.keeper import ReserveKeeper

_FIRST_STEPS = 3  # The optimizer makes its state, and DDP its buckets a second time.
_WARY_STEPS = 8
_TRUSTED_STEPS = 4
_REVIEW_STEPS = 8  # What a usual step can do without is done so often.
_TURN_STEPS = 128  # A heavy step that comes back within so many takes turns with the light ones.
# A batch that should fill the GPU, and needs over this many times as much, may outgrow the standing reserve.
_ERRATIC_FACTOR = 4 / 3
_ERRATIC_STEPS, _LONGEST_GAP = 256, 512
_NEIGHBOUR_SHARE = 0.02  # Of the GPU.
_NEAR = 1.15  # A batch within this factor of a measured one is not a new shape.
_SURPRISE = 0.1  # Of the room.
_AIM = 0.85  # The share of the room that a recomputed step is to fill. The rest is for the replay and the cache.
_requires_grad = attrgetter("requires_grad")


@dataclass(slots=True)
class Forecast:
    """What is expected of one forward and backward."""

    #: Its need, by the memory model.
    predicted_bytes: int | None = None
    #: It is predicted not to fit the GPU.
    is_too_large: bool = False
    #: The GPU and the host together cannot hold it, by a prediction that can be trusted.
    is_hopeless: bool = False
    #: Its operators are retried.
    is_watched: bool = False
    #: The activations to drop from the start, and what is expected to spill even so.
    drop_bytes: int = 0
    spill_bytes: int = 0
    #: How far past the GPU it may go at worst. 0 if measured steps show that it fits, or that ones very like it do.
    most_excess_bytes: float = 0
    #: Blocks are recorded only once they are on course to need more than this. At 0 they are from the first on.
    trusted_bytes: int = 0


class ErraticSteps:
    """Tracks steps that did not fit and needed far more than their shapes suggested, as with random augmentation.

    After one, more are expected for ``_ERRATIC_STEPS`` steps plus four times the longest gap between two of them.
    """

    def __init__(self) -> None:
        #: None until there has been one.
        self._longest_gap: int | None = None
        self._until = self._latest = 0

    def are_expected(self, step: int) -> bool:
        return step <= self._until

    def note(self, step: int) -> None:
        self._longest_gap = 0 if self._longest_gap is None else max(self._longest_gap, step - self._latest)
        self._latest, self._until = step, step + _ERRATIC_STEPS + 4 * min(self._longest_gap, _LONGEST_GAP)

    def saved_gap(self, step: int) -> int | None:
        """What a checkpoint keeps for ``resume``: the longest gap, or None if no more are expected."""
        return self._longest_gap if self.are_expected(step) else None

    def resume(self, longest_gap: int | None, step: int) -> None:
        self._longest_gap, self._latest = longest_gap, step
        if longest_gap is not None:
            self.note(step)


class Forecaster:
    """Keeps what one stage's steps have shown. Sizes are above resting memory, and the *room* is what the GPU has.

    ``trained`` is the model, if this stage trains it.
    """

    def __init__(self, tracker: PeakTracker, keeper: ReserveKeeper, trained: nn.Module | None = None) -> None:
        #: Of a step's need, the share that recomputing can save.
        self.droppable_share = 0.0
        #: A step has needed far less than those before it, perhaps since it left layers out.
        self.has_lightened = False
        self.erratic = ErraticSteps()
        #: The tracker's count of steps when more layers last began to be trained.
        self.unfrozen_at = 0
        self._tracker, self._keeper, self._trained = tracker, keeper, trained
        self._needs = Bounds()
        #: The batches for which recomputing was enough.
        self._recomputed = Bounds()
        self._wary_until = _FIRST_STEPS
        self._measured = 0
        #: When that last was, until when light and heavy steps are taken to take turns, and when one last did not fit.
        self._lightened_at, self._turns_until, self._overflowed_at = -_TURN_STEPS, 0, -_TURN_STEPS
        #: When layers were last frozen, which explains lighter steps.
        self._frozen_at = -_TURN_STEPS
        #: The latest batch's predicted need while erratic steps are expected, and otherwise infinite.
        self._predicted_bytes: float = math.inf
        #: The latest batch that was forecast, and its ``Bounds.bound``.
        self._latest: tuple[Signature | None, float, float] = None, math.inf, math.inf
        self._parameters: list[Tensor] = []
        self._frozen: list[Tensor] = []
        #: How many of them are trained, for how many the bounds hold, and the step at which that was last counted.
        self._trained_count = self._bounded_count = self._reviewed_at = 0
        self._foreign_bytes = tracker.budget.gpu.foreign_bytes

    @property
    def is_wary(self) -> bool:
        """Whether the step in hand, or between steps the next one, is watched whatever its batch."""
        return self._tracker.steps <= self._wary_until

    def beware(self, steps: int = _WARY_STEPS) -> None:
        """Watch the step in hand, and so many after it."""
        self._wary_until = max(self._wary_until, self._tracker.steps + steps)

    def notice_changes(self) -> None:
        """Call as a step opens. After a neighbour's arrival, or once more layers are trained, steps are watched."""
        tracker, gpu = self._tracker, self._tracker.budget.gpu
        if gpu.foreign_bytes > self._foreign_bytes + _NEIGHBOUR_SHARE * gpu.capacity_bytes:
            self.beware()
        self._foreign_bytes = gpu.foreign_bytes
        is_due = tracker.steps <= self._wary_until or not tracker.steps % _REVIEW_STEPS
        if is_due or any(map(_requires_grad, self._frozen)):
            self._review_frozen()

    def forget(self) -> None:
        """More layers are trained, so earlier steps bound nothing."""
        self._needs, self._recomputed, self.unfrozen_at = Bounds(), Bounds(), self._tracker.steps
        self.beware(_FIRST_STEPS)
        self._note_heavy_step()
        self._tracker.let_go()

    def let_go(self) -> None:
        self._parameters, self._frozen = [], []
        self.beware(1)

    def most_bytes(self, room_bytes: float) -> float:
        """The largest need that recomputing and the host can meet, with so much room on the GPU."""
        return (room_bytes + self._keeper.host_bytes) / (1 - min(self.droppable_share, 0.95))

    def forecast(self, signature: Signature | None, size: Signature, held_bytes: int = 0) -> Forecast:
        """``size`` stands in for a batch whose layout is unread. ``held_bytes`` lie beside a micro-batch."""
        tracker, self._latest = self._tracker, (size, *self._needs.bound(size.terms))
        room_bytes, predicted_bytes = tracker.room_bytes - held_bytes, tracker.predict(signature)
        if self._latest[1] > room_bytes and self._reviewed_at != tracker.steps:
            self._review_frozen()
        forecast = self._judge(predicted_bytes, size, room_bytes)
        if forecast.drop_bytes and (
            self._is_guess(size, room_bytes) or self._may_yet_fit(predicted_bytes, size, room_bytes)
        ):
            forecast.is_hopeless, forecast.is_watched, forecast.drop_bytes, forecast.spill_bytes = False, True, 0, 0
        forecast.is_watched |= self._keeper.lacks_net(tracker, predicted_bytes)
        # After one needless spill, all blocks are dropped. After two the step is also watched, which shuts the reserve.
        if forecast.drop_bytes and (spills := self._keeper.needless_rescue_spills):
            forecast.drop_bytes += tracker.usable_bytes
            forecast.is_watched |= spills > 1
        self._predicted_bytes = math.inf
        if self.erratic.are_expected(tracker.steps):
            forecast.is_watched, forecast.most_excess_bytes = True, max(forecast.most_excess_bytes, room_bytes)
            forecast.trusted_bytes = 0
            self._predicted_bytes = (predicted_bytes or math.inf) - tracker.resting_bytes
        return forecast

    def learn(self, size: Signature, need_bytes: int, *, was_recomputed: bool, is_microbatch: bool = False) -> None:
        """Call after the forward and backward of a batch, with their whole need."""
        tracker, (forecast_size, most_bytes, factor) = self._tracker, self._latest
        need_bytes, room_bytes = need_bytes - tracker.resting_bytes, tracker.room_bytes
        self._measured += 1
        if forecast_size is not size:
            most_bytes, factor = self._needs.bound(size.terms)
        if is_surprise := need_bytes > most_bytes + _SURPRISE * room_bytes:
            self.beware()
        if is_surprise or most_bytes <= room_bytes < need_bytes:
            self._note_heavy_step()
        elif tracker.steps <= self._turns_until and need_bytes > 0.97 * most_bytes:
            self._turns_until = tracker.steps + _TURN_STEPS
        if is_microbatch:  # Its need is partly estimated, so steady micro-batches could look erratic.
            self._overflowed_at = -_TURN_STEPS
        elif need_bytes > room_bytes:
            self._overflowed_at = tracker.steps
            # The bounds soon rise to erratic steps, so further ones show only against the memory model.
            if need_bytes > _ERRATIC_FACTOR * min(most_bytes, self._predicted_bytes):
                self.erratic.note(tracker.steps)
        # A step that began without its gradients may need so much when it has them. That is a guess, so it can only
        # tighten the bounds, and never shows that a batch which fitted is too large.
        usual_bytes = need_bytes + tracker.model.fixed_bytes * (not tracker.has_usual_start and tracker.steps > 1)
        may_tighten = self._reviewed_at == tracker.steps and not need_bytes <= room_bytes < usual_bytes
        if need_bytes > most_bytes:
            self._needs.add(size.terms, need_bytes)
        elif may_tighten and usual_bytes <= (1 if factor > 1 else 0.97) * most_bytes:
            self._tighten(size, usual_bytes, room_bytes)
        if tracker.spilled_bytes:
            if self._recomputed.bound(size.terms)[1] <= _NEAR:
                self._recomputed = Bounds()
        elif was_recomputed and not self._is_light(size, need_bytes, room_bytes):
            self._recomputed.add(size.terms, 1)

    def _note_heavy_step(self) -> None:
        if self._tracker.steps <= self._lightened_at + _TURN_STEPS:
            self._turns_until = self._tracker.steps + _TURN_STEPS

    def _is_light(self, size: Signature, need_bytes: int, room_bytes: int) -> bool:
        """Whether it needed far less than measured steps say that it must, or fitted where they say that it cannot."""
        least_bytes = self._needs.least(size.terms)
        return need_bytes < least_bytes - _SURPRISE * room_bytes or need_bytes <= room_bytes < least_bytes

    def _tighten(self, size: Signature, need_bytes: int, room_bytes: int) -> None:
        """Where light and heavy steps take turns, as a GAN's or those of LayerDrop do, the bounds stay the heavy's."""
        tracker, least_bytes = self._tracker, self._needs.least(size.terms)
        if self._trained_count < self._bounded_count or self._is_light(size, need_bytes, room_bytes):
            # The heavy step may return if one has lately overflowed, and no freezing of layers explains this one.
            may_return = self._frozen_at < tracker.steps - _TURN_STEPS <= self._overflowed_at
            if tracker.steps <= self._turns_until and least_bytes and (least_bytes <= room_bytes or may_return):
                return
            if may_return and least_bytes > _ERRATIC_FACTOR * max(need_bytes, room_bytes):
                self.erratic.note(tracker.steps)
            self.has_lightened, self._lightened_at = True, tracker.steps
        self._needs.add(size.terms, need_bytes)
        self._bounded_count = self._trained_count

    def _review_frozen(self) -> None:
        """Only a step that has had this may tighten the bounds, which would not hold once its frozen layers thaw.

        Where they already show that a batch fits, that is every few steps.
        """
        if self._trained is not None and self.is_wary:
            self._parameters = parameters_of(self._trained)
        self._frozen, self._reviewed_at = list(filterfalse(_requires_grad, self._parameters)), self._tracker.steps
        self._trained_count = len(self._parameters) - len(self._frozen)
        if self._trained_count > self._bounded_count and self._tracker.steps > 1:
            self.forget()
        elif self._trained_count < self._bounded_count:
            self._frozen_at = self._tracker.steps
            if self._tracker.steps <= self._turns_until:
                return
            self._lightened_at = self._tracker.steps
        self._bounded_count = self._trained_count

    def _judge(self, predicted_bytes: int | None, size: Signature, room_bytes: int) -> Forecast:
        tracker, (_, most_bytes, factor) = self._tracker, self._latest
        if most_bytes <= room_bytes:
            return Forecast(predicted_bytes, is_watched=self.is_wary)
        if predicted_bytes is None:
            return Forecast(is_watched=True, most_excess_bytes=most_bytes - room_bytes)
        # The model takes a few steps to follow a change in the training, and the bounds take one.
        least_bytes, margin = self._needs.least(size.terms), tracker.model.margin
        need_bytes = min(max(predicted_bytes - tracker.resting_bytes, least_bytes), most_bytes)
        if need_bytes <= room_bytes:
            is_known = factor <= _NEAR or most_bytes <= room_bytes + tracker.meter.reserve.standing_bytes / 2
            is_doubtful = self.is_wary or need_bytes * (1 + margin / 2) > room_bytes
            is_familiar = factor <= _NEAR and self._measured > 1
            forecast = Forecast(predicted_bytes, is_watched=is_doubtful or not is_known)
            forecast.most_excess_bytes = 0 if is_familiar else most_bytes - room_bytes
            is_trusted = not is_doubtful and self._measured >= _TRUSTED_STEPS
            free_bytes = self._keeper.host_bytes - tracker.meter.reserve.resident_bytes
            if is_trusted and forecast.most_excess_bytes + room_bytes < free_bytes:
                forecast.trusted_bytes = tracker.resting_bytes + int(min(_NEAR * need_bytes, room_bytes))
            return forecast

        # A young model's word is not enough to recompute a step that might have fitted.
        likely_bytes = need_bytes / (1 + margin) * (self._measured >= _TRUSTED_STEPS)
        is_hopeless = max(least_bytes, likely_bytes) > self.most_bytes(room_bytes)
        # Nor is it past the measured batches, where it may have let the gradients grow with them.
        grown_bytes = tracker.model.fixed_bytes * (factor - 1) if 1 < factor < math.inf else 0
        is_sure = is_hopeless or max(least_bytes, likely_bytes - grown_bytes) > room_bytes
        return Forecast(
            predicted_bytes,
            is_too_large=True,
            is_hopeless=is_hopeless,
            is_watched=self.is_wary or not is_sure or self._recomputed.bound(size.terms)[1] > _NEAR,
            drop_bytes=math.ceil(need_bytes * (1 + margin / 2) - _AIM * room_bytes) * is_sure,
            spill_bytes=max(math.ceil(need_bytes * (1 - self.droppable_share) - room_bytes), 0) * is_sure,
            most_excess_bytes=most_bytes - room_bytes,
        )

    def _is_guess(self, size: Signature, room_bytes: int) -> bool:
        """Whether the measured steps would have been the same if this new shape did fit."""
        is_new = self._latest[2] > _NEAR and self._needs.least(size.terms) <= room_bytes
        return is_new and self._tracker.model.least_step_bytes(size) <= room_bytes

    def _may_yet_fit(self, predicted_bytes: int | None, size: Signature, room_bytes: int) -> bool:
        """A forecast counts memory that the step may do without.

        That is the gradients if it opens an accumulation, and tensors in plain attributes, such as the last step's
        attention, which it may replace.
        """
        tracker = self._tracker
        room_bytes += tracker.model.fixed_bytes * (not tracker.has_usual_start)
        if self._judge(predicted_bytes, size, room_bytes + tracker.resting_bytes).drop_bytes:
            return False  # However large those tensors are, which takes long to find out.
        modules = () if self._trained is None else self._trained.modules()
        left_over = [each for module in modules for each in vars(module).values() if type(each) is Tensor]
        return not self._judge(predicted_bytes, size, room_bytes + size_of(left_over)).drop_bytes
