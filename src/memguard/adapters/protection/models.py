"""Finding a process's models and optimizers, and learning of a model's calls without a hook on it."""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.optim import Optimizer

from memguard.private.torch import takes_step_hooks


class Models(nn.Module):
    """Every outermost module that has weights on one device, as one module. It keeps none of them alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, None]()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    def find(self, *known: nn.Module) -> None:
        """It goes through all of the process's objects, which takes a moment. ``gc.freeze`` may hide some."""
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer)} - {Models}
        found = [each for each in objects if type(each) in kinds]
        for optimizer in (each for each in found if isinstance(each, Optimizer)):
            self.add_optimizer(optimizer)
        modules = [each for each in (*self.children(), *known, *found) if isinstance(each, nn.Module)]
        whole = [each for each in modules if {"_modules", "_parameters"} <= vars(each).keys()]
        inner = {id(child) for module in whole for child in module._modules.values()}
        outer = {id(each): each for each in whole if id(each) not in inner}.values()
        roots = [root for root in outer if any(parameter.device == self.device for parameter in root.parameters())]
        vars(self)["_modules"] = weakref.WeakValueDictionary({str(i): root for i, root in enumerate(roots)})

    def add_optimizer(self, optimizer: Optimizer) -> bool:
        """Returns whether it is new. One without hooks only wraps another."""
        if is_new := takes_step_hooks(optimizer) and optimizer not in self._optimizers:
            self._optimizers[optimizer] = None
        return is_new

    def holds(self, module: nn.Module) -> bool:
        return any(each is module for each in self.modules())


def device_of(parameters: Iterable[torch.Tensor]) -> torch.device | None:
    return next((parameter.device for parameter in parameters), None)


class Entries:
    """The modules through which the script calls its models. Their calls go to ``around(module, call, args, kwargs)``.

    A module sends its calls to ``_compiled_call_impl`` if that is set. Unlike a hook, it is hidden from torch.compile
    and from copies and pickles of the module.
    """

    def __init__(self, around: Callable[..., Any]) -> None:
        self._around, self._modules = around, weakref.WeakValueDictionary[int, nn.Module]()

    def add(self, modules: Iterable[nn.Module], models: Models) -> None:
        self._modules.update({id(module): module for module in modules})
        # DataParallel's replicas would get the attribute, and so call the original.
        wrappers = [each for each in models.modules() if isinstance(each, nn.DataParallel)]
        for replicated in (part for wrapper in wrappers for part in wrapper.module.modules()):
            if self._modules.pop(id(replicated), None) is not None:
                _restore(replicated)
        for module in self._modules.values():
            if not isinstance(inner := vars(module).get("_compiled_call_impl"), _Entry):
                vars(module)["_compiled_call_impl"] = _Entry(module, inner, self._around)

    def clear(self) -> None:
        while self._modules:
            _restore(self._modules.popitem()[1])


class _Entry:
    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None, around: Callable[..., Any]) -> None:
        self._module, self._around = weakref.ref(module), around
        #: What ``module.compile()`` had put there.
        self.__wrapped__ = inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = self.__wrapped__ or module._call_impl
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return call(*args, **kwargs)
        return self._around(module, call, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """An RNN, a parametrized layer or DDP is copied with it, and the copy gets None."""
        return type(None), ()


def _restore(module: nn.Module) -> None:
    if isinstance(entry := vars(module).get("_compiled_call_impl"), _Entry):
        del vars(module)["_compiled_call_impl"]
        if entry.__wrapped__ is not None:
            vars(module)["_compiled_call_impl"] = entry.__wrapped__


skip_code(_Entry.__call__.__code__)  # In a compiled region it would be compiled by itself.
