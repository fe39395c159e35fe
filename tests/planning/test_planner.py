"""The planner, the budget and the packer together, on a GPU simulated from steps that were measured on an H100."""

import statistics
from dataclasses import dataclass

import numpy as np
import pytest

from benchmarks.lengths import draw_lengths
from memguard import MemoryBatchSampler, Signature
from memguard.memory.budget import Budget
from memguard.memory.meter import GpuMemory
from memguard.planning.plan import Plan
from memguard.planning.planner import Measurement, Planner, Proposal, Reason
from tests.planning.test_model import GIB, measured_steps, model_of

V100 = GpuMemory(int(31.75 * GIB), int(1.2 * GIB))
H100 = GpuMemory(79 * GIB, int(1.2 * GIB))
LAG = 17  # Eight workers, two batches each, and Lightning's one.
HELD, HELD_IN_WORKERS = 2, 9  # While prefetching is held.


@dataclass
class Step:
    draw: object
    budget_use: float
    fits: bool


def simulate(
    workload="speechlm",
    lengths="librispeech",
    steps=300,
    noise=0.0,
    card_at=lambda step: V100,
    retries=None,
    count=40_000,
    buffer_size=40_000,
    needs=None,
    rows=None,
    gradient_bytes=0,
    accumulation=1,
    forward=None,
    fixed_bytes=0,
    host_bytes=64 * GIB,
    held=HELD,
    elements=None,
):
    """``needs`` and ``forward`` give a shape's peaks. By default, forward's is four fifths of the step's.

    ``elements`` gives its largest tensor, and ``held`` the batches in flight while they grow.
    """
    real, rng, gpu = model_of(measured_steps(workload)), np.random.default_rng(0), card_at(0)
    needs = needs or real.fit.step_bytes
    rows = draw_lengths(lengths, count) if rows is None else rows
    sampler = MemoryBatchSampler(*rows.T, shuffle=True, buffer_size=buffer_size)
    feed, budget = sampler.core, Budget(0.85, gpu)
    feed.steer()
    planner = Planner(feed.buckets, feed.plan, budget, most_bytes=lambda room_bytes: room_bytes + host_bytes)
    batches = iter(sampler)
    budget.set_accumulation(accumulation)
    history, changes, is_held = [], [], True
    for step in range(steps):
        while len(feed.draws) <= (held if is_held else LAG):
            if next(batches, None) is None:
                waiting, batches = list(feed.draws), iter(sampler)
                feed.draws.extend(waiting)
        draw = feed.draws.popleft()
        budget.update(card_at(step), real.start_bytes)
        is_opening = accumulation > 1 and step % accumulation == 0
        step_bytes = int(needs(draw.shape) * rng.normal(1, noise)) + gradient_bytes * (not is_opening)
        used_bytes = gpu.capacity_bytes - budget.hard_room_bytes + step_bytes
        history.append(Step(draw, used_bytes / (0.85 * gpu.capacity_bytes), step_bytes <= budget.hard_room_bytes))
        budget.note_step(retried=retries is not None and retries(step, history[-1].budget_use))
        held_bytes = gradient_bytes * (not is_opening)
        forward_bytes = forward(draw.shape) if forward else 0.8 * (step_bytes - held_bytes)
        sizes = step_bytes, int(forward_bytes) + held_bytes, held_bytes, fixed_bytes or gradient_bytes
        is_watched = elements and (step < 3 or planner.index_limit.is_unsure(draw.shape))
        planner.observe(
            draw.shape, Measurement(*sizes, elements(draw.shape) if is_watched else 0, is_opening=is_opening)
        )
        if (is_held or step % 2 == 0 or planner.is_urgent) and (change := planner.adopt(planner.propose())):
            feed.schedule(change.plan)
            changes.append((step, change))
        is_held = is_held and planner.may_grow(held + 3)
    return history, changes


def use(history):
    return statistics.mean(step.budget_use for step in history)


