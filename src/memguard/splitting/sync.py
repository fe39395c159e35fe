"""Keeping DDP in step while one rank recovers.

Whatever happens on this rank, its peers must see the collectives of one ordinary step: those that DDP issues before
forward, then each bucket's all-reduce once. So the two halves of DDP's forward are called here, once each, and the
attempts run between them. torch offers no public way to do so.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memguard.errors import MemGuardError
from memguard.memory.footprint import parameters_of
from memguard.patches import Patches
from memguard.splitting.aliases import Touch, aliased
from memguard.splitting.collectives import Collectives

_SHARDED = "the model is sharded, and one rank cannot repeat a step"


class NoSync:
    """A model that DDP does not wrap."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], collectives: Collectives) -> None:
        self.collectives = collectives
        self._module = module
        self._optimizers = optimizers

    @contextmanager
    def step(self, *, has_backward: bool) -> Iterator[None]:
        """Around all attempts at one batch."""
        yield

    def reducing(self) -> AbstractContextManager[None]:
        """Around a backward, in which the strategy may send collectives of its own."""
        return nullcontext()

    @property
    def is_reducing(self) -> bool:
        """Whether this batch's gradients go to the other ranks."""
        return False

    def parameters(self) -> list[Tensor]:
        """All whose gradients a step may touch."""
        return parameters_of(self._module, self._optimizers)

    def before_last_backward(self, loss: Tensor | None) -> Tensor | None:
        return loss

    def note_failure(self, loss: Tensor | None) -> None:
        """An attempt failed, after ``before_last_backward`` if ``loss`` is given."""

    def finish(self) -> None:
        """After the last micro-batch: send the gradients, unless its backward has."""

    def refuse_join(self) -> None:
        """For a step in which every rank has to take part."""

    @property
    def has_sent_gradients(self) -> bool:
        return False

    @contextmanager
    def splitting(self, *, has_backward: bool) -> Iterator[None]:
        yield

    def gradient_holders(self) -> dict[Tensor, Tensor]:
        """Each parameter whose gradient a recovery computes again, and the tensor that gets it meanwhile."""
        return {parameter: parameter for parameter in self.parameters()}

    def reset_gradients(self, base: dict[Tensor, Tensor]) -> None:
        """To the copies in ``base``, and the others to nothing."""
        for parameter in self.parameters():
            parameter.grad = None
            if parameter in base:
                parameter.grad = base[parameter].clone()

    def _optimized(self) -> list[Tensor]:
        return [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]

    def _unregistered(self) -> list[Tensor]:
        """Parameters that an optimizer trains, but the module has not registered."""
        known = set(map(id, self._module.parameters()))
        return [parameter for parameter in self._optimized() if id(parameter) not in known]


