"""Keeping the ranks in step while some of them call the step several times for one batch.

1. Under DDP, only a batch's last backward syncs. The other ranks see one ordinary step, so each rank decides alone.
2. Under FSDP2 every call of the step sends collectives, and so does a NeMo encoder that syncs its lengths. The ranks
   then run *in lockstep*: they agree on every call beforehand, and one that needs fewer makes some to no effect.
3. Any other collective of the step's is refused before it is sent, on every rank that splits. The batch runs whole.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from memguard.loop import Loop
from memguard.patches import Patches
from memguard.private.torch import (
    after_ddp_forward,
    before_ddp_forward,
    counts_steps,
    has_accumulation_hooks,
    has_usual_reducer,
    is_in_backward,
    mark_fsdp2_idle,
)
from memguard.ranks import RankGroup
from memguard.splitting.step import RowsError

HOLDS_COLLECTIVE = "the step holds a collective, which the other ranks would not repeat for each micro-batch"
_COLLECTIVES = ("all", "reduce", "broadcast", "gather", "scatter", "send", "recv", "barrier", "monitored_barrier")


class Strategy:
    """One device, DDP or FSDP2. ``group`` joins ranks that are in lockstep, which takes ``keep_batches``."""

    def __init__(self, loop: Loop, group: RankGroup | None = None) -> None:
        self._loop, self._group, self._ddp = loop, group, loop.ddp
        self.sharded, self.is_in_lockstep = _fsdp2_modules(loop.module), group is not None

    def obstacle(self) -> str | None:
        """Why gradients cannot be accumulated over micro-batches, if they cannot."""
        model, ddp = self._loop.model, self._ddp
        names = {type(child).__name__ for child in model.modules() if child is not ddp}
        if wrappers := names & {"DeepSpeedEngine", "FullyShardedDataParallel", "DistributedDataParallel"}:
            return f"{min(wrappers)} keeps gradients in its own way"
        if any(map(has_accumulation_hooks, model.parameters())):
            return "a hook acts on each gradient as soon as it is ready"
        if self.sharded and not self.is_in_lockstep and self._loop.world_size > 1:
            return "under FSDP2, only keep_batches=True makes all ranks split together"
        for shard in (p for p in model.parameters() if hasattr(p, "placements") or hasattr(p, "ds_id")):
            axes = sum(not placement.is_replicate() for placement in getattr(shard, "placements", ()))
            if not self.sharded or axes != 1 or shard.device_mesh.size() != self._loop.world_size:  # type: ignore[attr-defined]
                return "the model is sharded in another way than by FSDP2 alone"
        if ddp is not None and counts_steps(ddp):
            return "DDP's static_graph and join() count on one forward and backward in a step"
        if ddp is not None and not has_usual_reducer(ddp):
            return "DDP is set up to reduce gradients in a way that memguard has not been tested with"
        return None

    def most(self, *numbers: int) -> list[int]:
        """The largest of each number, over the ranks that have to agree."""
        if self._group is None:
            return list(numbers)
        return [-int(least) for least in self._group.minimum(-np.array(numbers, dtype=np.float64))]

    def on_any_rank(self, condition: bool) -> bool:
        return bool(self.most(condition)[0])

    def begin_batch(self) -> None:
        """Send now what DDP sends before a step's forward, so that no call of the step does."""
        if (ddp := self._ddp) is not None:
            with ddp.no_sync():
                before_ddp_forward(ddp)
            # As good as False, which its forward sets.
            ddp.require_forward_param_sync = None  # type: ignore[assignment]
        self.reshard()

    def reshard(self) -> None:
        """After a forward with no backward, FSDP2 leaves whole parameters in the place of their shards."""
        for module in self.sharded:
            mark_fsdp2_idle(module)
            module.reshard()

    def no_sync(self) -> AbstractContextManager[object]:
        return nullcontext() if self._ddp is None else self._ddp.no_sync()

    def syncing(self, loss: Tensor) -> Tensor:
        """Just before the last backward, tell DDP of it. Until then the batch can be taken back."""
        if (ddp := self._ddp) is None or ddp.require_forward_param_sync is None:  # The step has not called it.
            return loss
        if not ddp.find_unused_parameters:  # It waits for every parameter, also those that only earlier calls used.
            loss = _Reach.apply(loss, *(p for p in ddp.parameters() if p.grad is not None))  # type: ignore[no-untyped-call]
        return after_ddp_forward(ddp, loss)

    @contextmanager
    def refusing_collectives(self) -> Iterator[None]:
        """Raises ``RowsError`` in place of the step's first, and again at the end if it was caught."""
        thread, refused = threading.get_ident(), list[str]()

        def refusing(name: str, send: Callable[..., Any]) -> Callable[..., Any]:
            def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                is_steps = threading.get_ident() == thread or is_in_backward()
                if is_steps and group.size() > 1 and not (self.is_in_lockstep and _is_sent_in_every_call()):
                    refused.append(name)
                    raise RowsError(HOLDS_COLLECTIVE)
                return send(group, *args, **kwargs)

            return call

        with Patches() as patches:
            for name, method in list(vars(dist.ProcessGroup).items()) if self._loop.world_size > 1 else ():
                if name.lstrip("_").startswith(_COLLECTIVES):
                    patches.callback(setattr, dist.ProcessGroup, name, method)
                    setattr(dist.ProcessGroup, name, refusing(name, getattr(dist.ProcessGroup, name)))
            yield
        if refused:
            raise RowsError(HOLDS_COLLECTIVE)


class _Reach(torch.autograd.Function):
    """Passes the loss on. Its backward visits the parameters, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


def needs_lockstep(loop: Loop) -> bool:
    syncs_lengths = any(vars(child).get("sync_max_audio_length") is True for child in loop.module.modules())
    return loop.world_size > 1 and (syncs_lengths or bool(_fsdp2_modules(loop.module)))


def _fsdp2_modules(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if hasattr(child, "set_requires_gradient_sync")]


def _is_sent_in_every_call() -> bool:
    """Whether the collective comes from one of FSDP2's hooks, or from where NeMo's encoders sync their lengths."""
    frame: Any = inspect.currentframe()
    while frame.f_back and (name := str(frame.f_globals.get("__name__"))).startswith(("torch.", "memguard.")):
        if name.startswith("torch.distributed.fsdp"):
            return True
        frame = frame.f_back
    return bool(frame.f_code.co_name == "update_max_seq_length")
