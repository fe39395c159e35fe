"""Trial runs of a step, which give a sketch of its gradient and leave no trace.

1. A trial run computes in full precision and without noise.
2. Each parameter's gradient is reduced to a few random projections as soon as it is ready, so no second copy of the
   gradients is kept. Projections are linear, so a weighted sum of sketches is the sketch of the weighted gradients.
3. The model is put back after each. Tensors that are too large to copy beforehand are copied when they are written.
4. It is the host that takes the time. So the runs on one batch share one snapshot, and one that is no larger than an
   earlier one, as each half of a group is, goes unwatched.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from memguard.batches.tensors import tensors_in
from memguard.diagnostics.oom import is_oom
from memguard.patches import Patches
from memguard.private.torch import FUNCTIONAL_COLLECTIVES, local_shard, schema_of
from memguard.splitting.chance import Choices, Drawn
from memguard.splitting.microbatches import Microbatch, Rows
from memguard.splitting.planner import Floats
from memguard.splitting.runner import EDITS_GRADIENTS, Runner, gradient_marks, must_propagate
from memguard.splitting.step import CannotSplitError, RowsError, StepAdapter, is_scalar, part_of
from memguard.splitting.strategy import HOLDS_COLLECTIVE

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


class TrialRunner:
    """Runs trials on parts of one batch. Use it as a context, in which ranks in lockstep match each other's calls."""

    def __init__(self, runner: Runner, adapter: StepAdapter, rows: Rows, *, keeps_autocast: bool = False) -> None:
        self._runner, self._adapter, self._rows = runner, adapter, rows
        self._loop, self._strategy, self._edits = runner.loop, runner.strategy, runner.edits
        self._state = self._edits.snapshot()
        self._copy_on_write = _CopyOnWrite(self._state.uncopied_tensors)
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
        self._growth = runner.planner.calls if keeps_autocast else runner.planner.trials
        self._has_run = False
        self._choices: Choices = {}
        self._directions = cache(_directions)
        #: A gradient of no size for each parameter, which shows whether the step clears gradients.
        self._stand_in = cache(lambda parameter: parameter.new_zeros(()).expand_as(parameter))

    def __enter__(self) -> "TrialRunner":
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
        with self._traceless():
            trial = self._call(part)
            self._strategy.reshard()
            edits = [] if self.edit else self._edits.since(self._state)
            edit = self._edits.unlike_scratch(edits)
            if edits and edit is None:
                values = [getattr(edit.owner, edit.name, None) for edit in edits]
                self._state.restore_generators()
                self._strategy.on_any_rank(True)
                is_carried = not math.isclose(self._call(part).loss, trial.loss, rel_tol=1e-5)
                pairs = zip(edits, values, strict=True)
                changed = (edit for edit, value in pairs if not _is_same(value, getattr(edit.owner, edit.name, None)))
                edit = next(changed, edits[0] if is_carried else None)
            if edit is None:
                self._edits.accept_as_scratch(edits)
            else:
                self.edit = self._edits.described(edit)
        return trial

    @contextmanager
    def _traceless(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._edits.restore(self._state)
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

        def check_gradients() -> None:
            if marks != gradient_marks(self._parameters.values()):
                raise CannotSplitError(EDITS_GRADIENTS)

        def backward(loss: Tensor | None) -> None:
            check_gradients()
            if loss is None or not loss.requires_grad:
                raise RowsError("the step gave no loss")
            losses.append(loss.detach())
            runner.stage.tracker.open_backward()
            watching.close()  # A mode slows every operator. Only what checkpointing draws again needs it here.
            with mode if drawn.by_site else nullcontext(), self._without_gradients(loss):
                self._adapter.trial_backward(loss)
            marks[:] = gradient_marks(self._parameters.values())
            watching.enter_context(mode)

        with (
            runner.stage.trial(is_watched=not self._growth.is_usual(part.signature)),
            self._growth.measuring(part.signature),
            part_of(self._rows.batch, is_trial=True),
            torch.compiler.set_stance("force_eager"),
            _full_precision(self._loop.device, keeps_autocast=self._keeps_autocast),
            self._strategy.no_sync(),
            self._strategy.refusing_collectives(),
            self._showing_gradients(partial(self._project, projected)),
            runner.chance.trial(self._choices, drawn, self._copy_on_write.before_operator) as mode,
            Patches() as patches,
            ExitStack() as watching,
        ):
            for optimizer in self._loop.optimizers:
                patches.set(optimizer, "step", _refuse_update)
            batch, marks = part.build(), gradient_marks(self._parameters.values())
            watching.enter_context(mode)
            result = self._adapter.run(batch, backward)
            check_gradients()
        values = self._adapter.values(result, len(part.rows))
        numbers = {name: v.item() if hasattr(v, "item") else v for name, v in values.items() if is_scalar(v)}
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
                parameter.grad = self._stand_in(parameter)
            yield

    @contextmanager
    def _without_gradients(self, loss: Tensor) -> Iterator[None]:
        """Around backward. It also covers what the loss trains outside the module."""
        reached = (node.variable for node in nodes_of(loss) if node.name() == "torch::autograd::AccumulateGrad")
        with ExitStack() as undo:
            for leaf in () if self._strategy.sharded else {*self._parameters.values(), *reached}:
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


class _CopyOnWrite:
    """Keeps on the host what a trial run is about to overwrite in tensors that are too large to copy beforehand."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = {id(storage): storage for storage in _storages(tensors)}
        self._data = [(tensor, tensor.data) for tensor in tensors if type(tensor) is nn.Parameter]
        self._copies: dict[int, torch.UntypedStorage] = {}

    def before_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if operator.namespace == FUNCTIONAL_COLLECTIVES:  # The others are refused in the methods of ProcessGroup.
            raise RowsError(HOLDS_COLLECTIVE)
        for index, name in _written_arguments(operator):
            for storage in _storages(tensors_in(args[index] if index < len(args) else kwargs.get(name))):
                if id(storage) in self._storages and id(storage) not in self._copies:
                    self._copies[id(storage)] = torch.UntypedStorage(storage.nbytes()).copy_(storage)

    def restore(self) -> bool:
        """Returns whether a parameter was edited, which through ``.data`` leaves no other sign."""
        for key, copy in self._copies.items():
            self._storages[key].copy_(copy)
        is_edited = False
        for tensor, data in self._data:
            if not tensor.is_set_to(data) or id(data.untyped_storage()) in self._copies:
                tensor.data, is_edited = data, True
        return is_edited


def nodes_of(loss: Tensor, follows: Callable[[Any], bool] = bool) -> list[Any]:
    """The graph of ``loss``, as far as it ``follows`` the nodes."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen and follows(child):
                seen.add(child)
                nodes.append(child)
    return nodes


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = () if (schema := schema_of(operator)) is None else schema.arguments
    return [(index, each.name) for index, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


def _storages(tensors: Sequence[Tensor]) -> Iterator[torch.UntypedStorage]:
    own = (local_shard(tensor) if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return (tensor.untyped_storage() for tensor in own if tensor.layout is torch.strided)


def _is_same(first: Any, second: Any) -> bool:
    tensors, others = tensors_in(first), tensors_in(second)
    if not tensors or len(tensors) != len(others):
        return first is second or (isinstance(first, int | float | str | tuple) and not others and first == second)
    pairs = zip(tensors, others, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)


def _refuse_update(*_: object, **__: object) -> NoReturn:
    raise CannotSplitError("the step updates the weights itself")


def _sketch_size(parameter: Tensor) -> int:
    size = parameter.numel() * (1 + parameter.is_complex())
    return size if size <= _WHOLE_ELEMENTS else _PROJECTIONS


def _directions(shape: torch.Size, device: torch.device) -> list[Tensor]:
    """By NumPy, since a trial run takes the noise out of what torch draws."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return [torch.from_numpy(normal((_PROJECTIONS, size)) / _PROJECTIONS**0.25).to(device) for size in shape]


@contextmanager
def _full_precision(device: torch.device, *, keeps_autocast: bool) -> Iterator[None]:
    """Without TF32, and without autocast unless it is kept."""
    with ExitStack() as stack:
        if device.type == "cuda":
            _turn_off_tf32(stack)
        if not keeps_autocast:
            for device_type in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            # The step enters an autocast of its own, which turns itself on through this function.
            set_enabled: Callable[..., None] = torch.set_autocast_enabled
            stack.callback(setattr, torch, "set_autocast_enabled", set_enabled)
            torch.set_autocast_enabled = lambda *args: set_enabled(*args[:-1], False)
        yield


def _turn_off_tf32(stack: ExitStack) -> None:
    backends: Any = torch.backends
    try:
        matmul, cudnn = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:  # The user chose by torch's newer settings, and it refuses a mix of both.
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        return
    if matmul != "highest":
        stack.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest")
    stack.callback(setattr, backends.cudnn, "allow_tf32", cudnn)
    backends.cudnn.allow_tf32 = False
