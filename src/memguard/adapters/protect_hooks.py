"""The few places in torch from which ``protect`` sees what a script does.

1. Only the script's own acts count: none of another thread, a dataset, a fork, a transform or a backward pass.
2. The script's thread is the one that installed the hooks, until another is the first to call ``backward``.
3. A global hook on modules would slow each call, and keep blocks from being recomputed. So there is one only while the
   guard is *looking* for the model: at first, for a new DataLoader, and after a forward that it did not see. Otherwise
   it sees only the modules through which the script has called its models, the *entries*.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.hooks import RemovableHandle

from memguard.adapters.plain_loop import unless_failed
from memguard.adapters.protect_steps import Batches, ScriptLoop, Source, Steps
from memguard.batches.tensors import tensors_in
from memguard.patches import Patches
from memguard.private import torch as private
from memguard.sampling.data import FetchedBatch
from memguard.sampling.loaders import has_sampler

_CPU = torch.device("cpu")


class TorchHooks:
    """Tells the open run's ``Steps`` what the script does.

    It calls ``choose(device, *modules, trains=False)`` when a run may be due, and ``close_run`` when one must end.
    """

    def __init__(self, adopt: str, choose: Callable[..., None], close_run: Callable[[], None]) -> None:
        self.steps: Steps | None = None
        self.batches = Batches()
        self._adopt, self._choose, self._close_run = adopt, choose, close_run
        self._patches, self._entries = Patches(), _Entries(self._around_call)
        self._looking: RemovableHandle | None = None
        #: The script's thread while the hooks are on, and its process.
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._fetching_threads: set[int] = set()
        self._is_in_call = self._has_trained = False
        #: The DataLoader with a memguard sampler that was trained on, and those that were only evaluated on.
        self._steered: Callable[[], object] = lambda: None
        self._evaluated = weakref.WeakSet[DataLoader[Any]]()

    @property
    def is_on(self) -> bool:
        return self._thread is not None

    def install(self) -> Patches:
        """Returns what ``remove`` undoes."""
        self._thread, patches = threading.current_thread(), self._patches
        uncompiled: Callable[..., Any] = torch.compiler.disable
        patches.wrap(torch.autograd, "backward", uncompiled(self._around_backward))
        patches.wrap(Optimizer, "load_state_dict", uncompiled(self._around_load))
        patches.wrap(DataLoader, "__iter__", uncompiled(self._around_iter))
        patches.wrap(private.LoaderIterator, "__next__", uncompiled(self._around_next))
        patches.enter_context(register_optimizer_step_pre_hook(uncompiled(self._before_update)))
        patches.callback(self._look, is_on=False)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._look()
        return patches

    def remove(self) -> None:
        self._thread = None
        self._patches.close()

    def follow(self, steps: Steps) -> None:
        """A run has opened."""
        self.steps = steps
        self._add_entries(steps)

    def unfollow(self, error: BaseException | None) -> None:
        """The run is about to close."""
        steps, self.steps = self.steps, None
        try:
            if steps is not None:
                steps.close(error)
        finally:
            self._entries.clear()

    # Models and optimizers.

    def _on_any_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self._is_in_call or not self._is_ours():
            return
        steps, has_gradients = self.steps, torch.is_grad_enabled()
        if steps is not None and steps.session.is_in_step and not (has_gradients or steps.is_blind):
            return
        if (steps := self._steps_for(module)) is None:
            return
        if not any(each is module for each in steps.loop.module.modules()):
            steps.loop.find(module)
        self._add_entries(steps, module)
        steps.model_called(module, args)
        self._look(is_on=not steps.is_training)

    def _around_call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_in_call or not self._is_ours() or (steps := self._steps_for(module)) is None:
            return call(*args, **kwargs)
        if steps.model_called(module, (args, kwargs)):
            self._look(is_on=False)
        self._is_in_call = True
        try:
            outputs = call(*args, **kwargs)
        except BaseException as error:
            steps.close(error)
            raise
        finally:
            self._is_in_call = False
        steps.model_returned()
        return outputs

    def _around_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._thread not in (None, threading.current_thread()) and not private.is_in_backward():
            self._change_thread()
        if self._is_in_call or not self._is_ours():
            return backward(*args, **kwargs)
        if self.steps is None:
            self._choose(_device_of(tensors_in(args[0] if args else kwargs["tensors"])) or _CPU, trains=True)
        if (steps := self.steps) is None:
            return backward(*args, **kwargs)
        self._has_trained, was_blind, was_looking = True, steps.is_blind, self._looking is not None
        steps.backward(partial(backward, *args, **kwargs))
        if steps.is_blind and not was_blind:
            steps.loop.find()
            self._add_entries(steps)
        self._look(is_on=steps.is_blind and not (was_blind or was_looking))
        return None

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        """Its closure may have yet to call the model."""
        if self._is_in_call or not self._is_ours() or (steps := self._steps_with(optimizer)) is None:
            return
        steps.end_pass()  # It is still open if its gradients came from torch.autograd.grad.
        if steps.loop.add_optimizer(optimizer):
            steps.loop.find()
            self._add_entries(steps)
        if not steps.session.updates.is_updating:
            steps.session.updates.watch(steps.loop.optimizers)

    def _around_load(self, load: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """The state may be more than fits."""
        if self._is_ours() and (steps := self._steps_with(optimizer)) is not None and not steps.is_training:
            steps.session.pass_ending()
        load(optimizer, *args, **kwargs)

    def _steps_for(self, module: nn.Module) -> Steps | None:
        """None if its call is of no concern."""
        steps, device = self.steps, _device_of(module.parameters())
        if device is not None and (steps is None or steps.loop.has_lost_model or device != steps.loop.device):
            self._choose(device, module)
        return self.steps if self.steps is not None and device == self.steps.loop.device else None

    def _steps_with(self, optimizer: Optimizer) -> Steps | None:
        if self.steps is None:
            self._choose(_device_of(_parameters_of(optimizer)) or _CPU)
        return self.steps

    def _add_entries(self, steps: Steps, *modules: nn.Module) -> None:
        """Between passes, since a pass borrows the same attribute of the blocks, and puts back what it found."""
        roots = list(steps.loop.module.children())
        self._entries.add([*roots, *modules], steps.loop.module)
        for root in roots:
            steps.session.patches.callback(weakref.finalize(root, self._on_lost_root).detach)

    def _on_lost_root(self) -> None:
        """The script has dropped a model, and the guard must not keep its weights or its optimizer's state."""
        if (steps := self.steps) is not None and self.is_on:
            steps.loop.let_go()
            steps.session.let_go()
            steps.loop.has_lost_model = not any(each.requires_grad for each in steps.loop.module.parameters())
            self._look(is_on=not steps.is_training)

    def _look(self, *, is_on: bool = True) -> None:
        if is_on and self._looking is None:
            self._looking = nn.modules.module.register_module_forward_pre_hook(self._on_any_call)
        elif not is_on and self._looking is not None:
            self._looking.remove()
            self._looking = None

    # DataLoaders.

    def _around_next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if not self.is_on or threading.get_ident() in self._fetching_threads or get_worker_info() is not None:
            return fetch(iterator)
        source, steps = self.batches.source_of(iterator), self.steps if self._is_ours() else None
        if steps is not None:
            steps.before_fetch()
            # A step that stays unseen is compiled, and would be compiled again for each new hook.
            is_new = not (source.trains or source.evaluates or steps.is_training or steps.is_blind)
            if is_new or source.evaluates:
                self._look(is_on=is_new)
        try:
            batch = self._fetch(fetch, iterator)
        except StopIteration:
            source.is_open = False
            self.batches.add(source)
            if steps is not None:
                steps.source_ended(source)
            raise
        source.is_open = True  # Persistent workers keep their iterator.
        self.batches.add(source, FetchedBatch(batch))
        if steps is not None:
            if not steps.is_training:
                steps.session.batch_fetched("train" if source.trains else "validate", batch)
            steps.after_fetch(source)
        return batch

    def _around_iter(self, iterate: Callable[[Any], Any], loader: DataLoader[Any]) -> Any:
        if not self._is_ours() or not torch.is_grad_enabled() or loader in self._evaluated:
            return iterate(loader)
        is_steerable = has_sampler(loader, self._adopt)
        if is_steerable and self.steps is None:
            self._choose(_likely_device(), trains=True)
        if (steps := self.steps) is not None and not is_steerable:
            steps.session.data.name_unsteered(loader)
        elif steps is not None and (self._steered() is loader or steps.may_begin_to_steer):
            return map(unless_failed, self._steered_pass(steps, loader))
        return iterate(loader)

    def _steered_pass(self, steps: Steps, loader: DataLoader[Any]) -> Iterator[Any]:
        source, batches, end = Source(waiting=steps.passes.waiting), steps.passes.steered(loader), object()
        steps.before_fetch()
        try:
            while (batch := self._fetch(next, batches, end)) is not end and self.steps is steps:
                self.batches.add(source)
                steps.after_fetch(source)
                yield batch
                if source.trains:
                    self._steered = weakref.ref(loader)
                elif source.evaluates:
                    self._evaluated.add(loader)
                steps.before_fetch()
                if self.steps is steps and not steps.is_training:
                    steps.session.end_step()
            self.batches.add(source)
            if batch is not end:  # The run has closed, and the script must still get its batches.
                yield batch
                yield from batches
        finally:
            source.is_open = False

    def _fetch(self, fetch: Callable[..., Any], *args: Any) -> Any:
        self._fetching_threads.add(thread := threading.get_ident())
        try:
            return fetch(*args)
        finally:
            self._fetching_threads.discard(thread)

    # Who acts.

    def _is_ours(self) -> bool:
        if self._pid != os.getpid():  # A fork. If a run was open, that is its parent's.
            self._pid, self._thread = os.getpid(), None if self.steps is not None else self._thread
        if self._thread is not threading.current_thread() or threading.get_ident() in self._fetching_threads:
            return False
        return not (private.is_in_backward() or private.is_in_transform())

    def _change_thread(self) -> None:
        """Another thread trains. A run's dispatch modes belong to the thread that opened it, so it takes a new run."""
        assert self._thread is not None
        if self.steps is not None and (self._has_trained or self._is_in_call) and self._thread.is_alive():
            headline = "warning: a second thread trains, and its steps are not guarded."
            self.steps.session.notices.notice("thread", headline, "Train in one thread of each process.", once=True)
        elif self.steps is None or self._pid == os.getpid():
            self._close_run()
            self._thread = threading.current_thread()


