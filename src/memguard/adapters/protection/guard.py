"""``protect``, and the few places in torch from which it sees what a script does."""

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from memguard.adapters.base import BaseGuard
from memguard.adapters.protection.batches import Batches, Source
from memguard.adapters.protection.models import Entries, Models, device_of
from memguard.adapters.protection.options import anchored, checked, environment_for
from memguard.adapters.protection.site.sitecustomize import VARIABLE
from memguard.adapters.protection.steps import ScriptLoop, Steps
from memguard.batches.tensors import tensors_in
from memguard.log import say
from memguard.patches import Patches
from memguard.private.torch import is_in_backward
from memguard.sampling.data import FetchedBatch
from memguard.sampling.loaders import has_sampler

_CPU = torch.device("cpu")
_latest: "ScriptGuard | None" = None


def protect(**options: Any) -> "ScriptGuard":
    """Guard whatever this process, and the ranks that it starts, train from here on. Returns the guard.

    It finds the models, optimizers and batches by itself. The options are those of ``MemGuard``, except the ones that
    split a batch. A later call replaces the guard, and so does any other guard that the script opens.
    """
    global _latest
    guard = ScriptGuard(options)
    if _latest is not None:
        _latest.close()
    _latest = guard
    guard.start()
    return guard


def protect_by_default(options: dict[str, Any]) -> None:
    """For ``memguard run``, whose options yield to the script's own."""
    if _latest is None and get_worker_info() is None:
        protect(**options)


