"""Running a few examples together and alone, to see how the step reduces its loss and its other values."""

import math
from collections import defaultdict
from numbers import Real

from torch import Tensor, nn

from memguard.diagnostics.notices import is_from_signal_handler
from memguard.execution.failures import drop_traceback
from memguard.splitting.adapter import Result
from memguard.splitting.attributes import trial_run
from memguard.splitting.collectives import Collectives
from memguard.splitting.job import Job
from memguard.splitting.microbatches import Microbatch, Splitter
from memguard.splitting.outputs import scalars_in
from memguard.splitting.reduction import LOSS, Reduction, Sample, infer
from memguard.splitting.rollback import Rollback

_PAIRS, _MOST_TRIED = 3, 6


class Probe:
    def __init__(
        self, module: nn.Module, splitter: Splitter, collectives: Collectives, rollback: Rollback, reduction: Reduction
    ) -> None:
        self._module, self._splitter, self._collectives = module, splitter, collectives
        self._rollback, self._reduction = rollback, reduction

    def run(self, job: Job) -> str | None:
        """Teach the reduction from this batch, and return its finding. None if the batch has nothing new to show."""
        assert job.whole is not None
        reduction = self._reduction
        if len(job.whole.rows) < 2 or not reduction.wants_probe(job.whole):
            return None
        pairs = self._splitter.pairs(job.whole)[:_MOST_TRIED]
        if reduction.has_samples and all(len({(e.frames, e.tokens) for e in pair.examples}) == 1 for pair in pairs):
            return None
        samples = self._sample(job, pairs, as_evaluation=False)
        if not (found := infer(samples[LOSS])).is_exact:
            # The step may add noise in training, as with SpecAugment. It may also reduce its loss in another way.
            quiet = self._sample(job, pairs, as_evaluation=True)
            if quiet[LOSS] and (not samples[LOSS] or (infer(quiet[LOSS]).kind == "sum") == (found.kind == "sum")):
                samples = quiet
        return reduction.learn(samples)

    def values_of(self, job: Job, result: Result) -> dict[str, Tensor | Real]:
        """The numbers in ``result`` that have to be put together, by name."""
        named = scalars_in(result.outputs) if self._reduction.reads_outputs else {}
        named |= {**job.step.logged_values(result), LOSS: result.loss}
        return {name: value for name, value in named.items() if isinstance(value, Tensor | Real)}

    def _sample(self, job: Job, pairs: list[Microbatch], *, as_evaluation: bool) -> dict[str, list[Sample]]:
        samples: dict[str, list[Sample]] = defaultdict(list)
        with trial_run(self._module, as_evaluation=as_evaluation), self._rollback.without_metric_sync():
            for pair in pairs:
                singles = self._splitter.singles(pair)
                together, *alone = (self._measure(job, microbatch) for microbatch in (pair, *singles))
                for name in set(together).intersection(*alone):
                    each = [(single.examples[0], values[name]) for single, values in zip(singles, alone, strict=True)]
                    samples[name].append((together[name], each))
                if max(map(len, samples.values()), default=0) == _PAIRS:
                    break
        return samples

    def _measure(self, job: Job, microbatch: Microbatch) -> dict[str, float]:
        snapshot = self._rollback.take(is_recovering=True)
        try:
            with self._collectives.watching(job.sent, may_send=False), self._rollback.resetting_switches():
                result = job.step.forward(microbatch.build())
            values = {name: float(value) for name, value in self.values_of(job, result).items()}
        except Exception as error:  # It may not fit, or need a graph. A real fault shows again in the micro-batches.
            if is_from_signal_handler(error):
                raise
            drop_traceback(error)
            values = {}
        snapshot.restore()
        self._collectives.check_all_were_seen()
        return {name: value for name, value in values.items() if math.isfinite(value)}
