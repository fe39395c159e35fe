"""The time model and the cuts, on a simulated device whose times are noisy."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import pytest

from memguard import Signature
from memguard.memory.model import Fit
from memguard.splitting.planner import Cutter, TimeFit, TimeModel

MEMORY = Fit(slopes=(0, 2e5, 2e5, 50, 0, 0))


@dataclass
class Reading:
    value: float | None

    def seconds(self):
        return self.value


def share_of(limit_bytes):
    return lambda b, t, u: b * (2e5 * (t + u) + 50 * t * t) / limit_bytes


def shapes_of(groups, frames, tokens):
    return np.array([(len(group), frames[group].max(), tokens[group].max()) for group in groups]).T


def heavy_tailed(rng, count):
    frames = np.ceil(np.minimum(rng.lognormal(5.3, 1.2, count), 4000))
    return frames, np.ceil(frames * rng.uniform(0.01, 0.06, count))


@pytest.mark.parametrize("seed", range(5))
def test_no_other_cuts_of_the_sorted_examples_are_faster(seed):
    rng = np.random.default_rng(seed)
    frames, tokens = np.sort(rng.integers(500, 3000, 9)).astype(float), rng.integers(5, 99, 9).astype(float)
    truth, share = TimeFit(0.004, (0, 1e-6, 1e-5, 0, 0, 0)), share_of(4e9)
    groups = Cutter(truth.seconds, share).cut(frames, tokens)
    assert sorted(row for group in groups for row in group) == list(range(9))
    assert share(*shapes_of(groups, frames, tokens)).max() <= 1
    for is_cut in product([False, True], repeat=8):
        edges = [0, *(np.flatnonzero(is_cut) + 1), 9]
        other = shapes_of([list(range(*pair)) for pair in pairwise(edges)], frames, tokens)
        seconds = truth.seconds(*shapes_of(groups, frames, tokens)).sum()
        assert share(*other).max() > 1 or seconds <= truth.seconds(*other).sum() + 1e-12


def test_examples_of_one_duration_are_grouped_by_their_tokens():
    frames, tokens = np.arange(1000.0, 1016), np.tile([5.0, 200.0], 8)
    groups = Cutter(TimeFit(0.01, (0, 1e-6, 0, 0, 1e-7, 0)).seconds, share_of(1e12)).cut(frames, tokens)
    assert all(len(set(tokens[group])) == 1 and len(group) > 1 for group in groups)


@pytest.mark.parametrize("launch_seconds", [0.01, 0.05, 0.14])
def test_the_cuts_from_noisy_times_are_nearly_the_fastest(launch_seconds):
    rng, model = np.random.default_rng(0), TimeModel()
    truth, seconds, least = TimeFit(launch_seconds, (0, 1.2e-6, 6e-6, 1e-10, 0, 0)), 0, 0
    for batch in range(12):
        frames, tokens = heavy_tailed(rng, 256)
        share, fit = share_of(min(1.6e9 * 3**batch, 25e9)), model.fit(MEMORY) or TimeFit.by_memory(MEMORY, 25e9)
        ours, best = (
            shapes_of(Cutter(each.seconds, share).cut(frames, tokens), frames, tokens) for each in (fit, truth)
        )
        for shape, exact in zip(ours.T, truth.seconds(*ours), strict=True):
            measured = exact * rng.lognormal(0, 0.1) + (rng.random() < 0.1) * 0.2
            model.observe(Signature(*map(int, shape)), Reading(measured))
        if batch >= 6:
            seconds, least = seconds + truth.seconds(*ours).sum(), least + truth.seconds(*best).sum()
    assert seconds < 1.05 * least


def test_times_of_large_micro_batches_alone_do_not_lead_to_tiny_ones():
    model, (frames, tokens) = TimeModel(), heavy_tailed(np.random.default_rng(0), 256)
    for size in (40, 44, 48, 52):
        model.observe(Signature(size, 1000, 30), Reading(size / 200))
    assert len(Cutter(model.fit(MEMORY).seconds, share_of(25e9)).cut(frames, tokens)) < 8


def test_a_time_that_the_device_has_not_reached_is_left_for_later():
    model, readings = TimeModel(), [Reading(None) for _ in range(4)]
    for size, reading in enumerate(readings, 1):
        model.observe(Signature(size, 100, 5), reading)
    assert model.fit(MEMORY) is None
    for reading in readings:
        reading.value = 0.1
    assert model.fit(MEMORY).launch_seconds == pytest.approx(0.1, rel=0.02)
