from dataclasses import dataclass

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank
from lhotse.augmentation import AudioTransform
from lhotse.dataset import AudioSamples, CutConcatenate, K2SpeechRecognitionDataset, OnTheFlyFeatures, SimpleCutSampler
from lhotse.dataset.speech_translation import K2Speech2TextTranslationDataset
from lhotse.dataset.surt import K2SurtDataset
from lhotse.supervision import AlignmentItem
from lhotse.testing.dummies import dummy_cut, dummy_supervision
from lhotse.utils import fastcopy

from memguard.batches.registry import examples_of, signature_of, split_batch, take
from memguard.batches.signature import Example, Signature
from tests.batches.helpers import assert_same, assert_takes, padded, round_trip, utterances
from tests.batches.lookalikes import nemo_prompted

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__:DeprecationWarning")

TEXTS = {1.0: "one two", 0.5: "three four five", 0.3: "six", 0.2: "seven"}


def make_cut(index, duration, text):
    cut = dummy_cut(index, duration=duration, recording_duration=duration, with_data=True).drop_features()
    supervision = dummy_supervision(index, duration=duration, text=text)
    supervision.alignment = {"word": [AlignmentItem(word, 0.01 * n, 0.01) for n, word in enumerate(text.split())]}
    cut.id, cut.supervisions, cut.custom = f"cut-{index}", [supervision], None
    return cut


@pytest.fixture(scope="module")
def cuts():
    return [make_cut(index, *item) for index, item in enumerate(TEXTS.items())]


def collate_features(cuts, **options):
    dataset = K2SpeechRecognitionDataset(
        return_cuts=True, input_strategy=OnTheFlyFeatures(Fbank(), use_batch_extract=False), **options
    )
    return dataset[CutSet(cuts)]


def collate_audio(cuts):
    return K2SpeechRecognitionDataset(input_strategy=AudioSamples())[CutSet(cuts).drop_alignments()]


def with_token_tensors(batch):
    batch["tokens"], batch["token_lens"] = padded([torch.tensor(ids) for ids in token_ids(batch)])
    return batch


def with_token_lists(batch):
    batch["supervisions"]["tokens"] = token_ids(batch)
    return batch


def token_ids(batch):
    return [[ord(word[0]) for word in text.split()] for text in batch["supervisions"]["text"]]


@pytest.mark.parametrize("collate", [collate_features, collate_audio])
@pytest.mark.parametrize("extend", [dict, with_token_tensors, with_token_lists])
@pytest.mark.parametrize("rows", [[1, 3], [2]])
def test_rows_are_what_the_dataset_gives_for_their_cuts(cuts, collate, extend, rows):
    assert_takes(lambda chosen: extend(collate(chosen)), cuts, rows)


def test_sizes(cuts):
    batch = collate_features(cuts)
    assert str(signature_of(batch)) == "4 x 100 frames x 15 tokens"
    assert str(signature_of(collate_audio(cuts))) == "4 x 16000 samples x 15 tokens"
    assert examples_of(batch)[:2] == [Example(100, 7, "cut-0"), Example(50, 15, "cut-1")]


@pytest.mark.parametrize("extend", [with_token_tensors, with_token_lists])
def test_token_ids_count_in_place_of_characters(cuts, extend):
    batch = extend(collate_features(cuts))
    assert signature_of(batch) == Signature(4, 100, 3)
    assert [example.tokens for example in examples_of(batch)] == [2, 3, 1, 1]


def test_inputs_are_trimmed_although_augmentation_filled_the_padding(cuts):
    batch = collate_features(cuts, input_transforms=[lambda x, **_: x + torch.rand_like(x)])
    assert [microbatch["inputs"].shape for microbatch in split_batch(batch, 2)] == [(2, 100, 80), (2, 30, 80)]


@pytest.mark.parametrize(
    ("extend", "tokens"), [(dict, [7, 23]), (with_token_tensors, [2, 5]), (with_token_lists, [2, 5])]
)
def test_concatenated_cuts_keep_their_supervisions(cuts, extend, tokens):
    batch = extend(collate_features(cuts, cut_transforms=[CutConcatenate(gap=0.0, duration_factor=1.0)]))
    order = np.argsort([e.segments for e in examples_of(batch)])
    assert [(examples_of(batch)[row].segments, examples_of(batch)[row].tokens) for row in order] == [
        (1, tokens[0]),
        (3, tokens[1]),
    ]
    assert signature_of(batch) == Signature(2, 100, tokens[1])
    for row in range(2):
        microbatch = take(batch, [row])
        assert_same(microbatch, extend(collate_features(microbatch["supervisions"]["cut"][:1])))


