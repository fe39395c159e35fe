"""NeMo's speech language model with its own DataModule, guarded with ``adopt_sampler`` alone."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from memguard import MemGuard, load_dump, signature_of, split_batch
from tests.nemo import tiny
from tests.nemo.ranks import ddp, run_ranks
from tests.sampling.data import was_rescued
from tests.toy import dumps, events, pl, trainer

EXAMPLES = Path(__file__).parents[2] / "examples" / "nemo"
TOKENS = {"use_bucketing": True, "use_multimodal_sampling": True, "measure_total_length": True}
TOKENS |= {"batch_tokens": 1200, "bucket_duration_bins": [64, 96, 256], "num_buckets": 3}


@pytest.fixture
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory)


class Watcher(pl.Callback):
    def __init__(self):
        self.ids, self.audios, self.gradient = [], [], None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.ids += [conversation.id for conversation in batch["conversations"]]
        self.audios += [len(conversation.list_cuts()) for conversation in batch["conversations"]]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.gradient is None and trainer.world_size == 1:
            self.gradient = torch.cat([p.grad.flatten().float() for p in module.parameters() if p.grad is not None])


def fit(folder, parts, guard, **options):
    options = {"limit_train_batches": options["max_steps"], "limit_val_batches": 0, **options}
    fitter = trainer(folder, guard, watcher := Watcher(), use_distributed_sampler=False, **options)
    fitter.fit(*parts)
    return watcher, fitter


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-true", 0.05)])
def test_conversations_with_any_number_of_audios_are_split_exactly(tmp_path, corpus, precision, tolerance):
    def gradient(guard):
        parts = tiny.salm(corpus, tiny.salm_data(corpus, "mixed", batch_size=16))
        return fit(tmp_path, parts, guard, max_steps=1, precision=precision)[0].gradient

    whole, split = gradient(pl.Callback()), gradient(guard := MemGuard(memory_limit="16MiB", on_oom="split"))
    assert (guard.stats.splits, guard.stats.offloads, guard.stats.examples) == (1, 0, 16)
    assert torch.dist(split, whole) < tolerance * whole.norm()
    batch = load_dump(dumps(tmp_path)[0]).batch
    assert signature_of(batch).batch_size == 16 != len(batch["audios"])
    for part in split_batch(batch, 3):
        assert 0 < len(part["audios"]) == (part["input_ids"] == batch["input_ids"].max()).sum()


def test_validation_sets_with_unequal_batch_sizes(tmp_path, corpus):
    def validate(guard):
        sets = {name: {"batch_size": size} for name, size in (("large", 16), ("small", 11))}
        model, data = tiny.salm(corpus, None, validation_ds=tiny.salm_data(corpus, "mixed", datasets=sets))
        prepare = model.prepare_inputs

        def noting(batch):
            model.seen += [conversation.id for conversation in batch["conversations"]]
            return prepare(batch)

        model.seen, model.prepare_inputs = [], noting
        [metrics] = trainer(tmp_path, guard, limit_val_batches=2).validate(model, data, verbose=False)
        return sorted(model.seen), metrics["val_loss"]

    (expected_ids, expected), (ids, loss) = validate(pl.Callback()), validate(guard := MemGuard(memory_limit="20MiB"))
    assert (guard.stats.offloads, len(ids)) == (2, 54)
    assert ids == expected_ids
    assert loss == expected


def adopt(rank, folder, corpus, strategy):
    """NeMo's batches are too large for the limit."""
    options = {
        "single": dict,
        "ddp": lambda: ddp(find_unused_parameters=True, gradient_as_bucket_view=True),
        "fsdp2": lambda: {"strategy": pl.strategies.ModelParallelStrategy(2, 1), "devices": 2},
    }[strategy]()
    guard = MemGuard(memory_limit="10MiB", adopt_sampler="shrink")
    parts = tiny.salm(corpus, tiny.salm_data(corpus, **TOKENS))
    parts[0].perception.encoder.sync_max_audio_length = True  # NeMo's default.
    watcher, fitter = fit(folder, parts, guard, max_steps=8, precision="bf16-true", **options)
    return guard.stats, watcher.ids, float(fitter.callback_metrics["loss"])


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp2"])
def test_adopting_the_sampler_is_all_that_it_takes(tmp_path, corpus, strategy):
    if strategy == "single":
        results = [adopt(0, tmp_path, corpus, strategy)]
    else:
        results = [outcome.value for outcome in run_ranks(adopt, tmp_path, corpus, strategy)]
    ids = [name for _, names, _ in results for name in names]
    assert len(set(ids)) == len(ids)
    for rank, (stats, names, loss) in enumerate(results):
        assert (stats.steps, stats.examples, stats.skipped_examples) == (8, len(names), 0)
        assert 0 < loss < 10
        last = events(tmp_path, "step", rank)[-2:]
        assert not any(map(was_rescued, last))
        assert 0.6 < max(step["batch_peak_bytes"] / step["capacity_bytes"] for step in last) < 0.9


@pytest.mark.parametrize(
    ("mode", "sampling"),
    [
        ("shrink", {"batch_size": 16}),
        ("shrink", TOKENS),
        ("shrink", TOKENS | {"batch_tokens": None, "bucket_batch_size": [32, 24, 8]}),
        ("grow", TOKENS),
    ],
    ids=["batch_size", "batch_tokens", "bucket_batch_size", "grow"],
)
def test_small_batches_of_conversations_with_and_without_audio_all_have_some(tmp_path, corpus, mode, sampling):
    guard = MemGuard(memory_limit="6MiB", adopt_sampler=mode)
    watcher, _ = fit(tmp_path, tiny.salm(corpus, tiny.salm_data(corpus, "mixed", **sampling)), guard, max_steps=80)
    assert (guard.stats.steps, guard.stats.skipped_examples) == (80, 0)
    assert len(watcher.ids) < 5 * 80
    assert 0.1 < watcher.audios.count(0) / len(watcher.audios) < 0.4


def test_the_recipe_fills_the_budget_and_explains_a_cache_and_an_outlier(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["salm_demo.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "salm_demo.py"), run_name="__main__")
    folder = tmp_path / "exp" / "salm"
    shares = [
        step["batch_peak_bytes"] / step["capacity_bytes"] for step in events(folder, "step") if not was_rescued(step)
    ]
    assert shares[0] < 0.2
    assert max(shares[:8]) >= 0.9 * 0.85
    assert 0.8 <= max(shares[:25]) <= max(shares) < 0.87
    assert max(shares[-8:]) >= 0.8
    [oom], [end] = events(folder, "oom"), events(folder, "end")
    assert (oom["cause"], oom["step"] > 30, "talk-560" in oom["evidence"]) == ("outlier", True, True)
    assert any(
        "a leak" in notice["text"] and "96.0 KiB a step" in notice["text"] for notice in events(folder, "notice")
    )
    assert (end["steps"], end["skipped_examples"], end["failed"]) == (52, 0, False)
