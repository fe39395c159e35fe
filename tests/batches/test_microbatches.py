"""Every layout against one oracle: taking rows gives what collating those examples alone would."""

from collections import Counter, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from memguard.batches.registry import examples_of, reader_of, signature_of, split_batch, take
from memguard.batches.signature import Signature
from memguard.batches.tensors import tensors_in
from memguard.errors import UnknownLayoutError
from tests.batches import lookalikes
from tests.batches.helpers import (
    assert_same,
    assert_takes,
    lengths,
    pad,
    padded,
    round_trip,
    utterances,
    utterances_and_rows,
)

Pair = namedtuple("Pair", ["values", "sizes"])


def features(examples):
    return [e.features for e in examples]


def tokens(examples):
    return [e.tokens for e in examples]


def alternating(examples):
    return (*padded(features(examples)), *padded(tokens(examples)))


def lengths_last(examples):
    x, x_lens, y, y_lens = alternating(examples)
    return [x, y, x_lens, y_lens]


def named(examples):
    x, x_lens, y, y_lens = alternating(examples)
    return {"utt_id": [e.id for e in examples], "token_lens": y_lens, "tokens": y, "feats": x, "feature_lens": x_lens}


def oddly_named(examples):
    return dict(zip(["a", "b", "c", "d"], alternating(examples), strict=True))


def nested(examples):
    return {"audio": Pair(*padded(features(examples))), "text": {"ids": padded(tokens(examples), -1)}, "epoch": 3}


def as_numpy(examples):
    return tuple(tensor.numpy() for tensor in alternating(examples))


def channels_first(examples):
    x, *rest = alternating(examples)
    return (x.transpose(1, 2).contiguous(), *rest)


def left_padded(examples):
    return (*padded(features(examples), side="left"), *padded(tokens(examples), side="left"))


def masked(examples):
    x, y = pad(features(examples)), pad(tokens(examples))
    return {"x": x, "x_mask": x[..., 0] != 0, "y": y, "y_padding_mask": y == 0}


def shifted(examples):
    x, x_lens, y, y_lens = alternating(examples)
    mark = torch.tensor([5])
    y_in, y_out = (
        pad([torch.cat(parts(t)) for t in tokens(examples)]) for parts in (lambda t: [mark, t], lambda t: [t, mark])
    )
    return {"x": x, "x_lens": x_lens, "y": y, "y_in": y_in, "y_out": y_out, "y_lens": y_lens}


def flat_targets(examples):
    x, x_lens = padded(features(examples))
    y = tokens(examples)
    return {"inputs": x, "targets": torch.cat(y), "input_lengths": x_lens, "target_lengths": lengths(y)}


def packed(examples):
    return (pack_sequence(features(examples), enforce_sorted=False), *padded(tokens(examples)))


def listed(examples):
    x, x_lens = padded(features(examples))
    return {"x": x, "x_lens": x_lens, "y": [t.tolist() for t in tokens(examples)]}


def time_major(examples):
    x, x_lens, y, y_lens = alternating(examples)
    return x.transpose(0, 1).contiguous(), x_lens, y.T.contiguous(), y_lens


def time_major_ctc(examples):
    x, x_lens, _, y_lens = time_major(examples)
    return x, torch.cat(tokens(examples)), x_lens, y_lens


def lists_of_tensors(examples):
    return {"x": features(examples), "y": tokens(examples)}


UNAMBIGUOUS = [
    *(alternating, lengths_last, named, oddly_named, nested, as_numpy, channels_first, left_padded, masked),
    *(lists_of_tensors, packed, listed, lookalikes.nemo_tuple, lookalikes.nemo_prompted, lookalikes.PaddedBatch),
    *(lookalikes.fairseq_speech, lookalikes.fairseq_translation, lookalikes.fairseq_wav2vec),
]
EVERY = [*UNAMBIGUOUS, time_major, time_major_ctc, flat_targets, shifted]
SIZES = [(12, 4), (30, 2), (9, 7), (21, 5), (10, 1), (17, 2)]
EXTRA_TOKENS = {"fairseq": 1, "nemo_prompted": 3, "PaddedBatch": 1}


@pytest.mark.parametrize("collate", UNAMBIGUOUS)
@given(case=utterances_and_rows())
def test_rows_are_what_collating_them_alone_gives(collate, case):
    assert_takes(collate, *case)


