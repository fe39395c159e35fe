"""Changes to other people's objects that are all undone together."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    def set(self, target: object, name: str, value: object) -> None:
        """Set an attribute on the instance alone. It goes past ``__setattr__``, which a DataLoader uses to refuse."""
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper``, which gets the original as its first argument."""
        self.set(target, name, Wrapped(getattr(target, name), wrapper))


class Wrapped:
    """A patched method. Pickling or copying its owner gives the original, so a copy carries nothing of the guard."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper = original, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (self.__wrapped__,)


def _unchanged(value: object) -> object:
    return value
