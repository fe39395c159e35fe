"""Rows that carry no id get the sampler's, or all that they could have."""

import random

from hypothesis import given
from hypothesis import strategies as st

from memguard import Example
from memguard.diagnostics.examples import with_ids


@given(st.integers(0, 10**6), st.sampled_from([None, "frames", "tokens"]), st.booleans(), st.booleans())
def test_the_true_id_is_always_among_those_given(seed, sorted_by, is_perturbed, knows_tokens):
    rng = random.Random(seed)
    drawn = [Example(rng.randint(90, 110), rng.randint(8, 12), str(name)) for name in range(8)]
    rows = [
        Example(round(160 * e.frames * rng.choice([0.9, 1, 1.1] if is_perturbed else [1])), e.tokens, e.id)
        for e in drawn
    ]
    if sorted_by:
        rows.sort(key=lambda row: -getattr(row, sorted_by))
    drawn = [Example(example.frames, example.tokens * knows_tokens, example.id) for example in drawn]
    found = with_ids([Example(row.frames, row.tokens) for row in rows], drawn)
    assert all(row.id in given.id.split(" or ") for row, given in zip(rows, found, strict=True))
    if not sorted_by and not is_perturbed:
        assert [row.id for row in found] == [row.id for row in rows]


def test_a_sorted_batch_of_distinct_lengths_is_matched_exactly():
    drawn = [Example(frames, 0, str(frames)) for frames in (300, 520, 410, 305)]
    rows = [Example(160 * frames, 7) for frames in (520, 410, 305, 300)]
    assert [row.id for row in with_ids(rows, drawn)] == ["520", "410", "305", "300"]


def test_perturbed_rows_in_the_samplers_order_keep_its_ids():
    drawn = [Example(frames, 0, str(frames)) for frames in (100, 104, 98, 101, 95)]
    rows = [Example(frames, 7) for frames in (111, 95, 98, 112, 86)]
    assert [row.id for row in with_ids(rows, drawn)] == [example.id for example in drawn]
