"""Moving the tensors that autograd has saved to the host while the device is short of memory.

A storage moves only when nothing but autograd holds it, since moving any other would free nothing. That one rule keeps
parameters, buffers, the batch and FSDP's storages where they are, and nothing can edit a storage while it is away.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C import _DisableTorchDispatch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from memguard.memory.host import HostBuffers, HostCopy
from memguard.memory.meter import Meter
from memguard.memory.operators import CAN_RETRY_BESIDE_COMPILE, RetryOperators, around_resize, retrying
from memguard.patches import Patches
from memguard.units import MIB

# A storage under both of these is not worth a copy.
_SMALL_BYTES, _SMALL_SHARE = MIB, 2**-15
# An OOM moves this share of what is allocated, and twice as much each time that the same operator fails again.
_SHARE_MOVED_BY_OOM = 1 / 16

_OTHER_HOOKS = (
    "Offloading is off for this step, because saved_tensors_hooks were set or disabled around it and only one pair of "
    "hooks can be active. Set them inside the step, around the layers that need them."
)
_COMPILED = (
    "Offloading cannot make room inside a region that torch.compile has compiled, only between regions. Compile each "
    "layer by itself rather than the whole model."
)

_OWN_PACK_HOOKS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

#: CUDA's id of a stream, its device's index and its device's type. Empty on the CPU.
_StreamId = tuple[int, ...]


class _Storage:
    """A storage that saved tensors share. It lives as long as any of them."""

    __slots__ = ("__weakref__", "on_device", "on_host", "size_bytes", "stream", "views")

    def __init__(self, on_device: UntypedStorage, size_bytes: int, stream: _StreamId) -> None:
        self.on_device: UntypedStorage | None = on_device
        self.on_host: HostCopy | None = None
        self.size_bytes, self.stream = size_bytes, stream
        self.views: list[weakref.ref[_View]] = []

    def live_views(self) -> list["_View"]:
        return [view for reference in self.views if (view := reference()) is not None]

    def can_move(self) -> bool:
        storage = self.on_device
        # One that cannot be resized is not the allocator's: it is NumPy's, say, or a CUDA graph's.
        if storage is None or not storage.resizable() or storage.nbytes() != self.size_bytes:
            return False
        return bool(torch._C._storage_Use_Count(storage._cdata) == len(self.live_views()) + 1)


class _View:
    """A saved tensor that may move. ``tensor`` is empty while it is away, and keeps the original's version counter."""

    __slots__ = ("__weakref__", "geometry", "storage", "tensor")
    geometry: tuple[Any, ...]

    def __init__(self, tensor: Tensor, storage: _Storage) -> None:
        self.tensor, self.storage = tensor, storage
        storage.views.append(weakref.ref(self))


