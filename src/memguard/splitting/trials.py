"""Trial runs of a step, which give a sketch of its gradient and leave no trace.

Each parameter's gradient is reduced to a few random projections as soon as it is ready, so no second copy of the
gradients is kept. Projections are linear, so a weighted sum of sketches is the sketch of the weighted gradients.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from memguard.memory.meter import Meter
from memguard.patches import Patches
from memguard.splitting.aliases import aliased
from memguard.splitting.attributes import without_trace
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch
from memguard.splitting.noise import without_noise
from memguard.splitting.precision import full_precision
from memguard.splitting.rollback import Rollback, Snapshot
from memguard.splitting.sync import NoSync, fsdp2_modules

_DRIFT = 1e-3  # Of the loss, from one call to the next.
_PROJECTIONS, _WHOLE_ELEMENTS = 32, 4096
#: The modules to take out of training mode, fewest first, until the step gives the same loss twice.
_QUIETING: list[Callable[[nn.Module, nn.Module], bool]] = [
    lambda child, root: False,
    lambda child, root: not child._modules,
    lambda child, root: child is not root,
    lambda child, root: True,
]

#: By module, the projections of its parameters' gradients.
Sketch = dict[str, Tensor]
#: Takes a parameter's name and a part of its gradient.
OnGradient = Callable[[str, Tensor], None]


def batch_norm_in(module: nn.Module) -> str | None:
    """The name of a layer that normalises by its batch's statistics."""
    layers = (item for item in module.named_modules() if _is_batch_norm(item[1]))
    return next((name for name, layer in layers if layer.training or getattr(layer, "running_mean", 0) is None), None)


class Trials:
    """Gradients, buffers, metrics, generators and the module's counters stay as they were."""

    def __init__(
        self,
        module: nn.Module,
        rollback: Rollback,
        sync: NoSync,
        meter: Meter,
        make_room: Callable[[], AbstractContextManager[object]],
        *,
        quiets_batch_norm: bool,
    ) -> None:
        #: All ranks run their trials together, collectives included.
        self.is_in_lockstep = False
        self._is_true_on_any: Callable[[bool], bool] = bool
        #: The latest trials computed in 16 bits.
        self.were_rounded = False
        #: With the same random numbers, the step gave another loss the second time.
        self.is_stateful = False
        self._knows_draws = False
        self._module, self._rollback, self._sync, self._meter = module, rollback, sync, meter
        self._make_room, self._quiets_batch_norm = make_room, quiets_batch_norm
        self._quieting = 0

    def enter_lockstep(self, is_true_on_any: Callable[[bool], bool]) -> None:
        self.is_in_lockstep, self._is_true_on_any = True, is_true_on_any
        self._quieting, self._knows_draws = 0, False

    def on_any_rank(self, condition: bool) -> bool:
        """Whether it holds on any of the ranks that run these trials. In lockstep, that takes a collective."""
        return self._is_true_on_any(condition)

    def sketches(self, job: Job, microbatches: Sequence[Microbatch], *, keeps_autocast: bool) -> list[Sketch]:
        has_16_bits = any(p.element_size() < 4 for p in self._module.parameters() if p.is_floating_point())
        self.were_rounded = has_16_bits
        with ExitStack() as stack:
            for parameter in self._sync.parameters():  # The step may clear them.
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(full_precision(keeps_autocast=keeps_autocast or has_16_bits))
            stack.enter_context(self._rollback.without_metric_sync())
            for child in self._module.modules() if keeps_autocast else ():
                stack.callback(child.register_forward_pre_hook(self._note_autocast).remove)
            if not self._knows_draws and len(microbatches) > 1:
                self._find_draws(job, microbatches[0], microbatches[-1])
            self._find_quieting(job, microbatches[0])
            with self._quieted():
                return [self._sketch(job, microbatch) for microbatch in microbatches]

    def _note_autocast(self, *_: object) -> None:
        self.were_rounded |= torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")

    @contextmanager
    def _quieted(self) -> Iterator[None]:
        root, is_quieted = self._module, _QUIETING[self._quieting]
        with Patches() as patches, without_noise(root):
            for child in root.modules():
                # cuDNN's RNNs refuse a backward out of training mode.
                is_eligible = is_quieted(child, root) and not isinstance(child, nn.RNNBase)
                if self._quiets_batch_norm if _is_batch_norm(child) else is_eligible:
                    patches.set(child, "training", False)  # Not eval(), which some modules override to merge weights.
            yield

    def _find_draws(self, job: Job, sample: Microbatch, part: Microbatch) -> None:
        states = []
        for microbatch in (sample, part):
            with self._restoring(), torch.no_grad(), Patches() as patches:
                for layer in filter(_is_batch_norm, self._module.modules()):  # It would refuse one row.
                    patches.set(layer, "training", False)
                self._forward(job, microbatch)
                states.append(self._rollback.random_states())
        self._rollback.note_draws(*states)
        self._knows_draws = True

    def _find_quieting(self, job: Job, sample: Microbatch) -> None:
        """Augmentation must be off, but a term of the loss that exists only in training should stay."""
        while True:
            with self._quieted(), self._restoring() as snapshot, torch.no_grad():
                first, second = self._forward(job, sample), self._forward(job, sample)
                is_noisy = self.on_any_rank(not torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))
                snapshot.restore_generators()
                third = self._forward(job, sample) if is_noisy else first
            self.is_stateful = not torch.allclose(first, third, rtol=_DRIFT, atol=0, equal_nan=True)
            if not is_noisy or self.on_any_rank(self.is_stateful) or self._quieting == len(_QUIETING) - 1:
                return
            self._quieting += 1

    @contextmanager
    def _restoring(self) -> Iterator[Snapshot]:
        snapshot = self._rollback.take(is_recovering=True)
        try:
            with without_trace(self._module), self._rollback.watching_parameters(by_value=True):
                yield snapshot
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()

    def _watching_collectives(self) -> AbstractContextManager[None]:
        return self._sync.collectives.watching([], may_send=self.is_in_lockstep)

    def _forward(self, job: Job, microbatch: Microbatch) -> Tensor:
        with self._rollback.resetting_switches(), self._watching_collectives():
            loss = job.step.forward(microbatch.build()).loss
        if loss is None or self._sync.collectives.was_refused:
            raise RuntimeError("The step gave no loss in a trial run of memguard's gradient check.")
        return loss

    def _sketch(self, job: Job, microbatch: Microbatch) -> Sketch:
        projected: dict[str, Tensor] = {}

        def project(name: str, gradient: Tensor) -> None:
            self.were_rounded |= gradient.element_size() < 4
            with self._meter.unwatched(), torch.autocast(gradient.device.type, enabled=False):
                projected[name] = projected.get(name, 0) + _project(gradient)

        showing = _showing_unsharded if fsdp2_modules(self._module) else _showing_aliased
        with self._restoring(), showing(self._module, project), self._make_room():
            loss = self._forward(job, microbatch)
            with self._watching_collectives():
                job.step.trial_backward(loss)
        by_module = defaultdict(list)
        with self._meter.unwatched():
            for name, parameter in self._module.named_parameters():
                if parameter.requires_grad:
                    size = parameter.numel() * (1 + parameter.is_complex())
                    zeros = partial(torch.zeros, size if size <= _WHOLE_ELEMENTS else _PROJECTIONS)
                    by_module[name.rpartition(".")[0]].append(projected[name].cpu() if name in projected else zeros())
            return {name: torch.cat(values).double() for name, values in by_module.items()}