@pytest.mark.parametrize(
    ("lengths", "corpus", "most_padding"),
    [
        pytest.param("librispeech", {}, 0.10, id="librispeech"),
        pytest.param("ami", {}, 0.22, id="half of ami in one pool", marks=pytest.mark.slow),
        pytest.param("ami", {"count": 85_000, "buffer_size": None}, 0.18, id="ami", marks=pytest.mark.slow),
    ],
)
def test_it_grows_within_twenty_steps_packs_well_and_then_rests(lengths, corpus, most_padding):
    history, changes = simulate(lengths=lengths, steps=220, **corpus)
    assert max(step.budget_use for step in history) <= 1
    assert use(history[15:30]) > 0.9
    assert use(history[100:]) > 0.95
    assert sum(step > 110 for step, _ in changes) <= 1
    draws = [step.draw for step in history[100:]]
    padded = sum(draw.shape.batch_size * draw.shape.tokens for draw in draws)
    assert 1 - sum(sum(draw.tokens) for draw in draws) / padded < most_padding


@pytest.mark.parametrize(
    "needs",
    [
        pytest.param(lambda shape: 2**27 + shape.batch_size * shape.frames * 30_000, id="1,500 examples a batch"),
        pytest.param(lambda shape: max(GIB, shape.batch_size * shape.frames * 400_000), id="hidden by gradients"),
    ],
)
def test_so_does_a_small_model_on_a_whole_gpu(needs):
    history, _ = simulate("ctc", steps=70, card_at=lambda step: H100, count=100_000, buffer_size=20_000, needs=needs)
    assert sum(step.budget_use > 1 for step in history) <= 1
    assert max(step.budget_use for step in history[10:]) <= 1
    assert use(history[10:]) > 0.9


@pytest.mark.parametrize(("gradient_gib", "most_steps"), [(8, 20), (17, 30), (22, 100)])
@pytest.mark.parametrize("backward_factor", [1, 1.25, 1.75])
def test_forward_shows_what_batches_cost_that_hide_under_the_gradients(gradient_gib, most_steps, backward_factor):
    def batch_bytes(shape):
        return shape.batch_size * shape.frames * 1_500_000

    history, changes = simulate(
        "ctc",
        steps=250,
        count=10_000,
        buffer_size=2000,
        needs=lambda shape: max(gradient_gib * GIB, batch_bytes(shape)),
        forward=lambda shape: batch_bytes(shape) / backward_factor,
        fixed_bytes=gradient_gib * GIB,
    )
    assert all(step.fits for step in history)
    assert statistics.mean(batch_bytes(step.draw.shape) for step in history[most_steps:][:10]) > 20 * GIB
    assert sum(change.after != change.before for step, change in changes if step > 170) <= 2


@pytest.mark.parametrize(
    ("lengths", "gradient_gib", "most_over"), [("librispeech", 0, 0), ("ami", 0, 0), ("ami", 4, 3)]
)
@pytest.mark.parametrize(("frame_bytes", "joint_bytes", "backward_factor"), [(40_000, 1500, 1.5), (100_000, 300, 3)])
def test_a_backward_that_multiplies_only_the_joint_passes_the_budget_only_in_the_jump(
    lengths, gradient_gib, most_over, frame_bytes, joint_bytes, backward_factor
):
    def batch_bytes(shape, factor=1):
        return shape.batch_size * shape.frames * (frame_bytes + factor * joint_bytes * shape.tokens)

    def needs(shape):
        return max(batch_bytes(shape, backward_factor), gradient_gib * GIB) + 2**20

    options = {"needs": needs, "forward": batch_bytes, "fixed_bytes": gradient_gib * GIB}
    history, _ = simulate("ctc", lengths, steps=80, count=20_000, **options)
    assert all(step.fits for step in history[12:])
    assert sum(step.budget_use > 1 for step in history) <= most_over
    assert use(history[40:]) > 0.9


def test_it_grows_as_fast_where_two_thirds_of_a_step_are_gradients():
    def batch_bytes(shape):
        return shape.batch_size * shape.frames * 500_000

    options = {"needs": lambda shape: 17 * GIB + batch_bytes(shape), "forward": batch_bytes, "fixed_bytes": 17 * GIB}
    history, _ = simulate("ctc", steps=60, count=10_000, buffer_size=2000, **options)
    assert 0.95 < use(history[24:]) <= max(step.budget_use for step in history) <= 1


def test_a_sampler_in_each_worker_needs_two_rounds():
    history, _ = simulate(steps=40, count=10_000, buffer_size=4000, held=HELD_IN_WORKERS)
    assert 0.9 < use(history[22:]) <= max(step.budget_use for step in history) <= 1


