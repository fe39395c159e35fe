"""What memguard needs of torch that has no public name."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import product
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import guards
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn.utils import parametrize

# The one way to see every operator, backward included. It is documented, but has no public home.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _pop_mode, _push_mode

from memguard.patches import Patches

# Tensors and autograd.

#: The count of a tensor's edits in place. One through ``.data`` does not move it.
version_of: Callable[[Tensor], int] = attrgetter("_version")

#: Takes a tuple of tensors, whose counts it puts back at its end.
preserving_versions: Callable[[tuple[Tensor, ...]], AbstractContextManager[None]] = (
    torch.autograd.grad_mode._unsafe_preserve_version_counter
)

#: Inside it no dispatch mode or subclass sees an operator. That spares a cheap one the mode's Python.
without_dispatch: Callable[[], AbstractContextManager[None]] = torch._C._DisableTorchDispatch


def hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def norms_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In double precision, by one kernel."""
    return torch._foreach_norm(list(tensors), dtype=torch.float64)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Call inside a backward. An error in ``callback`` is that backward's."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """Those that are set in this thread."""
    hooks: tuple[Any, Any] | None = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def are_saved_tensor_hooks_allowed() -> bool:
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Lifts the innermost pair."""
    with ExitStack() as stack:
        if (hooks := saved_tensor_hooks()) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


#: torch 2.8 does not say whether a saved tensor has hooks.
SHOWS_SAVED_HOOKS = torch.__version__ >= "2.11" or hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def saved_by(node: Any, name: str) -> Any:
    """What a node of the graph keeps for backward.

    None for a tensor that checkpointing would have to compute again. Without ``SHOWS_SAVED_HOOKS`` it is computed.
    """
    raw = f"_raw_saved_{name}"
    is_hooked = SHOWS_SAVED_HOOKS and hasattr(node, raw) and getattr(node, raw).unpack_hook is not None
    return None if is_hooked else getattr(node, f"_saved_{name}")


def is_saved_result(tensor: Tensor) -> bool:
    """Whether the operator that made it, or the tensor that it is a view of, keeps its result for backward."""
    return hasattr(type((tensor if tensor._base is None else tensor._base).grad_fn), "_saved_result")


def result_shapes(node: Any) -> list[list[int]]:
    """Of the operation that made a node of the graph. Nested tensors have none, and are left out."""
    return [result.shape for result in node._input_metadata if not result.is_nested_tensor]


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


#: A DTensor's own tensor. ``to_local`` would run an operator, and so a dispatch mode.
local_shard: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
#: A getter and a setter. The public flag cannot be set once ``torch.backends.disable_global_flags`` was called.
CUDNN_SWITCH = torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled

# Modules.

#: The attributes that hold a module's parameters, buffers and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
#: A module sends its calls to this attribute if it is set. Unlike a hook, it is hidden from ``torch.compile``.
CALL_OVERRIDE = "_compiled_call_impl"
#: Where ``torch.compile`` and FSDP1 keep the module that they wrap.
COMPILED_CHILD, FSDP_CHILD = "_orig_mod", "_fsdp_wrapped_module"
#: By name, with None for those that are unset. Unlike the public iterators they run none of a subclass's code.
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
#: A module's call with its hooks, past any ``CALL_OVERRIDE``.
plain_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")


def set_children(module: nn.Module, children: Mapping[str, nn.Module]) -> None:
    """Any mapping will do, such as one that holds them weakly."""
    vars(module)["_modules"] = children


#: The common base of the layers that normalise by their batch's statistics.
BatchNorm = nn.modules.batchnorm._BatchNorm


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def own_weights(module: nn.Module) -> list[Tensor | None]:
    """Its parameters and buffers, without the cost of the public iterators."""
    return [*module._parameters.values(), *module._buffers.values()]


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()]


def forward_hook_tables(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks


def has_global_module_hooks() -> bool:
    hooks: Any = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks or hooks._global_backward_hooks)


def are_parametrizations_cached() -> bool:
    return bool(parametrize._cache_enabled)


def takes_step_hooks(optimizer: Any) -> bool:
    """False for a class that only looks like torch's, or never called its ``__init__``."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


# Operators and dispatch modes.


