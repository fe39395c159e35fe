"""What the tracker asks of its meter in a step that fits."""

from dataclasses import replace

from memguard.memory.cpu import CpuMeter
from memguard.memory.meter import GpuMemory
from memguard.memory.peaks import PeakTracker


class Counted(CpuMeter):
    def __init__(self):
        super().__init__(2**30)
        self.reads = self.retries = self.mends = 0

    def read(self):
        self.reads += 1
        return replace(super().read(), retries=self.retries)

    def mend_cache(self):
        self.mends += 1


def step(tracker, *, retries=0, extra_bytes=0):
    tracker.open_step(0, tracker.meter.read())
    tracker.meter.retries += retries
    tracker.open_backward(is_apart=False)
    tracker.needs["backward"] = extra_bytes
    tracker.open_optimizer_phase()
    tracker.close_step(None)


def test_a_usual_step_reads_the_counters_at_its_start_and_after_its_backward_and_its_update():
    tracker = PeakTracker(meter := Counted(), 0.85)
    step(tracker)
    meter.reads = 0
    step(tracker)
    assert meter.reads == 3


def test_short_steps_ask_the_driver_about_the_gpu_every_few_steps():
    tracker, asked_at = PeakTracker(meter := Counted(), 0.85), []
    meter.gpu_seconds, gpu = 3600, meter.gpu
    meter.gpu = lambda reserved_bytes: asked_at.append(tracker.steps) or gpu(reserved_bytes)
    for _ in range(10):
        step(tracker)
    assert sorted(set(asked_at)) == [1, 4, 8]


def test_a_spill_of_a_step_that_fits_has_the_cache_mended():
    tracker = PeakTracker(meter := Counted(), 0.85)
    tracker.open_step(0, meter.read())
    tracker.close_step(None, has_used_host=True)
    step(tracker)
    assert meter.mends == 1


def spill(tracker, share):
    tracker.open_step(0, tracker.meter.read())
    tracker.needs["forward"] = tracker.peak_allocated_bytes = int(share * 2**30)
    tracker.close_step(None, has_used_host=True)
    return tracker.budget.backoff


def test_a_spill_within_the_budget_puts_it_under_that_step_and_retries_do_not_raise_it_again():
    tracker = PeakTracker(Counted(), 0.85)
    assert [spill(tracker, share) for share in (1.2, 0.9, 0.5)] == [0, 0, 0]  # No budget would have kept it from 0.5.
    assert [spill(tracker, share) for share in (0.83, 0.83, 0.74, 0.675)] == [0.08, 0.08, 0.17, 0.18]
    for _ in range(40):
        step(tracker, retries=1)
    assert tracker.budget.backoff == 0.18
    for _ in range(100):
        step(tracker)
    assert tracker.budget.backoff == 0.16


def test_a_spill_that_a_new_neighbour_explains_leaves_the_budget():
    tracker = PeakTracker(meter := Counted(), 0.85)
    tracker.open_step(0, meter.read())
    tracker.needs["forward"], meter.gpu = 2**29, lambda _: GpuMemory(2**30, 0, 3 * 2**28)
    tracker.close_step(None, has_used_host=True)
    assert tracker.budget.backoff == 0


def test_the_cache_is_mended_after_a_retry_and_ever_more_rarely_if_that_does_not_help():
    tracker, mended_at = PeakTracker(meter := Counted(), 0.85), []
    for count in range(1200):
        step(tracker, retries=count >= 100)
        mended_at += [count] * (meter.mends - len(mended_at))
    assert mended_at == [101, 110, 127, 160, 225, 354, 611, 868, 1125]


def test_a_run_that_is_to_fill_the_gpu_is_mended_at_half_after_a_neighbour_and_after_a_rescue():
    tracker, mends = PeakTracker(meter := Counted(), 0.85), []
    for usable_mib, reserved_mib in (600, 290), (600, 310), (600, 550), (630, 600), (1000, 600), (1000, 950):
        meter.gpu = lambda _, usable_mib=usable_mib: GpuMemory(2**30, 0, 2**30 - usable_mib * 2**20)
        step(tracker)
        tracker.peak_reserved_bytes = reserved_mib * 2**20
        tracker.expect_full_gpu()
        step(tracker)
        mends.append(meter.mends)
    assert mends == [0, 1, 1, 1, 2, 2]
    step(tracker, extra_bytes=2**31)
    tracker.peak_reserved_bytes = 950 * 2**20
    tracker.expect_full_gpu()
    step(tracker)
    assert meter.mends == 3


def test_the_retry_of_a_step_that_does_not_fit_mends_nothing():
    tracker = PeakTracker(meter := Counted(), 0.85)
    step(tracker, retries=1, extra_bytes=2**31)
    step(tracker)
    assert meter.mends == 0
