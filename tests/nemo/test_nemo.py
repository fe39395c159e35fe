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
from tests.toy import dumps, events, pl, trainer

models = pytest.importorskip("nemo.collections.asr.models", reason="needs NeMo: run tests/nemo/run.sh")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf

EXAMPLE = Path(__file__).parents[2] / "examples" / "nemo"
COUNT = 48
LIMIT = "12MiB"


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


def build(overrides, fitter):
    config = OmegaConf.load(EXAMPLE / "conformer_transducer.yaml")
    config.merge_with_dotlist(overrides)
    OmegaConf.resolve(config)
    torch.manual_seed(0)
    return models.EncDecRNNTModel(cfg=config.model, trainer=fitter)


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
    guard = MemGuard(memory_limit="11MiB", adopt_sampler="shrink")
    fitter = trainer(tmp_path, guard, limit_train_batches=1000, limit_val_batches=0)
    fitter.fit(build([*small, *loader, "model.train_ds.force_finite=true"], fitter))
    assert (guard.stats.examples, guard.stats.skipped_examples) == (COUNT, 0)
    assert guard.stats.ooms + guard.stats.offloads > 0
    assert guard.stats.plan_changes > 0


class Gradient(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.values = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


@pytest.mark.parametrize("reduction", ["mean_batch", "mean_volume"])
def test_an_oom_inside_the_fused_loss_leaves_the_whole_batchs_gradient(tmp_path, small, reduction):
    exact = [f"model.encoder.{name}=0" for name in ("dropout", "dropout_pre_encoder", "dropout_emb")]
    exact += ["model.encoder.conv_norm_type=layer_norm", "model.preprocessor.dither=0"]
    exact += ["model.train_ds.batch_duration=6", f"model.rnnt_reduction={reduction}"]

    def gradient(*guards):
        fitter = trainer(tmp_path, kept := Gradient(), *guards, max_steps=1, limit_val_batches=0)
        model, calls = build([*small, *exact], fitter), iter([0, 2**31] if guards else [])
        model.loss.register_forward_pre_hook(lambda *_: torch.empty(next(calls, 0), dtype=torch.uint8).numel() or None)
        fitter.fit(model)
        assert model.loss.reduction == reduction
        return kept.values

    guard = MemGuard(memory_limit="1GiB")
    whole, splitting = gradient(), gradient(guard)
    assert (guard.stats.ooms, guard.stats.splits) == (1, 1)
    assert (splitting - whole).norm() < 1e-3 * whole.norm()