def schema_of(operator: Any) -> Any:
    """The only record of what it writes and aliases. None for one that runs a function, as ``torch.cond`` does."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


#: A context in which no mode sees an operator.
without_modes = torch._C._DisableTorchDispatch
#: Such as ``add_`` for ``aten.add_.Tensor``.
operator_name: Callable[[Any], str] = attrgetter("_opname")
#: Its collectives pass by the methods of ``ProcessGroup``.
FUNCTIONAL_COLLECTIVES = "_c10d_functional"


def is_collective(operator: Any) -> bool:
    return bool(operator.namespace.startswith(("c10d", "_c10d", "_dtensor", "symm_mem")))


def takes_numbers_for_tensors(operator: Any) -> bool:
    return bool(torch._C._should_allow_numbers_as_tensors(operator._opname))


def dispatch_modes() -> list[Any]:
    """This thread's. The innermost is last."""
    return [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]


def reorder_modes(reorder: Callable[[list[Any]], Sequence[Any]]) -> None:
    """Replace this thread's dispatch modes by what ``reorder`` makes of them. The innermost is last."""
    for mode in reorder([_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]):
        _push_mode(mode)


def function_modes() -> list[Any]:
    """This thread's ``TorchFunctionMode`` objects, among which is a default device. The innermost is last."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


# The compiler.

#: In torch 2.8 no guard of a compiled function holds under a mode, so each call there would compile it again.
MODES_SUIT_COMPILED = torch.__version__ >= "2.11" or hasattr(guards, "set_is_in_mode_without_ignore_compile_internals")


def is_compiler_active() -> bool:
    """Whether this code is being traced, or was called from a compiled region after a graph break."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or get_eval_frame_callback() is not None


def is_in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def is_in_transform() -> bool:
    """Whether this code runs inside one of ``torch.func``'s, or is being traced by ``torch.jit``."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo still follows it into a graph, and compiles what it calls, but no longer compiles it by itself."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def is_inductor_loaded() -> bool:
    """Whether anything in the process has asked for it."""
    return "torch._inductor.compile_fx" in sys.modules


def set_inductor_allocator(allocate: Callable[..., Tensor] | None) -> None:
    """Have the code that Inductor writes call ``allocate(device_type, size, stride, dtype)``, or with None its own
    shortcut past the dispatcher. Each generated module looks that up once, when it is loaded."""
    loaded = import_module("torch._inductor.codecache").PyCodeCache.modules if is_inductor_loaded() else ()
    for kind, shortcut in _INDUCTOR_ALLOCATORS.items():
        chosen = shortcut if allocate is None else partial(allocate, kind)
        setattr(guards, f"_empty_strided_{kind}", chosen)
        for module in loaded:
            if f"empty_strided_{kind}" in vars(module):
                setattr(module, f"empty_strided_{kind}", chosen)


_INDUCTOR_ALLOCATORS = {kind: getattr(guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")}

# The CUDA allocator. torch documents the first two under their private names.


def allocator_snapshot(index: int | None = None) -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot(index))


def record_allocations(**options: Any) -> None:
    torch.cuda.memory._record_memory_history(**options)


def configure_allocator(settings: str) -> None:
    """The environment is read once, when CUDA starts."""
    if hasattr(torch._C, "_accelerator_setAllocatorSettings"):
        torch._C._accelerator_setAllocatorSettings(settings)
    else:
        torch.cuda.memory._set_allocator_settings(settings)


def custom_allocator(allocate_address: Any, free_address: Any) -> Any:
    """For a ``MemPool``, from two C functions. The public class wants them in a library on disk."""
    return torch._C._cuda_customAllocator(allocate_address, free_address)


@contextmanager
def hiding_allocated(index: int, size_bytes: int) -> Iterator[None]:
    """Leave large blocks of this size out of ``memory_allocated()`` and its like. Reset the peaks on both sides."""

    def stats_of(read: Callable[[int], dict[str, Any]], device: int) -> dict[str, Any]:
        stats = read(device)
        names = ("allocated_bytes", "active_bytes", "requested_bytes") if device == index else ()
        for name, pool, figure in product(names, ("all", "large_pool"), ("current", "peak")):
            stats[name][pool][figure] -= size_bytes
        return stats

    with Patches() as patches:
        patches.wrap(torch._C, "_cuda_memoryStats", stats_of)
        yield


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


# DataLoaders.

#: The base class of every DataLoader's iterator, whose ``__next__`` gives each batch.
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
#: What a DataLoader with ``pin_memory=True`` applies to a batch.
pin_memory: Callable[[Any], Any] = torch.utils.data._utils.pin_memory.pin_memory


def drop_iterator(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Make its next pass start new workers, even if they persist."""
    loader._iterator = None


