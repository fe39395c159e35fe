"""The Hugging Face and icefall examples, under limits that their batches do not fit."""

from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import soundfile
import torch
from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, SupervisionSegment
from transformers import AutoConfig, AutoModelForCausalLM

from examples.huggingface import causal_lm, wav2vec2
from examples.icefall import train as icefall
from memguard import MemGuard, load_dump
from tests.toy import dumps, events

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def spoken(folder, durations):
    rng, cuts = np.random.default_rng(0), []
    for index, seconds in enumerate(durations):
        soundfile.write(path := folder / f"{index}.wav", rng.uniform(-0.3, 0.3, round(seconds * 16_000)), 16_000)
        cuts.append(cut := Recording.from_file(path).to_cut())
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=WORDS[index % 9])]
    return cuts


def from_hub(load, *args, **options):
    try:
        return load(*args, **options)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


class Gradient(pl.Callback):
    """Of the first step, without dropout."""

    values = None

    def on_train_start(self, trainer, module):
        module.eval()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.values is None:
            self.values = [parameter.grad.numpy().copy() for parameter in module.parameters()]


def train(folder, model, loader, *callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), max_epochs=1, **quiet, **options
    ).fit(model, loader)


def assert_trains_as_if_whole(folder, make_model, make_loader, limit):
    """Returns the guard, after an epoch."""
    guard, whole, rescued = MemGuard(memory_limit=limit), Gradient(), Gradient()
    for callbacks, steps in (([whole], 1), ([rescued, guard], -1)):
        torch.manual_seed(0)
        train(folder, make_model(), make_loader(), *callbacks, max_steps=steps)
    assert events(folder, "oom")[0]["step"] == 0
    expected, found = (np.concatenate([value.ravel() for value in kept.values]) for kept in (whole, rescued))
    assert np.array_equal(found, expected)
    return guard


class Unsteered:
    """Hides a DataLoader's sampler from the guard, which then has to train the batches as they are."""

    def __init__(self, loader):
        self.sampler = SimpleNamespace(set_epoch=lambda epoch: loader.sampler.set_epoch(epoch))
        self._iterate = lambda: iter(loader)

    def __iter__(self):
        return self._iterate()


def test_icefall(tmp_path):
    cuts = CutSet.from_cuts(spoken(tmp_path, [1.0, 0.99, 0.98] * 8))
    cuts = cuts.compute_and_store_features(Fbank(), tmp_path / "features", storage_type=NumpyFilesWriter)

    def train(name, epochs, **options):
        torch.manual_seed(0)
        model = icefall.CtcModel(dim=16, layers=1, dropout=0)
        data, valid = (icefall.make_loader(cuts, max_duration=16, num_workers=0) for _ in range(2))
        guard = icefall.train(
            model, data if name == "steered" else Unsteered(data), valid, tmp_path / name, epochs, **options
        )
        return guard, torch.nn.utils.parameters_to_vector(model.parameters())

    (_, first), (_, expected) = train("idle", 0), train("idle", 2)
    assert train("guarded", 1, memory_limit="2MiB")[0].stats.ooms > 0
    assert torch.equal(train("guarded", 2, memory_limit="2MiB")[1], expected)
    assert not torch.equal(expected, first)
    supervisions = load_dump(dumps(tmp_path / "guarded")[0]).batch["supervisions"]
    assert [cut.supervisions[0].text for cut in supervisions["cut"]] == supervisions["text"]
    assert [train("steered", epochs, memory_limit="2MiB")[0].stats.examples for epochs in (1, 2)] == [24, 24]


@pytest.mark.slow
def test_causal_lm(tmp_path):
    config = from_hub(AutoConfig.from_pretrained, causal_lm.NAME, n_layer=1, n_embd=8, n_head=2)
    texts = [" ".join((WORDS * 3)[: 4 + index % 20]) for index in range(40)]
    from_hub(causal_lm.make_loader, texts)
    guard = assert_trains_as_if_whole(
        tmp_path,
        lambda: causal_lm.LanguageModel(AutoModelForCausalLM.from_config(config)),
        lambda: causal_lm.make_loader(texts, max_frames=200),
        "48MiB",
    )
    assert guard.stats.examples == 40
    assert guard.stats.offloads > guard.stats.splits == 0


@pytest.mark.slow
def test_wav2vec2(tmp_path):
    model, guard = from_hub(wav2vec2.Recognizer), MemGuard(memory_limit="400MiB")
    # Only the head is trained, to keep the test short.
    model.model.wav2vec2.requires_grad_(False)
    before = model.model.lm_head.weight.clone()
    train(tmp_path, model, from_hub(wav2vec2.make_loader, spoken(tmp_path, [0.4] * 16), max_frames=102_400), guard)
    assert (guard.stats.examples, guard.stats.skipped_examples) == (16, 0)
    assert guard.stats.ooms > 0
    assert model.model.lm_head.weight.isfinite().all()
    assert not torch.equal(model.model.lm_head.weight, before)