class DDPSync(NoSync):
    """``reduced`` are the parameters that were trained when DDP was made. Later freezing does not change its list."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        reduced: Sequence[nn.Parameter],
        optimizers: Sequence[Optimizer],
        collectives: Collectives,
        undo: ExitStack,
        *,
        trains: bool,
    ) -> None:
        super().__init__(ddp.module, optimizers, collectives)
        collectives.has_comm_hook = bool(ddp._comm_hooks)
        self._ddp = ddp
        self._parameters = reduced
        #: The parameters that have had their gradient in this step's whole backward.
        self._ready: list[Tensor] = []
        self._last_ready: Sequence[Tensor] = self._parameters
        #: After a failure in a syncing backward: the parameters that the reducer still waits for.
        self._awaited: list[nn.Parameter] | None = None
        #: The gradients' holders, while the reducer is part-way through.
        self._holders: dict[Tensor, Tensor] | None = None
        self._is_open = self._is_closed = False
        self._sent_count = 0
        self._close_forward: Callable[[Any], Any] = ddp._post_forward
        for parameter in self._parameters if trains else ():
            is_trained = parameter.requires_grad  # A frozen parameter refuses a hook, and may be unfrozen later.
            undo.callback(parameter.requires_grad_().register_post_accumulate_grad_hook(self._ready.append).remove)
            parameter.requires_grad_(is_trained)

    @contextmanager
    def step(self, *, has_backward: bool) -> Iterator[None]:
        ddp = self._ddp
        self._ready.clear()
        self._awaited, self._is_open, self._is_closed = None, has_backward, False
        if has_backward:  # Now, since a trial run, which has no gradients, may be the first to call the model.
            ddp._pre_forward(None)
        with Patches() as patches:
            patches.wrap(ddp, "_pre_forward", self._pre_forward)
            patches.wrap(ddp, "_post_forward", lambda _, output: output)
            yield
        if self._is_open and not self._is_closed:
            self._close_forward(None)
        self._last_ready = list(self._ready) or self._last_ready

    def reducing(self) -> AbstractContextManager[None]:
        return self.collectives.expecting()

    @property
    def is_reducing(self) -> bool:
        return bool(self._ddp.require_backward_grad_sync)

    def _pre_forward(self, original: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        ddp = self._ddp
        if not self._is_open:  # An evaluation that does not call DDP, as on one rank alone, must send nothing.
            self._is_open = True
            with self.collectives.expecting():
                original(None)
        if not ddp.device_ids or not (inputs or kwargs):
            return inputs, kwargs
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        moved_inputs, moved_kwargs = _to_kwargs(inputs, kwargs, device, ddp.use_side_stream_for_tensor_copies)
        return moved_inputs[0], moved_kwargs[0]

    def before_last_backward(self, loss: Tensor | None) -> Tensor | None:
        self._is_closed = True
        self._ready.clear()
        closed: Tensor | None = self._close_forward(loss)
        return closed

    def note_failure(self, loss: Tensor | None) -> None:
        if not (self._is_closed and self._ddp.require_backward_grad_sync):
            return
        expected = _leaves(loss) if self._ddp.find_unused_parameters else set(map(id, self._parameters))
        expected -= set(map(id, self._ready))
        self._awaited = [parameter for parameter in self._parameters if id(parameter) in expected]
        self._sent_count = len(self._ready)

    def finish(self) -> None:
        ddp = self._ddp
        if not ddp.require_backward_grad_sync:
            return
        if not self._is_closed:
            _backward(self.before_last_backward(_touching(self._used())))
        elif not ddp.find_unused_parameters:  # The last micro-batch may not have taken every branch that others did.
            ready = set(map(id, self._ready))
            if missing := [p for p in self._parameters if id(p) not in ready and p.grad is not None]:
                _backward(_touching(missing))

    def refuse_join(self) -> None:
        if self._ddp._join_config.enable:
            raise MemGuardError(
                "keep_batches cannot run inside DDP's join(): the ranks agree on each batch's micro-batches, and one "
                "that has run out of data would not answer. Give every rank the same number of batches."
            )

    @property
    def has_sent_gradients(self) -> bool:
        return self._awaited is not None and self._sent_count > 0

    @contextmanager
    def splitting(self, *, has_backward: bool) -> Iterator[None]:
        """The reducer does not see the micro-batches. At the end it is handed the finished gradients."""
        ddp = self._ddp
        if self._awaited is None:
            yield
            if has_backward:
                self.finish()
        elif not self._awaited:
            raise self._stuck()
        else:
            # The reducer is part-way through, and cannot be reset. What it has is right: the whole batch's gradient.
            reduced = set(map(id, self._parameters))
            unreduced = [p for p in self._module.parameters() if p.requires_grad and id(p) not in reduced]
            unregistered = self._unregistered()  # Now, since among stand-ins every real parameter would look like one.
            with aliased(self._module, [*self._awaited, *unreduced]) as stand_ins:
                self._holders = dict(
                    zip([*self._awaited, *unreduced, *unregistered], [*stand_ins, *unregistered], strict=True)
                )
                yield
            self._holders = None
            _backward(_touching(self._awaited))
        try:
            ddp._check_reducer_finalized()
        except RuntimeError:
            raise self._stuck() from None

    def gradient_holders(self) -> dict[Tensor, Tensor]:
        return self._holders or super().gradient_holders()

    def reset_gradients(self, base: dict[Tensor, Tensor]) -> None:
        # In place: the reducer has noted which parameters had a gradient, and a bucket may be their storage.
        for parameter, holder in self.gradient_holders().items():
            if holder.grad is not None:
                holder.grad.copy_(base[parameter]) if parameter in base else holder.grad.zero_()

    def _used(self) -> Sequence[Tensor]:
        if not self._ddp.find_unused_parameters:
            return self._parameters
        used = set(map(id, self._ready or self._last_ready))
        return [parameter for parameter in self._parameters if id(parameter) in used]

    @staticmethod
    def _stuck() -> MemGuardError:
        return MemGuardError(
            "Memory ran out inside DDP's all-reduce, or after the last gradient. DDP cannot finish such a step, and "
            "going on would hang the other ranks. Lower memory_fraction, and resume from the last checkpoint."
        )


def reduced_by(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Call before any parameter is frozen or unfrozen under ``ddp``."""
    named = ddp.module.named_parameters()
    return [parameter for name, parameter in named if parameter.requires_grad and name not in ddp.parameters_to_ignore]


