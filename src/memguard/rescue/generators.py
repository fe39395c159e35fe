"""The state of the random generators that a step may draw on."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn


@dataclass(frozen=True)
class RandomSource:
    """One random generator, as the functions that save and restore its state."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    #: For one of torch's, the type of device on which it draws.
    device_type: str | None = None
    #: For any other: the generator, or the module whose functions draw on it.
    owner: object = None


def random_sources(modules: Iterable[nn.Module], device: torch.device) -> list[RandomSource]:
    """The global generators, and those that modules keep as attributes."""
    sources = [
        RandomSource(random.getstate, random.setstate, owner=random),
        RandomSource(np.random.get_state, np.random.set_state, owner=np.random),
        RandomSource(torch.get_rng_state, torch.set_rng_state, "cpu"),
    ]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        get_state, set_state = partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device)
        sources.append(RandomSource(get_state, set_state, device.type))
    owned = {id(value): value for module in modules for value in vars(module).values()}
    return sources + [source for value in owned.values() if (source := as_source(value))]


def as_source(value: object) -> RandomSource | None:
    if isinstance(value, torch.Generator):
        return RandomSource(value.get_state, value.set_state, value.device.type)
    if isinstance(value, np.random.RandomState):
        return RandomSource(value.get_state, value.set_state, owner=value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return RandomSource(lambda: bits.state, partial(setattr, bits, "state"), owner=value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return RandomSource(value.getstate, value.setstate, owner=value)
    return None
