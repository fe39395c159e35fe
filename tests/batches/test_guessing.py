"""Coincidences and doubts: the right answer, an untrimmed one or a refusal, and never data lost in silence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from memguard.batches.registry import examples_of, signature_of, split_batch, take
from memguard.batches.signature import Signature
from memguard.errors import UnknownLayoutError
from tests.batches.helpers import assert_same, assert_takes, pad, padded, utterances


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def ids(*shape):
    return torch.randint(2, 500, shape, generator=torch.Generator().manual_seed(0))


def shapes(batch):
    return [tuple(tensor.shape) for tensor in (batch.values() if isinstance(batch, dict) else batch)]


@pytest.mark.parametrize("x", [noise(4, 9), noise(4, 9, 3), noise(4, 3, 9), torch.zeros(4, 9), torch.ones(4, 9, 9)])
def test_class_labels_are_not_lengths(x):
    labels = torch.tensor([9, 2, 3, 5])
    assert_same(take((x, labels), [1, 2]), (x[1:3], labels[1:3]))


def test_class_labels_do_not_measure_their_own_one_hot_form():
    labels = torch.tensor([4, 1, 2, 3])
    assert shapes(take((noise(4, 7), labels, torch.eye(5)[labels]), [1, 2])) == [(2, 7), (2,), (2, 5)]


def test_a_bare_tensor():
    x = noise(5, 20, 80)
    assert signature_of(x) == Signature(5, 20)
    assert_same(split_batch(x, 2), [x[:2], x[2:]])


def test_lengths_beside_class_labels():
    x, frames = padded([e.features for e in utterances([(9, 1), (4, 1), (6, 1)])])
    labels = torch.tensor([9, 1, 2])
    assert_same(take((x, labels, frames), [1, 2]), (x[1:, :6], labels[1:], frames[1:]))


@pytest.mark.parametrize("width", [7, 12])
def test_two_vectors_that_match_two_tensors_are_lengths_even_with_noise_in_the_padding(width):
    batch = (noise(3, 12, 5), torch.tensor([12, 8, 6]), ids(3, width), torch.tensor([width, 2, 3]))
    assert shapes(take(batch, [1, 2])) == [(2, 8, 5), (2,), (2, 3), (2,)]


def test_lengths_that_could_belong_to_either_tensor_trim_neither():
    batch = (noise(3, 12, 5), ids(3, 12), torch.tensor([12, 8, 6]), torch.tensor([12, 2, 3]))
    assert shapes(take(batch, [1, 2])) == [(2, 12, 5), (2, 12), (2,), (2,)]


@pytest.mark.parametrize("name", ["lengths", "ilens", "num_frames", "input_lengths"])
def test_a_name_makes_a_vector_lengths_even_with_noise_in_the_padding(name):
    assert shapes(take({"xs": noise(3, 12, 5), name: torch.tensor([12, 8, 6])}, [2])) == [(1, 6, 5), (1,)]


def test_lengths_named_after_a_list_do_not_trim_a_tensor():
    batch = {"x": noise(2, 5, 3), "text": ["hello", "hi"], "text_lens": torch.tensor([5, 2])}
    assert take(batch, [1])["x"].shape == (1, 5, 3)


def test_lengths_may_be_a_list():
    microbatch = take({"xs": noise(3, 12, 5), "lengths": [12, 8, 6]}, [2, 1])
    assert (microbatch["xs"].shape, microbatch["lengths"]) == ((2, 8, 5), [6, 8])


def test_relative_lengths_outside_speechbrain_keep_their_tensor_whole():
    wav = pad([e.audio for e in utterances([(8, 1), (4, 1)])])
    batch = {"wav": wav, "wav_lens": torch.tensor([1.0, 0.5]), "wav_mask": wav != 0}
    assert shapes(take(batch, [1])) == [(1, 8), (1,), (1, 8)]


def test_an_object_without_tensors_is_split_if_it_has_rows():
    batch = {"x": noise(3, 4), "meta": SimpleNamespace(ids=["a", "b", "c"]), "config": SimpleNamespace(beam=4)}
    microbatch = take(batch, [2, 0])
    assert microbatch["meta"].ids == ["c", "a"]
    assert microbatch["config"] is batch["config"]


def test_lengths_in_another_unit_trim_nothing():
    batch = {"feats": noise(2, 40, 3), "feat_lens": torch.tensor([10, 4])}
    assert take(batch, [1])["feats"].shape == (1, 40, 3)


def test_eighty_rows_of_eighty_frames_of_eighty_features():
    examples = utterances([(80 - row % 7, 1 + row % 5) for row in range(80)], feature_size=80)

    def collate(chosen):
        return (*padded([e.features for e in chosen]), *padded([e.tokens for e in chosen]))

    assert signature_of(collate(examples)) == Signature(80, 80, 5)
    assert_takes(collate, examples, [3, 5, 11])


def test_a_label_that_equals_the_feature_size_does_not_change_the_signature():
    assert signature_of((noise(2, 300, 80), torch.tensor([80, 3]))) == Signature(2, 300)


def test_time_major_with_as_many_frames_as_rows():
    def collate(chosen):
        (x, frames), (y, tokens) = padded([e.features for e in chosen]), padded([e.tokens for e in chosen])
        return x.transpose(0, 1), frames, y.T, tokens

    assert_takes(collate, utterances([(5, 5), (5, 3), (2, 1), (5, 2), (5, 1)]), [2, 4])


def test_tensors_that_share_one_length_vector():
    def collate(chosen):
        clean, sizes = padded([e.audio for e in chosen])
        return {"noisy": clean * 2, "clean": clean, "speaking": (clean % 2).long(), "lengths": sizes}

    assert_takes(collate, utterances([(20, 1), (9, 1), (12, 1)]), [1, 2])


def test_a_tensor_of_the_same_length_that_may_hold_data_keeps_both_whole():
    x, frames = padded([e.features for e in utterances([(9, 1), (4, 1)])])
    batch = {"x": x, "x_lens": frames, "y": ids(2, 9)}
    assert shapes(take(batch, [1])) == [(1, 9, 3), (1,), (1, 9)]


def test_both_axes_of_an_attention_mask_and_an_alignment_are_trimmed():
    def collate(chosen):
        (x, x_lens), (y, y_lens) = padded([e.features for e in chosen]), padded([e.tokens for e in chosen])
        real = x[..., 0] != 0
        square, alignment = real[:, None] & real[:, :, None], x[..., :1] * y[:, None]
        return {"x": x, "x_lens": x_lens, "y": y, "y_lens": y_lens, "mask": square, "alignment": alignment}

    assert_takes(collate, utterances([(20, 7), (9, 4), (12, 2)]), [1, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_to_a_multiple_is_trimmed(dtype):
    x, frames = padded([e.features for e in utterances([(9, 1), (4, 1)])])
    assert take((torch.nn.functional.pad(x.to(dtype), (0, 0, 0, 7)), frames), [1])[0].shape == (1, 4, 3)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_bos_or_eos_in_every_row_is_not_padding(side):
    rows = [torch.tensor(row) for row in ([1, 7, 8, 0], [1, 9, 0], [1, 6, 0])]
    assert_takes(lambda chosen: padded(chosen, 3, side), rows, [1, 2])


def test_the_frames_of_one_tensor_do_not_measure_tokens_that_end_in_the_padding_id():
    def collate(chosen):
        marked = [torch.cat([torch.tensor([1]), e.tokens, torch.tensor([0])]) for e in chosen]
        return (*padded([e.features for e in chosen]), *padded(marked))

    assert_takes(collate, utterances([(4, 4), (4, 4), (2, 1), (5, 3)]), [2, 0, 1])


def test_an_eos_that_equals_the_padding_is_kept():
    y = torch.tensor([[5, 6, 7, 0], [8, 0, 0, 0]])
    assert take({"x": noise(2, 9), "y": y, "y_lens": torch.tensor([3, 1])}, [1])["y"].tolist() == [[8, 0]]


def test_a_loss_mask_counts_tokens_and_does_not_trim_the_prompt():
    input_ids = ids(2, 6)
    batch = {"input_ids": input_ids, "loss_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]]).bool()}
    assert [e.tokens for e in examples_of(batch)] == [4, 2]
    assert_same(take(batch, [1])["input_ids"], input_ids[1:])


def test_targets_without_lengths_are_counted_but_only_ignored_labels_are_trimmed():
    rows = [torch.tensor([4, 5, 6]), torch.tensor([7])]
    for value, width in ((0, 3), (-1, 3), (-100, 1)):
        batch = (noise(2, 9, 4), pad(rows, value))
        assert [e.tokens for e in examples_of(batch)] == [3, 1]
        assert take(batch, [1])[1].shape == (1, width)


def test_default_collation_of_strings_and_lists():
    examples = [{"x": noise(4) + row, "text": "a" * row, "tags": [f"p{row}", f"q{row}"]} for row in range(3)]
    assert_takes(default_collate, examples, [2, 0])
    assert signature_of(default_collate(examples)) == Signature(3, 4, 2)


def test_numbers_about_the_whole_batch_are_recomputed():
    def collate(chosen):
        (x, x_lens), (y, y_lens) = padded([e.features for e in chosen]), padded([e.tokens for e in chosen])
        counts = {"batch_size": len(chosen), "num_tokens": y_lens.sum(), "max_len": x.shape[1], "sample_rate": 16000}
        return {"x": x, "x_lens": x_lens, "y": y, "y_lens": y_lens, "scale": torch.ones(1, 4), **counts}

    assert_takes(collate, utterances([(20, 7), (9, 4), (12, 2)]), [1, 2])


@pytest.mark.parametrize("convert", [np.int32, np.array, torch.tensor])
def test_a_recomputed_number_keeps_its_form(convert):
    microbatches = split_batch({"x": noise(4, 9), "batch_size": convert(4)}, 2)
    assert_same([microbatch["batch_size"] for microbatch in microbatches], [convert(2), convert(2)])


def test_microbatches_of_a_tensor_that_requires_grad_are_leaves_that_do_too():
    batch = {"x": noise(2, 5).requires_grad_(), "x_lens": torch.tensor([5, 2])}
    with torch.no_grad():
        microbatch = take(batch, [1])["x"]
    assert microbatch.requires_grad
    assert microbatch.is_leaf


@pytest.mark.parametrize(
    "batch",
    [
        (torch.empty(4, 300, 80), torch.empty(4).long(), torch.empty(4, 20).long(), torch.empty(4).long()),
        (torch.empty(4, 80, 300), torch.empty(4).long(), torch.empty(4, 20).long(), torch.empty(4).long()),
        (torch.empty(4, 300), torch.empty(4).long(), torch.empty(4, 20).long(), torch.empty(4).long()),
    ],
)
def test_the_signature_of_a_batch_on_a_device_needs_no_values(batch):
    assert signature_of([tensor.to("meta") for tensor in batch]) == Signature(4, 300, 20)


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ("some text", "no tensor"),
        ({}, "no tensor"),
        (torch.zeros(0, 3), "empty"),
        ([noise(5, 3), noise(7, 3)], "differ on their first axis"),
        ((noise(9, 4, 3), torch.tensor([0, 1, 1, 0])), r"batch\[0\]"),
        ({"x": noise(3, 9), "x_lens": torch.tensor([9, 5, 4]), "edges": ids(2, 7)}, "edges"),
        ({"x": noise(2, 9), "views": [noise(2, 4), noise(2, 4)]}, "views"),
        ({"x": noise(2, 9), "ntokens": 1234}, "not the sum"),
        ((noise(2, 9), torch.tensor([3, 2]), ids(5), torch.tensor([1, 4])), "more than one length vector"),
        ((noise(3, 3, 2), ids(7), torch.tensor([3, 3, 3]), torch.tensor([2, 2, 3])), "first two axes"),
        ({"x": noise(3, 9), "places": range(3)}, "cannot take rows"),
        ({"x": torch.eye(3).to_sparse()}, "sparse"),
    ],
)
def test_what_cannot_be_told_is_refused(batch, reason):
    with pytest.raises(UnknownLayoutError, match=reason):
        split_batch(batch, 2)


def test_a_batch_that_cannot_be_split_may_still_be_measured():
    batch = {"x": noise(3, 9), "x_lens": torch.tensor([9, 5, 4]), "edges": ids(2, 7)}
    assert signature_of(batch) == Signature(3, 9)
    with pytest.raises(UnknownLayoutError):
        examples_of(batch)


def test_an_axis_that_a_shared_tensor_lies_along_stays_whole():
    mask = (torch.arange(9) < torch.tensor([9, 7, 4, 3])[:, None]).long()
    batch = {"input_ids": 5 * mask, "attention_mask": mask, "position_ids": torch.arange(9)[None]}
    assert [{tensor.shape[1] for tensor in microbatch.values()} for microbatch in split_batch(batch, 2)] == [{9}, {9}]


def test_subsampled_lengths_that_equal_the_number_of_features_do_not_cut_them():
    frames, tokens = torch.tensor([160, 150, 120, 100]), torch.tensor([9, 7, 5, 4])
    features = torch.randn(4, 160, 80) * (torch.arange(160) < frames[:, None])[..., None]
    targets = 3 * (torch.arange(9) < tokens[:, None])
    assert [microbatch[0].shape[2] for microbatch in split_batch((features, targets, frames // 2, tokens), 2)] == [
        80,
        80,
    ]


@pytest.mark.parametrize("pad", [0, 1, -1, 50256])
def test_tokens_without_lengths_are_counted_whatever_pads_them(pad):
    labels = torch.tensor([[7, 8, 9, 8, 2], [7, 9, 2, pad, pad], [8, 8, 7, 2, pad]])
    assert [example.tokens for example in examples_of((torch.randn(3, 20, 8), labels))] == [5, 3, 4]


@pytest.mark.parametrize("lengths", [[30, 30, 30, 30], [30, 20, 25, 12]])
def test_a_batch_that_was_read_can_still_be_resized(lengths):
    features, lengths = noise(4, 30, 8), torch.tensor(lengths)
    features[torch.arange(30) >= lengths[:, None]] = 0
    assert [each.frames for each in examples_of({"features": features, "feature_lens": lengths})] == lengths.tolist()
    assert features.resize_(4, 60, 8).shape == (4, 60, 8)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(
            lambda x: x.to(torch.float8_e4m3fn),
            marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 cannot index float8 on the CPU"),
        ),
        lambda x: (1j * x).conj(),
        lambda x: (1j * x).conj().imag,
    ],
)
def test_values_that_numpy_cannot_view_are_split_all_the_same(convert):
    features, lengths = noise(4, 30, 8), torch.tensor([30, 20, 25, 12])
    features[torch.arange(30) >= lengths[:, None]] = 0
    parts = split_batch({"features": convert(features), "feature_lens": lengths}, 2)
    assert [part["features"].shape for part in parts] == [(2, 30, 8), (2, 20, 8)]