def test_prefetching_is_held_until_the_index_limit_is_known():
    def logits(shape):
        return shape.batch_size * shape.tokens * 250_000

    history, _ = simulate(steps=40, count=10_000, buffer_size=4000, elements=logits)
    assert 2**31 / 2 < max(logits(step.draw.shape) for step in history) < 2**31
    assert use(history[24:]) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_pair_is_drawn_soon_where_all_examples_are_alike(seed):
    """Only a second batch size can tell what a step costs from what an example costs."""

    def needs(shape):
        return 17 * GIB + shape.batch_size * shape.frames * 200_000

    rows = np.random.default_rng(seed).integers((900, 50), (1100, 70), (4000, 2))
    history, _ = simulate("ctc", steps=40, buffer_size=2000, rows=rows, needs=needs, forward=needs)
    assert 0.9 < use(history[28:]) <= max(step.budget_use for step in history) <= 1


def test_a_plan_at_rest_is_seldom_worked_out_again(monkeypatch):
    steps, propose = [], Planner._propose
    monkeypatch.setattr(Planner, "_propose", lambda self, leads: steps.append(self._steps) or propose(self, leads))
    history, _ = simulate(steps=900, count=10_000, buffer_size=4000)
    assert use(history[400:]) > 0.9
    assert 0 < sum(step > 400 for step in steps) <= 6


def test_where_nothing_can_be_rescued_no_batch_is_tried_that_could_fail():
    """Not even forward shows what its examples cost."""

    def needs(shape):
        return max(8 * GIB, shape.batch_size * shape.frames * 1_500_000)

    history, _ = simulate("ctc", steps=200, count=10_000, buffer_size=2000, needs=needs, host_bytes=0)
    assert all(step.fits for step in history)
    assert use(history[-40:]) > 0.85


@pytest.mark.parametrize(("host_gib", "most_size"), [(0, 12), (64, 32)])
def test_with_no_host_the_first_jump_does_not_count_on_recomputing(host_gib, most_size):
    core = MemoryBatchSampler([1000] * 100).core
    core.steer()
    planner = Planner(core.buckets, core.plan, Budget(0.85, V100), most_bytes=lambda room: 4 * (room + host_gib * GIB))
    planner.observe(Signature(1, 1000), Measurement(2 * GIB))
    assert planner.propose().reach_size == most_size


@pytest.mark.parametrize(("gradient_gib", "accumulation"), [(5, 4), (7, 2), (9, 4), (11, 2), (11, 4)])
def test_an_accumulation_neither_stalls_growth_nor_makes_it_overshoot(gradient_gib, accumulation):
    """One large layer has most of the weights, so backward holds its gradient beside the accumulated one."""

    def needs(shape):
        return max(
            gradient_gib * GIB + shape.batch_size * shape.frames * 20_000,
            shape.batch_size * (shape.frames * 20_000 + shape.tokens * 3_000_000),
        )

    def forward(shape):
        return shape.batch_size * (shape.frames * 20_000 + shape.tokens * 2_400_000)

    options = {"gradient_bytes": gradient_gib * GIB, "accumulation": accumulation, "forward": forward}
    history, _ = simulate("ctc", steps=400, count=10_000, buffer_size=2000, needs=needs, **options)
    assert all(step.fits for step in history)
    assert statistics.median(step.draw.shape.batch_size for step in history[-40:]) > 15


@pytest.mark.parametrize("seed", range(3))
def test_growth_allows_for_tokens_that_no_step_has_shown_to_cost_anything(seed):
    def needs(shape):
        return max(2 * GIB, shape.batch_size * shape.frames * (50_000 + 3000 * shape.tokens))

    rng = np.random.default_rng(seed)
    rows = np.stack([rng.integers(200, 1200, 6000), (50 * (1 + rng.pareto(1.5, 6000))).clip(max=3000)], 1).astype(int)
    history, changes = simulate("ctc", steps=120, buffer_size=6000, needs=needs, rows=rows, host_bytes=0)
    assert all(step.fits for step in history)
    assert use(history[100:]) > 0.85
    early = changes[0][1].plan
    assert early.batch_size(500, 3000) < early.batch_size(500, 50) / 2
    assert Plan.from_dict(early.to_dict()) == early


