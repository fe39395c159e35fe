"""Taking back what a failed attempt did to buffers, metrics, settings, parameters and random generators."""

import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from memguard.memory.footprint import size_of, versions_of
from memguard.patches import Patches
from memguard.rescue.generators import RandomSource, random_sources
from memguard.splitting.attributes import ListSizes, settings_of, without_trace
from memguard.units import MIB

# Buffers are copied at every step while they are small, alone or as a share of the GPU. Large ones are masks, position
# tables and frozen weights, and are copied only once they are seen to change.
_SMALL_BYTES, _SMALL_SHARE = MIB, 0.005
# What Metric.forward changes besides its states. A failure can strike between its setting and its resetting of these.
_METRIC_FIELDS = ("_update_count", "_computed", "_forward_cache", "_to_sync", "_should_unsync", "_enable_grad")
_METRIC_FIELDS += ("_is_synced", "_cache")  # type: ignore[assignment]

Binding = tuple[nn.Module, str, Tensor]


class Rollback:
    """In evaluation it also takes back what an attempt adds to the module's lists."""

    def __init__(self, module: nn.Module, capacity_bytes: int, *, trains: bool) -> None:
        self._module, self._capacity_bytes, self._trains = module, capacity_bytes, trains
        #: By name, the parameters that a step has been seen to edit, as an EMA teacher's update does.
        self._edited: dict[str, Tensor] = {}
        #: The ids of the generators on which a step draws for each example, as SpecAugment does.
        self._per_example: set[int] = set()
        self._changing: set[tuple[int, str]] = set()
        self._versions: dict[tuple[int, str], int] = {}
        #: Copies of the metrics' list states. They only grow, so that a step copies no more than what is new.
        self._list_copies: dict[tuple[int, str], list[Any]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look for the modules that have state, which takes too long to do at every step."""
        modules = list(self._module.modules())
        # A module's own table of buffers: the public iterators cost ten times as much, and cannot rebind.
        self._owners = [module for module in modules if module._buffers]
        self.metrics, self._collections = _torchmetrics(modules, "Metric"), _torchmetrics(modules, "MetricCollection")
        self._copies_all = size_of(buffer for _, _, buffer in self._bindings()) <= _SMALL_SHARE * self._capacity_bytes
        parameters = dict(self._module.named_parameters())
        # A shard's norm would take a collective.
        self._parameters = {name: p for name, p in parameters.items() if self._trains and not hasattr(p, "to_local")}
        self._sources = random_sources(modules, next((p.device for p in parameters.values()), torch.device("cpu")))
        switches = [(vars(m), name) for m in modules for name, value in vars(m).items() if _is_switch(name, value)]
        self._switch_tables, self._switch_names = [table for table, _ in switches], [name for _, name in switches]

    @property
    def edited_parameter(self) -> str | None:
        return next(iter(self._edited), None)

    @contextmanager
    def watching_parameters(self, *, by_value: bool) -> Iterator[None]:
        """Notice what the step edits, so that later snapshots hold it."""
        parameters = (
            {name: p for name, p in self._parameters.items() if not nn.parameter.is_lazy(p)}
            if by_value
            else self._parameters
        )
        mark = _norms if by_value else _versions
        before = mark(parameters.values())
        try:
            yield
        finally:
            if before is not None and (after := mark(parameters.values())) is not None and after != before:
                changes = zip(parameters.items(), before, after, strict=True)
                self._edited.update(item for item, old, new in changes if old != new)

    def random_states(self) -> list[bytes]:
        """Of the generators that micro-batches are rewound to, in a form that can be compared."""
        states = (source.get_state() for source in self._sources if not source.is_noise)
        return [pickle.dumps(state.tolist() if isinstance(state, Tensor) else state) for state in states]

    def note_draws(self, after_batch: list[bytes], after_part: list[bytes]) -> None:
        """The same numbers in each micro-batch would give their examples the same augmentation."""
        sources = (source for source in self._sources if not source.is_noise)
        pairs = zip(sources, after_batch, after_part, strict=True)
        self._per_example |= {id(source.owner) for source, first, second in pairs if first != second}

    def release(self) -> None:
        """Call when this stage ends, since the metrics may then drop their states."""
        self._list_copies.clear()

    @contextmanager
    def resetting_switches(self) -> Iterator[None]:
        """Put back what a step changes for a moment, and does not change back when it fails.

        NeMo's fused joint, for one, turns its loss's ``reduction`` off around the very call that needs most memory.
        Only strings and the training mode are put back. A number or a flag may be the model's record of the failure.
        """
        tables, names = self._switch_tables, self._switch_names
        values = list(map(dict.get, tables, names))
        try:
            yield
        except Exception:
            for table, name, value in zip(tables, names, values, strict=True):
                if _is_switch(name, value):
                    table[name] = value
            raise

    @contextmanager
    def without_metric_sync(self) -> Iterator[None]:
        """Out of training mode a step may sync its metrics, as NeMo's does, and a trial run is this rank's alone."""
        with Patches() as patches:
            for metric in self.metrics:
                patches.set(metric, "distributed_available_fn", lambda: False)
            yield

    # Outside inference mode, or what is restored in a validation could not be updated in training.
    @torch.inference_mode(False)
    @torch.no_grad()
    def take(self, *, is_recovering: bool = False) -> "Snapshot":
        """Edited parameters are copied at every step while they are small, and otherwise only in a recovery."""
        bindings = self._bindings()
        copied = [
            buffer
            for owner, name, buffer in bindings
            if self._copies_all or buffer.nbytes <= _SMALL_BYTES or self._changes((id(owner), name), buffer)
        ]
        lists = ListSizes(self._module) if not self._trains else None
        metrics = [(metric, self._metric_state(metric)) for metric in self.metrics]
        is_small = size_of(self._edited.values()) <= max(_SMALL_BYTES, _SMALL_SHARE * self._capacity_bytes)
        edited = self._edited if is_small or is_recovering else {}
        parameters = {
            name: (p, p.detach().to(p.device if is_small else "cpu", copy=True)) for name, p in edited.items()
        }
        return Snapshot(self._module, bindings, copied, metrics, lists, parameters, self._sources, self._per_example)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """A ``MetricCollection`` groups for good the metrics that agree at its first update, as on few rows."""
        with Patches() as patches:
            for collection in self._collections:
                if not collection._groups_checked:
                    patches.set(collection, "_enable_compute_groups", False)
            yield

    def _bindings(self) -> list[Binding]:
        return [
            (owner, name, buffer)
            for owner in self._owners
            for name, buffer in owner._buffers.items()
            if type(buffer) is Tensor and buffer.layout is torch.strided
        ]

    def _metric_state(self, metric: Any) -> dict[str, Any]:
        fields = {name: getattr(metric, name) for name in _METRIC_FIELDS if hasattr(metric, name)}
        state = {**metric.metric_state, **fields}
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = value.clone()
            elif isinstance(value, list):
                copy = self._list_copies.get((id(metric), name), [])
                if len(copy) > len(value) or (copy and copy[-1] is not value[len(copy) - 1]):
                    copy = []
                copy += value[len(copy) :]
                self._list_copies[id(metric), name], state[name] = copy, _Prefix(copy, len(copy))
        return state

    def _changes(self, key: tuple[int, str], buffer: Tensor) -> bool:
        if buffer.is_inference():
            return False
        is_new, version = key not in self._versions, buffer._version  # Counts in-place edits. It has no public reader.
        if self._versions.setdefault(key, version) != version:
            self._changing.add(key)
        return is_new or key in self._changing


@dataclass(frozen=True)
class _Prefix:
    items: list[Any]
    count: int


class Snapshot:
    def __init__(
        self,
        module: nn.Module,
        bindings: list[Binding],
        copied: list[Tensor],
        metrics: list[tuple[Any, dict[str, Any]]],
        lists: ListSizes | None,
        parameters: dict[str, tuple[Tensor, Tensor]],
        sources: list[RandomSource],
        per_example: set[int],
    ) -> None:
        #: By name, edited parameters and their copies.
        self.parameters = parameters
        self._random_states = [(source, source.get_state()) for source in sources]
        self._per_example = per_example
        groups = defaultdict(list)
        for buffer in copied:
            groups[buffer.dtype, buffer.device].append(buffer)
        self._module, self._bindings, self._lists = module, bindings, lists
        self._settings = settings_of(module)
        self._values = [(group, [buffer.shape for buffer in group], _flat_copy(group)) for group in groups.values()]
        self._metrics = metrics

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """For running a finished batch again: the module has its settings of then, and afterwards those of now."""
        with without_trace(self._module):
            vars(self._module).update(self._settings)
            yield

    @torch.no_grad()
    def rewind(self) -> None:
        """Before each micro-batch. They all make the choices that the whole batch would, and leave generators that
        ranks share a seed for where one step would."""
        for source, state in self._random_states:
            if not source.is_noise and id(source.owner) not in self._per_example:
                source.set_state(state)
        for parameter, value in self.parameters.values():
            parameter.data.copy_(value)

    def restore_generators(self) -> None:
        for source, state in self._random_states:
            source.set_state(state)

    @torch.no_grad()
    def restore(self) -> None:
        self.rewind()
        self.restore_generators()
        if self._lists is not None:
            self._lists.restore()
        for owner, name, buffer in self._bindings:
            if isinstance(owner._buffers.get(name), Tensor) and not _is_grown_cache(owner, name, buffer):
                owner._buffers[name] = buffer
        for group, shapes, values in self._values:
            for buffer, shape, value in zip(group, shapes, values.split([s.numel() for s in shapes]), strict=True):
                if buffer.shape != shape:
                    buffer.data = _fresh(value.view(shape))
                elif not torch.equal(buffer, value.view(shape)):  # A constant may be a view that cannot be written.
                    buffer.data.copy_(value.view(shape))
        for metric, state in self._metrics:
            for name, value in state.items():
                setattr(metric, name, _fresh(value))


def _flat_copy(tensors: list[Tensor]) -> Tensor:
    """In one kernel and one call, rather than one of each for each tensor."""
    flat: Tensor = _flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # Of one alone, it is a view.


def _is_grown_cache(module: nn.Module, name: str, old: Tensor) -> bool:
    """Such as a table of positions. It must stay, since its module may remember the new length."""
    new_sizes = set(getattr(module, name).shape) - set(old.shape)
    is_remembered = any(type(value) is int and value in new_sizes for value in vars(module).values())
    return bool(new_sizes) and (is_remembered or name in module._non_persistent_buffers_set)


@torch.inference_mode(False)
def _fresh(saved: Any) -> Any:
    """A copy that the next attempt may edit."""
    if isinstance(saved, _Prefix):
        return saved.items[: saved.count]
    return saved.clone() if isinstance(saved, Tensor) else saved


def _versions(parameters: Iterable[Tensor]) -> list[Any] | None:
    """None while a lazy layer has no parameters yet."""
    with suppress(ValueError, RuntimeError):
        return versions_of(parameters)
    return None


@torch.no_grad()
def _norms(parameters: Iterable[Tensor]) -> list[Any] | None:
    """None if they cannot be taken, as on a full GPU."""
    with suppress(RuntimeError):
        tensors = [p.detach() if p.is_floating_point() else p.new_zeros(1, dtype=torch.float) for p in parameters]
        norms = [norm.float().to(tensors[0].device) for norm in torch._foreach_norm(tensors)]
        values: list[Any] = torch.stack(norms).nan_to_num().tolist()
        return values
    return None


def _torchmetrics(modules: list[nn.Module], class_name: str) -> list[Any]:
    """A model that has a metric has imported the package."""
    cls = getattr(sys.modules.get("torchmetrics"), class_name, ())
    return [module for module in modules if isinstance(module, cls)]


def _is_switch(name: str, value: object) -> bool:
    return type(value) is str or name == "training"