def test_a_row_without_supervisions(cuts):
    batch = collate_audio([cuts[0], cuts[1].drop_supervisions(), cuts[2]])
    microbatch = take(batch, [1])
    assert [example.segments for example in examples_of(batch)] == [1, 0, 1]
    assert_same(microbatch["inputs"], batch["inputs"][1:2])
    assert microbatch["supervisions"]["text"] == []
    assert take(batch, [1, 2])["supervisions"]["sequence_idx"].tolist() == [1]


def test_a_cut_set_in_a_batch_is_split_with_it(cuts):
    batch = nemo_prompted(utterances([(9, 2), (7, 3), (5, 1), (4, 1)]))
    batch.cuts = CutSet(cuts)
    assert take(batch, [1, 3]).cuts == CutSet([cuts[1], cuts[3]])
    assert [example.id for example in examples_of(batch)] == [cut.id for cut in cuts]
    assert round_trip(batch).cuts == batch.cuts


def test_a_sampled_batch_loads_back_equal(cuts):
    (sampled,) = SimpleCutSampler(CutSet([fastcopy(cut) for cut in cuts]), max_cuts=4)
    batch = collate_features(list(sampled))
    assert "dataloading_info" in batch["supervisions"]["cut"][0].custom
    assert_same(round_trip(batch), batch)


@dataclass
class Gain(AudioTransform):
    """It makes a helper for itself, as Lhotse's ``Narrowband`` does."""

    factor: float

    def __post_init__(self):
        self.helper = lambda samples: samples * self.factor

    def __call__(self, samples, sampling_rate):
        return self.helper(samples)

    def reverse_timestamps(self, offset, duration, sampling_rate):
        return offset, duration


@pytest.mark.parametrize(
    "change",
    [
        lambda cut: cut,
        lambda cut: cut.pad(duration=1.5),
        lambda cut: cut.mix(cut.with_id("other"), snr=10),
        lambda cut: cut.perturb_volume(0.5),
        lambda cut: cut.perturb_speed(1.1),
        lambda cut: cut.resample(8000),
        lambda cut: fastcopy(cut, recording=fastcopy(cut.recording, transforms=[Gain(0.5)])),
    ],
)
def test_stored_cuts_still_load_their_audio(cuts, change):
    cut = change(cuts[0])
    np.testing.assert_array_equal(round_trip(cut).load_audio(), cut.load_audio())
    assert round_trip(cut).to_dict() == cut.to_dict()


def test_custom_fields_of_a_stored_cut():
    cut = dummy_cut(0, with_data=True)
    cut.input_ids, cut.scores = torch.tensor([1, 2]), np.ones(2)
    loaded = round_trip(cut)
    assert_same(loaded, cut)
    np.testing.assert_array_equal(loaded.load_custom_features(), cut.load_custom_features())


def test_a_translation_counts_the_characters_of_its_target(cuts):
    translated = [
        fastcopy(cut, supervisions=[fastcopy(cut.supervisions[0], custom={"translated_text": "x" * count})])
        for cut, count in zip(cuts, (3, 40, 9, 1), strict=True)
    ]
    batch = K2Speech2TextTranslationDataset(input_strategy=AudioSamples())[CutSet(translated).drop_alignments()]
    assert signature_of(batch) == Signature(4, 16_000, 40)
    assert [example.tokens for example in examples_of(batch)] == [3, 40, 9, 1]
    assert signature_of(take(batch, [2, 3])) == Signature(2, 4800, 9)


def test_a_multi_talker_batch_counts_the_characters_of_all_channels(cuts):
    def collate(chosen):
        return K2SurtDataset(return_cuts=True, input_strategy=AudioSamples())[CutSet(chosen)]

    first = cuts[0].supervisions[0]
    overlapped = [fastcopy(cuts[0], supervisions=[first, fastcopy(first, id="b", text="y" * 20)]), *cuts[1:]]
    assert signature_of(collate(overlapped)) == Signature(4, 16_000, 27)
    assert [(e.frames, e.tokens) for e in examples_of(collate(overlapped))][:2] == [(16_000, 27), (8000, 15)]
    assert_same(take(collate(overlapped), [1, 3]), collate(overlapped[1::2]))


def test_a_separation_batch_has_the_time_axis_of_its_mixture():
    sources = torch.rand(3, 2, 150, 40)
    batch = {"sources": sources, "mixture": sources.sum(1), "real_mask": sources, "binary_mask": sources.argmax(1)}
    assert signature_of(batch) == Signature(3, 150, 0)
    assert_same(take(batch, [2, 0]), {key: value[[2, 0]] for key, value in batch.items()})