class ScriptGuard(BaseGuard):
    """What ``protect`` returns. It has the statistics and the state of a ``Guard``, and closes when the process ends.

    A global hook on modules would slow each call, and keep blocks from being recomputed. So there is one only while
    the guard is *looking* for the model: at first, for a new DataLoader, and after a forward that it did not see.
    """

    _loop: ScriptLoop

    def __init__(self, options: dict[str, Any]) -> None:
        self._models, options = Models(_CPU), anchored(options)
        super().__init__(ScriptLoop(self._models), checked(options))
        self._given, self._patches, self._batches = options, Patches(), Batches()
        self._entries = Entries(self._around_call)
        self._steps: Steps | None = None
        self._looking: RemovableHandle | None = None
        #: The thread that trains, while the guard is on.
        self._thread: int | None = None
        self._pid = os.getpid()
        self._fetching = threading.local()
        self._is_in_call = self._has_lost_model = False
        #: The DataLoader with a memguard sampler that was trained on, and those that were only evaluated on.
        self._steered: Callable[[], object] = lambda: None
        self._evaluated = weakref.WeakSet[DataLoader[Any]]()

    def start(self) -> None:
        if self._is_another_open():
            return
        self._thread, patches = threading.get_ident(), self._patches
        self._tell_children()
        patches.callback(os.environ.pop, VARIABLE, None)
        self._wrap(torch.autograd, "backward", self._around_backward)
        self._wrap(Optimizer, "load_state_dict", self._around_load)
        self._wrap(DataLoader, "__iter__", self._around_iter)
        self._wrap(_BaseDataLoaderIter, "__next__", self._around_next)
        patches.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_update)))
        patches.callback(self._look, is_on=False)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._look()

    def close(self, error: BaseException | None = None) -> None:
        """Undo all that the guard set up, and finish its log. ``error`` is what ended the run, if anything did."""
        self._thread = None
        with self._patches:
            self._close(error)

    def __enter__(self) -> "ScriptGuard":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    # What the script does.

    def _on_any_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self._is_in_call or not self._is_ours():
            return
        steps, has_gradients = self._steps, torch.is_grad_enabled()
        if steps is not None and steps.session.is_in_step and not (has_gradients or steps.is_blind):
            return
        if (steps := self._steps_for(module)) is None:
            return
        if not self._models.holds(module):
            self._find(module)
        self._add_entries(module)
        steps.model_called(module, args)
        self._look(is_on=not steps.is_training)

    def _around_call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_in_call or not self._is_ours() or (steps := self._steps_for(module)) is None:
            return call(*args, **kwargs)
        if steps.model_called(module, (args, kwargs)):
            self._look(is_on=False)
        self._is_in_call = True
        try:
            with steps.failing():
                outputs = call(*args, **kwargs)
        finally:
            self._is_in_call = False
        steps.model_returned()
        return outputs

    def _around_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._thread is not None and self._steps is None and not is_in_backward():
            self._thread = threading.get_ident()
        if self._is_in_call or not self._is_ours():
            return backward(*args, **kwargs)
        if self._steps is None:
            given = args[0] if args else kwargs["tensors"]
            self._open_on(device_of(tensors_in(given)) or _CPU)
        if (steps := self._steps) is None:
            return backward(*args, **kwargs)
        was_blind, was_looking = steps.is_blind, self._looking is not None
        steps.backward(partial(backward, *args, **kwargs))
        if steps.is_blind and not was_blind:
            self._find()
        self._look(is_on=steps.is_blind and not (was_blind or was_looking))
        return None

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_in_call or not self._is_ours():
            return
        if (steps := self._steps_with(optimizer)) is not None:  # Its closure may have yet to call the model.
            steps.before_update()
            if self._models.add_optimizer(optimizer):
                self._find()
            if not steps.session.updates.is_updating:
                steps.session.updates.watch(self._models.optimizers)

    def _around_load(self, load: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """The state may be more than fits."""
        if self._is_ours() and (steps := self._steps_with(optimizer)) is not None and not steps.is_training:
            steps.session.pass_ending()
        load(optimizer, *args, **kwargs)

    def _around_next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if self._thread is None or getattr(self._fetching, "is_on", False) or get_worker_info() is not None:
            return fetch(iterator)
        source, steps = self._batches.source_of(iterator), self._steps if self._is_ours() else None
        if steps is not None:
            steps.before_fetch()
            # A step that stays unseen is compiled, and would be compiled again for each new hook.
            is_new = not (source.trains or source.evaluates or steps.is_training or steps.is_blind)
            if is_new or source.evaluates:
                self._look(is_on=is_new)
        try:
            with self._while_fetching():
                batch = fetch(iterator)
        except StopIteration:
            source.is_open = False
            self._batches.add(source)
            if steps is not None and source.trains and not steps.is_training:
                steps.loop.end_epoch(steps.session)
            elif steps is not None and not steps.is_training:
                steps.session.pass_ending()
            raise
        source.is_open = True  # Persistent workers keep their iterator.
        self._batches.add(source, FetchedBatch(batch))
        if steps is not None:
            if not steps.is_training:
                steps.session.batch_fetched("train" if source.trains else "validate", batch)
            steps.after_fetch(source)
        return batch

    def _around_iter(self, iterate: Callable[[Any], Any], loader: DataLoader[Any]) -> Any:
        if not self._is_ours() or not torch.is_grad_enabled() or loader in self._evaluated:
            return iterate(loader)
        is_steered = has_sampler(loader, self.options.adopt_sampler)
        if is_steered and self._steps is None:
            self._open_on(self._likely_device())
        if (steps := self._steps) is None:
            return iterate(loader)
        if not is_steered:
            steps.session.data.name_unsteered(loader)
        elif self._steered() is loader or (not steps.loop.is_steering and self._is_in_training_mode()):
            return self._steered_pass(steps, loader)
        return iterate(loader)

    def _steered_pass(self, steps: Steps, loader: DataLoader[Any]) -> Iterator[Any]:
        session, loop = steps.session, steps.loop
        source = Source(waiting=loop.batches)
        steps.before_fetch()
        session.end_step()
        with Patches() as patches:
            patches.callback(setattr, source, "is_open", False)
            with self._while_fetching():
                iterator = patches.enter_context(loop.steering(session, loader))
            while self._steps is steps:
                with self._while_fetching():
                    arrival = loop.fetch(session, iterator)
                self._batches.add(source)
                if arrival is None:
                    return
                steps.after_fetch(source)
                yield arrival.batch
                if source.trains:
                    self._steered = weakref.ref(loader)
                elif source.evaluates:
                    self._evaluated.add(loader)
                steps.before_fetch()
                if self._steps is steps and not steps.is_training:
                    session.end_step()
        yield from iterator  # The guard has closed, and the script must still get its batches.

    # The session.

    def _is_ours(self) -> bool:
        """Whether the script itself is acting: no other thread, dataset, worker, transform or backward pass."""
        if self._thread != threading.get_ident() or getattr(self._fetching, "is_on", False) or is_in_backward():
            return False
        # A spawned process runs the script's top level again before it is told what it is for.
        is_starting = hasattr(multiprocessing.current_process(), "_inheriting")
        is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
        if is_starting or is_transformed or get_worker_info() is not None:
            return False
        if self._pid != os.getpid():  # A fork. If a run was open, that is its parent's.
            self._pid = os.getpid()
            self._thread = None if self._steps is not None else self._thread
        return self._thread is not None

    def _steps_for(self, module: nn.Module) -> Steps | None:
        """None if the call is of no concern. A model on the GPU takes the place of one on the CPU meter."""
        steps, device = self._steps, device_of(module.parameters())
        if steps is not None and not self._has_lost_model and device in (self._models.device, None):
            return steps if device is not None else None
        is_rank = dist.is_available() and dist.is_initialized()
        may_train = torch.is_grad_enabled() and not multiprocessing.current_process().daemon  # A pool's are daemons.
        may_be_worker = multiprocessing.parent_process() is not None and not (is_rank or may_train)
        if device is None or not self._can_measure(device) or (steps is None and may_be_worker):
            return None
        if steps is not None and not self._has_lost_model and self._models.device != _CPU:
            return None
        self._open_on(device, module)
        return self._steps

    def _steps_with(self, optimizer: Optimizer) -> Steps | None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if self._steps is None and self._can_measure(device := device_of(parameters) or _CPU):
            self._open_on(device)
        return self._steps

    def _open_on(self, device: torch.device, *known: nn.Module) -> None:
        self._close()
        self._models, self._has_lost_model = Models(device), False
        self._loop = loop = ScriptLoop(self._models)
        if self._can_measure(device):
            self._models.find(*known)
        loaded = self._state if self._trained is None else {}
        if (session := self._open("fit")) is None:
            return
        loop.open(session)
        self._steps = Steps(session, loop, self._batches)
        self._add_entries()
        self._tell_children()
        # Unlike atexit's, it also runs in a child of multiprocessing, and never in a fork of this process.
        session.patches.callback(multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100).cancel)
        if loaded:
            session.load_state_dict(loaded)

    def _close(self, error: BaseException | None = None) -> None:
        steps, self._steps = self._steps, None
        try:
            if steps is not None:
                steps.close(error)
        finally:
            self._entries.clear()
            super()._close(error)

    def _at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self.close(error.__context__ if isinstance(error, SystemExit) and error.code else error)

    def _make_way(self) -> None:
        if self._thread is not None:
            self.close()
            say("the script has a guard of its own, which takes over with its own options.")

    def _find(self, *known: nn.Module) -> None:
        self._models.find(*known)
        self._add_entries()

    def _add_entries(self, *modules: nn.Module) -> None:
        """Between passes, since a pass borrows the same attribute of the blocks, and puts back what it found."""
        assert self._steps is not None
        roots = list(self._models.children())
        self._entries.add([*roots, *modules], self._models)
        for root in roots:
            self._steps.session.patches.callback(weakref.finalize(root, self._on_lost_root).detach)

    def _on_lost_root(self) -> None:
        """The script has dropped a model, and the guard must not keep its weights or its optimizer's state."""
        if (steps := self._steps) is not None and self._thread is not None:
            steps.loop.let_go()
            steps.session.let_go()
            self._has_lost_model = not any(each.requires_grad for each in self._models.parameters())
            self._look(is_on=not steps.is_training)

    def _can_measure(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device == _CPU and self.options.limit_bytes is not None)

    def _likely_device(self) -> torch.device:
        """Before a model has been called."""
        models = Models(_CPU)
        models.find()
        devices = [p.device for each in models.optimizers for group in each.param_groups for p in group["params"]]
        return next((device for device in devices if device != _CPU), _CPU)

    def _is_in_training_mode(self) -> bool:
        return any(part.training for root in self._models.children() for part in root.modules() if part._parameters)

    # Plumbing.

    def _look(self, *, is_on: bool = True) -> None:
        if is_on and self._looking is None:
            self._looking = nn.modules.module.register_module_forward_pre_hook(self._on_any_call)
        elif not is_on and self._looking is not None:
            self._looking.remove()
            self._looking = None

    def _tell_children(self) -> None:
        os.environ.update(environment_for(self._given, has_script=True))

    @contextmanager
    def _while_fetching(self) -> Iterator[None]:
        self._fetching.is_on = True
        try:
            yield
        finally:
            self._fetching.is_on = False

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original, around = getattr(owner, name), torch.compiler.disable(around)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        def undo() -> None:
            if getattr(owner, name) is wrapped:  # Or another library has wrapped it since, and it passes calls on.
                setattr(owner, name, original)

        setattr(owner, name, wrapped)
        self._patches.callback(undo)
