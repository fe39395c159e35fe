"""Running an operator again after it ran out of memory, where that cannot change a result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from memguard.memory.modes import LastingMode, as_called
from memguard.private.torch import is_collective, schema_of

#: In-place operators that leave the same result however often they run.
_OVERWRITING = {"copy_", "resize_", "resize_as_", "bernoulli_", "normal_", "uniform_", "_foreach_copy_"}
_OVERWRITING |= {"fill_", "zero_", "masked_fill_", "random_", "exponential_"}

#: Given an error and the number of tries that failed before it, makes room. False if the error should propagate.
Recover = Callable[[RuntimeError, int], bool]


class Helper(Protocol):
    """What makes room for the operators."""

    def make_room(self, error: RuntimeError, tries: int) -> bool:
        """See ``Recover``."""

    def before_operator(self, new_elements: float, /) -> object:
        """``new_elements`` are those of the last one's results."""

    def before_only_try(self, operator: Any, args: Any) -> None:
        """This operator cannot be tried again, so any room that it needs must be made now."""

    def note_result(self, tensor: Tensor) -> None:
        """Called with each new or expanded result. Other views are left out: one may span a batch that is split."""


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


@dataclass(frozen=True)
class _Effects:
    """What an operator may have changed by the time that it fails."""

    is_repeatable: bool
    is_random: bool = False
    #: The positions of BatchNorm's running statistics, which most of its schemas do not mark as written.
    statistics: tuple[int, ...] = ()
    #: The names of its ``out=`` arguments.
    outputs: tuple[str, ...] = ()
    #: False for one that works on each element of a dense tensor in place.
    may_allocate: bool = True


_NO_EFFECTS, _UNREPEATABLE = _Effects(is_repeatable=True), _Effects(is_repeatable=False)
_FAILED = object()


@cache
def _effects_of(operator: Any) -> _Effects:
    if (schema := schema_of(operator)) is None or is_collective(operator):
        return _UNREPEATABLE
    arguments, name = schema.arguments, schema.name.partition("::")[2]
    is_builtin = operator.namespace == "aten"
    updates_statistics = "batch_norm" in name and "backward" not in name
    statistics = tuple(i for i, each in enumerate(arguments) if updates_statistics and each.name.startswith("running_"))
    written = [
        each for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write and i not in statistics
    ]
    if written and not (is_builtin and (name in _OVERWRITING or all(each.is_out for each in written))):
        return _Effects(is_repeatable=False, may_allocate=not (is_builtin and torch.Tag.pointwise in operator.tags))
    is_random = not is_builtin or torch.Tag.nondeterministic_seeded in operator.tags
    effects = _Effects(True, is_random, statistics, tuple(each.name for each in written if each.is_out))
    return _NO_EFFECTS if effects == _NO_EFFECTS else effects


class RetryOperators(LastingMode):
    """Calls an operator again once its helper has made room, unless it is a collective or may have edited an input."""

    level = 1

    def __init__(self, helper: Helper, device: torch.device) -> None:
        super().__init__()
        self._helper, self._recover = helper, helper.make_room
        self._new_elements: float = 0
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index or 0])

    def around_resize(self, resize: Callable[[], Any], storage: UntypedStorage, size_bytes: int) -> Any:
        self._new_elements = math.inf
        return retrying(self._recover, resize)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = as_called(func, args), kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        if types and any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # DTensor and its like go first, and their operators on plain tensors come back here.
        self._helper.before_operator(self._new_elements)
        effects = _effects_of(func)
        if types and any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            effects = _UNREPEATABLE
        if effects is _NO_EFFECTS:  # Most operators, so their first try builds nothing.
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:
                if not self._recover(error, 0):
                    raise
                result = _FAILED
            if result is _FAILED:  # Not in the handler, whose traceback holds what the try had allocated.
                result = retrying(self._recover, partial(func, *args, **kwargs), tries=1)
        elif not effects.is_repeatable or (effects.outputs and _writes_an_input(effects.outputs, args, kwargs)):
            if effects.may_allocate or args[0].layout is not torch.strided:
                self._helper.before_only_try(func, args)
            result = func(*args, **kwargs)
            self._new_elements = _elements_of(result)
            return result
        else:
            result = retrying(self._recover, partial(func, *args, **kwargs), self._snapshot(effects, args, kwargs))
        self._new_elements = _elements_of(result)
        is_view = func.is_view and isinstance(args[0], Tensor)  # It may be a Python number.
        if type(result) is Tensor and not (is_view and result.numel() <= args[0].numel()):
            self._helper.note_result(result)
        return result

    def _snapshot(self, effects: _Effects, args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
        """Returns a function that undoes what a failed try has changed."""
        states = []
        if effects.is_random and not (len(self._generators) > 1 and torch.cuda.is_current_stream_capturing()):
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


def _elements_of(result: Any) -> int:
    if type(result) is Tensor:
        return result.numel()
    return sum(map(_elements_of, result)) if type(result) in (tuple, list) else 0


def _writes_an_input(outputs: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> bool:
    inputs = [*args, *(value for name, value in kwargs.items() if name not in outputs)]
    return not _storages([kwargs[name] for name in outputs]).isdisjoint(_storages(inputs))


def _storages(values: list[Any]) -> set[UntypedStorage | None]:
    """None stands for all that have no single storage."""
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    tensors = (each for each in flat if isinstance(each, Tensor))
    return {tensor.untyped_storage() if tensor.layout == torch.strided else None for tensor in tensors}
