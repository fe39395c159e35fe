"""The real NeMo. ``tests/nemo/run.sh`` installs it and runs these."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment

from memguard import MemGuard, load_dump
from tests.toy import ROOMY, dumps, events, pl, trainer

models = pytest.importorskip("nemo.collections.asr.models", reason="needs NeMo: run tests/nemo/run.sh")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

EXAMPLE = Path(__file__).parents[2] / "examples" / "nemo"
COUNT = 48
LIMIT = "9MiB"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Overrides that make the example small, and give it noise to train on."""
    folder, rng, cuts = tmp_path_factory.mktemp("data"), np.random.default_rng(0), []
    with open(folder / "noise.json", "w") as manifest:
        for index in range(COUNT):
            seconds, path = int(rng.integers(4, 10)) / 10, str(folder / f"{index}.wav")
            soundfile.write(path, rng.uniform(-0.3, 0.3, round(seconds * 16_000)), 16_000)
            text = "".join(rng.choice(list("abcde"), rng.integers(2, 6)))
            print(json.dumps({"audio_filepath": path, "duration": seconds, "text": text}), file=manifest)
            cuts.append(cut := Recording.from_file(path).to_cut())
            tokens = {"tokens": [1] * len(text)}
            cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, seconds, text=text, custom=tokens)]
    CutSet.from_cuts(cuts).to_file(folder / "noise.json.cuts.jsonl")
    return [
        *(f"model.{name}_ds.manifest_filepath={folder / 'noise.json'}" for name in ("train", "validation")),
        *(f"model.model_defaults.{name}_hidden=16" for name in ("enc", "pred", "joint")),
        "model.encoder.n_layers=1",
        "model.validation_ds.batch_size=2",
        "model.train_ds.num_buckets=2",
        "model.train_ds.num_workers=0",
        "model.train_ds.batch_duration=16",
    ]


def build(overrides, fitter, make=models.EncDecRNNTModel):
    config = OmegaConf.load(EXAMPLE / "conformer_transducer.yaml")
    config.merge_with_dotlist(overrides)
    OmegaConf.resolve(config)
    torch.manual_seed(0)
    return make(config.model, fitter)


def run_example(folder, *overrides):
    command = [sys.executable, EXAMPLE / "train.py", "+trainer.accelerator=cpu", "+trainer.limit_val_batches=1"]
    command += [f"memguard.memory_limit={LIMIT}", "trainer.val_check_interval=2"]
    done = subprocess.run([*command, *overrides], cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_trains_through_ooms_and_resumes_at_another_fraction(tmp_path, small):
    run_example(tmp_path, *small, "trainer.max_steps=2")
    [log] = tmp_path.rglob("run-rank0.jsonl")
    [end] = events(log.parents[1], "end")
    assert (end["steps"], end["skipped_examples"], end["failed"]) == (2, 0, False)
    assert end["ooms"] > 0
    audio, audio_lens, _, _ = load_dump(dumps(log.parents[1])[0]).batch
    assert audio.shape == (len(audio_lens), audio_lens.max())

    output = run_example(tmp_path, *small, "trainer.max_steps=3", "memguard.memory_fraction=0.6")
    assert "the checkpoint was made at 85%" in output
    assert events(log.parents[1], "end")[1]["ooms"] == 0


@pytest.mark.parametrize(
    "loader",
    [
        [],
        ["model.train_ds.force_iterable_dataset=true", "model.train_ds.num_workers=1"],
        [
            "model.train_ds.cuts_path=${model.train_ds.manifest_filepath}.cuts.jsonl",  # Which has tokens.
            "model.train_ds.batch_duration=null",
            "model.train_ds.bucket_duration_bins=[[0.6,3],[0.6,9],[1.0,3],[1.0,9]]",
            "model.train_ds.bucket_batch_size=[24,20,20,16]",
        ],
    ],
    ids=["manifest", "in_workers", "oomptimizer"],
)
def test_an_adopted_sampler_trains_each_example_once(tmp_path, small, loader):
    guard = MemGuard(memory_limit=LIMIT, adopt_sampler="shrink")
    fitter = trainer(tmp_path, guard, limit_train_batches=1000, limit_val_batches=0)
    fitter.fit(build([*small, *loader, "model.train_ds.force_finite=true"], fitter))
    assert (guard.stats.examples, guard.stats.skipped_examples) == (COUNT, 0)
    assert guard.stats.ooms + guard.stats.offloads > 0
    assert guard.stats.plan_changes > 0


class Record(pl.Callback):
    """Counts the encoder's calls, and keeps the losses."""

    def __init__(self):
        self.calls, self.losses = [], []

    def on_train_start(self, trainer, module):
        module.encoder.register_forward_pre_hook(lambda *_: self.calls.append(trainer.global_step))
        torch.manual_seed(1)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["loss"]))


def as_ctc(config, fitter):
    labels = list(config.labels)
    head = {"_target_": "nemo.collections.asr.modules.ConvASRDecoder", "feat_in": config.encoder.d_model}
    config.decoder = head | {"num_classes": len(labels), "vocabulary": labels}
    config.decoding = {"strategy": "greedy_batch"}
    return models.EncDecCTCModel(cfg=config, trainer=fitter)


@pytest.mark.parametrize(
    ("make", "more"),
    [
        (as_ctc, []),
        (models.EncDecRNNTModel, ["model.rnnt_reduction=mean_volume"]),
    ],
    ids=["ctc", "transducer"],
)
def test_a_conformer_several_times_the_limit_is_recomputed_and_ends_bit_identical(tmp_path, small, make, more):
    encoder = {"n_layers": 8, "ff_expansion_factor": 96, "conv_norm_type": "batch_norm", "dropout": 0.1}
    encoder |= {"dropout_att": 0.1, "stochastic_depth_drop_prob": 0.3}
    overrides = [
        *small,
        *more,
        "model.train_ds.batch_duration=8",
        *(f"model.encoder.{name}={value}" for name, value in encoder.items()),
    ]

    def train(folder, *guards):
        fitter = trainer(folder, record := Record(), *guards, max_steps=3, limit_val_batches=0)
        fitter.fit(model := build(overrides, fitter, make))
        state = {name: value.tolist() for name, value in model.state_dict().items()}
        return state, record.losses, record.calls, torch.get_rng_state().tolist()

    expected = train(tmp_path)
    assert train(tmp_path / "roomy", MemGuard(memory_limit=ROOMY)) == expected
    steps = events(tmp_path / "roomy", "step")
    resting_bytes, need_bytes = steps[-1]["resting_bytes"], min(step["needed_bytes"] for step in steps)
    guard = MemGuard(memory_limit=resting_bytes + (need_bytes - resting_bytes) // 3)
    assert train(tmp_path, guard) == expected
    assert (expected[2], guard.stats.recomputes, guard.stats.splits) == ([0, 1, 2], 3, 0)
    assert all(step["recomputed_blocks"] >= 5 for step in events(tmp_path, "step"))
