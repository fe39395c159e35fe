"""Batches shaped like those of NeMo, fairseq and SpeechBrain, which are too heavy to install for a test."""

from collections import namedtuple
from dataclasses import dataclass

import torch

from tests.batches.helpers import lengths, pad, padded

PaddedData = namedtuple("PaddedData", ["data", "lengths"])


def nemo_tuple(examples):
    sample_ids = torch.tensor([int(e.id[4:]) for e in examples], dtype=torch.int32)
    return (*padded([e.audio for e in examples]), *padded([e.tokens for e in examples]), sample_ids)


@dataclass
class PromptedBatch:
    audio: torch.Tensor
    audio_lens: torch.Tensor
    transcript: torch.Tensor
    transcript_lens: torch.Tensor
    prompt: torch.Tensor
    prompt_lens: torch.Tensor
    prompted_transcript: torch.Tensor
    prompted_transcript_lens: torch.Tensor
    cuts: object = None


def nemo_prompted(examples):
    prompt = torch.tensor([7, 8, 9])
    return PromptedBatch(
        *padded([e.audio for e in examples]),
        *padded([e.tokens for e in examples], 2),
        *padded([prompt for _ in examples], 2),
        *padded([torch.cat([prompt, e.tokens]) for e in examples], 2),
    )


def _fairseq(examples, net_input):
    eos = torch.tensor([2])
    targets = [torch.cat([e.tokens, eos]) for e in examples]
    return {
        "id": torch.tensor([int(e.id[4:]) for e in examples]),
        "net_input": {**net_input, "prev_output_tokens": pad([target.roll(1) for target in targets], 1)},
        "target": pad(targets, 1),
        "ntokens": sum(map(len, targets)),
        "nsentences": len(examples),
    }


def fairseq_speech(examples):
    features, frames = padded([e.features for e in examples])
    sample = _fairseq(examples, {"src_tokens": features, "src_lengths": frames})
    return {**sample, "speaker": None, "target_lengths": lengths([e.tokens for e in examples]) + 1}


def fairseq_translation(examples):
    source, sizes = padded([e.audio.long() for e in examples], 1, "left")
    return _fairseq(examples, {"src_tokens": source, "src_lengths": sizes})


def fairseq_wav2vec(examples):
    source = pad([e.audio for e in examples])
    return _fairseq(examples, {"source": source, "padding_mask": source == 0})


class PaddedBatch:
    def __init__(self, examples):
        self.__length = len(examples)
        self.__keys = ["id", "sig", "tokens", "tokens_bos"]
        self.__padded_keys = self.__keys[1:]
        self.id = [e.id for e in examples]
        self.sig = self._pad([e.audio for e in examples])
        self.tokens = self._pad([e.tokens for e in examples])
        self.tokens_bos = self._pad([torch.cat([torch.tensor([0]), e.tokens]) for e in examples])

    @staticmethod
    def _pad(rows):
        data = pad(rows)
        return PaddedData(data, torch.tensor([len(row) / data.shape[1] for row in rows]))

    def __len__(self):
        return self.__length

    def __getitem__(self, key):
        return getattr(self, key)
