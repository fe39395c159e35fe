"""What the tracker asks of its meter in a step that fits, and what it expects to fail."""

from dataclasses import replace

import pytest

from memguard.memory.cpu import CpuMeter
from memguard.memory.peaks import PeakTracker
from tests.toy import Toy, events, fit, loader


class Counted(CpuMeter):
    def __init__(self):
        super().__init__(2**30)
        self.reads = self.retries = self.mends = 0

    def read(self):
        self.reads += 1
        return replace(super().read(), retries=self.retries)

    def mend_cache(self):
        self.mends += 1


def step(tracker, *, retries=0, is_whole=True):
    tracker.open_step(0)
    tracker.open_attempt(None, is_whole=is_whole)
    tracker.meter.retries += retries
    tracker.open_optimizer_phase()
    tracker.close_step(None, is_whole=is_whole)


def test_a_usual_step_reads_the_counters_at_its_start_and_after_each_phase():
    tracker = PeakTracker(meter := Counted(), 0.85)
    meter.reads = 0
    step(tracker)
    assert meter.reads == 3


def test_the_cache_is_mended_after_a_retry_and_ever_more_rarely_if_that_does_not_help():
    tracker, mended_at = PeakTracker(meter := Counted(), 0.85), []
    for count in range(1200):
        step(tracker, retries=count >= 100)
        mended_at += [count] * (meter.mends - len(mended_at))
    assert mended_at == [101, 110, 127, 160, 225, 354, 611, 868, 1125]


def test_the_retry_before_an_oom_mends_nothing():
    tracker = PeakTracker(meter := Counted(), 0.85)
    step(tracker, retries=1, is_whole=False)
    step(tracker)
    assert meter.mends == 0


def test_after_an_oom_the_cache_is_fitted_once_to_what_the_first_piece_needs(tmp_path, monkeypatch):
    def spike(batch):
        return ("forward", 2**31) if model.global_step == 12 and len(batch["ids"]) == 32 else None

    fitted, model = [], Toy(spike=spike)
    monkeypatch.setattr(CpuMeter, "fit_cache", lambda _, size_bytes: fitted.append((model.global_step, size_bytes)))
    batches = [range((16, 32, 8)[count % 3]) for count in range(1, 16)]
    fit(tmp_path, model, loader([(40, 4)] * 32, batch_sampler=batches), guard={"loss_reduction": "mean"})
    half = events(tmp_path, "step")[11]
    assert half["signature"]["batch_size"] == 16
    assert fitted == [(12, pytest.approx(half["batch_peak_bytes"] - half["resting_bytes"], rel=0.02))]


def test_a_batch_that_failed_is_tried_whole_again_once_steps_need_less(tmp_path):
    def spike(batch):
        # Only the large batch fails, and the first time nothing foretells it.
        return ("forward", (len(batch["ids"]) // 32 * 32 + 8) * 2**18) if model.global_step < 30 else None

    model = Toy(spike=spike)
    large = (20, 25, 40)
    batches = [range(32 if count in large else 4 + count % 5) for count in range(41)]
    fit(tmp_path, model, loader([(40, 4)] * 32, batch_sampler=batches), limit="8MiB")
    steps = events(tmp_path, "step")
    assert [(steps[count]["ooms"], steps[count]["pieces"] > 0) for count in large] == [(1, True), (0, True), (0, False)]
