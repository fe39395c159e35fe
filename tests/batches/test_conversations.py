"""Batches with the keys of NeMo's SALM, padded and packed, and batches of several loaders."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from memguard import Signature, UnknownLayoutError, signature_of, split_batch
from memguard.batches.registry import examples_of, reader_of
from memguard.splitting.microbatches import Rows
from memguard.splitting.planner import Cutter
from tests.batches.helpers import assert_same, assert_takes, lengths, pad, padded, utterances

PLACEHOLDER = 9999


@dataclass
class Conversation:
    id: str
    audios: list
    input_ids: torch.Tensor

    @property
    def total_length(self):
        return len(self.input_ids) + sum(len(audio) - 1 for audio in self.audios)

    def list_cuts(self):
        return self.audios


def conversations(sizes):
    """One for each (lengths of its audios, tokens of its answer)."""
    made = []
    for row, (samples, answer) in enumerate(sizes):
        audios = [torch.arange(length) + 1000.0 * row + 100 * place + 1 for place, length in enumerate(samples)]
        ids = [1, *[PLACEHOLDER] * len(audios), *range(100 * row + 10, 100 * row + 10 + answer)]
        made.append(Conversation(f"c{row}", audios, torch.tensor(ids)))
    return made


def offsets(rows):
    return torch.tensor([0, *accumulate(map(len, rows))])


def collate(chosen, *, packs_audio=False, packs_text=False):
    audios, ids = [audio for each in chosen for audio in each.audios], [each.input_ids for each in chosen]
    batch = {"audio_lens": lengths(audios).long(), "conversations": list(chosen)}
    if packs_audio:
        batch |= {"packed_audio_samples": torch.cat([torch.zeros(0), *audios]), "audio_cu_seqlens": offsets(audios)}
    else:
        batch["audios"] = pad(audios) if audios else torch.zeros(0)
    batch["input_ids"] = torch.cat(ids) if packs_text else pad(ids, side="left")
    batch["loss_mask"] = (batch["input_ids"] > 1) & (batch["input_ids"] != PLACEHOLDER)
    return batch | ({"text_cu_seqlens": offsets(ids)} if packs_text else {})


@st.composite
def sizes_and_rows(draw):
    length = st.integers(1, 5)
    sizes = draw(st.lists(st.tuples(st.lists(length, max_size=3), length), min_size=1, max_size=5))
    return sizes, draw(st.lists(st.integers(0, len(sizes) - 1), min_size=1, unique=True))


@pytest.mark.parametrize(("packs_audio", "packs_text"), [(False, False), (True, False), (True, True)])
@given(sizes_and_rows())
def test_each_conversation_keeps_its_audios(packs_audio, packs_text, case):
    def collated(chosen):
        return collate(chosen, packs_audio=packs_audio, packs_text=packs_text)

    sizes, rows = case
    made = conversations(sizes)
    assert_takes(collated, made, rows)
    examples, signature = examples_of(collated(made)), signature_of(collated(made))
    assert [(e.frames, e.tokens, e.id) for e in examples] == [(sum(s), n, f"c{i}") for i, (s, n) in enumerate(sizes)]
    assert signature == Signature(len(made), max(e.frames for e in examples), max(len(c.input_ids) for c in made))
    assert Signature.holding([examples[row] for row in rows]).terms == pytest.approx(
        signature_of(collated([made[row] for row in rows])).terms
    )


def test_memory_follows_the_padded_audios_and_the_language_models_sequences():
    made = conversations([([], 3), ([40, 10], 2), ([20], 1), ([], 9)])
    assert signature_of(collate(made)).terms[:3] == (4, 3 * 40, 4 * 53)
    assert signature_of(collate(made, packs_audio=True, packs_text=True)).terms[:3] == (4, 70, 4 + 53 + 22 + 10)


def test_other_fields_go_with_the_audios_or_with_the_conversations():
    def collated(chosen):
        batch = collate(chosen)
        audios = [audio for each in chosen for audio in each.audios]
        return batch | {"spk_ids": [int(audio[0]) for audio in audios], "task": [each.id for each in chosen]}

    assert_takes(collated, conversations([([], 3), ([4, 2], 2), ([5, 3], 1)]), [2, 0])
    with pytest.raises(UnknownLayoutError, match="'task' could have an item for each audio, or for each conversation"):
        split_batch(collated(conversations([([], 3), ([4, 2], 2)])), 2)


@pytest.mark.parametrize("audios", [[[], [4], [3]], [[], [4, 2], [3]]], ids=["fewer", "as_many"])
@pytest.mark.parametrize("packed", [False, True])
def test_without_the_conversations_no_pairing_is_guessed(audios, packed):
    batch = collate(conversations([(each, 2) for each in audios]), packs_audio=packed, packs_text=packed)
    del batch["conversations"]
    for read in (signature_of, examples_of):
        with pytest.raises(UnknownLayoutError, match="no 'conversations' that say whose each is"):
            read(batch)


def test_one_audio_each_needs_no_conversations():
    def collated(chosen):
        return {k: v for k, v in collate(chosen, packs_audio=True, packs_text=True).items() if k != "conversations"}

    assert_takes(collated, conversations([([4], 2), ([2], 5), ([7], 1)]), [2, 0])


def test_micro_batches_and_samples_have_audio_wherever_they_can():
    batch = collate(conversations([([], 3), ([], 2), ([9], 2), ([], 4), ([8], 3), ([], 1), ([7], 1)]))
    assert [len(part["audios"]) for part in split_batch(batch, 3)] == [1, 1, 1]
    rows = Rows(batch, signature_of(batch), examples_of(batch), reader_of(batch))
    parts = rows.cut(Cutter(lambda sizes, *_: 1 + sizes, lambda sizes, *_: sizes / 2), trims=True)
    assert sorted(row for part in parts for row in part.rows) == list(range(7))
    assert len(parts) == 3
    groups = [rows.sample(), *rows.cover(lambda: lambda sizes, *_: sizes / 2, trims=True)]
    halves = [half for group in groups for half in rows.halves(group, trims=True)]
    assert len(halves) == 2 * len(groups)
    assert all(len(part.build()["audios"]) for part in (*parts, *halves))


@pytest.mark.parametrize(
    "batch",
    [
        {"audio": torch.ones(5, 2000), "audio_lens": torch.full((5,), 2000), "input_ids": torch.ones(4, 9).long()},
        (torch.ones(5, 2000), torch.full((5,), 2000), torch.ones(4, 9).long(), torch.full((4,), 9)),
    ],
)
def test_data_with_other_row_counts_gets_no_signature(batch):
    with pytest.raises(UnknownLayoutError, match="nothing shows which parts"):
        signature_of(batch)


def test_batches_of_several_loaders_are_taken_row_by_row():
    long, short = conversations([([4], 2), ([2, 3], 5), ([7], 1)]), conversations([([5], 3)])
    batch = {"long": collate(long), "ended": None, "short": collate(short)}
    assert signature_of(batch) == Signature(3, 7, 8)
    assert signature_of(batch).terms == pytest.approx(Signature.holding(examples_of(batch)).terms)
    assert [example.segments for example in examples_of(batch)] == [2, 1, 1]
    assert_same(reader_of(batch).take([0, 2]), {"long": collate(long[::2]), "ended": None, "short": collate(short)})
    assert_same(reader_of(batch).take([1]), {"long": collate(long[1:2]), "ended": None, "short": None})


def test_other_batches_count_as_combined_only_on_the_loops_word():
    rows = [u.features for u in utterances([(7, 1), (4, 1), (6, 1), (5, 1), (9, 1)])]
    batch = [padded(rows[:3]), padded(rows[3:])]
    with pytest.raises(UnknownLayoutError):
        signature_of(batch)
    assert_same(reader_of(batch, is_combined=True).take([1, 2]), [padded(rows[1:3]), padded(rows[4:])])
