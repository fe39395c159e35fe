"""The guard's options from LightningCLI and Hydra."""

import inspect
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

pytest.importorskip("hydra", reason="needs the dev extra")

from hydra import compose, initialize_config_dir
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning.cli import LightningCLI

from examples.config import with_hydra
from examples.config.task import Task
from memguard import MemGuard, signature_of, split_batch
from tests.toy import events, pl

EXAMPLES = Path(with_hydra.__file__).parent
GIB = 2**30
#: As typed, and what the guard should make of it.
FORMS = [
    *[("memory_fraction", text, "memory_fraction", 0.8) for text in ("0.8", "80%", "8e-1")],
    ("memory_fraction", "1", "memory_fraction", 1.0),
    *[("memory_limit", text, "memory_limit", 24 * GIB) for text in ("24GB", "'24 GiB'", str(24 * GIB))],
    ("memory_limit", "V100-32GB", "memory_limit", int(31.75 * GIB)),
    ("memory_limit", "null", "memory_limit", None),
    ("adopt_sampler", "true", "adopt_sampler", "shrink"),
    ("adopt_sampler", "no", "adopt_sampler", "no"),
    ("loss_reduction", "sum", "loss_reduction", "sum"),
]
EVERY_OPTION = {
    "memory_fraction": "70%",
    "memory_limit": "1 GiB",
    "on_oom": "raise",
    "offload": "always",
    "max_offload_bytes": "2GiB",
    "recompute": False,
    "keep_batches": True,
    "tune_attention": True,
    "on_unfit": "raise",
    "max_skipped_fraction": 0,
    "loss_reduction": "builtins.len",
    "dump_dir": "dumps",
    "max_dumps": 3,
    "max_dump_bytes": "1MiB",
    "dump_contents": "metadata",
    "dump_snapshot": True,
    "allocator": "keep",
    "adopt_sampler": "grow",
    "set_aside": True,
    "resume_data": False,
    "signature_fn": "memguard.signature_of",
    "split_fn": "memguard.split_batch",
}


@pytest.fixture(autouse=True)
def _own_folder_and_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])


def guard_of(trainer):
    return next(callback for callback in trainer.callbacks if isinstance(callback, MemGuard))


class Bare(pl.LightningModule):
    pass


def parse(*args):
    return import_module(f"{pl.__name__}.cli").LightningCLI(Bare, run=False, seed_everything_default=0, args=list(args))


def from_yaml(name, text):
    Path("guard.yaml").write_text(
        f"trainer:\n  callbacks:\n  - class_path: memguard.MemGuard\n    init_args:\n      {name}: {text}"
    )
    return guard_of(parse("--config=guard.yaml").trainer)


def from_flag(name, text):
    value = text.strip("'")  # The shell takes the quotes.
    return guard_of(parse("--trainer.callbacks+=memguard.MemGuard", f"--trainer.callbacks.{name}={value}").trainer)


def hydra_config(*overrides):
    with initialize_config_dir(str(EXAMPLES), version_base=None):
        return compose("with_hydra", list(overrides))


def from_hydra(name, text):
    return instantiate(hydra_config(f"++memguard.{name}={text}").memguard)


@pytest.mark.parametrize("source", [from_yaml, from_flag, from_hydra])
def test_options_as_people_type_them(source):
    found = [getattr(source(name, text).options, field) for name, text, field, _ in FORMS]
    assert found == [expected for *_, expected in FORMS]


@pytest.mark.parametrize("source", [from_yaml, from_flag, from_hydra])
def test_a_bare_80_says_what_was_meant(source):
    with pytest.raises((ValueError, InstantiationException), match=r'Did you mean 0\.8, or "80%"'):
        source("memory_fraction", "80")


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["defaults", "every_option"])
def test_the_config_that_the_cli_saves_makes_the_same_guard(options):
    guard = {"class_path": "memguard.MemGuard", "init_args": options}
    Path("guard.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [guard]}}))
    cli = parse("--config=guard.yaml")
    Path("saved.yaml").write_text(cli.parser.dump(cli.config))
    expected = MemGuard(**options).options
    assert guard_of(cli.trainer).options == guard_of(parse("--config=saved.yaml").trainer).options == expected


def test_hydra_sets_every_option():
    assert EVERY_OPTION.keys() == inspect.signature(MemGuard).parameters.keys()
    overrides = [f"++memguard.{name}={value!r}" for name, value in EVERY_OPTION.items()]
    options = instantiate(hydra_config(*overrides).memguard).options
    assert options == MemGuard(**EVERY_OPTION).options
    assert (options.signature_fn, options.split_fn) == (signature_of, split_batch)


def fit_with_cli(steps, fraction, checkpoint):
    args = ["fit", f"--config={EXAMPLES / 'with_cli.yaml'}", "--seed_everything=0", "--trainer.accelerator=cpu"]
    args += ["--trainer.callbacks.memory_limit=6MiB", f"--trainer.callbacks.memory_fraction={fraction}"]
    LightningCLI(Task, args=[*args, f"--trainer.max_steps={steps}", *[f"--ckpt_path={checkpoint}"] * bool(checkpoint)])


def fit_with_hydra(steps, fraction, checkpoint):
    overrides = ["+trainer.accelerator=cpu", "memguard.memory_limit=6MiB", f"memguard.memory_fraction={fraction}"]
    with_hydra.main(
        hydra_config(*overrides, f"trainer.max_steps={steps}", *[f"resume='{checkpoint}'"] * bool(checkpoint))
    )


@pytest.mark.parametrize("fit", [fit_with_cli, fit_with_hydra])
def test_a_new_fraction_on_resume_takes_effect_at_once(tmp_path, fit):
    fit(14, "0.9", None)
    fit(18, "50%", next(tmp_path.rglob("*.ckpt")))
    steps = events(tmp_path, "step")
    shares = [step["batch_peak_bytes"] / step["capacity_bytes"] for step in steps]
    assert steps[14]["predicted_bytes"] == pytest.approx(steps[14]["batch_peak_bytes"], rel=0.15)
    assert shares[0] < 0.3 < 0.7 < max(shares[:14]) <= 0.9
    assert 0.35 < max(shares[14:]) <= 0.5