@pytest.mark.slow
def test_when_the_samplers_lengths_are_only_a_guide():
    history, changes = simulate("rnnt", noise=0.03, steps=400)
    assert all(step.fits for step in history)
    assert statistics.mean(step.budget_use > 1 for step in history[100:]) < 0.02
    assert use(history[150:]) > 0.88
    assert sum(step > 200 for step, _ in changes) < 12


def test_it_makes_way_for_another_process_and_moves_back():
    crowded = GpuMemory(V100.capacity_bytes, V100.outside_bytes, 10 * GIB)
    history, changes = simulate(card_at=lambda step: crowded if 110 <= step < 170 else V100, steps=250)
    assert 0.95 < use(history[110 + LAG + 2 : 170]) <= 1
    assert 0.95 < use(history[220:]) <= 1
    assert [change.reason for step, change in changes if step >= 110] == [Reason.OTHER_PROCESS] * 2


def test_when_steps_come_to_need_far_less_it_grows_again():
    feed = MemoryBatchSampler([1000] * 500, [60] * 500).core
    feed.steer()
    budget, example_bytes = Budget(0.85, V100), GIB // 2
    planner = Planner(feed.buckets, feed.plan, budget)
    for size in [*range(30, 50), 400]:  # The last ran as micro-batches, so its bytes are an estimate.
        planner.observe(Signature(size, 1000, 60), Measurement(size * example_bytes, is_estimate=size == 400))
        planner.adopt(planner.propose())
    for _ in range(3):
        planner.observe(Signature(50, 1000, 60), Measurement(50 * example_bytes // 8))
    planner.adopt(planner.propose())
    assert planner.model.shifts == 1
    assert 0.8 < planner.plan.batch_size(1000, 60) * example_bytes / 8 / budget.target_room_bytes <= 1


@pytest.mark.slow
def test_it_backs_off_while_the_allocator_retries_and_comes_back():
    history, changes = simulate(retries=lambda step, used: step < 100 and used > 0.95, steps=520)
    assert 0.88 < use(history[70:100]) < 0.95
    assert use(history[470:]) > 0.96
    assert Reason.ALLOCATOR in {change.reason for _, change in changes}
    assert sum(step > 40 for step, _ in changes) < 10


@pytest.mark.parametrize("ranks", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_many_ranks_reach_one_plan_that_the_smallest_can_hold(ranks):
    steps = measured_steps("rnnt")
    real, lengths = model_of(steps), draw_lengths("librispeech", 2000)
    feed = MemoryBatchSampler(*lengths.T, max_frames=10**6).core
    planners, wishes = [], []
    for rank in range(ranks):
        budget = Budget(0.85, GpuMemory(V100.capacity_bytes, V100.outside_bytes, 8 * GIB * (rank == 37) + rank * 2**20))
        planners.append(planner := Planner(feed.buckets, feed.plan, budget))
        for signature, peak_bytes, start_bytes, _ in steps[1 + rank % 50 :][:14]:
            planner.observe(signature, Measurement(peak_bytes - start_bytes))
        wishes.append(planner.propose(leads=rank == 0).to_array())
    assert {len(wish) for wish in wishes} == {Proposal.length(len(feed.buckets))}
    agreed = Proposal.from_array(np.min(wishes, axis=0), len(feed.buckets))
    (plan,) = {planner.adopt(agreed).plan for planner in planners}
    for frames, tokens in feed.buckets.usual:
        step_bytes = real.fit.step_bytes(Signature(plan.batch_size(frames, tokens), frames, tokens))
        assert 0.85 < step_bytes / planners[37].budget.target_room_bytes <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("skipped", "odd_bytes"), [([2], 0), ([7], 2**20), ([30], -GIB), (range(3, 80, 10), 2**24), (range(30, 40), GIB)]
)
def test_batches_that_the_module_skips_do_not_make_others_grow(skipped, odd_bytes):
    needs, steps = model_of(measured_steps("speechlm")).fit.step_bytes, iter(range(80))
    history, _ = simulate(steps=80, needs=lambda shape: odd_bytes if next(steps) in skipped else needs(shape))
    assert max(step.budget_use for step in history) <= 1
    assert use(history[64:73]) > 0.9