def prefetch_depth(iterator: object) -> int:
    """How many batches torch's iterator over workers asks its sampler for ahead. It then asks once for each it gives.

    It is 0 for any other, such as torchdata's, which keeps track of them itself.
    """
    if not isinstance(iterator, torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
        return 0
    return iterator._num_workers * (iterator._prefetch_factor or 0)


def hold_prefetching(
    loader: torch.utils.data.DataLoader[Any], batches: int, is_held: Callable[[], bool], wrap: Callable[..., None]
) -> None:
    """A pass that begins while ``is_held`` has only so many batches in flight, for as long as that lasts.

    ``wrap`` patches a method. A subclass with an iterator of its own, such as torchdata's, is left alone.
    """
    if loader.num_workers and type(loader)._get_iterator is torch.utils.data.DataLoader._get_iterator:
        wrap(loader, "_get_iterator", lambda make: _HeldIterator(loader, batches, is_held) if is_held() else make())


class _HeldIterator(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
    """torch's iterator over workers, but for the time at which it makes its first requests.

    1. Requests are only made later. Their order, and the worker that gets each, stay the same.
    2. Only those that fill the queue at the start of a pass are held. A batch that arrives, or a worker that ends, is
       followed by a request as always. So the queue is never empty, which torch would take for the end of the data.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any], batches: int, is_held: Callable[[], bool]) -> None:
        self._least_batches = batches
        #: It is let go once it has said no, since persistent workers keep their iterator after the run.
        self._is_held: Callable[[], bool] | None = is_held
        super().__init__(loader)

    def _reset(self, loader: torch.utils.data.DataLoader[Any], first_iter: bool = False) -> None:
        """Begin a pass."""
        self._owed, self._is_starting = 0, True
        super()._reset(loader, first_iter)
        self._is_starting, self._owed = False, self._owed - self._least_batches
        for _ in range(self._least_batches):
            self._try_put_index()

    def _try_put_index(self) -> None:
        """Ask a worker for the next batch."""
        if self._is_starting:
            self._owed += 1
            return
        count = 1
        if self._is_held is None or not self._is_held():
            count, self._owed, self._is_held = 1 + self._owed, 0, None
        for _ in range(count):
            super()._try_put_index()


# DDP and FSDP2.


def counts_steps(ddp: Any) -> bool:
    """Whether it counts on one forward and backward in a step, as under ``static_graph`` and ``join()``."""
    return bool(ddp.static_graph or ddp._join_config.enable)


def has_usual_reducer(ddp: Any) -> bool:
    return not (ddp.mixed_precision or ddp._delay_all_reduce_params or ddp._use_python_reducer)


def before_ddp_forward(ddp: Any) -> None:
    """What its ``forward`` does before it calls the module, such as sending the buffers."""
    ddp._pre_forward(None)


def after_ddp_forward(ddp: Any, loss: Tensor) -> Tensor:
    """What it does afterwards: have the backward of the result sync the gradients."""
    synced: Tensor = ddp._post_forward(loss)
    return synced


def mark_fsdp2_idle(module: Any) -> None:
    """A forward that an error cut off still counts as running. ``reset_iter_state`` would drop unsynced gradients."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for each in filter(None, (state, *groups)):
        each._training_state = type(each._training_state).IDLE


def composable_state_class() -> type:
    """Of the objects in which FSDP2 keeps its own state."""
    state_class: type = import_module("torch.distributed._composable_state")._State
    return state_class


# Process groups.


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def default_timeout(device: torch.device) -> timedelta:
    backend = dist.distributed_c10d._get_default_group()._get_backend(device)
    # Under TORCH_DISTRIBUTED_DEBUG=DETAIL the backend is wrapped. MPI's has no options.
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    timeout: timedelta = dist.default_pg_timeout if options is None else options._timeout
    return timeout


def collective_count() -> list[int]:
    """A counter for each backend of each group that has other ranks. The list changes when a collective is launched.

    Backends that keep no count, such as MPI, are left out.
    """
    counts = []
    for group in dist.distributed_c10d._world.pg_map if dist.is_available() else ():
        if group.size() > 1:
            # The group's own counter is that of only one of its backends.
            for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
                with suppress(RuntimeError):
                    counts.append(backend._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return counts
