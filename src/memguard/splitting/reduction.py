"""How much each micro-batch's loss counts towards the whole batch's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from memguard.batches.signature import Example
from memguard.errors import MemGuardError
from memguard.splitting.microbatches import Microbatch

#: What an example weighs in each kind of mean, and its name in a notice. Of kinds that fit alike, the first is taken.
_MEANS: dict[str, tuple[Callable[[Example], float], str]] = {
    "mean": (lambda example: 1, "a mean over examples"),
    "token_mean": (lambda example: example.tokens, "a mean over tokens"),
    "frame_mean": (lambda example: example.frames, "a mean over the input's length"),
    "segment_mean": (lambda example: example.segments, "a mean over supervisions"),
    "token_mean-1": (lambda example: max(example.tokens - 1, 0), "a mean over all tokens but the first"),
    "token_mean+1": (lambda example: example.tokens + 1, "a mean over tokens and an end mark"),
    "frame_mean-1": (lambda example: max(example.frames - 1, 0), "a mean over all input positions but the first"),
}
_MOST_PROBES = 5
_ROUNDING, _NEAR = 1e-5, 0.1

#: The name of the loss among the step's values.
LOSS = ""
#: A small micro-batch's value, and each of its examples with its value alone.
Sample = tuple[float, list[tuple[Example, float]]]


@dataclass(frozen=True)
class Inference:
    kind: str = "mean"
    #: It explains the samples clearly better than the kinds that differ from it.
    is_sure: bool = False
    #: How far off it is, as a share of the values.
    miss: float = math.inf

    @property
    def is_exact(self) -> bool:
        return self.miss < _ROUNDING


class Reduction:
    """With ``may_differ``, the setting was given for another step's loss, and serves only if a probe cannot tell.

    With ``reads_outputs``, the numbers that the step returns are probed too, whatever the setting says of the loss.
    ``"mean"`` is never probed, which is the way out for a step that must not be run again.
    """

    def __init__(
        self, setting: str | Callable[[Any], float], *, may_differ: bool = False, reads_outputs: bool = False
    ) -> None:
        self.reads_outputs = reads_outputs
        self._may_differ = may_differ
        self._is_auto = setting == "auto"
        self._weigh_fn = setting if callable(setting) else None
        self._kind = setting if isinstance(setting, str) and setting != "auto" else "mean"
        self._probes_left = (
            _MOST_PROBES if self._is_auto or ((may_differ or reads_outputs) and setting != "mean") else 0
        )
        self._is_sure = self._is_checked = False
        self.may_run_trials = setting != "mean"
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        self._value_kinds: dict[str, str] = {}

    @property
    def may_count_tokens(self) -> bool:
        """Whether a micro-batch without tokens may get no weight."""
        return self._weigh_fn is not None or "token" in self._kind or (self._is_auto and not self._is_checked)

    def candidates(self, whole: Microbatch, parts: Sequence[Microbatch]) -> dict[str, list[float]]:
        """The parts' weights under each reduction that the setting leaves open, the likeliest first."""
        if self._is_auto:
            return {kind: _weights(kind, whole, parts) for kind in (*_MEANS, "sum")}
        return {"your function" if self._weigh_fn else self._kind: self.weights(whole, parts, ())}

    def counts_nothing(self, kind: str, part: Microbatch) -> bool:
        """As all tokens but the first do where each example has one. It is then no candidate."""
        is_derived = kind in _MEANS and kind not in ("mean", "token_mean")
        return is_derived and not any(map(_MEANS[kind][0], part.examples))

    def adopt(self, kind: str) -> None:
        """The gradient check has found it, and overrules what loss values suggest."""
        if self._is_auto:
            self._kind, self._is_checked = kind, True

    def finding(self) -> str | None:
        """For a notice, where the user did not say."""
        return f'loss_reduction="auto" found that the loss is {_described(self._kind)}.' if self._is_auto else None

    def wants_probe(self, whole: Microbatch) -> bool:
        if not self._is_sure or not self._probes_left:
            return self._probes_left > 0
        # Rows of one supervision each cannot tell a mean over rows from one over supervisions.
        could_tell = any(len({example.segments for example, _ in singles}) > 1 for _, singles in self._samples[LOSS])
        return self._kind == "mean" and not could_tell and len({example.segments for example in whole.examples}) > 1

    @property
    def has_samples(self) -> bool:
        return bool(self._samples[LOSS])

    def learn(self, samples: dict[str, list[Sample]]) -> str | None:
        """Take in small micro-batches that were run whole and as single examples. Returns what is known of the loss."""
        for name, new in samples.items():
            self._samples[name] += new
        findings = {name: infer(known) for name, known in self._samples.items()}
        found = findings.pop(LOSS, Inference())
        self._value_kinds = {name: finding.kind for name, finding in findings.items() if finding.is_sure}
        self._is_sure, self._probes_left = found.is_sure, self._probes_left - 1
        is_known = found.is_sure and (found.is_exact or self._weigh_fn is None)
        is_some_mean = self._kind == "sum" and found.miss < _NEAR  # Examples of one length cannot tell which.
        if self._is_checked:
            return None
        if self._is_auto or (self._may_differ and (is_known or is_some_mean)):
            self._kind, self._weigh_fn = found.kind, None
        if not self._is_auto:
            return None
        what = _described(found.kind)
        if not found.is_sure:
            return (
                'loss_reduction="auto" could not tell how the loss is reduced, and assumes "mean". '
                'If that is wrong, set it to "token_mean", "sum" or a function.'
            )
        if found.is_exact:
            return f'loss_reduction="auto" found that the loss is {what}.'
        return (
            f'loss_reduction="auto" found that the loss is nearest to {what}, and {found.miss:.2%} off it. '
            "Low precision does that. So do padding that the model does not mask, mixed terms, class weights and "
            "tokens that the batch does not show, and with those a split batch's gradient is only approximate."
        )

    def value_weights(self, whole: Microbatch, parts: Sequence[Microbatch]) -> dict[str, list[float]]:
        """The factor for each micro-batch's value, for the values whose reduction is known."""
        # Of combined batches that differ in size, a mean may be over any one. Its logged batch_size has to tell.
        is_uneven = len({frozenset(example.sources) for example in whole.examples if example.sources}) > 1
        kinds = self._value_kinds.items()
        return {name: _weights(kind, whole, parts) for name, kind in kinds if kind == "sum" or not is_uneven}

    def weights(self, whole: Microbatch, parts: Sequence[Microbatch], skipped: Sequence[Microbatch]) -> list[float]:
        """The factor for each micro-batch's loss. The result is the loss of the batch without the skipped examples."""
        if self._weigh_fn is None:
            return _weights(self._kind, whole, parts)
        weights, left_out = [self._weigh(part) for part in parts], sum(map(self._weigh, skipped))
        total = self._weigh(whole)
        is_count = math.isclose(sum(weights) + left_out, total, rel_tol=1e-4)
        return _divided(weights, total - left_out * is_count)

    def _weigh(self, part: Microbatch) -> float:
        assert self._weigh_fn is not None
        weight = float(self._weigh_fn(part.build()))
        if not 0 <= weight < math.inf:
            raise MemGuardError(f"loss_reduction returned {weight}. It must return a weight, such as a token count.")
        return weight