def _showing_aliased(module: nn.Module, on_gradient: OnGradient) -> AbstractContextManager[object]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return aliased(module, (), lambda parameter, gradient: on_gradient(names[id(parameter)], gradient))


@contextmanager
def _showing_unsharded(module: nn.Module, on_gradient: OnGradient) -> Iterator[None]:
    """FSDP2 puts whole parameters in place for a forward. Their gradients are this rank's own, and it gets zeros."""
    hooked: set[int] = set()

    def show(name: str, gradient: Tensor) -> Tensor:
        on_gradient(name, gradient)
        return torch.zeros_like(gradient)

    def hook_parameters(*_: object) -> None:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and not hasattr(parameter, "to_local") and id(parameter) not in hooked:
                hooked.add(id(parameter))
                undo.callback(parameter.register_hook(partial(show, name)).remove)

    with ExitStack() as undo:
        for child in fsdp2_modules(module).values():
            undo.callback(child.register_forward_pre_hook(hook_parameters).remove)
        hook_parameters()
        yield


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)  # Their common base has no public name.


def _project(gradient: Tensor) -> Tensor:
    """A short vector of about the same norm, by a linear map that depends only on the shape."""
    dense = gradient.to_dense() if gradient.is_sparse else gradient
    values = (torch.view_as_real(dense) if dense.is_complex() else dense).float()
    if values.numel() <= _WHOLE_ELEMENTS:
        return values.flatten().clone()
    matrix = values.reshape(len(values), -1)
    generator = torch.Generator(matrix.device).manual_seed(0)
    left, right = (matrix.new_empty(_PROJECTIONS, size).normal_(generator=generator) for size in matrix.shape)
    return ((left @ matrix) * right).sum(1) / math.sqrt(_PROJECTIONS)
