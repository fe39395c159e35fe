"""The three tools, and the choice among them. None of them calls the step again.

- The *standing reserve* catches a step that was expected to fit, and costs nothing until then.
- *Recomputing* drops the activations of repeated blocks. It is far cheaper than the host, so it comes first.
- In a *watched* step an operator that fails is tried again, once blocks were dropped, a library was lent room, or the
  reserve has grown. That costs time on the host, so other steps go without. Until then most of the reserve is *shut*,
  since the allocator would use it for a large tensor before it has tried emptying its cache.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from memguard.batches.tensors import shapes_of
from memguard.diagnostics.notices import Notices
from memguard.diagnostics.oom import ErrorKind, classify, parse_figures
from memguard.diagnostics.places import format_frames
from memguard.loop import Loop
from memguard.memory.footprint import static_tensors
from memguard.memory.meter import Meter
from memguard.memory.peaks import PeakTracker
from memguard.options import Options
from memguard.private.torch import MODES_SUIT_COMPILED, is_inductor_loaded
from memguard.rescue.blocks import Tripwires
from memguard.rescue.forecast import Forecast
from memguard.rescue.keeper import ReserveKeeper
from memguard.rescue.recompute import Recomputer
from memguard.rescue.retry import RetryOperators
from memguard.units import GIB

_BLIND_EXCESS = 4  # Times the GPU: what a step of unknown need is given ahead if it cannot be watched.
_SPARE_SHARE, _MOST_SPARE_BYTES = 1 / 16, GIB
_FULL = 0.9  # Of the GPU.
_OPEN_SHARE = 1 / 64  # Of the GPU: what a shut reserve still serves, to other threads and to operators in place.
_MOST_TRIES = 32
_LIBRARIES = ("CUFFT_", "CUBLAS_", "CUDNN_", "CUSOLVER_", "CUSPARSE_")
_NO_NVML = "NVML_SUCCESS == r"  # On MIG the allocator fails while it words its OOM, and does not count it.


class Rescuer:
    """Helps the steps of one run. ``tracker`` is that of the stage whose step is in hand."""

    def __init__(self, loop: Loop, options: Options, meter: Meter, tracker: PeakTracker, notices: Notices) -> None:
        self.tracker, self.reserve = tracker, meter.reserve
        self.recomputer = Recomputer(loop.device, self._watch_the_rest)
        self.keeper = ReserveKeeper(loop, options, meter, tracker, notices)
        self.may_recompute = options.recompute and options.on_oom != "raise"
        #: Since ``reset``: where memory first ran out, and the largest activation.
        self.frames, self.largest_elements = "", 0
        #: Likewise, the largest request that the allocator refused.
        self.refused_bytes = 0
        #: Likewise, whether a layer has been called with gradients that earlier steps called without.
        self.has_unfrozen = False
        self._loop, self._options, self._meter = loop, options, meter
        self._headroom = meter.headroom
        self.before_operator = meter.headroom.check
        self._tripwires = Tripwires(self._on_new_layer)
        self._mode = RetryOperators(self, loop.device)
        self._is_on = options.on_oom != "raise"
        self._is_in_pass = False
        self._known_ooms = 0
        #: Of weights and buffers, and so of their casts, transposes and gradients, none of which is an activation.
        self._static_shapes: set[tuple[int, ...]] = set()

    @property
    def is_watching(self) -> bool:
        return self._mode.is_on

    def watch(self, *, is_on: bool = True, spare_share: float = _SPARE_SHARE / 4) -> None:
        """Turn operator retry on or off. It stays so until the next call, also while the user's own code runs.

        ``spare_share`` of the GPU is kept for libraries meanwhile.
        """
        is_on |= self._is_in_pass and self._mode.is_on  # A step may fetch a batch of its own.
        is_on = self._is_on and (is_on or self._options.offload == "always")
        is_on = is_on and (MODES_SUIT_COMPILED or not is_inductor_loaded())
        if is_on or self._mode.is_on:
            spare_bytes = min(int(spare_share * self.tracker.usable_bytes), _MOST_SPARE_BYTES)
            self._headroom.keep(spare_bytes * (is_on and self.keeper.can_use_host))
        if is_on != self._mode.is_on:
            self._known_ooms = self._meter.read().ooms
            self._mode.switch(is_on=is_on)
            self.reserve.open()

    def expect_only_these_layers(self) -> None:
        """Call after a backward. A step that goes on to call others is watched from there on."""
        if self._is_on:
            self._tripwires.set(self._loop.model)

    def let_go(self) -> None:
        self._tripwires.clear()

    def reset(self) -> None:
        self.frames, self.largest_elements, self.refused_bytes = "", 0, 0
        self.keeper.is_host_full = self.keeper.was_cramped = self.has_unfrozen = False

    def has_work(self, forecast: Forecast) -> bool:
        """False for a usual step, which can go without ``helping``."""
        return forecast.is_watched or forecast.drop_bytes > 0 or self._mode.is_on or self._options.offload == "always"

    @contextmanager
    def helping(self, forecast: Forecast) -> Iterator[None]:
        """Around one forward and backward, or one step of an evaluation."""
        # A step that may well fit gets a smaller spare, or none, which would itself push it over.
        spare_share = _SPARE_SHARE / (1 if forecast.spill_bytes else 4) * (forecast.most_excess_bytes > 0)
        self.watch(is_on=forecast.is_watched, spare_share=spare_share)
        self.keeper.was_cramped |= self._mode.is_on and spare_share > 0
        self.recomputer.dropped_calls, self.recomputer.droppable_bytes = 0, None
        if self._mode.is_on or (self._is_on and forecast.is_watched):
            self._make_room_ahead(forecast)
        if not (self._mode.is_on or (forecast.drop_bytes and self.may_recompute)):
            yield
            return
        with ExitStack() as stack:
            self._is_in_pass = True
            stack.callback(self._end_pass)
            if self._mode.is_on:
                self._shut_reserve(forecast)
                self._mode.switch(is_on=True, is_on_top=self._loop.calls_step)
                shapes = shapes_of(list(static_tensors(self._loop.model, ())))
                self._static_shapes = {tuple(sorted(shape)) for shape in shapes}
            # Where a measured step shows that it fits, the host will do for a surprise.
            is_doubtful = forecast.most_excess_bytes > 0 or not self.keeper.can_use_host
            if self.may_recompute and is_doubtful and torch.is_grad_enabled():
                recording = self.recomputer.recording(
                    self._loop.model,
                    self.tracker,
                    forecast.drop_bytes,
                    trusted_bytes=forecast.trusted_bytes,
                    is_watched=self._mode.is_on,
                )
                stack.enter_context(recording)
            yield

    def watch_if_spilling(self) -> bool:
        """Between two phases of a step. One that has begun to spill may outgrow the standing reserve.

        Returns whether the step is being helped.
        """
        if is_spilling := not self._mode.is_on and self.reserve.was_used():
            self.watch()
        return is_spilling or self._mode.is_on or self._is_in_pass

    # What the operators ask for.

    def make_room(self, error: RuntimeError, tries: int) -> bool:
        """Drop blocks, grow the reserve or lend a library room. Returns whether the operator should be tried again."""
        kind, text, ooms = classify(error), str(error), self._meter.read().ooms
        is_counted, self._known_ooms = ooms > self._known_ooms, ooms
        is_allocators = is_counted or isinstance(error, torch.OutOfMemoryError) or _NO_NVML in text
        is_librarys = kind in (ErrorKind.OOM, ErrorKind.PERHAPS_OOM) or any(name in text for name in _LIBRARIES)
        is_final = kind in (ErrorKind.FATAL_OOM, ErrorKind.BAD_SIZE, ErrorKind.INDEX_LIMIT, ErrorKind.HOST)
        if is_final or not (is_allocators or is_librarys) or tries >= _MOST_TRIES or not self._meter.is_alive():
            return False
        self._note_frames()
        if is_allocators:
            requested_bytes = parse_figures(text).requested_bytes
            self.refused_bytes = max(self.refused_bytes, requested_bytes or 0)
            # The allocator has emptied its cache, which may be all that a frozen one lacked.
            has_room = self._headroom.check() or self._make_room_for(requested_bytes, tries)
        else:  # It allocates for itself, so the cache is of no use to it.
            self._meter.release_cache()
            has_room = self._headroom.lend() or tries == 0 or (self._is_full and self._drop_blocks()) or tries == 1
        if has_room:
            self.tracker.known_ooms = ooms
        return has_room

    def before_only_try(self, operator: Any, args: Any) -> None:
        """It may want scratch space, for which the reserve cannot grow once it has failed."""
        if self.reserve.is_shut:
            is_builtin = operator.namespace == "aten"  # What any other allocates cannot be told from its arguments.
            if not (is_builtin and 0 < _scratch_bytes(args) < _OPEN_SHARE * self.tracker.usable_bytes):
                self.reserve.open()
        if self.reserve.was_used() and (scratch_bytes := _scratch_bytes(args)):
            self.keeper.top_up(self.tracker, scratch_bytes, least_bytes=scratch_bytes)

    def note_result(self, tensor: Tensor) -> None:
        is_largest = tensor.ndim > 1 and tensor.numel() > self.largest_elements
        if is_largest and self._is_in_pass and tuple(sorted(tensor.shape)) not in self._static_shapes:
            self.largest_elements = tensor.numel()
        is_news = self.recomputer.can_drop or not self.frames
        if is_news and self.reserve.holds(tensor) and self._allocated_bytes > self.tracker.usable_bytes:
            self._note_frames()
            self._drop_blocks()

    # Between steps.

    def step_aside(self) -> None:
        """Until the next step that it is told of."""
        self._mode.switch(is_on=False)
        self._headroom.keep(0)
        self.keeper.give_up()

    def close(self) -> None:
        self._is_on = False  # A pass over the data may outlive its guard.
        self._mode.switch(is_on=False)
        self._tripwires.clear()
        self.keeper.close()

    @property
    def _allocated_bytes(self) -> int:
        return self._meter.read().allocated_bytes

    @property
    def _is_full(self) -> bool:
        return self._allocated_bytes > _FULL * self.tracker.usable_bytes

    def _end_pass(self) -> None:
        self._is_in_pass = False
        self.reserve.open()
        self._mode.switch(is_on=self._mode.is_on)

    def _note_frames(self) -> None:
        if not self.frames:
            stack = reversed(list(traceback.walk_stack(inspect.currentframe())))
            self.frames = format_frames(pair for pair in stack if "memguard/rescue/" not in pair[0].f_code.co_filename)

    def _drop_blocks(self) -> bool:
        if has_dropped := self.recomputer.drop_all():
            self._meter.release_cache()  # Its holes would send further tensors to the host.
        return has_dropped

    def _shut_reserve(self, forecast: Forecast) -> None:
        """If the step may fill the cache, and is not going to need the host. k2 allocates past the operators."""
        may_fill = forecast.most_excess_bytes > 0 or 2 * (forecast.predicted_bytes or 0) > self.tracker.usable_bytes
        if may_fill and not forecast.spill_bytes and "k2" not in sys.modules:
            self.reserve.shut(int(_OPEN_SHARE * self.tracker.usable_bytes))

    def _make_room_ahead(self, forecast: Forecast) -> None:
        """For what cannot be retried: libraries on a full GPU, and on torch 2.8 any step of a process that compiles."""
        if not self.keeper.can_use_host or not forecast.most_excess_bytes:
            return
        excess_bytes: float = 1.25 * forecast.spill_bytes
        if not self._mode.is_on and self._loop.device.type == "cuda" and not forecast.spill_bytes:
            excess_bytes = min(forecast.most_excess_bytes, _BLIND_EXCESS * self.tracker.usable_bytes)
        self.keeper.top_up(self.tracker, int(excess_bytes))

    def _make_room_for(self, request_bytes: int | None, tries: int) -> bool:
        usable_bytes, needed_bytes = self.tracker.usable_bytes, self._allocated_bytes + (request_bytes or 0)
        if needed_bytes < usable_bytes:
            self.keeper.note_fragmentation()
        # A step that may yet prove to fit recomputes nothing. What it lacks is the spare, or one gap.
        may_fit = request_bytes is not None and needed_bytes < usable_bytes and self.recomputer.can_drop
        if may_fit and self.keeper.grow(self.tracker, request_bytes, tries):
            return True
        if self.recomputer.drop_all() or self.keeper.grow(self.tracker, request_bytes, tries):
            return True
        self._headroom.keep(0)
        return tries == 0 and needed_bytes < usable_bytes

    def _on_new_layer(self, *, is_unfrozen: bool) -> None:
        self.has_unfrozen |= is_unfrozen
        self.watch()

    def _watch_the_rest(self) -> None:
        if not self._mode.is_on:
            self.watch()


def _scratch_bytes(args: Any) -> int:
    """What an operator may need for itself. It is 0 if none of its arguments is a plain tensor."""
    tensors = [each for arg in args for each in (arg if type(arg) is list else [arg]) if type(each) is Tensor]
    return 4 * max((tensor.nbytes for tensor in tensors if tensor.layout is torch.strided), default=0)