def is_sharded(module: nn.Module) -> bool:
    is_fsdp = any(type(child).__name__ == "FullyShardedDataParallel" for child in module.modules())
    return is_fsdp or any(hasattr(p, "to_local") or hasattr(p, "ds_id") for p in module.parameters())


def sync_obstacle(module: nn.Module, ddp: DistributedDataParallel | None, *, trains: bool = True) -> str | None:
    """Why one rank cannot run a step of this model again, if it cannot."""
    if obstacle := accumulation_obstacle(module, ddp):
        return obstacle
    if is_sharded(module):
        return _SHARDED
    if ddp is None:
        return None
    has_peers = trains and ddp.process_group.size() > 1
    if has_peers and any(isinstance(child, nn.SyncBatchNorm) for child in ddp.modules()):
        return "SyncBatchNorm talks to other ranks in forward and backward"
    if any(isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse for child in ddp.modules()):
        return "DDP reduces sparse gradients apart, in a way that memguard does not follow"
    return None


def accumulation_obstacle(module: nn.Module, ddp: DistributedDataParallel | None) -> str | None:
    """Why not even all ranks together can run a batch as micro-batches, if they cannot."""
    if any(type(child).__name__ == "DeepSpeedEngine" for child in module.modules()):
        return "DeepSpeed keeps the gradients itself"
    if is_sharded(module) and not _is_only_fsdp2(module):
        return _SHARDED
    if any(isinstance(child, DistributedDataParallel) and child is not ddp for child in module.modules()):
        return "parts of the model are wrapped in DDP by themselves"
    if ddp is None:
        return None
    if ddp.static_graph:
        return "DDP's static_graph counts on the same backward in every step"
    if ddp.mixed_precision is not None or ddp._delay_all_reduce_params or ddp._use_python_reducer:
        return "DDP is set up to reduce gradients in a way that memguard has not been tested with"
    return None


def fsdp2_modules(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules() if hasattr(child, "set_requires_gradient_sync")}


def _is_only_fsdp2(module: nn.Module) -> bool:
    """Under tensor parallelism too, ranks share a batch, and would have to cut it alike."""
    shards: list[Any] = [parameter for parameter in module.parameters() if hasattr(parameter, "to_local")]
    return bool(fsdp2_modules(module)) and all(
        shard.device_mesh.size() == torch.distributed.get_world_size()
        and sum(not placement.is_replicate() for placement in shard.placements) == 1
        for shard in shards
    )


def _touching(parameters: Iterable[Tensor]) -> Tensor:
    # Through views, so that gradients arrive last layer first: DDP lays out its buckets by the order that it sees.
    touch: Tensor = Touch.apply(*(parameter.view_as(parameter) for parameter in parameters))  # type: ignore[no-untyped-call]
    return touch


def _backward(loss: Tensor | None) -> None:
    assert loss is not None
    loss.backward()


def _leaves(loss: Tensor | None) -> set[int]:
    """The ids of the parameters that ``loss`` depends on."""
    nodes = [] if loss is None else [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions if node is not None else ():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return {id(node.variable) for node in nodes if node is not None and hasattr(node, "variable")}
