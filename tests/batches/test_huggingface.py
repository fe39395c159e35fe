from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from tokenizers import Tokenizer, models, pre_tokenizers

from memguard.batches.registry import examples_of, signature_of, split_batch, take
from memguard.batches.signature import Signature
from memguard.errors import UnknownLayoutError
from tests.batches.helpers import assert_same, assert_takes, pad, round_trip, utterances, utterances_and_rows

TEXTS = ["a b c d e f", "b a", "c c a b", "d"]
SIZES = [(12, 4), (30, 2), (9, 7), (21, 5)]


@cache
def make_tokenizer(side="right"):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *"abcdef", "<pad>"])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", padding_side=side)


def assert_loads_back(batch):
    loaded = round_trip(batch)
    assert type(loaded) is type(batch)
    assert_same(dict(loaded), dict(batch))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_batch(side):
    tokenizer = make_tokenizer(side)

    def collate(texts):
        return tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=True)

    assert_takes(collate, TEXTS, [3, 1])
    assert str(signature_of(collate(TEXTS))) == "4 x 6 tokens"
    assert [token for token in take(collate(TEXTS), [1]).tokens(0) if token != "<pad>"] == ["b", "a"]
    assert_loads_back(collate(TEXTS))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_language_model(side):
    collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(side), mlm=False)

    @given(case=utterances_and_rows())
    def check(case):
        assert_takes(lambda chosen: collator([{"input_ids": e.tokens.tolist()} for e in chosen]), *case)

    check()


def test_a_causal_loss_counts_neither_the_prompt_nor_the_first_token():
    input_ids = pad([torch.tensor([3, 4, 5, 6]), torch.tensor([3, 4, 5])])
    labels = torch.tensor([[3, 4, 5, 6], [-100, -100, 5, -100]])
    for extra in ({}, {"attention_mask": (input_ids != 0).long()}):
        batch = {"input_ids": input_ids, "labels": labels, **extra}
        assert [(e.frames, e.tokens) for e in examples_of(batch)] == [(4, 3), (3, 1)]
        assert take(batch, [1])["labels"].tolist() == [[-100, -100, 5]]


class Seq2Seq:
    def prepare_decoder_input_ids_from_labels(self, labels):
        shifted = torch.cat([torch.full_like(labels[:, :1], 6), labels[:, :-1]], dim=1)
        return shifted.masked_fill(shifted == -100, 7)


def collate_seq2seq(examples):
    features = [{"input_ids": e.audio.long().tolist(), "labels": e.tokens.tolist()} for e in examples]
    return transformers.DataCollatorForSeq2Seq(make_tokenizer(), model=Seq2Seq())(features)


def test_seq2seq():
    batch = collate_seq2seq(utterances(SIZES))
    assert_takes(collate_seq2seq, utterances(SIZES), [0, 3])
    assert signature_of(batch) == Signature(4, 30, 7)
    assert [(e.frames, e.tokens) for e in examples_of(batch)] == SIZES


@given(case=utterances_and_rows())
def test_seq2seq_loses_no_token_when_sizes_coincide(case):
    examples, rows = case
    microbatch = take(collate_seq2seq(examples), rows)
    assert microbatch["labels"].shape == microbatch["decoder_input_ids"].shape
    for place, row in enumerate(rows):
        assert_same(
            microbatch["input_ids"][place][microbatch["attention_mask"][place] == 1], examples[row].audio.long()
        )
        assert_same(microbatch["labels"][place][microbatch["labels"][place] != -100], examples[row].tokens)


def collate_speech(extractor, examples, **options):
    batch = extractor([np.sin(e.audio.numpy()) for e in examples], sampling_rate=16_000, return_tensors="pt", **options)
    batch["labels"] = pad([e.tokens for e in examples], -100)
    return batch


