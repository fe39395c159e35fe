"""What a call of the step changes in the model, its optimizers and their schedulers, and taking that back.

An edit would be made once for each micro-batch, so a step that makes one is not split. Two things are no edits.
torchmetrics' states add up over micro-batches as they should. And *scratch* is an attribute that every call
overwrites, such as a layer's attention weights or a table of positions.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _State
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from memguard.batches.tensors import tensors_in
from memguard.loop import Loop
from memguard.rescue.state import Edit, State
from memguard.splitting.step import RowsError
from memguard.splitting.strategy import HOLDS_COLLECTIVE, Strategy

_MISSING = object()
#: What recomputing and Lightning set on a module for their own use.
_MACHINERY = ("_compiled_call_impl", "forward", "_metric_attributes")


class Edits:
    """Finds the edits of one model's steps."""

    def __init__(self, loop: Loop, strategy: Strategy) -> None:
        self._loop, self._strategy, self._opaque = loop, strategy, (*loop.opaque, DataLoader, _State)
        self._schedulers = _schedulers_of(loop.optimizers)
        self._scratch: set[tuple[int, str]] = set()

    def snapshot(self) -> State:
        self._strategy.reshard()
        roots = [self._loop.module, *self._loop.optimizers, *self._schedulers]
        return State(roots, self._loop.device, opaque=self._opaque)

    def restore(self, state: State) -> None:
        self._strategy.reshard()
        state.restore()
        torch.clear_autocast_cache()  # Inside an autocast around the call, it would keep the casts of the weights.

    def since(self, state: State, *, only_lasting: bool = False) -> list[Edit]:
        """Those that are not known to be scratch. The lasting ones cannot be put back, and are found with no wait."""
        edits = state.edited_parameters() if only_lasting else state.edits()
        return [edit for edit in edits if not self._is_harmless(edit)]

    def unlike_scratch(self, edits: Sequence[Edit]) -> Edit | None:
        """One that is kept in checkpoints, or that the model's own hooks may read after the step."""
        for edit in edits:
            owner: Any = edit.owner
            if edit.kind != "attribute":
                return edit
            if edit.name in owner._buffers and edit.name not in owner._non_persistent_buffers_set:
                return edit
            if owner is self._loop.module and tensors_in(vars(owner).get(edit.name)):
                return edit
        return None

    def unlike_cache(self, edits: Sequence[Edit]) -> Edit | None:
        """Also one that sets no tensor, as a counter does. Trial runs can tell that more surely."""
        others = (edit for edit, value in zip(edits, values_of(edits), strict=True) if not tensors_in(value))
        return self.unlike_scratch(edits) or next(others, None)

    def accept_as_scratch(self, edits: Sequence[Edit]) -> None:
        self._scratch.update((id(edit.owner), edit.name) for edit in edits)

    def described(self, edit: Edit) -> str:
        """A clause for a notice."""
        names = {id(module): name for name, module in self._loop.module.named_modules()}
        if id(edit.owner) not in names:
            return "the step changes an optimizer or a scheduler"
        return f"the step changes {'.'.join(filter(None, (names[id(edit.owner)], edit.name)))}"

    def _is_harmless(self, edit: Edit) -> bool:
        owner: Any = edit.owner
        is_unsharded = self._strategy.sharded and edit.kind == "attribute" and edit.name in owner._parameters
        is_known = (id(owner), edit.name) in self._scratch or edit.name in _MACHINERY
        is_scratch = edit.kind == "attribute" and is_known
        return bool(is_unsharded or is_scratch or isinstance(owner, torchmetrics("Metric", "MetricCollection")))


def values_of(edits: Sequence[Edit]) -> list[Any]:
    return [getattr(edit.owner, edit.name, _MISSING) for edit in edits]


def is_same_value(first: Any, second: Any) -> bool:
    tensors, others = tensors_in(first), tensors_in(second)
    if not tensors or len(tensors) != len(others):
        return first is second or (isinstance(first, int | float | str | tuple) and not others and first == second)
    pairs = zip(tensors, others, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)


class CopyOnWrite(TorchDispatchMode):
    """Keeps on the host what a trial run is about to overwrite in tensors that are too large to copy beforehand.

    It also refuses the functional collectives, which pass by ``ProcessGroup``'s methods.
    """

    supports_higher_order_operators = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {id(storage): storage for storage in _storages(tensors)}
        self._data = [(tensor, tensor.data) for tensor in tensors if type(tensor) is nn.Parameter]
        self._copies: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "_c10d_functional":
            raise RowsError(HOLDS_COLLECTIVE)
        if hasattr(func, "_schema") and func._schema.is_mutable:
            given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (
                kwargs or {}
            )
            written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
            for storage in _storages(tensors_in(written)):
                if id(storage) in self._storages and id(storage) not in self._copies:
                    self._copies[id(storage)] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        return func(*args, **(kwargs or {}))

    def restore(self) -> list[Tensor]:
        """Returns the parameters that were edited, which through ``.data`` leaves no other sign."""
        for key, copy in self._copies.items():
            self._storages[key].copy_(copy)
        edited: list[Tensor] = []
        for tensor, data in self._data:
            if not tensor.is_set_to(data) or id(data.untyped_storage()) in self._copies:
                tensor.data = data
                edited.append(tensor)
        return edited


def torchmetrics(*names: str) -> tuple[type, ...]:
    """These classes, if the package has been imported, as it has by any model that has a metric."""
    package = sys.modules.get("torchmetrics")
    return tuple(getattr(package, name) for name in names) if package else ()


def _storages(tensors: Sequence[Tensor]) -> Iterator[torch.UntypedStorage]:
    own = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    return (tensor.untyped_storage() for tensor in own if tensor.layout is torch.strided)


def _schedulers_of(optimizers: Sequence[object]) -> list[dict[str, Any]]:
    """Their attributes. An optimizer has no reference to its schedulers, and only some loops know them."""
    holders = gc.get_referrers(*optimizers) if optimizers else []
    tables = (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {}) for holder in holders)
    return [table for table in tables if "base_lrs" in table]
