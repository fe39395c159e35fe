"""Noticing, as it happens, that a step calls a part of the model which the steps before it did not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from memguard.rescue.blocks import intercept


class Tripwires:
    """A discriminator that starts late has such layers, as has a second decoder that only some batches use.

    Each wire calls ``on_trip`` once and is gone. Until then its layer is not called, so that it costs nothing.
    """

    def __init__(self, on_trip: Callable[[], None]) -> None:
        self._on_trip = on_trip
        self._wired: set[nn.Module] = set()

    def set(self, module: nn.Module) -> None:
        """Call after a backward. Layers without a gradient are wired, and one that is only frozen trips at once."""
        for layer in module.modules():
            parameters = [each for each in layer._parameters.values() if each is not None]
            is_idle = parameters and all(each.grad is None for each in parameters)
            is_torchs = not layer._modules and type(layer).__module__.startswith("torch.")  # So it is no block.
            if is_idle and is_torchs and layer._compiled_call_impl is None:
                self._wired.add(layer)
                vars(layer)["_compiled_call_impl"] = intercept(layer, partial(self._trip, layer))

    def clear(self) -> None:
        while self._wired:
            vars(self._wired.pop()).pop("_compiled_call_impl", None)

    def _trip(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._wired:
            self._wired.remove(layer)
            del vars(layer)["_compiled_call_impl"]
            self._on_trip()
        return layer._call_impl(*args, **kwargs)
