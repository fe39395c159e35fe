"""Running an operator again after it ran out of memory, where that cannot change a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

#: Before torch 2.8 any dispatch mode turns torch.compile off.
CAN_RETRY_BESIDE_COMPILE = hasattr(TorchDispatchMode, "ignore_compile_internals")

_COLLECTIVE_NAMESPACES = ("c10d", "_c10d", "_dtensor", "symm_mem")
#: In-place operators that leave the same result however often they run.
_OVERWRITING = {"copy_", "resize_", "resize_as_", "bernoulli_", "normal_", "uniform_", "_foreach_copy_"}

#: Given an error and the number of tries that failed before it, makes room. False if the error should propagate.
Recover = Callable[[RuntimeError, int], bool]


def retrying(recover: Recover, run: Callable[[], Any], undo: Callable[[], None] | None = None, tries: int = 0) -> Any:
    while True:
        try:
            return run()
        except RuntimeError as error:
            if not recover(error, tries):
                raise
        tries += 1
        if undo is not None:
            undo()


@contextmanager
def around_resize(wrapper: Callable[[Callable[[], Any], UntypedStorage, int], Any]) -> Iterator[None]:
    """FSDP allocates its parameters by resizing their storage, which is no operator: a dispatch mode cannot see it."""
    own, inner = vars(UntypedStorage).get("resize_"), UntypedStorage.resize_

    def resize_(storage: UntypedStorage, size_bytes: int) -> Any:
        return wrapper(partial(inner, storage, size_bytes), storage, size_bytes)

    UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        if own is None:
            del UntypedStorage.resize_
        else:
            UntypedStorage.resize_ = own  # type: ignore[method-assign]


def is_collective(operator: Any) -> bool:
    return bool(operator.namespace.startswith(_COLLECTIVE_NAMESPACES))


@dataclass(frozen=True)
class _Effects:
    """What an operator may have changed by the time that it fails."""

    is_repeatable: bool
    is_random: bool = False
    #: The positions of BatchNorm's running statistics, which most of its schemas do not mark as written.
    statistics: tuple[int, ...] = ()
    #: The names of its ``out=`` arguments.
    outputs: tuple[str, ...] = ()


_NO_EFFECTS, _UNREPEATABLE = _Effects(is_repeatable=True), _Effects(is_repeatable=False)


@cache
def _effects_of(operator: Any) -> _Effects:
    if not hasattr(operator, "_schema") or is_collective(operator):  # The first runs a function, as torch.cond does.
        return _UNREPEATABLE
    arguments, name = operator._schema.arguments, operator._schema.name.partition("::")[2]
    is_builtin = operator.namespace == "aten"
    updates_statistics = "batch_norm" in name and "backward" not in name
    statistics = tuple(i for i, each in enumerate(arguments) if updates_statistics and each.name.startswith("running_"))
    written = [
        each for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write and i not in statistics
    ]
    if written and not (is_builtin and (name in _OVERWRITING or all(each.is_out for each in written))):
        return _UNREPEATABLE
    is_random = not is_builtin or torch.Tag.nondeterministic_seeded in operator.tags
    effects = _Effects(True, is_random, statistics, tuple(each.name for each in written if each.is_out))
    return _NO_EFFECTS if effects == _NO_EFFECTS else effects


class RetryOperators(TorchDispatchMode):
    """Collectives, and operators that may have edited an input, are not retried."""

    supports_higher_order_operators = True

    def __init__(self, recover: Recover, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recover = recover
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # DTensor and its like go first, and their operators on plain tensors come back here.
        effects = _effects_of(func)
        if types and any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            effects = _UNREPEATABLE
        if effects is _NO_EFFECTS:  # Most operators, so their first try builds nothing.
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if not self._recover(error, 0):
                    raise
            return retrying(self._recover, partial(func, *args, **kwargs), tries=1)
        if not effects.is_repeatable or (effects.outputs and _writes_an_input(effects.outputs, args, kwargs)):
            return func(*args, **kwargs)
        return retrying(self._recover, partial(func, *args, **kwargs), self._snapshot(effects, args, kwargs))

    def _snapshot(self, effects: _Effects, args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
        """Returns a function that undoes what a failed try has changed."""
        states = []
        if effects.is_random:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
            states = [(generator, generator.get_state()) for generator in given or self._generators]
        statistics = [args[i] for i in effects.statistics if args[i] is not None]
        copies = [retrying(self._recover, tensor.clone) for tensor in statistics]

        def undo() -> None:
            for generator, state in states:
                generator.set_state(state)
            for tensor, copy in zip(statistics, copies, strict=True):
                tensor.data.copy_(copy)

        return undo


def _writes_an_input(outputs: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> bool:
    inputs = [*args, *(value for name, value in kwargs.items() if name not in outputs)]
    return not _storages([kwargs[name] for name in outputs]).isdisjoint(_storages(inputs))


def _storages(values: list[Any]) -> set[int | None]:
    """None stands for all that have no single storage."""
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    tensors = (each for each in flat if isinstance(each, Tensor))
    return {tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None for tensor in tensors}
