"""The memory that training holds whatever the batch."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from memguard.memory.meter import Footprint
from memguard.private.torch import children_of, own_parameters

# How many tensors the size of the parameter each optimizer keeps. Others are counted only once their state exists.
_MOMENTS = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "RMSprop": 1, "Adagrad": 1}


def size_of(tensors: Iterable[Tensor | None]) -> int:
    """The bytes that this rank holds of ``tensors``."""
    return sum([tensor.numel() * tensor.element_size() for tensor in _local(tensors)])


def storages_of(tensors: Iterable[Tensor | None]) -> list[UntypedStorage]:
    """This rank's, each once."""
    plain = [each for each in _local(tensors) if type(each).__torch_dispatch__ is Tensor.__torch_dispatch__]
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in plain))


def parameters_of(module: nn.Module, optimizers: Sequence[Optimizer] = ()) -> list[Tensor]:
    """Each once. It is for use in every step: ``module.parameters()`` builds names, and takes five times as long."""
    modules, seen = [module], {None, module}
    for parent in modules:
        for child in children_of(parent).values():
            if child not in seen:
                seen.add(child)
                modules.append(child)
    found = [p for owner in modules for p in own_parameters(owner).values() if p is not None]
    found += [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    return list(dict(zip(map(id, found), found, strict=True)).values())


def static_tensors(module: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    """The weights, buffers and optimizer state that exist now."""
    yield from _made([*module.parameters(), *module.buffers()])
    yield from state_tensors(optimizers)


def state_tensors(optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for state in optimizer.state.values():
            yield from _tensors(state)


def is_sharded(module: nn.Module) -> bool:
    wrappers = ("FullyShardedDataParallel", "DeepSpeedEngine")
    is_wrapped = any(type(child).__name__ in wrappers for child in module.modules())
    return is_wrapped or any(hasattr(p, "to_local") or hasattr(p, "ds_id") for p in module.parameters())


def without_gradient(module: nn.Module) -> set[int]:
    """After a backward: the ids of the parameters that require a gradient and got none, as under ``no_grad``."""
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad and parameter.grad is None}


def footprint_of(module: nn.Module, optimizers: Sequence[Optimizer], unused: Container[int] = ()) -> Footprint:
    """What does not exist yet is expected of each parameter that an optimizer trains, bar the ids in ``unused``."""
    expected = {id(p) for o in optimizers for group in o.param_groups for p in _trained(group) if id(p) not in unused}
    with_state = {id(p) for optimizer in optimizers for p, state in optimizer.state.items() if state}
    parameters = list(module.parameters())
    expected |= {id(p) for p in parameters if p.requires_grad and id(p) in with_state}
    trained = (p for p in parameters if id(p) in expected or p.grad is not None)
    state_bytes = size_of(state_tensors(optimizers))
    return Footprint(
        weight_bytes=size_of(_made([*parameters, *module.buffers()])),
        gradient_bytes=size_of(trained) if optimizers else 0,
        optimizer_bytes=state_bytes + sum(_missing_state_bytes(optimizer, unused) for optimizer in optimizers),
    )


def _local(tensors: Iterable[Any]) -> list[Tensor]:
    """The dense ones, and of a DTensor this rank's shard."""
    dense = [tensor for tensor in tensors if tensor is not None and tensor.layout is torch.strided]
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in dense]


def _moments(optimizer: Optimizer, group: dict[str, Any]) -> int:
    moments = next((_MOMENTS[base.__name__] for base in type(optimizer).__mro__ if base.__name__ in _MOMENTS), 0)
    return moments + sum(bool(group.get(option)) for option in ("momentum", "amsgrad", "centered"))


def _missing_state_bytes(optimizer: Optimizer, unused: Container[int] = ()) -> int:
    return sum(
        _moments(optimizer, group)
        * size_of(p for p in _trained(group) if not optimizer.state.get(p) and id(p) not in unused)
        for group in optimizer.param_groups
    )


def _made(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _trained(group: dict[str, Any]) -> Iterator[Tensor]:
    return (p for p in group["params"] if p.requires_grad and not nn.parameter.is_lazy(p))


def _tensors(state: object) -> Iterator[Tensor]:
    return (value for value in state.values() if isinstance(value, Tensor)) if isinstance(state, dict) else iter(())


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
