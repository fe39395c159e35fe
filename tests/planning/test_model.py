"""The memory model, against steps that were measured on an H100."""

import csv
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from memguard import MemoryModel, Signature

GIB = 2**30
WORKLOADS = ["ctc", "rnnt", "speechlm"]


def measured_steps(workload):
    """(signature, peak, start, whether it ran out of memory) for each step."""
    with (Path(__file__).parents[1] / "data/h100-steps.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.pop("workload") == workload]
    rows = [{key: int(float(value)) for key, value in row.items()} for row in rows]
    signatures = [Signature(row["batch_size"], row["max_frames"], row["max_tokens"]) for row in rows]
    return [
        (s, r["peak_allocated"], r["start_allocated"], r["oom"] == 1) for s, r in zip(signatures, rows, strict=True)
    ]


def model_of(steps, *, with_start=True):
    model = MemoryModel()
    for signature, peak_bytes, start_bytes, oom in steps:
        model.observe(signature, peak_bytes, start_bytes if with_start else None, oom=oom)
        model.predict(signature)
    return model


def truth(signature):
    return GIB + signature.batch_size * signature.frames * (40_000 + 900 * signature.tokens)


def random_signatures(count, seed=0):
    rng = random.Random(seed)
    return [Signature(rng.randint(4, 90), rng.randint(200, 1700), rng.randint(20, 110)) for _ in range(count)]


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("with_start", [True, False])
def test_twenty_steps_predict_the_rest(workload, with_start):
    steps = measured_steps(workload)
    model = model_of(steps[:20], with_start=with_start)
    rest = [(model.predict(signature), peak_bytes) for signature, peak_bytes, _, oom in steps[20:] if not oom]
    assert statistics.median(abs(predicted / peak_bytes - 1) for predicted, peak_bytes in rest) < 0.005
    large = [pair for pair in rest if pair[1] > max(peak_bytes for _, peak_bytes in rest) / 2]
    assert len(large) > 10
    assert max(peak_bytes / predicted - 1 for predicted, peak_bytes in large) < model.margin < 0.04


def test_a_leak_is_not_learned_as_shape():
    model = MemoryModel()
    for step, signature in enumerate(sorted(random_signatures(40), key=truth)):
        model.observe(signature, truth(signature) + step * GIB // 4, step * GIB // 4)
    small = Signature(2, 100, 10)
    assert model.predict(small) == pytest.approx(truth(small) + 39 * GIB // 4, rel=0.002)


def test_the_optimizers_phase_is_a_floor_of_its_own():
    model = MemoryModel()
    for signature in random_signatures(20):
        model.observe(signature, truth(signature), 0, optimizer_peak_bytes=6 * GIB)
    assert model.predict(Signature(1, 100, 10)) == 6 * GIB
    assert model.predict(Signature(200, 1000, 80)) == pytest.approx(truth(Signature(200, 1000, 80)), rel=0.002)


def test_small_batches_under_another_peak_do_not_flatten_the_slope():
    model = MemoryModel()
    for signature in random_signatures(60):
        model.observe(signature, max(truth(signature), 7 * GIB))
    assert model.predict(Signature(2, 300, 30)) == 7 * GIB
    assert model.predict(Signature(300, 1000, 80)) == pytest.approx(truth(Signature(300, 1000, 80)), rel=0.01)


def test_batches_packed_to_one_budget_are_not_taken_for_a_constant():
    model, rng = MemoryModel(), random.Random(0)
    model.fixed_bytes = GIB
    for signature in random_signatures(200):
        size = 20 * GIB // (truth(Signature(1, signature.frames, signature.tokens)) - GIB)
        signature = Signature(size, signature.frames, signature.tokens)
        model.observe(signature, int(truth(signature) * rng.gauss(1, 0.03)))
    assert model.predict(Signature(400, 1000, 80)) == pytest.approx(truth(Signature(400, 1000, 80)), rel=0.1)


def test_an_oom_is_only_a_lower_bound():
    model = model_of([(signature, truth(signature), 0, False) for signature in random_signatures(20)])
    model.observe(Signature(500, 1000, 80), 30 * GIB, oom=True)
    assert model.predict(Signature(500, 1000, 80)) == pytest.approx(truth(Signature(500, 1000, 80)), rel=0.002)
    alone = model_of([(Signature(500, 1000, 80), 30 * GIB, 0, True)])
    assert alone.predict(Signature(500, 1000, 80)) == pytest.approx(30 * GIB, rel=0.01)


@pytest.mark.parametrize("factor", [0.6, 1.5])
def test_it_follows_a_model_that_changes(factor):
    model = model_of([(signature, truth(signature), 0, False) for signature in random_signatures(200)])
    for signature in random_signatures(8, seed=1):
        model.observe(signature, int(factor * truth(signature)))
        model.predict(signature)
    assert model.shifts == 1
    assert model.predict(Signature(60, 1000, 80)) == pytest.approx(factor * truth(Signature(60, 1000, 80)), rel=0.02)


def test_one_odd_length_is_no_change():
    signatures = [s for s in random_signatures(200) if not 700 < s.frames < 1100]
    model = model_of([(signature, truth(signature), 0, False) for signature in signatures])
    for _ in range(10):
        model.observe(Signature(50, 900, 60), 2 * truth(Signature(50, 900, 60)))
        model.predict(Signature(50, 900, 60))
    assert model.shifts == 0
    assert model.predict(Signature(60, 1400, 80)) == pytest.approx(truth(Signature(60, 1400, 80)), rel=0.01)


def packed(count, seed=0):
    """Batches like a sampler's: tokens follow frames, and all need about 40 GiB."""
    rng = random.Random(seed)
    for _ in range(count):
        frames = rng.randint(300, 1700)
        tokens = int(frames * rng.uniform(0.04, 0.085))
        yield Signature(40 * GIB // (truth(Signature(1, frames, tokens)) - GIB), frames, tokens)


def padded_by_one(usual, axis, size=60):
    """A batch with one example thirty times too long, and its peak in a model that pads only eight rows to that."""
    odd = replace(usual, batch_size=size, **{axis: 30 * getattr(usual, axis)})
    return odd, truth(replace(odd, batch_size=8)) + truth(replace(usual, batch_size=size - 8)) - GIB


@pytest.mark.parametrize("axis", ["tokens", "frames"])
def test_odd_batches_that_need_less_than_their_shape_says_do_not_bend_the_fit(axis):
    model = MemoryModel()
    model.fixed_bytes = GIB
    for step, usual in enumerate(packed(200)):
        model.observe(*(padded_by_one(usual, axis) if step % 12 == 11 else (usual, truth(usual))))
        model.predict(usual)
    assert model.margin < 0.02
    for usual in packed(50, seed=1):
        assert model.predict(usual) == pytest.approx(truth(usual), rel=0.01)
        odd, peak_bytes = padded_by_one(usual, axis, size=9)
        assert model.predict(odd) > 0.99 * peak_bytes


def test_odd_batches_teach_a_term_that_usual_ones_hide():
    def with_attention(signature):
        return truth(signature) + 40 * signature.batch_size * signature.tokens**2

    rng, shapes = random.Random(0), list(packed(200))
    shapes[19::20] = [replace(shape, batch_size=8, tokens=30 * shape.tokens) for shape in shapes[19::20]]
    model = model_of([(shape, int(with_attention(shape) * rng.gauss(1, 0.01)), 0, False) for shape in shapes])
    longer = Signature(4, 500, 6000)
    assert with_attention(longer) > 1.4 * truth(longer)
    assert model.predict(longer) == pytest.approx(with_attention(longer), rel=0.1)


def test_odd_transcripts_in_a_row_are_no_change():
    steps = [(usual, truth(usual), 0, False) for usual in packed(200)]
    model = model_of(steps + [(*padded_by_one(usual, "tokens"), 0, False) for usual in packed(6, seed=1)])
    assert model.shifts == 0
    assert model.predict(steps[0][0]) == pytest.approx(steps[0][1], rel=0.01)


def test_batches_that_outgrow_a_plateau_are_no_change():
    def needs(shape):
        return max(16 * GIB + (truth(shape) - GIB) // 10, truth(shape))

    shapes = [Signature(size, frames, 60) for size in (1, 30, 160, 170, 210) for frames in range(960, 1040, 10)]
    assert model_of([(shape, needs(shape), 0, False) for shape in shapes]).shifts == 0


def test_it_needs_a_step():
    with pytest.raises(ValueError, match="observe"):
        MemoryModel().predict(Signature(1, 1, 1))


def test_one_step_above_the_floor_does_not_make_those_on_it_look_large():
    model, floor_bytes = MemoryModel(), 14 * GIB
    model.fixed_bytes = 7 * GIB
    hidden = [Signature(size, frames, frames // 2) for size in (1, 2, 3) for frames in (40, 100, 150)]
    for signature in hidden:
        model.observe(signature, floor_bytes, 0)
    model.observe(Signature(20, 34, 6), int(1.06 * floor_bytes), 0)
    assert model.fit.floor_bytes == floor_bytes
    assert max(map(model.predict, hidden)) < 1.1 * floor_bytes


@pytest.mark.filterwarnings("error")
def test_steps_that_need_nothing_leave_the_fit_finite_through_a_shift():
    model, signature = MemoryModel(), Signature(8, 100, 10)
    for step_bytes in [0, *[10 * GIB] * 20, *[4 * GIB] * 24]:
        model.observe(signature, GIB + step_bytes, GIB)
        model.predict(signature)
    assert model.shifts == 1
    assert model.predict(signature) == pytest.approx(5 * GIB, rel=0.02)


@pytest.mark.parametrize(("gradient_bytes", "light_bytes"), [(0, GIB // 2), (3 * GIB, 3 * GIB)])
def test_skipped_batches_are_left_out_until_they_last(gradient_bytes, light_bytes):
    model, signature = MemoryModel(), Signature(8, 100, 10)
    model.fixed_bytes, predicted = gradient_bytes, []
    for step_bytes in [*[10 * GIB] * 20, *[light_bytes] * 24]:
        model.observe(signature, step_bytes)
        predicted.append(model.predict(signature))
    assert predicted[35] == pytest.approx(10 * GIB, rel=0.02)
    assert predicted[-1] == pytest.approx(light_bytes, rel=0.02)
