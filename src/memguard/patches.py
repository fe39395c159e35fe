"""Changes to other people's objects, classes and modules that are all undone together."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """A stack of changes, which are undone in reverse when it closes."""

    def set(self, target: object, name: str, value: object) -> None:
        """Set an attribute on ``target`` alone, past a ``__setattr__`` such as the one by which DataLoader refuses."""
        self.callback(_put, target, name, vars(target).get(name, _ABSENT))
        _put(target, name, value)

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method or a function to ``wrapper``, which gets the original as its first argument."""
        before, wrapped = vars(target).get(name, _ABSENT), Wrapped(getattr(target, name), wrapper)
        wrapped.inherited_by = (target, name) if before is _ABSENT else None

        @self.callback
        def undo() -> None:
            if vars(target).get(name) is wrapped:
                _put(target, name, before)
            else:  # Somebody has wrapped it since, and theirs must stay.
                wrapped.pass_calls_on()

        _put(target, name, wrapped)


class Wrapped(partial[Any]):
    """A patched method. Pickling or copying its owner gives the original, so a copy carries nothing of the guard.

    As a ``partial`` it costs no Python call, and adds no frame to the user's tracebacks.
    """

    __wrapped__: Callable[..., Any]
    #: The owner and the name of a method of its class. pickle would go by the function's name, which may be another.
    inherited_by: tuple[object, str] | None = None

    def __new__(cls, original: Callable[..., Any], wrapper: Callable[..., Any]) -> "Wrapped":
        update_wrapper(wrapped := super().__new__(cls, wrapper, original), original, updated=())
        return wrapped

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return (getattr, self.inherited_by) if self.inherited_by else (_unchanged, (self.__wrapped__,))

    def pass_calls_on(self) -> None:
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))  # type: ignore[attr-defined]


def _put(target: object, name: str, value: object) -> None:
    if isinstance(target, type):
        delattr(target, name) if value is _ABSENT else setattr(target, name, value)
    elif value is _ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value


def _unchanged(value: object) -> object:
    return value
