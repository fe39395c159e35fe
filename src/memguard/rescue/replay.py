"""One call of a block, whose saved tensors can be dropped at any time after it, and are then computed again.

``torch.utils.checkpoint`` has to decide before the call. Deciding afterwards gives these rules:

1. The call itself is an ordinary one. Until ``drop``, autograd gets back the very tensors that it saved. It always
   does for a first output that its operator has saved, as ReLU does, since the step may edit that through ``.data``.
2. It can be dropped only if it was seen to change nothing that a replay cannot put back or would do twice: a
   parameter, an object that the block holds, a variable that its code names, an input tensor, a tensor's hooks, a
   gradient, or the count of collectives. One that can call a method of an object outside it is never dropped.
3. A replay starts from the attributes, buffers, variables, arguments, generators, kernel choices and modes that the
   call found, and leaves all of them as it found them itself.
4. A replay whose weights differ from the call's, whose results do beyond rounding, or whose graph outlives it, stops
   the run before the backward returns.
"""

import contextvars
import gc
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from memguard.batches.tensors import tensors_in
from memguard.errors import MemGuardError
from memguard.memory.footprint import size_of, span_of, storages_of
from memguard.memory.meter import Meter
from memguard.patches import Patches
from memguard.private.torch import (
    CUDNN_SWITCH,
    after_backward,
    backward_keeps_graph,
    collective_count,
    dispatch_modes,
    function_modes,
    hook_count,
    is_in_backward,
    is_saved_result,
    own_weights,
    preserving_versions,
    reorder_modes,
    saved_tensor_hooks,
    set_function_modes,
    version_of,
    without_dispatch,
    without_saved_tensor_hooks,
)
from memguard.rescue.blocks import hooks_inside
from memguard.rescue.fingerprints import can_fingerprint, fingerprint_of, is_off, read_later, sample_of
from memguard.rescue.state import State, seeing_data_edits

_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 3e-2
_backends = torch.backends.cuda
#: What a step may set around the model, and chooses other kernels or operators.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (_backends.flash_sdp_enabled, _backends.enable_flash_sdp),
    (_backends.mem_efficient_sdp_enabled, _backends.enable_mem_efficient_sdp),
    (_backends.math_sdp_enabled, _backends.enable_math_sdp),
    (_backends.cudnn_sdp_enabled, _backends.enable_cudnn_sdp),
    CUDNN_SWITCH,
    (torch.get_default_dtype, torch.set_default_dtype),
    (function_modes, set_function_modes),
]

_NO_STATE = State(())

#: The copies of inputs, by what they are copies of. The calls of one step share them, as they share a mask. By its
#: storage alone it also has each output that is kept, which autograd does not let the step edit and so needs no copy.
Copies = MutableMapping[tuple[object, ...], Tensor]


class _Saved:
    """What autograd holds in place of a tensor. It keeps the call alive, and not the other way round."""

    __slots__ = ("__weakref__", "call", "is_output", "tensor", "version")

    def __init__(self, call: "BlockCall", tensor: Tensor) -> None:
        self.call, self.version, self.is_output = call, version_of(tensor), False
        self.tensor: Tensor | None = _without_graph(tensor)

    @property
    def storage_id(self) -> int | None:
        return id(self.tensor.untyped_storage()) if self.tensor is not None and _can_copy(self.tensor) else None


