"""Running a few examples together and alone, to see how the step reduces its loss and what it logs."""

import math
from collections import defaultdict

from torch import Tensor

from memguard.execution.job import Job
from memguard.execution.microbatches import Microbatch, Splitter
from memguard.execution.reduction import LOSS, Reduction, Sample, infer
from memguard.execution.sync import Alone

_PAIRS, _MOST_TRIED = 3, 6


def probe(job: Job, splitter: Splitter, peers: Alone, reduction: Reduction) -> str | None:
    """Teach ``reduction`` from this batch, and return its finding. None if the batch has nothing new to show."""
    assert job.whole is not None
    pairs = splitter.pairs(job.whole)[:_MOST_TRIED]
    if reduction.has_samples and all(len({(e.frames, e.tokens) for e in pair.examples}) == 1 for pair in pairs):
        return None
    samples = _sample(job, pairs, splitter, peers, as_evaluation=False)
    if not (found := infer(samples[LOSS])).is_exact:
        # The step itself may add noise in training, as with SpecAugment. It may also reduce its loss in another way.
        quiet = _sample(job, pairs, splitter, peers, as_evaluation=True)
        if quiet[LOSS] and (not samples[LOSS] or (infer(quiet[LOSS]).kind == "sum") == (found.kind == "sum")):
            samples = quiet
    return reduction.learn(samples)


def _sample(
    job: Job, pairs: list[Microbatch], splitter: Splitter, peers: Alone, *, as_evaluation: bool
) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    with job.work.rehearsal(as_evaluation=as_evaluation):
        for pair in pairs:
            singles = splitter.singles(pair)
            together, *alone = (_values(job, part, peers) for part in (pair, *singles))
            for name in set(together).intersection(*alone):
                each = [(single.examples[0], values[name]) for single, values in zip(singles, alone, strict=True)]
                samples[name].append((together[name], each))
            if max(map(len, samples.values()), default=0) == _PAIRS:
                break
    return samples


def _values(job: Job, part: Microbatch, peers: Alone) -> dict[str, float]:
    try:
        with peers.forward():
            result = job.work.forward(part.build())
        named = {call.name: call.value for call in result.logs} | {LOSS: result.loss}
    except Exception:  # It may not fit, or need a graph. If the fault is real, the micro-batches will raise it.
        named = {}
    peers.check_is_silent()
    values = {name: float(value) for name, value in named.items() if isinstance(value, Tensor)}
    return {name: value for name, value in values.items() if math.isfinite(value)}