def test_wav2vec2_with_a_mask():
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    batch = collate_speech(extractor, utterances(SIZES), padding=True)
    assert_takes(lambda chosen: collate_speech(extractor, chosen, padding=True), utterances(SIZES), [0, 3])
    assert str(signature_of(batch)) == "4 x 30 samples x 7 tokens"
    assert_loads_back(batch)


def test_wav2vec2_without_a_mask_keeps_the_padding_that_the_model_hears():
    batch = collate_speech(transformers.Wav2Vec2FeatureExtractor(), utterances(SIZES), padding=True)
    microbatch = take(batch, [0, 3])
    assert_same(
        dict(microbatch), {"input_values": batch["input_values"][[0, 3]], "labels": batch["labels"][[0, 3], :5]}
    )


@pytest.mark.parametrize("with_mask", [False, True])
def test_whisper_stays_thirty_seconds_long(with_mask):
    examples = utterances([(1600, 4), (3200, 2)])
    batch = collate_speech(transformers.WhisperFeatureExtractor(), examples, return_attention_mask=with_mask)
    microbatch = take(batch, [1])
    assert str(signature_of(batch)) == "2 x 3000 frames x 4 tokens"
    assert [e.frames for e in examples_of(batch)] == ([10, 20] if with_mask else [3000, 3000])
    assert_same(
        dict(microbatch), {key: value[1:, :2] if key == "labels" else value[1:] for key, value in batch.items()}
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
)
@given(case=utterances_and_rows())
def test_flattened(options, case):
    def collate(chosen):
        return transformers.DataCollatorWithFlattening(**options)([{"input_ids": e.tokens.tolist()} for e in chosen])

    examples, rows = case
    batch, sizes = collate(examples), [len(e.tokens) for e in examples]
    assert_takes(collate, examples, rows)
    assert signature_of(batch) == Signature(len(sizes), max(sizes), max(sizes))
    assert [(e.frames, e.tokens + 1) for e in examples_of(batch)] == [(size, size) for size in sizes]
    assert len(split_batch(batch, 9)) == len(sizes)


def collate_packs(packs):
    """Like TRL's packed batches: each row is a list of sequences, and the offsets run over all rows."""
    sizes = torch.tensor([len(sequence) for pack in packs for sequence in pack])
    ids = torch.tensor([[token for sequence in pack for token in sequence] for pack in packs])
    positions = torch.cat([torch.arange(size) for size in sizes]).view_as(ids)
    offsets = torch.tensor([0, *sizes.cumsum(0), *[ids.numel()] * (15 - len(sizes))], dtype=torch.int32)
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(positions == 0, -100),
        "position_ids": positions,
        "cu_seq_lens_q": offsets,
        "max_length_q": int(sizes.max()),
        "seq_idx": torch.arange(len(sizes)).repeat_interleave(sizes).view_as(ids),
    }


PACKS = [[[1, 2, 3], [4, 5]], [[6, 7, 8, 9, 10]], [[11], [12, 13], [14, 15]]]


@pytest.mark.parametrize("rows", [[2, 0], [0], [1, 2]])
def test_packed_rows_stay_whole(rows):
    assert_takes(collate_packs, PACKS, rows)
    assert signature_of(collate_packs(PACKS)) == Signature(3, 5, 5)
    assert [e.tokens for e in examples_of(collate_packs(PACKS))] == [3, 4, 2]


def test_empty_sequences_that_pad_the_offsets_are_no_examples():
    assert signature_of(collate_packs(PACKS[:1])) == Signature(2, 3, 3)
    assert_takes(lambda sequences: collate_packs([sequences]), PACKS[2], [2, 0])


@pytest.mark.parametrize(
    ("offsets", "words"), [([0, 7, 15], "from one row into the next"), ([0, 5, 10], "rise"), ([0, 10, 5, 15], "rise")]
)
def test_offsets_that_do_not_fit_the_rows(offsets, words):
    with pytest.raises(UnknownLayoutError, match=words):
        examples_of({**collate_packs(PACKS), "cu_seq_lens_q": torch.tensor(offsets)})