class BlockCall:
    """One call of ``forward``, and the tensors that autograd has saved in it.

    ``on_replay`` is called before each replay. With ``checks_values`` a weight that was edited past torch, as by a
    kernel of the block's own, keeps it from being dropped. That waits for the device, and without it the replay checks.
    """

    def __init__(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        meter: Meter,
        device: torch.device,
        on_replay: Callable[["BlockCall"], None],
        *,
        checks_values: bool,
    ) -> None:
        self.block_type = type(block)
        self._block = block
        #: By rule 2, and until autograd has asked for one of its tensors.
        self.can_drop = False
        #: It edited a parameter, which only ``drop`` finds out.
        self.has_edited_values = False
        #: What dropping it has freed, until it is replayed.
        self.freed_bytes = 0
        self._forward, self._device, self._on_replay, self._checks_values = forward, device, on_replay, checks_values
        self._meter = meter
        #: By ``id``, the inputs that wait on the host, and their devices.
        self._parked: dict[int, torch.device] = {}
        self._saved: list[weakref.ref[_Saved]] = []
        self._kinds: list[tuple[object, ...]] = []
        self._is_dropped = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.can_drop = True
        objects: list[object] = []
        self._inputs: list[tuple[Tensor, int]] = []
        self._arguments = _map_tensors((args, kwargs), self._note_input, objects.append)
        with self._meter.unwatched():  # Next to a GPU these copies have no size, and next to the CPU meter they have.
            self._own = State([self._block, *hooks_inside(self._block)], self._device, follows_code=True)
            self._given = State(objects, follows_code=True)
        weights = {id(each) for part in self._block.modules() for each in own_weights(part)}
        self._weights = [each for each in self._own.uncopied_tensors if id(each) in weights and can_fingerprint(each)]
        self._switches, self._context = [get() for get, _ in _SWITCHES], contextvars.copy_context()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", self._device.type}
        ]
        self._modes = dispatch_modes()
        self._weights_before = self._weights_now() if self._checks_values else None
        counts, self.can_drop = self._counts(), self.can_drop and self._own.is_complete and self._given.is_complete
        with (
            torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack),
            self._yielding_to_transforms(),
            self._seeing_data_edits(),
        ):
            outputs = self._forward(*args, **kwargs)
        has_edited = self._has_edited_inputs() or counts != self._counts() or any(self._own.lasting_edits())
        if has_edited or not (self.can_drop and self._saved and self._modes == dispatch_modes()):
            self.keep()
            return outputs
        # What it has replaced, such as the last step's attention, is held for a replay alone, as an input is.
        replaced = self._own.give_up_replaced()
        self._places = [(table, name) for table, name, _ in replaced]
        self._arguments += ([self._note_input(tensor) for *_, tensor in replaced],)
        self._weights_after, results = self._weights_now(), tensors_in(outputs)
        self._saved_output = list(map(weakref.ref, storages_of(each for each in results[:1] if is_saved_result(each))))
        with self._meter.unwatched():
            self._sample, self._residual = sample_of(results), sample_of([each for each, _ in self._inputs[:1]])
        return outputs

    def keep(self) -> None:
        """There will be no replay, so what one would need can go.

        That includes all that leads to the model. The model may hold a part of the graph that no backward has freed,
        and Python cannot collect a cycle through a graph.
        """
        self.can_drop, self._arguments, self._inputs, self._weights = False, None, [], []
        self._own = self._given = _NO_STATE
        for name in ("_block", "_forward", "_on_replay", "_modes", "_places", "_context"):
            vars(self).pop(name, None)

    def park_inputs(self, copies: Copies) -> None:
        """Move to the host those that only a replay would need, so that they cannot push over a step that fits."""
        unsaved = set(map(id, self._unsaved_inputs()))

        def park(tensor: Tensor) -> Tensor:
            if id(tensor) not in unsaved:
                return tensor
            copy = _kept(tensor, torch.device("cpu"), copies, is_parked=True)
            self._parked[id(copy)] = tensor.device
            return copy

        with self._meter.unwatched():
            self._arguments = _map_tensors(self._arguments, park)
        self._inputs = [entry for entry in self._inputs if id(entry[0]) not in unsaved]

    def drop(self, copies: Copies) -> bool:
        """Returns whether it did."""
        could, self.can_drop = self.can_drop, False
        if could and self._weights_before is not None:
            self.has_edited_values = not torch.equal(self._weights_before, self._weights_after)
        if not could or self.has_edited_values or self._has_edited_inputs():
            return False
        living = self._living().values()
        if any(saved.tensor is None or version_of(saved.tensor) != saved.version for saved in living):
            return False  # Autograd has an error to raise.
        # The first of the inputs is the block's own. The others, such as an encoder's output, are there anyway.
        before_bytes = self._meter.read().allocated_bytes - size_of(self._unsaved_inputs()[:1])
        outputs = {id(storage()): storage for storage in self._saved_output if storage() is not None}
        for saved in living:
            if saved.tensor is not None and (storage := outputs.get(saved.storage_id or 0)):
                saved.is_output, copies[storage,] = True, saved.tensor
            else:
                saved.tensor = None
        self._is_dropped, self.freed_bytes = True, before_bytes - self._meter.read().allocated_bytes
        # The step may yet edit an input in place, as in ``x += block(x)``. If there is no room, the replay checks.
        with suppress(torch.OutOfMemoryError):
            self._arguments = _map_tensors(
                self._arguments, lambda each: each if id(each) in self._parked else _kept(each, each.device, copies)
            )
            self._inputs = [entry for entry in self._inputs if not _can_copy(entry[0])]
        return True

    def tensor_of(self, saved: _Saved) -> Tensor:
        self.can_drop = False
        if saved.tensor is None:
            self._replay()
        tensor = saved.tensor
        assert tensor is not None
        is_replayed = self._is_dropped and not saved.is_output
        if is_replayed and self._arguments is not None:
            saved.tensor = None  # Or a graph that is retained would keep it.
        elif not is_replayed and version_of(tensor) != saved.version:  # Under hooks, autograd does not check.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{list(tensor.shape)}, saved in {self.block_type.__name__}, is at version {version_of(tensor)}; "
                f"expected version {saved.version} instead."
            )
        return tensor

    def _note_input(self, tensor: Tensor) -> Tensor:
        detached = _detached(tensor)
        self.can_drop &= not vars(tensor)  # A copy would lack the attributes that the step has given it.
        if not tensor.is_inference():
            self._inputs.append((detached, version_of(detached)))
        return detached

    def _has_edited_inputs(self) -> bool:
        is_edited = any(version_of(tensor) != version for tensor, version in self._inputs)
        return is_edited or any(self._given.edited_parameters())

    def _unsaved_inputs(self) -> list[Tensor]:
        """Activations that an ordinary step would not keep for this block's backward."""
        saved = {each.storage_id for each in self._living().values()}
        replaced = set(map(id, self._arguments[2]))
        inputs = (each for each, _ in self._inputs if each.requires_grad or id(each) in replaced)
        return [tensor for tensor in inputs if _can_copy(tensor) and id(tensor.untyped_storage()) not in saved]

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor)
        self._saved.append(weakref.ref(saved))
        self._kinds.append(_kind(tensor))
        return saved

    def _living(self) -> dict[int, _Saved]:
        return {index: saved for index, reference in enumerate(self._saved) if (saved := reference()) is not None}

    def _counts(self) -> list[int]:
        tensors = self._own.uncopied_tensors + self._given.uncopied_tensors
        return collective_count() + list(map(hook_count, tensors))

    def _weights_now(self) -> Tensor:
        with self._meter.unwatched():
            return fingerprint_of(self._weights)

    def _input_again(self, tensor: Tensor) -> Tensor:
        return _copy(tensor, self._parked[id(tensor)]) if id(tensor) in self._parked else _detached(tensor)

    def _replay(self) -> None:
        self._on_replay(self)
        tensors: list[Tensor] = []
        graph: weakref.WeakSet[Callable[[], Tensor]] = weakref.WeakSet()  # What the replay's own graph holds.

        def keep(tensor: Tensor) -> Callable[[], Tensor]:
            tensors.append(kept := _without_graph(tensor))
            graph.add(get := lambda: kept)
            return get

        if self._has_edited_inputs():
            raise self._differs("the step has since edited one of its inputs in place")
        with self._as_it_was(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda get: get()):
            args, kwargs, replaced = _map_tensors(self._arguments, self._input_again)
            for (table, name), tensor in zip(self._places, replaced, strict=True):
                table[name] = tensor
            sample = sample_of(tensors_in(self._context.copy().run(self._forward, *args, **kwargs)))
            weights = self._weights_now()
        del args, kwargs  # It may have put its results into them.
        shapes = (sample.shape, weights.shape), (self._sample.shape, self._weights_after.shape)
        if list(map(_kind, tensors)) != self._kinds or shapes[0] != shapes[1]:
            raise self._differs("it ran other operations the second time")
        for index, saved in self._living().items():
            saved.tensor = saved.tensor if saved.is_output else tensors[index]
        is_rounded = any(is_on for _, _, is_on, _ in self._autocasts) or any(t.element_size() == 2 for t in tensors)
        tensors.clear()
        with self._meter.unwatched():
            have_weights_changed = read_later(weights.ne(self._weights_after).any())
        tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
        is_output_off = read_later(is_off(sample, self._sample, self._residual, tolerance))
        if is_in_backward() and not backward_keeps_graph():
            self.keep()  # A part of the graph that no loss uses would hold it, and through it the step before.

        def check() -> None:
            if have_weights_changed():
                raise self._differs("its weights had changed since the first time")
            if is_output_off():
                raise self._differs("it gave another output the second time")
            if graph:
                gc.collect()
            if graph:
                raise self._differs("it stored a tensor of its graph, such as a loss, a second time")

        if is_in_backward():  # Reading the answer now would wait for the device once for each block.
            after_backward(check)
        else:
            check()

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(preserving_versions(self._own.copied_tensors))
            with self._meter.unwatched():
                stack.callback(self._own.retaken().restore)
                stack.callback(self._given.retaken().restore)
            self._own.restore()
            self._given.restore()
            for (get, put), value in zip(_SWITCHES, self._switches, strict=True):
                stack.callback(put, get())
                put(value)
            for autocast in self._autocasts:
                stack.enter_context(torch.autocast(*autocast))
            # Under a mode, such as that of a step which has since become watched, some operators take another path.
            if (modes := dispatch_modes()) != self._modes:
                stack.callback(reorder_modes, lambda _: modes)
                reorder_modes(lambda _: self._modes)
            yield

    @contextmanager
    def _seeing_data_edits(self) -> Iterator[None]:
        """That patches ``Tensor``, and so is done only around code that may make one."""
        if not (self.can_drop and (self._own.may_use_data or self._given.may_use_data)):
            yield
            return
        inputs = [tensor for tensor, _ in self._inputs]
        with seeing_data_edits(self._own.uncopied_tensors + self._given.uncopied_tensors + inputs) as has_edited:
            yield
        self.can_drop &= not has_edited()

    @contextmanager
    def _yielding_to_transforms(self) -> Iterator[None]:
        """``torch.func.grad`` and its like refuse to run under saved-tensor hooks, so ours step aside for them."""

        @contextmanager
        def without_hooks(disable: Callable[[str], Any], message: str) -> Iterator[None]:
            with ExitStack() as stack:
                if (hooks := saved_tensor_hooks()) is not None and hooks[0] == self._pack:
                    self.can_drop = False
                    stack.enter_context(without_saved_tensor_hooks())
                yield stack.enter_context(disable(message))

        with Patches() as patches:
            patches.wrap(torch.autograd.graph, "disable_saved_tensors_hooks", without_hooks)
            yield

    def _differs(self, how: str) -> MemGuardError:
        return MemGuardError(
            f"A {self.block_type.__name__} was computed again to save memory, and {how}, so its gradient would be "
            "wrong. The run stops before the update. Pass recompute=False, which uses the host's memory instead."
        )


