"""Groups within buckets follow what padding costs."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.lengths import draw_lengths
from memguard.planning.buckets import Buckets
from memguard.planning.plan import COST_SCALE, Ceiling, Plan
from memguard.sampling import packer
from memguard.sampling.packer import Groups, choose_groups

FRAMES, TOKENS = draw_lengths("ami", count=20_000).T
EDGES = Buckets.estimate(list(zip(FRAMES.tolist(), TOKENS.tolist(), strict=True)), 10).edges
CTC, TRANSDUCER, TEXT_ONLY = (0, 100, 0, 0, 0, 0), (0, 100, 0, 0, 1, 0), (0, 0, 2000, 0, 0, 0)


def plan_for(costs, **ceiling):
    plan = replace(Plan.opening(EDGES, Ceiling(**ceiling)), costs=tuple(cost * COST_SCALE for cost in costs))
    return replace(plan, limit_bytes=(30 * plan.cost(1000, 50) // COST_SCALE,) * (len(EDGES) + 1))


def padded_cost(plan, groups):
    order = packer.line_up(FRAMES, TOKENS, groups, np.random.default_rng(0), packer.NOISE_IN_PART)
    batches = packer.Packer(FRAMES[order], TOKENS[order], plan).pack(0, len(order))
    return sum((end - start) * plan.cost(*shape) for start, end, *shape in batches)


@pytest.mark.parametrize("costs", [CTC, TRANSDUCER])
def test_where_frames_cost_most_narrower_groups_pad_less(costs):
    plan = plan_for(costs)
    groups = choose_groups(FRAMES, TOKENS, plan)
    assert set(EDGES) < set(groups.edges)
    assert padded_cost(plan, groups) < 0.95 * padded_cost(plan, Groups(EDGES))


@pytest.mark.parametrize(("costs", "most_share"), [(CTC, 0.92), (TRANSDUCER, 1), (TEXT_ONLY, 1)])
def test_with_too_few_batches_to_divide_a_bucket_it_goes_by_what_pads_more(costs, most_share):
    plan = plan_for(costs)
    plan = replace(plan, limit_bytes=tuple(14 * limit for limit in plan.limit_bytes))
    groups = choose_groups(FRAMES, TOKENS, plan)
    assert any(groups.by_frames) == (costs != TEXT_ONLY)
    assert padded_cost(plan, groups) <= most_share * padded_cost(plan, Groups(groups.edges))


def test_the_more_tokens_cost_the_fewer_the_groups():
    ctc, transducer, text_only = (
        choose_groups(FRAMES, TOKENS, plan_for(c)).edges for c in (CTC, TRANSDUCER, TEXT_ONLY)
    )
    assert len(ctc) > len(transducer) > len(text_only) == len(EDGES)


def test_a_group_holds_two_batches_or_more():
    plan = plan_for(CTC)
    edges = choose_groups(FRAMES, TOKENS, plan).edges
    counts = np.bincount(np.searchsorted(edges, FRAMES))
    tops = [*edges, int(FRAMES.max())]
    for count, top in zip(counts, tops, strict=True):
        bucket_top = min(edge for edge in (*EDGES, tops[-1]) if edge >= top)
        assert count >= 2 * plan.batch_size(bucket_top, 0)


def test_batches_that_the_user_sized_keep_their_buckets():
    assert choose_groups(FRAMES, TOKENS, plan_for(CTC, frames=30_000)) == Groups(EDGES)


def size_at(fitting, **ceiling):
    plan = replace(Plan.opening((), Ceiling(**ceiling)), costs=(COST_SCALE, 0, 0, 0, 0, 0), limit_bytes=(fitting,))
    return plan.batch_size(100, 10)


def test_sizes_that_memory_sets_are_few_and_close_under_what_fits():
    sizes = {fitting: size_at(fitting) for fitting in range(1, 1024)}
    assert all(0.94 * fitting < size <= fitting for fitting, size in sizes.items())
    assert all(sizes[fitting] == fitting for fitting in range(1, 33))
    assert len(set(sizes.values())) == 31 + 5 * 16


def test_a_size_that_the_user_set_is_not_rounded_while_it_fits():
    assert [size_at(fitting, size=67) for fitting in (66, 67, 200)] == [64, 67, 67]


@pytest.mark.parametrize("costs", [CTC, TRANSDUCER, TEXT_ONLY])
@pytest.mark.parametrize("noise", [0, packer.NOISE_IN_WHOLE])
def test_each_batch_obeys_the_plan_and_could_not_take_the_next_example(costs, noise):
    plan = plan_for(costs)
    order = packer.line_up(FRAMES, TOKENS, Groups(EDGES), np.random.default_rng(0), noise)
    frames, tokens = FRAMES[order], TOKENS[order]
    batches = packer.Packer(frames, tokens, plan).pack(0, len(order))

    def shape(start, end):
        return int(frames[start:end].max()), int(tokens[start:end].max())

    assert [batch[0] for batch in batches] + [len(order)] == [0] + [batch[1] for batch in batches]
    assert all(tuple(most) == shape(start, end) for start, end, *most in batches)
    assert all(end - start <= plan.batch_size(*most) for start, end, *most in batches)
    assert all(end - start >= plan.batch_size(*shape(start, end + 1)) for start, end, *_ in batches[:-1])


def test_the_line_goes_up_one_bucket_by_tokens_and_down_the_next():
    buckets = np.searchsorted(EDGES, FRAMES)
    order = packer.line_up(FRAMES, TOKENS, Groups(EDGES), np.random.default_rng(0), 0)
    assert order.tolist() == np.lexsort((np.where(buckets % 2, -TOKENS, TOKENS), buckets)).tolist()
