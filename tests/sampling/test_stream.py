"""Every example exactly once, on any number of ranks, however the plan moves."""

import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memguard.planning.cursor import Cursor
from memguard.planning.plan import COST_SCALE, Ceiling, Plan
from memguard.sampling.reader import RowReader, StreamChangedError
from memguard.sampling.stream import Settings, Stream
from tests.toy import lengths

EDGES = (40, 70, 100)


def random_plan(rng):
    costs = tuple(rng.choice([0, rng.randint(1, scale)]) * COST_SCALE for scale in (900, 30, 200, 1, 3, 1))
    plan = replace(Plan.opening(EDGES, Ceiling(size=rng.randint(1, 60))), costs=costs)
    return replace(plan, limit_bytes=tuple(plan.cost(80, 10) * rng.randint(1, 30) // COST_SCALE for _ in range(4)))


def open_stream(sizes, plan, *, world_size=1, rank=0, epoch=0, buffer_size=50, shuffle=True, **settings):
    settings = Settings(**{"drop_last": False, "sync_buckets": True} | settings, shuffle=shuffle)
    settings = replace(settings, buffer_size=buffer_size, world_size=world_size, rank=rank)
    measurer = SimpleNamespace(measure=sizes.__getitem__, name=str, fingerprint=str)
    return Stream(RowReader(range(len(sizes)), measurer), settings, plan, epoch, 7)


def draws(stream, plans, limit=None):
    """``plans`` maps a step to the plan that starts there. Checks that no batch overshoots the one in force."""
    found, plan = [], None
    while len(found) != limit:
        plan = plans.get(stream.step, plan)
        if plan:
            stream.use(plan)
        if (drawn := stream.draw()) is None:
            break
        shape = drawn[1].shape
        assert plan is None or shape.batch_size <= plan.batch_size(shape.frames, shape.tokens)
        found.append(drawn)
    return found


def rows_in(found):
    return [row for rows, draw in found if not draw.is_repeat for row in rows]


scenarios = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 10**6),
        "count": st.integers(1, 300),
        "world_size": st.integers(1, 5),
        "buffer_size": st.integers(1, 400),
        "shuffle": st.booleans(),
        "sync_buckets": st.booleans(),
        "sorts": st.booleans(),
        "first_buffer_size": st.none() | st.integers(1, 50),
    }
)


def set_up(scenario):
    options = dict(scenario)
    rng = random.Random(seed := options.pop("seed"))
    plans = {step: random_plan(rng) for step in [0, *rng.sample(range(1, 40), rng.randint(0, 12))]}
    return lengths(options.pop("count"), seed), plans, options, rng


@given(scenarios)
def test_exactly_once_under_random_plan_changes(scenario):
    sizes, plans, options, _ = set_up(scenario)
    ranks = [draws(open_stream(sizes, plans[0], rank=rank, **options), plans) for rank in range(options["world_size"])]
    assert len({len(found) for found in ranks}) == 1
    assert sorted(row for found in ranks for row in rows_in(found)) == list(range(len(sizes)))
    repeats = [(step, rows) for found in ranks for step, (rows, draw) in enumerate(found) if draw.is_repeat]
    assert len(repeats) < len(ranks)
    assert all(step == len(ranks[0]) - 1 and len(rows) == 1 for step, rows in repeats)


@given(scenarios, st.integers(1, 5))
def test_a_cursor_resumes_on_any_number_of_ranks_under_any_plan(scenario, new_world_size):
    sizes, plans, options, rng = set_up(scenario)
    taken = rng.randint(1, 20)
    before = [
        draws(open_stream(sizes, plans[0], rank=r, **options), plans, taken) for r in range(options["world_size"])
    ]
    cursor = Cursor.from_dict(json.loads(json.dumps(before[0][-1][1].cursor.to_dict())))
    plan, after = random_plan(rng), []
    for rank in range(new_world_size):
        stream = open_stream(sizes, plan, rank=rank, **options | {"world_size": new_world_size})
        stream.seek(cursor)
        after.append(draws(stream, {stream.step: plan}))
    assert len({len(found) for found in after}) == 1
    assert sorted(row for found in before + after for row in rows_in(found)) == list(range(len(sizes)))


@given(scenarios)
def test_under_the_same_plans_a_resumed_stream_gives_the_same_batches(scenario):
    sizes, plans, options, rng = set_up(scenario)
    whole = draws(open_stream(sizes, plans[0], **options), plans)
    taken = rng.randint(1, len(whole))
    stream = open_stream(sizes, plans[max(step for step in plans if step < taken)], **options)
    stream.seek(whole[taken - 1][1].cursor)
    assert [rows for rows, _ in draws(stream, plans)] == [rows for rows, _ in whole[taken:]]


