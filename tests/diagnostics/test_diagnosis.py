from dataclasses import replace
from typing import get_args

import pytest

from memguard import Example, Signature
from memguard.diagnostics.diagnosis import Setup, diagnose
from memguard.diagnostics.oom import classify
from memguard.formats.incident import Cause, ErrorRecord, Incident, MemoryState, PastStep
from memguard.memory.meter import Footprint
from memguard.units import GIB
from tests.diagnostics.messages import oom

USUAL = Example(1000, 50)
HISTORY = tuple(PastStep(step, Signature(16, 1000 + step, 55), 3 * GIB, 26 * GIB) for step in range(1, 21))


def incident(examples=(USUAL,) * 16, *, message="CUDA out of memory.", memory=None, **fields):
    """By default a batch like those that fitted, on a full GPU of 32 GiB. ``memory`` is in GiB."""
    sizes = {"capacity": 32, "outside": 1, "allocated": 30, "reserved": 30.5, "requested": 2, "resting": 3}
    state = MemoryState(**{f"{name}_bytes": int(size * GIB) for name, size in (sizes | (memory or {})).items()})
    defaults = {
        "phase": "forward",
        "signature": Signature.holding(examples),
        "footprint": Footprint(GIB, GIB, 2 * GIB),
        "history": HISTORY,
    }
    error = ErrorRecord("RuntimeError", classify(message).value, message, "")
    return Incident(stage="train", step=21, error=error, memory=state, examples=tuple(examples), **defaults | fields)


def with_one(example):
    return [USUAL] * 7 + [example] + [USUAL] * 4


