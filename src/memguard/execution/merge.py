"""What an attempt gives, and putting the micro-batches' logged values together as the whole batch would have logged them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from memguard.batches.tensors import map_tensors


@dataclass(frozen=True)
class LogCall:
    """One ``self.log``, held back until its attempt is known to count."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What one attempt gave."""

    output: Any
    #: The step's loss, if it has one, divided by ``accumulation``.
    loss: Tensor | None = None
    logs: list[LogCall] = field(default_factory=list)
    accumulation: int = 1
    rows: tuple[int, ...] = ()
    share: float = 1.0
    #: The like for each logged value whose reduction is known.
    logged_shares: dict[str, float] = field(default_factory=dict)
    #: By ``id``, the devices of the output's tensors that wait on the host.
    homes: dict[int, torch.device] = field(default_factory=dict)

    def detached(self) -> "Result":
        loss = None if self.loss is None else self.loss.detach()
        return replace(self, output=map_tensors(self.output, Tensor.detach), loss=loss)


def merge_logs(results: Sequence[Result]) -> list[LogCall]:
    """The calls of one step, in their order, which must be the order on every other rank."""
    groups: dict[tuple[str, str, int], list[tuple[LogCall, Result]]] = defaultdict(list)
    for result in results:
        repeats: dict[tuple[str, str], int] = defaultdict(int)
        for call in result.logs:
            repeats[call.hook, call.name] += 1
            groups[call.hook, call.name, repeats[call.hook, call.name]].append((call, result))
    return [_merge_calls(*zip(*group, strict=True)) for group in groups.values()]


def synced_now(calls: Sequence[LogCall]) -> list[str]:
    """The names for which other ranks wait within the step."""
    return [call.name for call in calls if call.options.get("sync_dist") and call.options.get("on_step")]


def stand_in_logs(calls: Sequence[LogCall]) -> list[LogCall]:
    """An earlier step's synced calls, weighing nothing, for a rank that has none but whose peers wait for them."""
    return [
        replace(call, value=call.value * (_reduction(call) != "sum"), options={**call.options, "batch_size": 0})
        for call in calls
        if isinstance(call.value, Tensor) and call.options.get("sync_dist")
    ]


def _merge_calls(calls: Sequence[LogCall], results: Sequence[Result]) -> LogCall:
    values, sizes = [call.value for call in calls], [call.options.get("batch_size") for call in calls]
    if not isinstance(values[0], Tensor):
        return calls[-1]  # A torchmetrics object, which has counted every micro-batch itself.
    total_size = None if None in sizes else sum(size or 0 for size in sizes)
    reduction = _reduction(calls[0])
    if reduction in ("sum", "max", "min"):
        value = getattr(torch, reduction)(torch.stack(values))
    elif all(calls[0].name in result.logged_shares for result in results):
        value = sum(
            v * share for v, r in zip(values, results, strict=True) if (share := r.logged_shares[calls[0].name])
        )
    else:
        value = average(values, results, sizes if total_size else None)
    return replace(calls[-1], value=value, options={**calls[-1].options, "batch_size": total_size})


def _reduction(call: LogCall) -> str:
    reduce_fx = call.options.get("reduce_fx")
    return str(getattr(reduce_fx, "__name__", reduce_fx)).lower()


def average(values: Sequence[Any], results: Sequence[Result], sizes: Sequence[Any] | None = None) -> Any:
    """The loss itself is put together as it is for backward. Anything else is taken for a mean over examples."""
    pairs = list(zip(values, results, strict=True))
    weighed = [(value, result) for value, result in pairs if result.share]
    if all(result.loss is not None and value / result.accumulation == result.loss for value, result in weighed):
        return sum(value * result.share for value, result in weighed)
    if all(float(value) == float(values[0]) for value in values):
        return values[0]
    sizes = sizes or [len(result.rows) for result in results]
    return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)
