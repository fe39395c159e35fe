"""The plain attributes in which a step keeps things, as in ``self.outputs.append(loss)``."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, str)
# A container with more items holds results, not further lists, and looking into it would slow every step.
_MOST_NESTED = 256
_OUTLINE_DEPTH, _REDUCING = 6, re.compile("Sum|Mean|Div|Loss|Entropy|Logsumexp")


class ListSizes:
    """How long the module's lists are, so that what is added to them can be taken back."""

    def __init__(self, module: nn.Module) -> None:
        self._sizes = [(holder, len(holder)) for holder in _holders(module, _MOST_NESTED)]

    def restore(self) -> None:
        for holder, size in self._sizes:
            if isinstance(holder, list):
                del holder[size:]
            elif isinstance(holder, defaultdict):
                for key in list(holder)[size:]:
                    del holder[key]


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The module's own numbers and words, such as a counter or a loss's weight."""
    return {name: value for name, value in vars(module).items() if type(value) in _PLAIN and name != "training"}


@contextmanager
def without_trace(module: nn.Module) -> Iterator[None]:
    """What runs inside leaves no trace in the module's lists and counters."""
    sizes, settings = ListSizes(module), settings_of(module)
    try:
        yield
    finally:
        sizes.restore()
        vars(module).update(settings)


@contextmanager
def trial_run(module: nn.Module, *, as_evaluation: bool) -> Iterator[None]:
    """Forward passes with no dropout, no graph, no compiling and no trace in lists or counters."""
    modes = [(child, child.training) for child in module.modules() if as_evaluation or child is not module]
    with (
        without_trace(module),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        for child, _ in modes:
            child.training = False  # Not eval(), which some modules override to merge weights.
        try:
            yield
        finally:
            for child, training in modes:
                child.training = training
            torch.clear_autocast_cache()  # It may hold copies of the weights that have no graph.


def graph_mark() -> int:
    """Autograd numbers its nodes as it makes them. Nothing public tells an attempt's nodes from earlier ones."""
    return int(torch._C._autograd._get_sequence_nr())


def is_in_backward() -> bool:
    """On a GPU, backward runs in autograd's own thread. Nothing public tells that thread from the user's."""
    return bool(torch._C._current_graph_task_id() != -1)


def outline_of(loss: Tensor) -> frozenset[str]:
    """The losses and reductions among the last operations of ``loss``."""
    nodes, names = {loss.grad_fn} - {None}, set()
    for _ in range(_OUTLINE_DEPTH):
        names |= {node.name() for node in nodes if node is not None}
        nodes = {child for node in nodes if node is not None for child, _ in node.next_functions}
    return frozenset(filter(_REDUCING.search, names))


def detach_kept(module: nn.Module, mark: int) -> None:
    """Cut the graph from tensors that the module has kept since ``mark``. A kept loss holds all of a failed attempt."""
    for holder in _holders(module):
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if isinstance(value, Tensor) and value.grad_fn is not None and value.grad_fn._sequence_nr() >= mark:
                holder[key] = value.detach()


def _holders(module: nn.Module, most_nested: float = math.inf) -> list[Any]:
    """The module's own attributes, and the lists and dicts among them, two deep."""
    holders: list[Any] = [vars(module)]
    outer = [value for name, value in vars(module).items() if isinstance(value, list | dict) and name != "_modules"]
    for holder in outer:
        values = holder.values() if isinstance(holder, dict) else holder
        holders.append(holder)
        if len(holder) <= most_nested:
            holders += [value for value in values if isinstance(value, list | dict)]
    return holders
