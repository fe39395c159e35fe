"""Taking back what a failed attempt did to buffers and metrics."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from memguard.execution.attributes import ListSizes, settings_of, without_trace
from memguard.patches import Patches
from memguard.units import MIB

# Buffers are copied at every step while they are small, alone or as a share of the GPU. Large ones are masks, position
# tables and frozen weights, and are copied only once they are seen to change.
_SMALL_BYTES, _SMALL_SHARE = MIB, 0.005
# What Metric.forward changes besides its states. A failure can strike between its setting and its resetting of these.
_METRIC_FIELDS = ("_update_count", "_computed", "_forward_cache", "_to_sync", "_should_unsync", "_enable_grad")

Binding = tuple[nn.Module, str, Tensor]


class Rollback:
    """``with_lists`` also takes back what an attempt adds to the module's lists, as evaluation needs."""

    def __init__(self, module: nn.Module, capacity_bytes: int, *, with_lists: bool) -> None:
        self._module, self._capacity_bytes, self._with_lists = module, capacity_bytes, with_lists
        self._changing: set[tuple[int, str]] = set()
        self._versions: dict[tuple[int, str], int] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look for the modules that have state, which takes too long to do at every step."""
        modules = list(self._module.modules())
        # A module's own table of buffers: the public iterators cost ten times as much, and cannot rebind.
        self._owners = [module for module in modules if module._buffers]
        self._metrics = [module for module in modules if isinstance(module, Metric)]
        self._collections = [module for module in modules if isinstance(module, MetricCollection)]
        self._copies_all = sum(b.nbytes for _, _, b in self._bindings()) <= _SMALL_SHARE * self._capacity_bytes

    @torch.no_grad()
    def take(self) -> "Snapshot":
        bindings = self._bindings()
        copied = [
            buffer
            for owner, name, buffer in bindings
            if self._copies_all or buffer.nbytes <= _SMALL_BYTES or self._changes((id(owner), name), buffer)
        ]
        lists = ListSizes(self._module) if self._with_lists else None
        return Snapshot(self._module, bindings, copied, self._metrics, lists)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """A ``MetricCollection`` ties for good the metrics that agree at its first update, as a few rows' may do."""
        with Patches() as patches:
            for collection in self._collections:
                if not collection._groups_checked:
                    patches.set(collection, "_enable_compute_groups", False)
            yield

    def _bindings(self) -> list[Binding]:
        found: Iterator[Any] = ((owner, *item) for owner in self._owners for item in owner._buffers.items())
        return [binding for binding in found if type(binding[2]) is Tensor and binding[2].layout is torch.strided]

    def _changes(self, key: tuple[int, str], buffer: Tensor) -> bool:
        if buffer.is_inference():
            return False
        is_new, version = key not in self._versions, buffer._version  # Counts in-place edits. It has no public reader.
        if self._versions.setdefault(key, version) != version:
            self._changing.add(key)
        return is_new or key in self._changing


class Snapshot:
    def __init__(
        self,
        module: nn.Module,
        bindings: list[Binding],
        copied: list[Tensor],
        metrics: list[Metric],
        lists: ListSizes | None,
    ) -> None:
        groups = defaultdict(list)
        for buffer in copied:
            groups[buffer.dtype, buffer.device].append(buffer)
        self._module, self._bindings, self._lists = module, bindings, lists
        self._settings = settings_of(module)
        # One kernel for each dtype, rather than one for each buffer.
        self._values = [
            (group, [buffer.shape for buffer in group], torch.cat([buffer.reshape(-1) for buffer in group]))
            for group in groups.values()
        ]
        self._metrics = [(metric, _copy_state(_metric_state(metric))) for metric in metrics]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """For running a finished batch again: the module has its settings of then, and afterwards those of now."""
        with without_trace(self._module):
            vars(self._module).update(self._settings)
            yield

    @torch.no_grad()
    def restore(self) -> None:
        if self._lists is not None:
            self._lists.restore()
        for owner, name, buffer in self._bindings:
            if isinstance(owner._buffers.get(name), Tensor) and not _is_grown_cache(owner, name, buffer):
                owner._buffers[name] = buffer
        for group, shapes, values in self._values:
            for buffer, shape, value in zip(group, shapes, values.split([s.numel() for s in shapes]), strict=True):
                if buffer.shape != shape:
                    buffer.data = value.view(shape).clone()
                elif not torch.equal(buffer, value.view(shape)):  # A constant may be a view that cannot be written.
                    buffer.data.copy_(value.view(shape))
        for metric, state in self._metrics:
            for name, value in _copy_state(state).items():
                setattr(metric, name, value)


def _is_grown_cache(module: nn.Module, name: str, old: Tensor) -> bool:
    """Such as a table of positions. It must stay, since its module may remember the new length."""
    new_sizes = set(getattr(module, name).shape) - set(old.shape)
    is_remembered = any(type(value) is int and value in new_sizes for value in vars(module).values())
    return bool(new_sizes) and (is_remembered or name in module._non_persistent_buffers_set)


def _metric_state(metric: Metric) -> dict[str, Any]:
    return {**metric.metric_state, **{name: getattr(metric, name) for name in _METRIC_FIELDS if hasattr(metric, name)}}


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value
        for name, value in state.items()
    }