def test_other_data_are_noticed():
    plan = Plan.opening(EDGES, Ceiling(size=4))
    cursor = draws(open_stream(lengths(100), plan), {}, 3)[-1][1].cursor
    with pytest.raises(StreamChangedError):
        open_stream(lengths(100, seed=1), plan).seek(cursor)


@pytest.mark.parametrize("world_size", [64, 1024])
def test_many_ranks(world_size):
    sizes = lengths(12_000)
    plans = {0: Plan.opening(EDGES, Ceiling(frames=400)), 1: Plan.opening(EDGES, Ceiling(frames=250))}
    stream, steps = open_stream(sizes, plans[0], world_size=world_size, buffer_size=2000), []
    remove = stream._remove
    # One rank's sums hold every rank's batch.
    stream._remove = lambda step: steps.append([remove([batch]).tolist() for batch in step]) or remove(step)
    mine = draws(stream, plans)
    assert {len(step) for step in steps} == {world_size}
    counts = Counter(row for step in steps for batch in step for row in batch)
    assert sorted(counts) == list(range(len(sizes)))
    assert counts.total() - len(sizes) < world_size
    last = draws(open_stream(sizes, plans[0], world_size=world_size, rank=world_size - 1, buffer_size=2000), plans)
    assert [rows for rows, _ in last] == [step[-1] for step in steps]
    assert len(last) == len(mine)


def test_ranks_draw_like_batches_on_a_step():
    sizes, plan = lengths(3000), Plan.opening(EDGES, Ceiling(frames=1500))

    def share_in_one_bucket(sync_buckets):
        options = {"world_size": 2, "buffer_size": 1000, "sync_buckets": sync_buckets}
        first, second = (draws(open_stream(sizes, plan, rank=rank, **options), {}) for rank in range(2))
        return sum(a.bucket == b.bucket for (_, a), (_, b) in zip(first, second, strict=True)) / len(first)

    assert share_in_one_bucket(True) > 0.85 > 0.5 > share_in_one_bucket(False)


def test_ranks_with_their_own_data_go_through_the_buckets_together():
    plan = Plan.opening(EDGES, Ceiling(frames=1500))
    first, second = (
        draws(open_stream(lengths(3000, s), plan, buffer_size=5000, shared_seed=0), {}, 80) for s in (1, 2)
    )
    assert sum(a.bucket == b.bucket for (_, a), (_, b) in zip(first, second, strict=True)) > 0.8 * 80


def test_drop_last_loses_less_than_one_batch_even_when_batches_outgrow_the_buffer():
    stream = open_stream(lengths(3000), Plan.opening(EDGES, Ceiling(size=128)), buffer_size=20, drop_last=True)
    found = draws(stream, {})
    assert {len(rows) for rows, _ in found} == {128}
    assert sorted(rows_in(found) + stream.dropped) == list(range(3000))
    assert len(stream.dropped) == 3000 % 128


def test_an_example_that_can_never_fit_is_set_aside():
    sizes = lengths(200)
    sizes[150] = (60, 900)
    plan = replace(Plan.opening(EDGES, Ceiling(size=8)), costs=(0, 0, 0, 0, COST_SCALE, 0), measured=(120, 24))
    stream = open_stream(sizes, plan)
    found = draws(stream, {2: replace(plan, unfit_bytes=20_000)})
    assert [(row, example.id) for row, example in stream.set_aside] == [(150, "150")]
    assert sorted(rows_in(found)) == [row for row in range(200) if row != 150]


def test_in_an_endless_stream_no_example_waits_for_ever():
    sizes = [(500, 50), (1, 1), *lengths(5000)]
    found = draws(open_stream(sizes, Plan.opening(EDGES, Ceiling(size=7))), {}, 40)
    assert {0, 1} <= set(rows_in(found))


@given(scenarios)
def test_a_cursor_holds_when_the_pool_is_now_cut_another_way(scenario):
    """As a later release may cut it, or a NumPy whose random numbers differ."""
    sizes, plans, options, rng = set_up(scenario | {"world_size": 1})
    before = draws(open_stream(sizes, plans[0], **options), plans, rng.randint(1, 20))
    stream = open_stream(sizes, plans[0], **options)
    stream._sort_pool = lambda _: np.argsort(stream._pool.frames)
    stream.seek(before[-1][1].cursor)
    assert sorted(rows_in(before + draws(stream, {}))) == list(range(len(sizes)))


def test_a_part_of_the_last_batch_obeys_the_bucket_that_it_falls_into():
    sizes, plan = [(30, 1)] * 10 + [(60, 1)] * 2, Plan.opening(EDGES, Ceiling(bucket_sizes=(2, 20, 20, 20)))
    ranks = [draws(open_stream(sizes, plan, world_size=2, rank=rank, epoch=1), {0: plan}) for rank in range(2)]
    assert sorted(row for found in ranks for row in rows_in(found)) == list(range(12))
