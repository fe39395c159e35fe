"""The gradient check: would this step's gradient survive a split? A few examples are run together and apart.

Each parameter's gradient is reduced to a few random projections as soon as it is ready, so no second copy of the
gradients is kept. Projections are linear, so every way of weighting the parts is judged from the same passes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from memguard.diagnostics.notices import is_from_signal_handler
from memguard.diagnostics.oom import is_oom
from memguard.execution.aliases import aliased
from memguard.execution.attributes import without_trace
from memguard.execution.collectives import Collectives
from memguard.execution.failures import drop_traceback
from memguard.execution.job import Job
from memguard.execution.microbatches import Microbatch, Splitter
from memguard.execution.reduction import Reduction
from memguard.execution.rollback import Rollback
from memguard.memory.meter import Meter
from memguard.memory.precision import full_precision
from memguard.patches import Patches

TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.15
_SAMPLE_SIZES = (5, 3, 2)
_LONGEST_GAP = 8  # In batches. A loss may change at any step, and a check costs three small ones.
_PROJECTIONS, _WHOLE_ELEMENTS = 32, 4096
#: The modules to take out of training mode, fewest first, until the step gives the same loss twice.
_QUIETING: list[Callable[[nn.Module, nn.Module], bool]] = [
    lambda child, root: False,
    lambda child, root: not child._modules or isinstance(child, nn.MultiheadAttention),
    lambda child, root: child is not root,
    lambda child, root: True,
]

#: By module, the projections of its parameters' gradients.
Sketch = dict[str, Tensor]


@dataclass(frozen=True)
class Verdict:
    has_passed: bool
    #: Why a split is not exact, apart from what was measured.
    reason: str | None = None
    #: The best weighting, its relative error in the worst module, and that module. None if nothing was measured.
    kind: str | None = None
    error: float | None = None
    module: str = ""
    #: The check ran in 16 bits, where a small inexactness does not show.
    is_rounded: bool = False
    #: The weightings that explain the sample as well as the best.
    rivals: tuple[str, ...] = ()
    #: The step reached a collective, so this rank must not split it.
    has_collectives: bool = False
    #: It passed this many batches ago and fails now, and some batches in between were split on its word.
    doubted_batches: int = 0

    @property
    def measurement(self) -> str:
        """A clause for a notice."""
        if self.error is None:
            return "its error could not be measured"
        size = f"{self.error:.1%} off" if math.isfinite(self.error) else "not finite"
        return f'under the best loss_reduction ("{self.kind}") a sample\'s gradient is {size} in {self.module}'


def batch_norm_in(module: nn.Module) -> str | None:
    """The name of a layer that normalises by its batch's statistics."""
    layers = (item for item in module.named_modules() if _is_batch_norm(item[1]))
    return next((name for name, layer in layers if layer.training or getattr(layer, "running_mean", 0) is None), None)


