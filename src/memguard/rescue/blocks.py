"""Finding a model's repeated blocks, telling whether one can be run twice, and stepping into a module's calls."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from memguard.private.torch import (
    CALL_OVERRIDE,
    FSDP_CHILD,
    are_parametrizations_cached,
    children_of,
    has_global_module_hooks,
    is_compiled,
    is_compiler_active,
    module_hooks,
    never_compile,
    own_parameters,
    plain_call,
)
from memguard.private.transformers import is_output_recorder

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_STAGES = 4  # So few like modules, each with more blocks inside, are a network's stages or whole networks.
_LASTING_WIRES = 8  # About so many, since each costs a step a few calls.


class _Interception(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """An RNN or a parametrized layer is copied with it, and the copy gets None."""
        return type(None), ()


class Tripwires:
    """Notices, as it happens, that a step calls layers which the steps before it did not.

    A discriminator that starts late has such layers, as has a second decoder that only some batches use. Each wire
    calls ``on_trip`` once and is gone. Until then its layer is not called, so that it costs nothing.

    A recipe may freeze an encoder for its first updates by calling it under ``no_grad``. So a few wires outlast such
    calls, and trip again, with ``is_unfrozen``, at the first that has gradients.
    """

    def __init__(self, on_trip: Callable[..., None]) -> None:
        self._on_trip = on_trip
        #: Whether each has been called.
        self._wired: dict[nn.Module, bool] = {}
        self._lasting: set[nn.Module] = set()

    def set(self, module: nn.Module) -> None:
        """Call after a backward. Layers without a gradient are wired, and one that is only frozen trips at once."""
        for layer in module.modules():
            parameters = [each for each in own_parameters(layer).values() if each is not None]
            is_idle = parameters and all(each.grad is None for each in parameters)
            if is_idle and _is_torchs_layer(layer) and getattr(layer, CALL_OVERRIDE) is None:  # So it is no block.
                self._wired[layer] = False
                vars(layer)[CALL_OVERRIDE] = intercept(layer, partial(self._trip, layer))
        trainable = [layer for layer in self._wired if any(each.requires_grad for each in layer.parameters())]
        self._lasting.update(trainable[:: max(len(trainable) // _LASTING_WIRES, 1)])

    def clear(self) -> None:
        self._lasting.clear()
        while self._wired:
            vars(self._wired.popitem()[0]).pop(CALL_OVERRIDE, None)

    def _trip(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._wired and ((has_gradients := torch.is_grad_enabled()) or not self._wired[layer]):
            was_called, self._wired[layer] = self._wired[layer], True
            if has_gradients or layer not in self._lasting:
                del self._wired[layer], vars(layer)[CALL_OVERRIDE]
            self._on_trip(is_unfrozen=was_called)
        return plain_call(layer)(*args, **kwargs)


def blocks_of(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost groups of like modules, outside compiled regions and DataParallel, which calls their replicas."""
    if _is_compiled(module) or isinstance(module, nn.DataParallel | ScriptModule):
        return []
    like = defaultdict(list)
    # Not by iterating: a list with LayerDrop draws random numbers for that, and leaves layers out.
    for child in dict.fromkeys(child for child in children_of(module).values() if child is not None):
        like[_kind_of(_unwrapped(child))].append(_unwrapped(child))
    groups = []
    for members in like.values():
        is_repeated = len(members) >= (2 if isinstance(module, _CONTAINERS) else 3)
        if is_repeated and len(members) > _MOST_STAGES and _can_be_block(members[0]):
            groups.append(members)
            continue
        inner = [group for member in members for group in blocks_of(member)]
        are_stages = sum(map(len, inner)) >= len(members) ** 2
        groups += [members] if is_repeated and _can_be_block(members[0]) and not are_stages else inner
    return [[block for block in group if not _is_compiled(block)] for group in groups]


def can_be_called_again(block: nn.Module) -> bool:
    """As far as its parts show. The block's own hooks are no obstacle, since only its ``forward`` is run again."""
    if has_global_module_hooks():
        return False
    for part in block.modules():
        if are_parametrizations_cached() and parametrize.is_parametrized(part):  # The next call would not compute it.
            return False
        if isinstance(part, ScriptModule):  # It optimizes itself after its first calls, and then saves other tensors.
            return False
        # cuDNN keeps the state of an RNN's dropout outside the generator.
        if isinstance(part, nn.SyncBatchNorm) or (isinstance(part, nn.RNNBase) and part.dropout and part.training):
            return False
    return all(map(is_output_recorder, hooks_inside(block)))


def hooks_inside(block: nn.Module) -> list[Callable[..., Any]]:
    """Those that a replay would call."""
    return [hook for part in block.modules() if part is not block for hook in module_hooks(part)]


def intercept(module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """What to set as the module's ``CALL_OVERRIDE``, so that its calls go to ``call`` unless they are compiled.

    Unlike a hook or a new ``forward``, it is hidden from ``torch.compile``, which would compile again, and from copies
    of the module.
    """
    return _Interception(_unless_compiled, module, call)


def _unwrapped(module: Any) -> nn.Module:
    """FSDP1 gathers its parameters in a wrapper's ``forward``, which must run once."""
    inner: nn.Module = dict(children_of(module).items()).get(FSDP_CHILD, module)  # TorchScript's is no dict.
    return inner


def _kind_of(module: nn.Module) -> tuple[str, ...]:
    parts = children_of(module).values() if isinstance(module, _CONTAINERS) else ()
    return tuple(type(each).__name__ for each in (module, *parts))


def _can_be_block(module: nn.Module) -> bool:
    """One of torch's own layers keeps little but its input, which recomputing keeps too."""
    return (
        not (_is_torchs_layer(module) or isinstance(module, ScriptModule))
        and type(module).forward is not nn.Module.forward
    )


def _is_torchs_layer(module: nn.Module) -> bool:
    return not children_of(module) and type(module).__module__.startswith("torch.")


def _is_compiled(module: nn.Module) -> bool:
    calls = getattr(module, CALL_OVERRIDE), vars(module).get("forward")
    return any(is_compiled(call) or is_compiled(getattr(call, "__wrapped__", None)) for call in calls)


def _unless_compiled(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (plain_call(module) if is_compiler_active() else call)(*args, **kwargs)


never_compile(_unless_compiled)  # After a graph break it would be compiled by itself.
