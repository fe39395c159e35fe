"""Keeping a torchmetrics sum exact on every rank when one rank splits an evaluation step that syncs it, as NeMo's do.

Micro-batches compute the metric by themselves, and the last one sends what all of them counted. It gets the other
ranks' counts back beside its own, so the micro-batches' results add up to those of the whole batch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from memguard.errors import MemGuardError
from memguard.patches import Patches
from memguard.splitting.collectives import Collectives
from memguard.splitting.job import Job

State = dict[str, Tensor]
#: A metric's id, and which of a step's syncs of it is meant.
_Slot = tuple[int, int]


class MetricSync:
    """For one batch. Metrics with other states than sums are left to ``Collectives``."""

    def __init__(self, metrics: Sequence[Any], collectives: Collectives) -> None:
        self._metrics, self._collectives = list(filter(_is_sum, metrics)), collectives
        self._rows_per_sync: dict[int, int] = {}
        #: What this rank has sent, in any attempt.
        self._sent: dict[_Slot, list[State]] = defaultdict(list)
        #: Counts that have yet to be sent. Those in ``_held`` are still in their metric, and the others were reset.
        self._held: dict[_Slot, State] = {}
        self._owed: dict[_Slot, State] = {}
        self._at_start: list[tuple[dict[_Slot, State], dict[_Slot, State]]] = []
        self._calls = Counter[int]()
        #: The rows of the batch and of the micro-batch that is running, unless the batch is whole.
        self._rows: tuple[int, int] | None = None
        self._is_last = False

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with Patches() as patches:
            for metric in self._metrics:
                patches.wrap(metric, "sync", partial(self._sync, metric))
                patches.wrap(metric, "reset", partial(self._reset, metric))
            # NeMo's fused joint syncs its WER once for each `fused_batch_size` rows, and the other ranks count on that.
            joint: Any = getattr(module, "joint", None)
            if self._metrics and getattr(joint, "fuse_loss_wer", False) and joint.fused_batch_size:
                self._rows_per_sync[id(joint.wer)] = joint.fused_batch_size
            yield

    def begin_whole(self) -> None:
        self._calls.clear()

    def begin_microbatch(self, job: Job, index: int) -> None:
        """Before each attempt at it."""
        assert job.whole is not None
        del self._at_start[index + 1 :]
        if len(self._at_start) == index:
            self._at_start.append((self._held, self._owed))
        self._held, self._owed = map(dict, self._at_start[index])
        self._rows = len(job.whole.rows), len(job.microbatches[index].rows)
        self._is_last = index + 1 == len(job.microbatches)
        self._calls.clear()

    def check_all_were_sent(self) -> None:
        if self._held or self._owed:
            raise MemGuardError(
                "memguard cannot finish this batch: its last micro-batch did not sync the metrics that the earlier "
                "ones did, and the other ranks are waiting for them. Use smaller batches in evaluation."
            )

    def _reset(self, metric: Any, reset: Callable[[], None]) -> None:
        for slot in [slot for slot in self._held if slot[0] == id(metric)]:
            self._owed[slot] = _add(self._held.pop(slot), self._owed.get(slot))
        reset()

    def _sync(self, metric: Any, sync: Callable[..., None], *args: Any, **options: Any) -> None:
        is_distributed = options.get("distributed_available") or metric.distributed_available_fn
        if args or not options.get("should_sync", True) or not is_distributed():
            sync(*args, **options)
            return
        call, rows_per_sync = self._calls[id(metric)], self._rows_per_sync.get(id(metric))
        self._calls[id(metric)] += 1
        slot, turn = ((id(metric), 0), call) if rows_per_sync else ((id(metric), call), 0)
        if self._rows is None:
            if turn == len(self._sent[slot]):
                self._sent[slot].append(_state_of(metric))
            sync(**options)
            return
        turns, own_turns = (math.ceil(rows / (rows_per_sync or rows)) for rows in self._rows)
        if self._is_last and turn + 1 == own_turns:
            self._send_all(metric, slot, turns, partial(sync, **options))
            return
        self._held[slot] = _state_of(metric)
        if not self._is_last:  # A later collective would overtake this one.
            self._collectives.forbid_more()

    def _send_all(self, metric: Any, slot: _Slot, turns: int, sync: Callable[[], None]) -> None:
        self._held.pop(slot, None)
        owed, sent, gathered = self._owed.pop(slot, None), self._sent[slot], None
        unsent = _add(_state_of(metric), owed)
        for turn in range(turns):
            if turn == len(sent):
                sent.append(unsent)
            unsent = _add(unsent, sent[turn], -1)
            metric.unsync(should_unsync=turn > 0)
            _load(metric, sent[turn])
            sync()
            gathered = _add(_state_of(metric), gathered)
        assert gathered is not None
        _load(metric, _add(gathered, owed, -1))


def _is_sum(metric: Any) -> bool:
    reductions = metric._reductions.values()  # They have no public reader.
    are_tensors = all(isinstance(value, Tensor) for value in metric.metric_state.values())
    return are_tensors and all(getattr(reduction, "__name__", None) == "dim_zero_sum" for reduction in reductions)


def _state_of(metric: Any) -> State:
    return {name: value.clone() for name, value in metric.metric_state.items()}


def _load(metric: Any, state: State) -> None:
    for name, value in state.items():
        setattr(metric, name, value.clone())


def _add(state: State, other: State | None, sign: int = 1) -> State:
    return state if other is None else {name: value + sign * other[name] for name, value in state.items()}