class GradientCheck:
    """It leaves no trace: gradients, buffers, metrics, generators and the module's counters stay as they were."""

    def __init__(
        self,
        module: nn.Module,
        splitter: Splitter,
        reduction: Reduction,
        rollback: Rollback,
        collectives: Collectives,
        meter: Meter,
        parameters: Callable[[], Sequence[Tensor]],
        make_room: Callable[[], AbstractContextManager[object]],
    ) -> None:
        #: The batch count at the first split since the last check, if that passed.
        self._trusted_at: int | None = None
        self._module, self._splitter, self._reduction, self._rollback = module, splitter, reduction, rollback
        self._collectives, self._meter, self._parameters, self._make_room = collectives, meter, parameters, make_room
        self._last: Verdict | None = None
        self._due_at, self._gap = 0, 1
        self._quieting = 0

    def verdict(self, job: Job, parts: Sequence[Microbatch], count: int) -> Verdict:
        """On running ``job`` as ``parts``. ``count`` is the number of batches so far."""
        verdict = self._last
        if not self._reduction.may_run_trials:
            verdict = Verdict(True)
        elif verdict is None or count >= self._due_at or self._rival(verdict, job, parts):
            verdict = self._renew(job, parts, count)
        elif verdict.has_passed and self._trusted_at is None:
            self._trusted_at = count
        if rival := self._rival(verdict, job, parts):
            return replace(verdict, has_passed=False, reason=f'no sample tells "{verdict.kind}" from "{rival}"')
        if (name := batch_norm_in(self._module)) is not None:
            return replace(verdict, has_passed=False, reason=f"BatchNorm ({name}) takes each micro-batch for a batch")
        if (name := self._rollback.edited_parameter) is not None:
            return replace(verdict, has_passed=False, reason=f"the step edits a parameter ({name})")
        return verdict

    def _renew(self, job: Job, parts: Sequence[Microbatch], count: int) -> Verdict:
        earlier = self._last
        verdict = _narrowed(self._measure(job, has_outliers=False), earlier)
        if self._rival(verdict, job, parts) and (wider := self._measure(job, has_outliers=True)).error is not None:
            verdict = _narrowed(wider, verdict)
        self._due_at, self._gap = count + self._gap, min(2 * self._gap, _LONGEST_GAP)
        self._last = None if verdict.error is None else verdict  # That may be this batch's fault.
        if verdict.kind is not None:
            self._reduction.adopt(verdict.kind)
        trusted_at, self._trusted_at = self._trusted_at, None
        if trusted_at is None or earlier is None or verdict.error is None:
            return verdict
        has_changed = not verdict.has_passed or earlier.kind not in verdict.rivals
        return replace(verdict, doubted_batches=(count - trusted_at) * has_changed)

    def _rival(self, verdict: Verdict, job: Job, parts: Sequence[Microbatch]) -> str | None:
        """A weighting that the samples could not tell from the best, and that differs from it on this batch."""
        assert job.whole is not None
        if not verdict.has_passed or verdict.kind is None or len(verdict.rivals) < 2:
            return None
        weightings = self._reduction.candidates(job.whole, parts)
        tolerance = _ROUNDED_TOLERANCE if verdict.is_rounded else TOLERANCE / 10
        return next((k for k in verdict.rivals if _differ(weightings[verdict.kind], weightings[k], tolerance)), None)

    def _measure(self, job: Job, *, has_outliers: bool) -> Verdict:
        assert job.whole is not None
        problem, tried = "the batch has too few examples", set()
        for size in _SAMPLE_SIZES:
            with self._meter.unwatched():
                sample = self._splitter.sample(job.whole, size, has_outliers=has_outliers)
            if sample is None or sample[0].rows in tried:
                continue
            tried.add(sample[0].rows)
            for keeps_autocast in (False, True):  # Some kernels exist only in 16 bits.
                try:
                    return self._compare(job, *sample, keeps_autocast=keeps_autocast)
                except Exception as error:
                    if is_from_signal_handler(error):
                        raise
                    problem, is_too_large = f"a trial run raised {type(error).__name__}", is_oom(error)
                    drop_traceback(error)
                self._collectives.check_all_were_seen()
                if self._collectives.was_refused:
                    return Verdict(False, "the step holds a collective", has_collectives=True)
                if is_too_large:
                    break
        return Verdict(False, f"the gradient check could not run, as {problem}")

    def _compare(self, job: Job, together: Microbatch, parts: list[Microbatch], *, keeps_autocast: bool) -> Verdict:
        is_rounded = keeps_autocast or any(
            p.element_size() < 4 for p in self._module.parameters() if p.is_floating_point()
        )
        with self._trial(keeps_autocast=is_rounded):
            self._find_quieting(job, together)
            with self._quieted():
                whole, *each = (self._sketch(job, microbatch) for microbatch in (together, *parts))
        largest = max((float(sketch.norm()) for sketch in whole.values()), default=0.0)
        if not 0 < largest < math.inf:
            raise FloatingPointError
        floor = largest * (3e-2 if is_rounded else 1e-3)  # Some gradients are zero but for rounding.
        weightings = self._reduction.candidates(together, parts)
        errors = {kind: _worst_module(whole, each, weights, floor) for kind, weights in weightings.items()}
        least = min(error for error, _ in errors.values())
        rivals = tuple(kind for kind, (error, _) in errors.items() if error <= max(3 * least, 1e-5))
        kind = next(kind for kind, (error, _) in errors.items() if error <= max(1.2 * least, 1e-6))
        error, module = errors[kind]
        is_clear = not any(_differ(weightings[kind], weightings[rival], 0.25) for rival in rivals)
        has_passed = error <= TOLERANCE or (is_rounded and error <= _ROUNDED_TOLERANCE and is_clear)
        return Verdict(has_passed, None, kind, error, module or "the model's own parameters", is_rounded, rivals)

    @contextmanager
    def _trial(self, *, keeps_autocast: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in self._parameters():  # The step may clear them.
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(full_precision(keeps_autocast=keeps_autocast))
            stack.enter_context(self._rollback.without_metric_sync())
            yield

    @contextmanager
    def _quieted(self) -> Iterator[None]:
        root, is_quieted = self._module, _QUIETING[self._quieting]
        with Patches() as patches:
            for child in root.modules():
                if is_quieted(child, root) and isinstance(child, nn.RNNBase):
                    patches.set(child, "dropout", 0.0)  # cuDNN refuses a backward out of training mode.
                elif is_quieted(child, root) and not _is_batch_norm(child):
                    patches.set(child, "training", False)  # Not eval(), which some modules override to merge weights.
            yield

    def _find_quieting(self, job: Job, sample: Microbatch) -> None:
        """Dropout and augmentation must be off, but a term of the loss that exists only in training should stay."""
        while self._quieting < len(_QUIETING) - 1:
            with self._quieted(), self._restoring(), torch.no_grad():
                first, second = self._forward(job, sample), self._forward(job, sample)
            if torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True):
                return
            self._quieting += 1

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        snapshot = self._rollback.take(is_recovering=True)
        try:
            with without_trace(self._module), self._rollback.watching_parameters(by_value=True):
                yield
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()

    def _forward(self, job: Job, microbatch: Microbatch) -> Tensor:
        with self._rollback.resetting_switches(), self._collectives.watching([], may_send=False):
            loss = job.step.forward(microbatch.build()).loss
        if loss is None or self._collectives.was_refused:
            raise RuntimeError
        return loss

    def _sketch(self, job: Job, microbatch: Microbatch) -> Sketch:
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        projected: dict[str, Tensor] = {}

        def project(name: str, gradient: Tensor) -> None:
            with self._meter.unwatched(), torch.autocast(gradient.device.type, enabled=False):
                projected[name] = projected.get(name, 0) + _project(gradient)

        def on_gradient(parameter: Tensor, gradient: Tensor) -> None:
            project(names[id(parameter)], gradient)

        with self._restoring(), aliased(self._module, (), on_gradient), self._make_room():
            loss = self._forward(job, microbatch)
            with self._collectives.watching([], may_send=False):
                loss.backward()  # type: ignore[no-untyped-call]
        by_module = defaultdict(list)
        with self._meter.unwatched():
            for name, parameter in self._module.named_parameters():
                if parameter.requires_grad:
                    size = parameter.numel() * (1 + parameter.is_complex())
                    zeros = partial(torch.zeros, size if size <= _WHOLE_ELEMENTS else _PROJECTIONS)
                    by_module[name.rpartition(".")[0]].append(projected[name].cpu() if name in projected else zeros())
            return {name: torch.cat(values).double() for name, values in by_module.items()}


