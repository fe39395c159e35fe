"""Changes to other people's objects that are all undone together."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
        self.set(target, name, partial(wrapper, getattr(target, name)))