def _described(kind: str) -> str:
    return f'{"a sum" if kind == "sum" else _MEANS[kind][1]} ("{kind}")'


def _weights(kind: str, whole: Microbatch, parts: Sequence[Microbatch]) -> list[float]:
    if kind == "sum":
        return [1.0] * len(parts)
    has_tokens = any(example.tokens for example in whole.examples)  # In a batch of text alone, they are its frames.
    weigh, _ = _MEANS["frame_mean" if kind == "token_mean" and not has_tokens else kind]
    weights = [sum(map(weigh, part.examples)) for part in parts]
    return _divided(weights, sum(weights))


def _divided(weights: Sequence[float], total: float) -> list[float]:
    return [weight / total if total > 0 else 1 / len(weights) for weight in weights]


def infer(samples: list[Sample]) -> Inference:
    """The kind that best explains the samples."""
    scale = sum(abs(loss) for loss, _ in samples)
    if not scale:
        return Inference()
    misses = {"sum": sum(abs(loss - sum(alone for _, alone in singles)) for loss, singles in samples) / scale}
    for kind, (weigh, _) in _MEANS.items():
        misses[kind] = sum(abs(loss - _mean(singles, weigh)) for loss, singles in samples) / scale
    best = min(misses, key=lambda kind: max(misses[kind], 1e-6))
    if best == "sum":
        return Inference("sum", True, misses["sum"]) if misses["sum"] < misses["mean"] / 3 else Inference()
    # Kinds that count nearly the same thing are no rivals: either gives nearly the same weights.
    rivals = ["sum", *(["token_mean", "frame_mean"] if best == "mean" else ["mean"])]
    if not any(example.tokens for _, singles in samples for example, _ in singles):
        rivals = [kind for kind in rivals if kind != "token_mean"]
    is_sure = all(misses[kind] > 4 * misses[best] + 1e-6 for kind in rivals)
    return Inference(best, True, misses[best]) if is_sure else Inference(miss=misses["mean"])


def _mean(singles: list[tuple[Example, float]], weigh: Callable[[Example], float]) -> float:
    total = sum(weigh(example) for example, _ in singles)
    return sum(weigh(example) * loss for example, loss in singles) / total if total else math.inf