def _narrowed(verdict: Verdict, earlier: Verdict | None) -> Verdict:
    """A sample that cannot tell two weightings apart leaves standing what an earlier one showed."""
    if earlier is None or not (earlier.has_passed and verdict.has_passed):
        return verdict
    if not (rivals := tuple(kind for kind in verdict.rivals if kind in earlier.rivals)):
        return verdict
    return replace(verdict, kind=verdict.kind if verdict.kind in rivals else rivals[0], rivals=rivals)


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
    left, right = (torch.randn(_PROJECTIONS, size, generator=generator, device=matrix.device) for size in matrix.shape)
    return ((left @ matrix) * right).sum(1) / math.sqrt(_PROJECTIONS)


def _worst_module(whole: Sketch, parts: Sequence[Sketch], weights: Sequence[float], floor: float) -> tuple[float, str]:
    def error_of(name: str) -> float:
        combined = sum(weight * part[name] for weight, part in zip(weights, parts, strict=True) if weight)
        error = float((whole[name] - combined).norm()) / max(float(whole[name].norm()), floor)
        return error if math.isfinite(error) else math.inf

    return max((error_of(name), name) for name in whole)


def _differ(weights: Sequence[float], others: Sequence[float], tolerance: float) -> bool:
    return any(not math.isclose(a, b, rel_tol=tolerance) for a, b in zip(weights, others, strict=True))