def _unpack(saved: _Saved) -> Tensor:
    return saved.call.tensor_of(saved)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


def _map_tensors(value: Any, fn: Callable[[Tensor], Tensor], on_other: Callable[[Any], None] = lambda _: None) -> Any:
    """Through built-in containers only. A tensor that is given twice stays one: attention asks if ``query is key``."""
    return _map_once(value, fn, on_other, {})


def _map_once(value: Any, fn: Callable[[Tensor], Tensor], on_other: Callable[[Any], None], done: dict[int, Any]) -> Any:
    if isinstance(value, Tensor):
        return done[id(value)] if id(value) in done else done.setdefault(id(value), fn(value))
    if type(value) is dict:
        return {key: _map_once(item, fn, on_other, done) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_map_once(item, fn, on_other, done) for item in value])
    on_other(value)
    return value


def _without_graph(tensor: Tensor) -> Tensor:
    """A leaf stays itself, as it does in autograd, so that it follows an assignment to its ``.data``."""
    if tensor.grad_fn is None:
        return tensor
    with without_dispatch() if type(tensor) is Tensor else nullcontext():
        return tensor.detach()


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _can_copy(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def _kept(tensor: Tensor, device: torch.device, copies: Copies, *, is_parked: bool = False) -> Tensor:
    if not _can_copy(tensor) or (not is_parked and (weakref.ref(tensor.untyped_storage()),) in copies):
        return tensor
    place = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    key = *place, 0 if tensor.is_inference() else version_of(tensor), tensor.dtype, tensor.requires_grad, is_parked
    if (copy := copies.get(key)) is None:
        copy = copies[key] = _copy(tensor, device)
    return copy


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """With the same strides, so that the same kernels are chosen."""
    values = tensor.detach().as_strided((span_of(tensor),), (1,)).to(device, copy=True)
    return values.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)