@pytest.mark.parametrize("collate", [flat_targets, time_major_ctc, shifted])
def test_where_sizes_coincide_a_batch_may_be_refused_or_keep_padding_but_loses_nothing(collate):
    outcomes = Counter()

    @given(case=utterances_and_rows())
    def check(case):
        examples, rows = case
        try:
            microbatch = take(collate(examples), rows)
        except UnknownLayoutError:
            outcomes["refused"] += 1
            return
        outcomes["taken"] += len(rows) < len(examples)
        alone = collate([examples[row] for row in rows])
        assert_same(*([tensor[tensor != 0] for tensor in tensors_in(batch)] for batch in (microbatch, alone)))

    check()
    assert outcomes["taken"] > outcomes["refused"]


def test_untrimmed_rows_keep_the_longest_length_and_count_their_own_tokens():
    batch = {**named(utterances(SIZES)), "max_len": 30, "num_tokens": 21, "batch_size": 6}
    microbatch = reader_of(batch).take([2, 4], trims=False)
    assert_same(microbatch["feats"], batch["feats"][[2, 4]])
    assert [microbatch[key] for key in ("max_len", "num_tokens", "batch_size")] == [30, 8, 2]


@pytest.mark.parametrize("collate", EVERY)
@pytest.mark.parametrize("rows", [[0, 2, 4], [5, 1], [4], list(range(6))])
def test_rows_of_an_ordinary_batch(collate, rows):
    assert_takes(collate, utterances(SIZES), rows)


@pytest.mark.parametrize("collate", EVERY)
def test_sizes_of_an_ordinary_batch(collate):
    batch = collate(utterances(SIZES))
    extra = sum(count for name, count in EXTRA_TOKENS.items() if collate.__name__.startswith(name))
    has_bos = collate is shifted
    assert signature_of(batch) == Signature(6, 30, 7 + extra + has_bos)
    assert [(e.frames, e.tokens - extra) for e in examples_of(batch)] == SIZES


@pytest.mark.parametrize("collate", [collate for collate in EVERY if collate is not lookalikes.PaddedBatch])
def test_a_stored_batch_loads_back_equal(collate):
    batch = collate(utterances(SIZES))
    assert_same(round_trip(batch), batch)


@given(case=utterances_and_rows(), count=st.integers(1, 7))
def test_microbatches_hold_every_example_once(case, count):
    examples, _ = case
    pieces = split_batch(named(examples), count)
    groups = [[e for e in examples if e.id in microbatch["utt_id"]] for microbatch in pieces]

    assert sorted(name for microbatch in pieces for name in microbatch["utt_id"]) == [e.id for e in examples]
    assert_same(pieces, [named(group) for group in groups])
    assert len(pieces) == min(count, len(examples))
    assert max(map(len, groups)) - min(map(len, groups)) <= 1
    frames = [frames for group in groups for frames in sorted((len(e.features) for e in group), reverse=True)]
    assert frames == sorted(frames, reverse=True)


def test_a_sorted_packed_sequence_stays_sorted():
    examples = utterances([(9, 1), (7, 1), (4, 1), (2, 1)])
    assert_takes(lambda chosen: pack_sequence(features(chosen)), examples, [1, 3])


def test_ids_come_from_the_batch():
    examples = utterances(SIZES[:2])
    ids = [[e.id for e in examples_of(c(examples))] for c in (named, lookalikes.PaddedBatch, lookalikes.fairseq_speech)]
    assert ids == [["utt-0", "utt-1"], ["utt-0", "utt-1"], ["0", "1"]]


def test_units():
    assert signature_of(named(utterances(SIZES))).unit == "frames"
    assert signature_of(lookalikes.nemo_tuple(utterances([(16_000, 3), (8000, 2)]))).unit == "samples"
    assert signature_of(lookalikes.nemo_prompted(utterances(SIZES))).unit == "samples"
    assert signature_of(lookalikes.fairseq_translation(utterances(SIZES))).unit == "tokens"


@pytest.mark.parametrize("pads_left", [False, True])
def test_large_features_are_trimmed_by_the_padding_of_some_rows(pads_left):
    lengths = torch.arange(64) * 12 + 144
    places = torch.arange(900).flip(0) if pads_left else torch.arange(900)
    features = (torch.rand(64, 900, 80) + 1) * (places < lengths[:, None])[..., None]
    parts = split_batch({"features": features, "feature_lens": lengths}, 2)
    assert [part["features"].shape[1] for part in parts] == [900, 516]
    assert sum(part["features"].count_nonzero() for part in parts) == features.count_nonzero()