class _Entries:
    """Sends calls of modules to ``around(module, call, args, kwargs)``, unseen by torch.compile and by copies."""

    def __init__(self, around: Callable[..., Any]) -> None:
        self._around, self._modules = around, weakref.WeakValueDictionary[int, nn.Module]()

    def add(self, modules: Iterable[nn.Module], models: nn.Module) -> None:
        self._modules.update({id(module): module for module in modules})
        # DataParallel's replicas would get the attribute, and so call the original.
        wrappers = [each for each in models.modules() if isinstance(each, nn.DataParallel)]
        for replicated in (part for wrapper in wrappers for part in wrapper.module.modules()):
            if self._modules.pop(id(replicated), None) is not None:
                _restore(replicated)
        for module in self._modules.values():
            if not isinstance(inner := vars(module).get(private.CALL_OVERRIDE), _Entry):
                vars(module)[private.CALL_OVERRIDE] = _Entry(module, inner, self._around)

    def clear(self) -> None:
        while self._modules:
            _restore(self._modules.popitem()[1])


class _Entry:
    """Stands in for a module's call, and hands it to ``around`` unless it is being compiled."""

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None, around: Callable[..., Any]) -> None:
        self._module, self._around = weakref.ref(module), around
        #: What ``module.compile()`` had put there.
        self.__wrapped__ = inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = self.__wrapped__ or private.plain_call(module)
        if private.is_compiler_active():
            return call(*args, **kwargs)
        return self._around(module, call, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """An RNN, a parametrized layer or DDP is copied with it, and the copy gets None."""
        return type(None), ()


def _restore(module: nn.Module) -> None:
    if isinstance(entry := vars(module).get(private.CALL_OVERRIDE), _Entry):
        del vars(module)[private.CALL_OVERRIDE]
        if entry.__wrapped__ is not None:
            vars(module)[private.CALL_OVERRIDE] = entry.__wrapped__


def _device_of(tensors: Iterable[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors), None)


def _parameters_of(*optimizers: Optimizer) -> Iterator[Tensor]:
    return (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])


def _likely_device() -> torch.device:
    """Before a model has been called."""
    (loop := ScriptLoop(_CPU)).find()
    return _device_of(each for each in _parameters_of(*loop.optimizers) if each.device != _CPU) or _CPU


private.never_compile(_Entry.__call__)  # In a compiled region it would be compiled by itself.
