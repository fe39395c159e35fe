"""What guarding a step takes in any stage: a signature, a runner, and logs that count once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from memguard.batches.signature import Signature
from memguard.batches.tensors import tensors_in
from memguard.errors import MemGuardError, UnknownLayoutError
from memguard.execution.executor import Runner
from memguard.execution.gauge import Gauge
from memguard.execution.job import HOOKS, Job
from memguard.execution.merge import LogCall, Result, merge_logs, stand_in_logs, synced_now
from memguard.execution.optimizer import size_of
from memguard.execution.outputs import Merger
from memguard.execution.reduction import Reduction
from memguard.execution.rollback import Rollback
from memguard.execution.sync import Alone, DdpPeers, reduced_by
from memguard.sampling.stream import BatchInfo
from memguard.trainer.case import Case
from memguard.trainer.context import Context
from memguard.trainer.support import step_obstacle


@dataclass
class Arrival:
    """The batch in hand, as it came from the DataLoader."""

    host_batch: Any = None
    draw: BatchInfo | None = None


class Stage:
    def __init__(self, context: Context, name: str) -> None:
        module = context.trainer.lightning_module
        trained = module if name == "train" else None
        self.gauge = Gauge(context.meter, context.options.memory_fraction, trained)
        self.runner: Runner | None = None
        #: What the user is told when an OOM in this stage is not recovered.
        self.outcome = "Not recovered."
        self._context, self._name = context, name
        self._rollback: Rollback | None = None
        self._last_logs: list[LogCall] | None = None
        self._do_syncs_vary = False

    def prepare(self) -> None:
        """Call once the strategy has wrapped the model, and again when its modules may have changed."""
        context, trainer = self._context, self._context.trainer
        if self._rollback is not None:
            self._rollback.refresh()
            return
        self._rollback = Rollback(
            trainer.lightning_module, self.gauge.budget.gpu.capacity_bytes, with_lists=self._name != "train"
        )
        if context.options.on_oom == "raise":
            self.outcome = 'Raising it, as on_oom="raise".'
        elif obstacle := step_obstacle(trainer, HOOKS[self._name]):
            self.outcome = f"Not recovered: {obstacle}."
            detail = "memguard still measures, plans and dumps, but an OOM ends the run."
            context.journal.notice(
                "recovery_off", f"recovery is off: {obstacle}.", detail, once=True, by_all_ranks=True
            )
        else:
            model, trains = trainer.strategy.model, self._name == "train"
            optimizers = trainer.optimizers if trains else ()
            peers = Alone(model, optimizers)
            if isinstance(model, DistributedDataParallel):
                peers = DdpPeers(model, context.reduced or reduced_by(model), optimizers, context.patches)
            splitter, reduction = context.splitter, Reduction(context.options.loss_reduction, may_differ=not trains)
            if self._name == "predict":  # Its outputs may lie along its inputs, as a generated text follows its prompt.
                splitter, reduction = replace(splitter, trims_start=False), Reduction("mean")
            self.runner = Runner(self.gauge, splitter, reduction, self._rollback, peers, trains=trains)

    def open(self, batch: Any, arrival: Arrival) -> Case:
        context = self._context
        tensors, device = tensors_in(batch), context.trainer.strategy.root_device
        case = Case(context, self.gauge, self._name, batch, arrival.draw)
        if batch is not None:
            # Some layouts are told by their values, and reading those on the device would wait for it.
            is_same = type(arrival.host_batch) is type(batch) and batch is not arrival.host_batch
            is_same = is_same and [t.shape for t in tensors_in(arrival.host_batch)] == [t.shape for t in tensors]
            case.signature = self.signature(arrival.host_batch if is_same else batch)
        self.gauge.open_step(size_of(tensor for tensor in tensors if tensor.device.type == device.type))
        return case

    def signature(self, batch: Any) -> Signature | None:
        try:
            with self._context.meter.unwatched():
                signature = self._context.splitter.signature(batch)
        except UnknownLayoutError as error:
            detail = "Until then it measures and dumps, but an OOM on such a batch ends the run."
            self._context.journal.notice("layout", *str(error).splitlines(), detail, once=True, by_all_ranks=True)
            return None
        return signature if signature.batch_size > 0 else None

    def log(self, job: Job) -> None:
        """Log now what the step logged. Every rank does, so that the collectives of ``sync_dist`` keep their order."""
        if job.results:
            calls = merge_logs(job.results) if job.is_split else job.results[0].logs
            self._do_syncs_vary |= self._last_logs is not None and synced_now(calls) != synced_now(self._last_logs)
            self._last_logs = calls
        elif self._context.journal.world_size == 1:
            calls = []
        elif self._last_logs is not None and not self._do_syncs_vary:
            calls = stand_in_logs(self._last_logs)
        else:
            why = "the step syncs different values at different steps" if self._do_syncs_vary else "it is the first"
            raise MemGuardError(
                f"No example of this rank's batch fits, and {why}, so memguard cannot know what the other ranks are "
                "waiting to sync. Stopping rather than risk a hang. Cut the examples shorter, or change the seed."
            )
        self._context.seam.log(calls)

    def merge(self, results: Sequence[Result], on_misfit: Callable[[str], None]) -> Any:
        merger = Merger(results, self._context.meter, on_misfit)
        output = merger.merge()
        if merger.has_left_on_host:
            headline = f"what {HOOKS[self._name]} returned for a split batch is too large for the device."
            self._context.journal.notice("outputs_on_host", headline, "Hooks get it on the CPU.", once=True)
        return output