CASES = {
    "a long transcript": (
        incident(with_one(Example(1500, 2210, "bad")), frames_per_second=100),
        "outlier",
        "example 7 (id bad) has 147 tokens a second; the usual is 5.4.",
    ),
    "a long transcript in the first batch": (
        incident(with_one(Example(1000, 900)), history=()),
        "outlier",
        "has 90 tokens per 100 frames; the usual is 5.",
    ),
    "long audio": (
        incident(with_one(Example(9000, 50))),
        "outlier",
        "has 9000 frames; 95% of recent batches have at most 1019",
    ),
    "many tokens": (
        incident(with_one(Example(1000, 150))),
        "outlier",
        "has 150 tokens; 95% of recent batches have at most 55",
    ),
    "bad transcripts that a sampler put together": (incident([Example(1000, 900)] * 3), "outlier", "2 more are like"),
    "a longer example that is left out": (
        incident(with_one(Example(1500, 70)), failed_alone=(7,)),
        "outlier",
        "example 7, of 1500 frames and 70 tokens, does not fit",
    ),
    "short examples": (incident([Example(80, 4)] * 200), "many_short", "200 examples is a record (before: 16)"),
    "more examples": (incident([USUAL] * 24), "batch_too_large", "needs at least 32.0 GiB, and there is 31.0 GiB"),
    "a hidden request, in a batch that was predicted to fit with ease": (
        incident([USUAL] * 17, memory={"allocated": 23, "reserved": 23, "requested": 0, "predicted": 25}),
        "unknown",
        "expected it to fit in 25.0 GiB. It took 23.0 GiB of the 31.0 GiB",
    ),
    "a hidden request, in a batch that was predicted to fill the GPU": (
        incident([USUAL] * 17, memory={"allocated": 23, "reserved": 23, "requested": 0, "predicted": 30}),
        "batch_too_large",
        "It took 23.0 GiB of the 31.0 GiB",
    ),
    "more short examples than ever, and more frames": (incident([Example(500, 25)] * 90), "batch_too_large", "needs"),
    "a whole batch of long examples": (incident([Example(2500, 125)] * 12), "batch_too_large", "needs"),
    "a model larger than the GPU": (
        incident(with_one(Example(9000, 50)), footprint=Footprint(10 * GIB, 10 * GIB, 20 * GIB)),
        "static",
        "= 40.0 GiB, which is 9.0 GiB too much on a GPU of 32.0 GiB",
    ),
    "the optimizer's step": (
        incident(phase="optimizer", footprint=Footprint(7 * GIB, 7 * GIB, 14 * GIB)),
        "static",
        "the optimizer's step does not fit",
    ),
    "a burst around a small model's update": (
        incident(with_one(Example(9000, 50)), phase="optimizer"),
        "outside_step",
        "outside a step",
    ),
    "a model that leaves no room": (
        incident([USUAL], footprint=Footprint(7 * GIB, 7 * GIB, 14 * GIB), history=()),
        "static",
        "ordinary examples fail even alone",
    ),
    "idle cache": (
        incident(memory={"allocated": 22}),
        "fragmentation",
        "2.0 GiB was requested with 512.0 MiB free, while 8.5 GiB",
    ),
    "idle cache that would not have been enough": (
        incident([USUAL] * 32, memory={"allocated": 22, "predicted": 49}),
        "batch_too_large",
        "needs",
    ),
    "a leak": (incident(memory={"leaked": 6, "resting": 9}), "leak", "risen by 6.0 GiB, to 9.0 GiB"),
    "a small leak on a full GPU": (incident(memory={"leaked": 1.2}), "leak", "risen by 1.2 GiB"),
    "a leak too small to matter": (
        incident([USUAL] * 32, memory={"leaked": 2, "predicted": 51}),
        "batch_too_large",
        "",
    ),
    "a leak, and an odd example in a batch no larger than earlier ones": (
        incident(
            with_one(Example(9000, 50)),
            memory={"leaked": 6},
            history=(*HISTORY, *HISTORY, replace(HISTORY[0], signature=Signature(12, 9000, 50))),
        ),
        "leak",
        "risen by 6.0 GiB",
    ),
    "a leak that only this stage's history shows": (
        incident(
            memory={"resting": 13}, history=[replace(s, resting_bytes=(6 + s.step) * GIB // 2) for s in HISTORY[:-1]]
        ),
        "leak",
        "risen by 9.0 GiB",
    ),
    "a leak too fast for a trend": (
        incident([USUAL], memory={"resting": 28}, history=HISTORY[:1]),
        "leak",
        "24.0 GiB of the GPU's 32.0 GiB is held between steps",
    ),
    "much that was held from the start": (
        incident([USUAL], memory={"resting": 28}, history=()),
        "held",
        "beyond the weights",
    ),
    "a long example in a batch that is too large without it": (
        incident([USUAL] * 200 + [Example(2100, 50)], slopes=(0, 1.5e6, 0, 0, 0, 0)),
        "batch_too_large",
        "needs",
    ),
    "a neighbour": (
        incident(memory={"other_process": 10, "allocated": 20, "reserved": 20.5}),
        "other_process",
        "held 10.0 GiB",
    ),
    "a library": (
        incident(memory={"outside": 11, "allocated": 20, "reserved": 20.5}),
        "outside_allocator",
        "11.0 GiB of the GPU's 32.0 GiB",
    ),
    "a library that leaves no room for the model": (
        incident(memory={"outside": 30, "allocated": 1.5, "reserved": 1.5, "requested": 1, "resting": 1}, history=()),
        "outside_allocator",
        "30.0 GiB of the GPU's 32.0 GiB",
    ),
    "RAM": (incident(message="DefaultCPUAllocator: can't allocate memory"), "host", "RAM"),
    "a timeout": (incident(message="CUDA error: the launch timed out and was terminated"), "not_oom", "watchdog"),
    "a batch that fitted before": (incident(), "unknown", "a batch as large has fitted before"),
    "one rise, which is no leak yet": (
        incident(memory={"resting": 8}),
        "unknown",
        "5.0 GiB more is held between steps",
    ),
    "a hook": (incident(phase="outside a step", signature=None), "outside_step", "outside a step"),
    "an unknown layout": (incident(signature=None), "unknown", "layout is unknown"),
    "a checkpoint's copy, in the optimizer's first step": (
        incident(memory={"kept": 12}, phase="optimizer", history=()),
        "held",
        "12.0 GiB of the GPU's 32.0 GiB is held between steps",
    ),
    "less that is held, in a batch too large without it": (
        incident([USUAL] * 32, memory={"kept": 4, "predicted": 51}),
        "batch_too_large",
        "4.0 GiB of the GPU's 32.0 GiB is held between steps",
    ),
    "CUDA graphs": (incident(message=oom(pools=20)), "held", "20.0 GiB of the GPU's 32.0 GiB is in private pools"),
    "one huge request": (incident([USUAL] * 99, memory={"requested": 50}), "batch_too_large", "larger than the whole"),
    "long validation clips": (
        replace(incident([Example(9000, 50)], history=(), trained_frames=1000), stage="validate"),
        "batch_too_large",
        "9000 frames, and no training batch had more than 1000",
    ),
    "outputs that grow with batches of rising length": (
        incident(
            [Example(1100, 55)] * 16,
            memory={"resting": 7},
            history=[
                replace(s, resting_bytes=(15 + s.step) * GIB // 5, peak_allocated_bytes=(8 + s.step) * GIB)
                for s in HISTORY
            ],
        ),
        "batch_too_large",
        "needs",
    ),
    "a hook before a batch that has fitted": (incident(phase="transfer"), "outside_step", "outside a step"),
}


@pytest.mark.parametrize(("case", "cause", "evidence"), CASES.values(), ids=CASES)
def test_cause_and_evidence(case, cause, evidence):
    diagnosis = diagnose(case)
    assert diagnosis.cause == cause
    assert evidence in diagnosis.evidence
    assert diagnosis.remedy
    assert bool(diagnosis.candidates) == (cause == "unknown")


INDEX_LIMIT = "input tensor must fit into 32-bit index math"


@pytest.mark.parametrize(
    ("case", "has", "words"),
    [
        (CASES["idle cache"][0], {"has_expandable_segments": True}, "expandable"),
        (CASES["idle cache"][0], {"has_expandable_segments": True}, "allocator="),
        (CASES["idle cache"][0], {"has_auto_allocator": True}, "allocator="),
        (CASES["short examples"][0], {"has_sampler": True}, "memguard's samplers"),
        (CASES["more examples"][0], {"has_sampler": True}, "memguard's samplers"),
        (CASES["a model larger than the GPU"][0], {"is_sharded": True}, "Shard"),
        (CASES["an unknown layout"][0], {"has_signature_fn": True}, "signature_fn="),
        (incident(message=INDEX_LIMIT), {"has_sampler": True}, "max_duration"),
        (incident(message="CUDA error: misaligned address"), {"has_blocking_launches": True}, "LAUNCH_BLOCKING"),
    ],
)
def test_a_remedy_leaves_out_what_the_user_has(case, has, words):
    assert words in diagnose(case).remedy
    assert words not in diagnose(case, setup=Setup(**has)).remedy


@pytest.mark.parametrize("has_sampler", [False, True])
@pytest.mark.parametrize("message", ["CUDA out of memory.", INDEX_LIMIT])
def test_a_batch_of_one_is_not_to_be_made_smaller(message, has_sampler):
    diagnosis = diagnose(incident([USUAL], message=message, history=()), setup=Setup(has_sampler=has_sampler))
    assert diagnosis.cause == "batch_too_large"
    assert "Cut such examples shorter" in diagnosis.remedy


def test_an_index_limit_is_the_batch():
    assert diagnose(incident(message=INDEX_LIMIT)).cause == "batch_too_large"


@pytest.mark.parametrize(("leaked", "cause"), [(0, "outside_step"), (9, "leak")])
@pytest.mark.parametrize(
    ("function", "remedy"), [("nested_concat", "eval_accumulation"), ("compute_metrics", "counts")]
)
def test_what_an_evaluation_gathers_gets_the_remedy_of_its_place(function, remedy, leaked, cause):
    case = incident(phase="outside a step", memory={"leaked": leaked, "resting": 3 + leaked})
    frames = f'  File "trainer.py", line 7, in {function}\n    return f(x)\n'
    diagnosis = diagnose(replace(case, error=replace(case.error, traceback=frames)))
    assert (diagnosis.cause, remedy in diagnosis.remedy) == (cause, True)


@pytest.mark.parametrize("levels", [[3, 5, 7, 9, 3, 6, 3, 9], [3, 9, 9.1, 9.2, 9.3], [3, 3.1, 3.2, 9]])
def test_ups_and_downs_and_single_jumps_are_no_leak(levels):
    history = [replace(step, resting_bytes=int(level * GIB)) for step, level in zip(HISTORY, levels[:-1], strict=False)]
    assert diagnose(incident(memory={"resting": levels[-1]}, history=history)).cause == "unknown"


def test_every_cause_has_a_case():
    assert {cause for _, cause, _ in CASES.values()} == set(get_args(Cause))


def test_the_culprit_that_failed_alone_comes_first():
    examples = [USUAL, Example(1000, 900), USUAL, Example(1000, 600), USUAL]
    assert diagnose(incident(examples)).culprits == (1, 3)
    assert diagnose(incident(examples, failed_alone=(3,))).culprits == (3, 1)


@pytest.mark.parametrize("history", [(), HISTORY])
def test_a_healthy_example_is_no_culprit(history):
    healthy = [Example(frames, frames // 20) for frames in (2600, 2100, 1500, 420, 410, 400, 390)]
    assert diagnose(incident([*healthy, Example(300, 900)], history=history)).culprits == (7,)
    assert diagnose(incident([*healthy, *[USUAL] * 20], history=history)).culprits == ()


def test_a_batch_of_long_examples_blames_only_those_that_fail_alone():
    diagnosis = diagnose(incident([Example(2500, 125)] * 12, failed_alone=(2,)))
    assert (diagnosis.cause, diagnosis.culprits) == ("outlier", (2,))


def test_without_nvml_the_holder_is_most_likely_another_process():
    case = incident(memory={"outside": 11, "allocated": 20, "reserved": 20.5})
    diagnosis = diagnose(replace(case, memory=replace(case.memory, attributed=False)))
    assert (diagnosis.cause, "nothing says by whom" in diagnosis.evidence) == ("other_process", True)


def test_static_counts_the_cards_that_sharding_needs():
    case = incident(footprint=Footprint(10 * GIB, 10 * GIB, 20 * GIB), memory={"capacity": 24})
    assert "over 3 or more such GPUs" in diagnose(case).remedy
