"""Micro-batches of TRL's collator against what it makes of those examples alone.

No test in this folder can use Hypothesis: it reads every module in ``sys.modules``, and SpeechBrain's lazy ones raise.
"""

import random

import pytest
import torch

from memguard.batches.registry import examples_of, signature_of, take
from tests.batches.helpers import assert_same

sft = pytest.importorskip("trl.trainer.sft_trainer", reason="needs TRL: run tests/toolkits/run.sh")


def draw_sizes(rng):
    return [[rng.randint(1, 4) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(2, 6))]


def draw_rows(rng, count):
    return rng.sample(range(count), rng.randint(1, count))


def packs(sizes):
    ids = iter(range(1, 1000))
    return [{"input_ids": [next(ids) for _ in range(sum(row))], "seq_lengths": row} for row in sizes]


def assert_same_but_for_empty_sequences(microbatch, expected):
    for batch in (microbatch, expected):
        batch.update({key: batch[key].unique() for key in ("cu_seq_lens_q", "cu_seq_lens_k")})
    assert_same(microbatch, expected)


@pytest.mark.parametrize("seed", range(12))
def test_each_sequence_of_a_padding_free_batch_is_an_example(seed):
    sizes = draw_sizes(rng := random.Random(seed))
    collator = sft.DataCollatorForLanguageModeling(0, padding_free=True)
    batch, every = collator(packs(sizes)), [size for row in sizes for size in row]
    sequences = batch["input_ids"][0].split(every)
    rows = draw_rows(rng, len(every))

    assert signature_of(batch).batch_size == len(every)
    assert [(e.frames, e.tokens + 1) for e in examples_of(batch)] == [(size, size) for size in every]
    alone = collator([{"input_ids": sequences[row].tolist()} for row in rows])
    assert_same_but_for_empty_sequences(take(batch, rows), alone)


@pytest.mark.parametrize("seed", range(12))
def test_each_row_of_a_packed_batch_is_an_example(seed):
    sizes = draw_sizes(rng := random.Random(seed))
    collator, examples = sft.DataCollatorForLanguageModeling(0, pad_to_multiple_of=16), packs(sizes)
    batch = collator(examples)
    rows = draw_rows(rng, len(sizes))

    assert str(signature_of(batch)) == f"{len(sizes)} x 16 tokens x 16 labels"
    assert [e.tokens for e in examples_of(batch)] == [sum(row) - len(row) for row in sizes]
    assert_same_but_for_empty_sequences(take(batch, rows), collator([examples[row] for row in rows]))


def test_offsets_are_padded_as_the_collator_pads_them():
    collator, examples = sft.DataCollatorForLanguageModeling(0), packs([[2, 3], [5], [1, 4]])
    assert torch.equal(take(collator(examples), [2, 0])["cu_seq_lens_q"], collator(examples[::-2])["cu_seq_lens_q"])