class Offloader:
    """Keeps a step within the device's memory without changing a bit of its results.

    Args:
        meter: The device's meter. Enter its ``watching`` before ``armed``.
        device: The device whose tensors move.
        max_host_bytes: The most RAM to hold. By default, this rank's share of what is free.
        notify: Takes the kind and the text of a notice, when offloading cannot do its work.
    """

    def __init__(
        self, meter: Meter, device: torch.device, max_host_bytes: int | None, notify: Callable[[str, str], None]
    ) -> None:
        #: What the latest armed stretch moved to the host, and the most that was there at once.
        self.moved_bytes = self.peak_moved_bytes = 0
        #: The OOMs after which it made room and tried again.
        self.ooms = 0
        #: Whether it left something on the device for want of room on the host.
        self.is_host_full = False

        self._meter, self._notify = meter, notify
        self._is_cuda = device.type == "cuda"
        self._device = torch.empty(0, device=device).device  # With its index, as tensors report it.
        self._host = HostBuffers(max_host_bytes, pinned=self._is_cuda)
        capacity_bytes = meter.gpu(meter.read().reserved_bytes).capacity_bytes
        self._small_bytes = min(_SMALL_BYTES, int(_SMALL_SHARE * capacity_bytes))
        #: Oldest first, by the id of the storage.
        self._on_device: dict[int, weakref.ref[_Storage]] = {}
        self._keep_under_bytes = self._bytes_until_reading = math.inf
        self._is_retrying = False
        self._allocator_ooms = 0
        self._last_stream: torch.cuda.Stream | None = None
        self._lock = threading.RLock()  # Backward runs on a thread for each device.

    @property
    def max_host_bytes(self) -> int:
        return self._host.max_bytes

    @property
    def host_bytes(self) -> int:
        """The RAM that ``release`` would give back, or that holds tensors."""
        return self._host.reserved_bytes

    @contextmanager
    def armed(self, module: nn.Module, *, keep_under_bytes: int, retry_operators: bool) -> Iterator[None]:
        """The context for one step's forward and backward.

        Saved tensors go to the host, oldest first, once more than ``keep_under_bytes`` is allocated. With
        ``retry_operators``, they also go when an operator runs out of memory, and the operator runs again.
        """
        self.moved_bytes = self.peak_moved_bytes = self.ooms = 0
        self.is_host_full = False
        self._allocator_ooms = self._meter.read().ooms
        with ExitStack() as stack:
            stack.callback(self._disarm)
            if self._set_hooks(stack):
                self._keep_under_bytes, self._bytes_until_reading = keep_under_bytes, 0
                self._is_retrying = retry_operators and (CAN_RETRY_BESIDE_COMPILE or not _is_compiled(module))
            if self._is_retrying:
                stack.enter_context(RetryOperators(self._recover, self._device))
                stack.enter_context(around_resize(lambda resize, *_: retrying(self._recover, resize)))
            try:
                yield
            except torch.OutOfMemoryError:
                if not self.is_host_full and _is_compiled(module):
                    self._notify("offload_compiled", _COMPILED)
                raise

    def release(self) -> None:
        """Give the host buffers back, except those that a live graph still needs."""
        with self._lock:
            self._host.release()

    def _set_hooks(self, stack: ExitStack) -> bool:
        try:
            with disable_saved_tensors_hooks(_OTHER_HOOKS):  # It raises if any are set.
                pass
            # Dynamo would compile the hooks too, once for each shape, when code beside a graph break saves a tensor.
            pack, unpack = torch.compiler.disable(self._pack), torch.compiler.disable(self._unpack)
            stack.enter_context(saved_tensors_hooks(pack, unpack))
        except RuntimeError:
            self._notify("offload_hooks", _OTHER_HOOKS)
            return False
        _OWN_PACK_HOOKS.add(pack)
        if torch.__version__ >= "2.8":
            stack.enter_context(Patches()).set(torch.autograd.graph, "disable_saved_tensors_hooks", _disable_hooks)
        return True

    def _disarm(self) -> None:
        self._keep_under_bytes = self._bytes_until_reading = math.inf
        self._is_retrying = False
        self._on_device = {key: reference for key, reference in self._on_device.items() if reference() is not None}

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int, _View | None]:
        version, is_leaf = tensor._version, tensor.is_leaf
        if type(tensor) is not Tensor or (is_leaf and tensor.requires_grad) or not self._is_plain(tensor):
            # An output that kept its grad_fn would never be freed. A leaf stays itself: ZeRO swaps a parameter's data.
            return (tensor if is_leaf else tensor.detach()), version, None
        on_device = tensor.untyped_storage()
        size_bytes = on_device.nbytes()
        if is_leaf and size_bytes <= self._small_bytes:
            return tensor, version, None
        with _DisableTorchDispatch():
            tensor = tensor.detach()
        if size_bytes <= self._small_bytes:
            return tensor, version, None

        stream = torch._C._cuda_getCurrentStream(self._device.index) if self._is_cuda else ()
        reference = self._on_device.get(id(on_device))
        storage = None if reference is None else reference()
        if storage is None:
            storage = _Storage(on_device, size_bytes, stream)
            self._enqueue(storage)
            self._count(size_bytes)
        elif storage.stream != stream:  # No one stream is known to be the last that uses it, so it stays.
            return tensor, version, None
        return tensor, version, _View(tensor, storage)

    def _is_plain(self, tensor: Tensor) -> bool:
        """Whether its storage, dtype and strides say all that there is to say of it."""
        return (
            tensor.layout is torch.strided
            and tensor.device == self._device
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and torch._C._has_storage(tensor)
        )

    def _unpack(self, packed: tuple[Tensor, int, _View | None]) -> Tensor:
        tensor, version, view = packed
        if view is not None:
            with self._lock:
                if view.storage.on_host is not None:
                    self._bring_back(view.storage)
                with _DisableTorchDispatch():
                    tensor = tensor.detach()  # One more holder, so that it stays while it is used.
            self._count(view.storage.size_bytes)  # Gradients pile up as backward goes on.
        if tensor._version != version:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{tensor.type()} {'' if tensor.is_nested else list(tensor.shape)}] is at version {tensor._version}; "
                f"expected version {version} instead."
            )
        return tensor

    def _enqueue(self, storage: _Storage) -> None:
        key = id(storage.on_device)
        self._on_device.pop(key, None)  # A dead storage with the same id would pass on its place.
        self._on_device[key] = weakref.ref(storage)

    def _count(self, size_bytes: int) -> None:
        """Reading the allocator costs as much as ten operators, so it is done more often only near the limit."""
        self._bytes_until_reading -= size_bytes
        if self._bytes_until_reading < 0:
            self._bytes_until_reading = min(self._keep_under(0) / 4, self._keep_under_bytes / 16)

    def _keep_under(self, coming_bytes: int) -> float:
        """Make room for ``coming_bytes`` under the limit. Returns the room that is left."""
        room_bytes = self._keep_under_bytes - self._meter.read().allocated_bytes - coming_bytes
        return room_bytes + self._make_room(-room_bytes) if room_bytes < 0 else room_bytes

    def _recover(self, error: RuntimeError, tries: int) -> bool:
        if not self._is_retrying:
            return False
        reading = self._meter.read()
        # torchaudio hides the allocator's error behind one of its own, but the allocator's counter moves.
        is_oom = isinstance(error, torch.OutOfMemoryError) or reading.ooms > self._allocator_ooms
        self._allocator_ooms = reading.ooms
        if not (is_oom and (moved_bytes := self._make_room(2**tries * _SHARE_MOVED_BY_OOM * reading.allocated_bytes))):
            return False
        self.ooms += 1
        # Each OOM empties the allocator's cache, which is slow, and the next may be in code that cannot be retried.
        self._keep_under_bytes = min(self._keep_under_bytes, reading.allocated_bytes - moved_bytes)
        self._bytes_until_reading = 0
        return True

    def _make_room(self, wanted_bytes: float) -> int:
        moved_bytes = 0
        with self._lock, _DisableTorchDispatch():
            for key, reference in list(self._on_device.items()):
                storage = reference()
                if storage is None:
                    self._on_device.pop(key, None)
                elif storage.can_move() and self._move_out(storage):
                    self._on_device.pop(key, None)
                    moved_bytes += storage.size_bytes
                    if moved_bytes >= wanted_bytes:
                        break
        return moved_bytes

    def _move_out(self, storage: _Storage) -> bool:
        on_host = self._host.take(storage.size_bytes)
        if on_host is None:
            self.is_host_full = True
            return False
        data = self._tensor_over(storage.on_device, torch.uint8)
        with self._copying_on(storage.stream) as stream:
            for host_part, device_part in on_host.pair_with(data):
                host_part.copy_(device_part, non_blocking=True)
            if stream is not None:
                data.record_stream(stream)  # It may have been allocated on another.
        for view in storage.live_views():
            view.geometry = view.tensor.storage_offset(), view.tensor.shape, view.tensor.stride()
            view.tensor.data = view.tensor.new_empty(0)
        storage.on_device, storage.on_host = None, on_host
        self.moved_bytes += storage.size_bytes
        self.peak_moved_bytes = max(self.peak_moved_bytes, min(self._host.used_bytes, self.moved_bytes))
        return True

    def _bring_back(self, storage: _Storage) -> None:
        assert storage.on_host is not None
        self._keep_under(storage.size_bytes)
        with torch.cuda.stream(_stream(storage.stream)) if self._is_cuda else nullcontext():
            data = torch.empty(storage.size_bytes, dtype=torch.uint8, device=self._device)
        with _DisableTorchDispatch():
            with self._copying_on(storage.stream) as stream:
                for host_part, device_part in storage.on_host.pair_with(data):
                    device_part.copy_(host_part, non_blocking=True)
            if stream is not None and (current := torch.cuda.current_stream(self._device)) != stream:
                current.wait_stream(stream)
                data.record_stream(current)
            storage.on_device, storage.on_host = data.untyped_storage(), None
            for view in storage.live_views():
                view.tensor.data = self._tensor_over(storage.on_device, view.tensor.dtype, *view.geometry)
        self._enqueue(storage)

    def _tensor_over(self, storage: Any, dtype: torch.dtype, *geometry: Any) -> Tensor:
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, *geometry)

    @contextmanager
    def _copying_on(self, stream_id: _StreamId) -> Iterator[torch.cuda.Stream | None]:
        """Room may be wanted on any stream, such as FSDP's, and only the one that saved a tensor has waited for it."""
        if not self._is_cuda:
            yield None
            return
        stream = _stream(stream_id)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)  # Its copies may still use the part of the host that this one gets.
        self._last_stream = stream
        with torch.cuda.stream(stream):
            yield stream


def _disable_hooks(message: str) -> AbstractContextManager[None]:
    """``torch.func.grad`` and its like refuse to run under any hooks, so ours come off while they do."""
    return disable_saved_tensors_hooks(message) if torch.compiler.is_compiling() else _without_own_hooks(message)


@contextmanager
def _without_own_hooks(message: str) -> Iterator[None]:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    with ExitStack() as stack:
        if hooks is not None and hooks[0] in _OWN_PACK_HOOKS:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        with disable_saved_tensors_hooks(message):
            yield


def _stream(stream_id: _StreamId) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id[0], device_index=stream_id[1], device_type=stream_id[2])


def _is_compiled(module: nn.Module) -> bool:
    return any(hasattr(each, "_orig_mod") or each._compiled_call_impl is not None for each in module.modules())
