"""Trial runs of a step, which give a sketch of its gradient and leave no trace.

A trial run computes in full precision and without noise. Each parameter's gradient is reduced to a few random
projections as soon as it is ready, so no second copy of the gradients is kept. Projections are linear, so a weighted
sum of sketches is the sketch of the weighted gradients.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from memguard.diagnostics.oom import is_oom
from memguard.patches import Patches
from memguard.splitting.chance import Drawn
from memguard.splitting.cuts import Floats
from memguard.splitting.edits import CopyOnWrite, is_same_value, values_of
from memguard.splitting.microbatches import Microbatch, Rows
from memguard.splitting.outline import nodes_of
from memguard.splitting.outputs import is_scalar, leaves
from memguard.splitting.precision import full_precision
from memguard.splitting.runner import EDITS_GRADIENTS, Runner, gradient_marks, must_propagate
from memguard.splitting.step import CannotSplitError, RowsError, StepAdapter, part_of

_PROJECTIONS, _WHOLE_ELEMENTS = 32, 4096


@dataclass(frozen=True)
class Trial:
    """What one trial run gave."""

    loss: float
    #: The projections of all gradients, in the order of the parameters.
    sketch: Floats
    #: The single numbers that the step returned or logged, by name.
    values: dict[str, Any]
    drawn: Drawn


class Trials:
    """Runs trials on parts of one batch. Use it as a context, in which ranks in lockstep match each other's calls."""

    def __init__(self, runner: Runner, adapter: StepAdapter, rows: Rows, *, keeps_autocast: bool = False) -> None:
        self._runner, self._adapter, self._rows = runner, adapter, rows
        self._loop, self._strategy, self._edits = runner.loop, runner.strategy, runner.edits
        self._strategy.reshard()
        self._parameters = {name: p for name, p in self._loop.module.named_parameters() if p.requires_grad}
        #: Where in a sketch each module's parameters start.
        self.modules: dict[str, int] = {}
        start = 0
        for name, parameter in self._parameters.items():
            self.modules.setdefault(name.rpartition(".")[0], start)
            start += _sketch_size(parameter)
        #: The step computes in 16 bits even here.
        self.is_rounded = any(p.element_size() < 4 for p in self._loop.module.parameters() if p.is_floating_point())
        #: What the step changes, as a clause for a notice.
        self.edit: str | None = None
        self._keeps_autocast = keeps_autocast or self.is_rounded
        self._reach = runner.reach if keeps_autocast else runner.trial_reach
        self._has_run = False
        self._choices: dict[Hashable, Tensor] = {}
        self._directions = cache(_directions)

    def __enter__(self) -> "Trials":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while error is None and self._strategy.on_any_rank(False):
            with self._traceless():
                try:
                    self._call(self._rows.sample(is_smallest=True))
                except RowsError:  # The others have met it too, and try again with autocast.
                    self._keeps_autocast = True
                except CannotSplitError:
                    pass

    def run(self, part: Microbatch) -> Trial:
        try:
            return self._run(part)
        except RowsError as error:
            if self._has_run or self._keeps_autocast or error.is_oom:
                raise
        self._keeps_autocast = self.is_rounded = True  # Some kernels exist only in 16 bits.
        return self._run(part)

    def _run(self, part: Microbatch) -> Trial:
        """Where the step has changed an attribute, a second call on top of the first shows whether that is scratch."""
        self._strategy.on_any_rank(True)
        with self._traceless() as state:
            trial = self._call(part)
            self._strategy.reshard()
            edits = [] if self.edit else self._edits.since(state)
            edit = self._edits.unlike_scratch(edits)
            if edits and edit is None:
                values = values_of(edits)
                state.restore_generators()
                self._strategy.on_any_rank(True)
                is_carried = not math.isclose(self._call(part).loss, trial.loss, rel_tol=1e-5)
                changes = zip(edits, map(is_same_value, values, values_of(edits)), strict=True)
                edit = next((edit for edit, is_same in changes if not is_same), edits[0] if is_carried else None)
            if edit is None:
                self._edits.accept_as_scratch(edits)
            else:
                self.edit = self._edits.described(edit)
        return trial

    @contextmanager
    def _traceless(self) -> Iterator[Any]:
        with Patches() as patches:
            for optimizer in self._loop.optimizers:
                patches.set(optimizer, "step", _refuse_update)
            state = self._edits.snapshot()
            self._copy_on_write = CopyOnWrite(state.uncopied_tensors)
            try:
                yield state
            finally:
                self._edits.restore(state)
                if self._copy_on_write.restore():
                    self.edit = self.edit or "the step changes a parameter"

    def _call(self, part: Microbatch) -> Trial:
        try:
            trial = self._call_step(part)
        except Exception as error:
            # Once a call has worked on all ranks, an error is likely this rank's alone, and the others are waiting.
            is_alone = self._strategy.is_in_lockstep and (self._has_run or is_oom(error))
            if is_alone or must_propagate(error):
                raise
            failure = RowsError(f"a trial run raised {error!r:.200}", is_oom=is_oom(error))
        else:
            self._has_run = True
            return trial
        raise failure  # Outside the handler, whose traceback holds the failed run's tensors.

    def _call_step(self, part: Microbatch) -> Trial:
        runner, drawn, projected, losses = self._runner, Drawn(), dict[str, Tensor](), list[Tensor]()

        def backward(loss: Tensor | None) -> None:
            if marks != gradient_marks(self._parameters.values()):
                raise CannotSplitError(EDITS_GRADIENTS)
            if loss is None or not loss.requires_grad:
                raise RowsError("the step gave no loss")
            losses.append(loss.detach())
            runner.stage.tracker.open_backward()
            watching.close()  # Each mode slows every operator.
            with draws if drawn.by_site else nullcontext(), self._without_gradients(loss):
                self._adapter.trial_backward(loss)
            marks[:] = gradient_marks(self._parameters.values())
            watching.enter_context(self._copy_on_write)

        with (
            runner.stage.trial(),
            self._reach.measuring(part.signature),
            part_of(self._rows.batch, is_trial=True),
            torch.compiler.set_stance("force_eager"),
            full_precision(self._loop.device, keeps_autocast=self._keeps_autocast),
            self._strategy.no_sync(),
            self._strategy.refusing_collectives(),
            self._showing_gradients(partial(self._project, projected)),
            runner.chance.trial(self._choices, drawn) as draws,
            ExitStack() as watching,
        ):
            batch, marks = part.build(), gradient_marks(self._parameters.values())
            watching.enter_context(draws)
            watching.enter_context(self._copy_on_write)
            result = self._adapter.run(batch, backward)
            if marks != gradient_marks(self._parameters.values()):
                raise CannotSplitError(EDITS_GRADIENTS)
        values = dict(leaves(result.outputs, len(part.rows))) | self._adapter.logged_values(result)
        numbers = {
            name: getattr(value, "item", lambda v=value: v)() for name, value in values.items() if is_scalar(value)
        }
        zeros = partial(torch.zeros, device=self._loop.device)
        each = [projected[n] if n in projected else zeros(_sketch_size(p)) for n, p in self._parameters.items()]
        sketch = torch.cat([vector.to(self._loop.device) for vector in each]).cpu().numpy().astype(np.float64)
        return Trial(sum(map(float, losses)), sketch, numbers, drawn)

    @contextmanager
    def _showing_gradients(self, show: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Each parameter's own gradient stays as it is."""

        def take(name: str, parameter: Tensor) -> None:
            if parameter.grad is not None:
                show(name, parameter.grad)
            parameter.grad = None

        def swap(name: str, gradient: Tensor) -> Tensor:
            show(name, gradient)
            return torch.zeros_like(gradient)

        def hook_unsharded(*_: object) -> None:
            """FSDP2 puts whole parameters in place for a forward. It gets zeros, beside what it has yet to sync."""
            for name, parameter in self._loop.module.named_parameters():
                if parameter.requires_grad and not hasattr(parameter, "to_local") and name not in hooked:
                    hooked.add(name)
                    undo.callback(parameter.register_hook(partial(swap, name)).remove)

        hooked: set[str] = set()
        with ExitStack() as undo:
            for module in self._strategy.sharded:
                undo.callback(module.register_forward_pre_hook(hook_unsharded).remove)
            for name, parameter in () if self._strategy.sharded else self._parameters.items():
                undo.callback(parameter.register_post_accumulate_grad_hook(partial(take, name)).remove)
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = parameter.new_zeros(()).expand_as(parameter)  # To see whether the step clears it.
            yield

    @contextmanager
    def _without_gradients(self, loss: Tensor) -> Iterator[None]:
        """Around backward. It also covers what the loss trains outside the module."""
        with ExitStack() as undo:
            for leaf in () if self._strategy.sharded else {*self._parameters.values(), *_leaves(loss)}:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            yield

    def _project(self, projected: dict[str, Tensor], name: str, gradient: Tensor) -> None:
        """To a short vector of about the same norm, by a linear map that depends only on the shape."""
        self.is_rounded |= gradient.element_size() < 4
        dense = gradient.to_dense() if gradient.is_sparse else gradient
        values = (torch.view_as_real(dense) if dense.is_complex() else dense).float()
        if values.numel() <= _WHOLE_ELEMENTS:
            vector = values.flatten()
        else:
            matrix = values.reshape(len(values), -1)
            with torch.autocast(matrix.device.type, enabled=False), self._runner.stage.tracker.meter.unwatched():
                left, right = self._directions(matrix.shape, matrix.device)
                vector = ((left @ matrix) * right).sum(1)
        projected[name] = projected[name] + vector if name in projected else vector


def batch_norm_in(module: nn.Module) -> str | None:
    """The name of a layer that normalises by its batch's statistics. Their common base has no public name."""
    layers = (item for item in module.named_modules() if isinstance(item[1], nn.modules.batchnorm._BatchNorm))
    return next((name for name, layer in layers if layer.training or layer.running_mean is None), None)


def _refuse_update(*_: object, **__: object) -> NoReturn:
    raise CannotSplitError("the step updates the weights itself")


def _sketch_size(parameter: Tensor) -> int:
    size = parameter.numel() * (1 + parameter.is_complex())
    return size if size <= _WHOLE_ELEMENTS else _PROJECTIONS


def _directions(shape: torch.Size, device: torch.device) -> list[Tensor]:
    """By NumPy, since a trial run takes the noise out of what torch draws."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return [torch.from_numpy(normal((_PROJECTIONS, size)) / _PROJECTIONS**0.25).to(device) for size in shape]


def _leaves(loss: Tensor) -> list[Tensor]:
    return [node.variable for node in nodes_of(loss) if node.name() == "torch::autograd::AccumulateGrad"]
