"""Reading a batch's lengths from the host's copy of it, since reading them on the device would wait for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memguard.batches.layout import Reader
from memguard.batches.signature import Example
from memguard.batches.tensors import map_tensors, tensors_in
from memguard.private.torch import version_of


class Transfers(TorchFunctionMode):
    """Around the code that moves a batch. It notes which tensors are plain copies of tensors on the host."""

    def __init__(self) -> None:
        super().__init__()
        #: By the id of each copy: the copy, its source, and their counts of in-place edits.
        self._copies: dict[int, tuple[Tensor, Tensor, tuple[int, int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.to, Tensor.cuda) and result is not (source := args[0]) and _is_copy(result, source):
            self._copies[id(result)] = result, source, (version_of(result), version_of(source))
        return result

    def reader(self, batch: Any, read: Callable[[Any], Reader]) -> Reader:
        """It reads the host's tensors if all of the batch's are unedited copies of them."""
        pairs = [self._copies.get(id(tensor)) for tensor in tensors_in(batch)]
        known = [pair for pair in pairs if pair and (version_of(pair[0]), version_of(pair[1])) == pair[2]]
        if not pairs or len(known) < len(pairs) or len({copy.device for copy, _, _ in known}) > 1:
            return read(batch)
        gather = _GatherOnDevice([(source, copy) for copy, source, _ in known if source.is_floating_point()])
        on_host = map_tensors(batch, lambda tensor: self._copies[id(tensor)][1])
        return _HostReader(read(on_host), gather, known[0][0].device)


class _GatherOnDevice(TorchFunctionMode):
    """Takes the rows of features from their copy on the device, rather than send them there again."""

    def __init__(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._pairs = [(source, copy) for source, copy in pairs if source.ndim > 1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.index_select and len(args) == 3:
            view, axis, index = args
            pairs = [pair for pair in self._pairs if pair[0].untyped_storage() is view.untyped_storage()]
            if len(pairs) == 1:
                ((source, copy),) = pairs
                twin = copy.as_strided(view.shape, view.stride(), view.storage_offset() - source.storage_offset())
                return twin.index_select(axis, index.to(copy.device, non_blocking=True))
        return func(*args, **(kwargs or {}))


class _HostReader(Reader):
    """Reads the host's copy of a batch, and gives micro-batches on the device."""

    def __init__(self, on_host: Reader, gather: _GatherOnDevice, device: torch.device) -> None:
        self._on_host, self._gather, self._device = on_host, gather, device
        self.can_keep_padding = on_host.can_keep_padding

    def examples(self) -> list[Example]:
        return self._on_host.examples()

    def take(self, rows: Sequence[int], *, trims: bool = True) -> Any:
        with self._gather:
            batch = self._on_host.take(rows, trims=trims)
        return map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))


def _is_copy(result: Tensor, source: Tensor) -> bool:
    is_plain = source.is_cpu and source.layout is torch.strided and not (source.is_nested or source.requires_grad)
    is_tracked = not (result.is_inference() or source.is_inference())
    return is_plain and is_tracked and (result.dtype, result.stride()) == (source.dtype, source.stride())
