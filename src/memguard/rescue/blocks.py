"""Finding a model's repeated blocks, and what keeps one from being run a second time."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_STAGES = 4  # So few like modules, each with more blocks inside, are a network's stages or whole networks.


class _Interception(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """An RNN or a parametrized layer is copied with it, and the copy gets None."""
        return type(None), ()


def blocks_of(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost groups of like modules, outside compiled regions and DataParallel, which calls their replicas."""
    if _is_compiled(module) or isinstance(module, nn.DataParallel | ScriptModule):
        return []
    like = defaultdict(list)
    # Not by iterating: a list with LayerDrop draws random numbers for that, and leaves layers out.
    for child in dict.fromkeys(child for child in module._modules.values() if child is not None):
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
    hooks: Any = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks or hooks._global_backward_hooks:
        return False
    for part in block.modules():
        if parametrize._cache_enabled and parametrize.is_parametrized(part):  # The next call would not compute it.
            return False
        if isinstance(part, ScriptModule):  # It optimizes itself after its first calls, and then saves other tensors.
            return False
        # cuDNN keeps the state of an RNN's dropout outside the generator.
        if isinstance(part, nn.SyncBatchNorm) or (isinstance(part, nn.RNNBase) and part.dropout and part.training):
            return False
        if part is not block and (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks):
            return False
    return True


def intercept(module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """What to set as the module's ``_compiled_call_impl``, so that its calls go to ``call`` unless they are compiled.

    A module sends its calls there if that is set. Unlike a hook or a new ``forward``, it is hidden from
    ``torch.compile``, which would compile again, and from copies of the module.
    """
    return _Interception(_unless_compiled, module, call)


def is_compiling_in_use() -> bool:
    """Whether anything in the process has asked for Inductor, whose kernels allocate past the dispatcher."""
    return "torch._inductor.compile_fx" in sys.modules


def _unwrapped(module: Any) -> nn.Module:
    """FSDP1 gathers its parameters in a wrapper's ``forward``, which must run once."""
    inner: nn.Module = dict(module._modules.items()).get("_fsdp_wrapped_module", module)  # TorchScript's is no dict.
    return inner


def _kind_of(module: nn.Module) -> tuple[str, ...]:
    parts = module._modules.values() if isinstance(module, _CONTAINERS) else ()
    return tuple(type(each).__name__ for each in (module, *parts))


def _can_be_block(module: nn.Module) -> bool:
    """One of torch's own layers keeps little but its input, which recomputing keeps too."""
    is_layer = not module._modules and type(module).__module__.startswith("torch.")
    return not (is_layer or isinstance(module, ScriptModule)) and type(module).forward is not nn.Module.forward


def _is_compiled(module: nn.Module) -> bool:
    calls = module._compiled_call_impl, vars(module).get("forward")
    return any(hasattr(each, "_torchdynamo_orig_callable") for c in calls for each in (c, getattr(c, "__wrapped__", 0)))


def _unless_compiled(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_compiled = torch.compiler.is_compiling() or torch._C._is_tracing() or get_eval_frame_callback() is not None
    chosen: Callable[..., Any] = module._call_impl if is_compiled else call
    return chosen(*args, **kwargs)


skip_code(_unless_compiled.__code__)  # After a graph break it would be compiled by itself.
