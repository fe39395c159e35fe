import random
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from memguard import Example, MemGuard, load_dump
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK
from memguard.tools.replay import SubsetSearch
from tests.cli.evidence import CULPRIT, Named, dump_outlier, run, run_json
from tests.deep import Deep
from tests.loops.parts import Net, crowded, guarded, summed
from tests.toy import Toy, dumps, events, fit, lengths, loader, too_many, trainer

FACTORIES = """
import torch
from tests.cli.evidence import Named
from tests.loops.parts import Net, crowded, summed
from tests.toy import Toy, too_many

class Chatty(Toy):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        raise AssertionError("a dump's batch has been through this hook")

    def training_step(self, batch, batch_idx):
        print("stepping")
        assert (self.global_step, self.trainer.global_step, batch_idx) == (4, 4, 4)
        assert all(self.trainer.optimizers[0].state[p] and p.grad is not None for p in self.parameters())
        self.log("loss", loss := self.loss(batch), on_epoch=True, batch_size=len(batch["ids"]))
        return {"loss": loss}

class Hiding(Toy):
    def training_step(self, batch, batch_idx):
        try:
            return self.loss(batch)
        except torch.OutOfMemoryError:
            pass
        raise RuntimeError("the kernel failed")

class Manual(Toy):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))

class Validating(Toy):
    def validation_step(self, batch, batch_idx):
        assert not self.training and not torch.is_grad_enabled()
        self.log("loss", self.loss(batch), batch_size=len(batch["ids"]))

class SecondLoader(Toy):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        if (batch_idx, dataloader_idx) == (2, 1):
            torch.empty(len(batch["ids"]) << 20)

class Broken(Toy):
    def training_step(self, batch, batch_idx):
        return batch["[/absent]"]

class Halved(Toy):
    def training_step(self, batch, batch_idx):
        assert torch.is_autocast_enabled("cpu")
        return self.loss(batch)

adam = lambda: Toy(optimizer="adam")
chatty = lambda: Chatty(optimizer="adam")
late = lambda: Toy(optimizer="adam", spike=too_many(5, "late"))
huge = lambda: Toy(optimizer="adam", width=1024)
validating = lambda: Validating(spike=too_many(3, "forward"))
instance = Toy()

def plain():
    return (model := Net(width=128)), summed(model)

def plain_adam():
    return *(parts := plain()), torch.optim.Adam(parts[0].parameters())

def plain_evaluated():
    def losses(batch):
        assert not model.training and not torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        return model(batch)

    return (model := Net(crowded("forward"))), losses

def popping():
    model = Net(crowded("forward"))
    return model, lambda batch: model({"tokens": batch.pop("tokens"), **batch}).sum()

swapped = lambda: plain()[::-1]
unreduced = lambda: (model := Net(), model)
with_parameters = lambda: (*plain(), Net().parameters())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The user's folder, on a machine without a GPU."""
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    yield
    sys.modules.pop("factories", None)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return dump_outlier(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("model", ["factories:chatty", "factories.py:Hiding", "factories:Manual"])
def test_finds_the_one_example_that_fails(dump, model):
    result = run_json("replay", dump, "--model", model)
    assert (result["fits"], result["phase"], result["capacity_bytes"]) == (False, "forward", 12 * 2**20)
    assert (result["smallest_failing"]["rows"], result["smallest_failing"]["ids"]) == ([5], [str(CULPRIT)])
    assert result["largest_fitting"]["rows"] == [0, 1, 2, 3, 4, 6, 7]
    assert result["runs"] == 3


def test_a_step_gets_the_batchs_place_among_several_loaders(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    model = import_module("factories").SecondLoader()
    trainer(tmp_path, MemGuard(memory_limit="20MiB")).validate(model, [loader(lengths(24))] * 2, verbose=False)
    result = run_json("replay", dumps(tmp_path)[0], "--model", "factories:SecondLoader")
    assert (result["fits"], len(result["largest_fitting"]["rows"])) == (False, 4)


def test_text_keeps_ids_as_text(tmp_path):
    result = run("replay", dump_outlier(tmp_path, Named()), "--model", "factories:Named")
    assert result.exit_code == OK
    assert f"1 example: row 5 (id {CULPRIT}|[bold red]<script>alert(1)</script>[/]\\x1b[2J)" in result.stdout


@pytest.mark.parametrize("accumulate", [1, 2])
def test_peak_is_that_of_the_same_step_in_training(tmp_path, accumulate):
    sizes, options = [(20, 2)] * 24 + [(60, 6)] * 8, {"accumulate_grad_batches": accumulate}
    fit(tmp_path / "whole", Toy(optimizer="adam", width=128), loader(sizes), **options)
    peak_bytes = events(tmp_path / "whole", "step")[3]["batch_peak_bytes"]
    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, Toy(optimizer="adam", width=128), loader(sizes), peak_bytes // 2, {"on_oom": "raise"}, **options)
    Path("wide.py").write_text("from tests.toy import Toy\nmake = lambda: Toy(optimizer='adam', width=128)")
    flags = ["--memory-limit", "1GiB", *["--accumulate"] * (accumulate - 1)]
    result = run_json("replay", dumps(tmp_path)[0], "--model", "wide.py:make", *flags)
    assert result["peak_allocated_bytes"] == pytest.approx(peak_bytes, rel=0.01)


def train_plainly(folder, every, **options):
    model = Net(width=128)
    with guarded(folder, model, optimizer := torch.optim.Adam(model.parameters()), **options) as guard:
        for index, batch in enumerate(loader([(20, 2)] * 29 + [(60, 6)] + [(20, 2)] * 2), 1):
            guard.backward(batch, summed(model))
            if index % every == 0:
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_model_and_its_loss_function(tmp_path, accumulate):
    train_plainly(tmp_path / "whole", accumulate)
    peak_bytes = events(tmp_path / "whole", "step")[3]["batch_peak_bytes"]
    with pytest.raises(torch.OutOfMemoryError):
        train_plainly(tmp_path, accumulate, memory_limit=peak_bytes // 2, on_oom="raise")
    for factory in ("factories:plain", "factories:plain_adam"):
        replay = "replay", dumps(tmp_path)[0], "--model", factory
        assert run_json(*replay, "--memory-limit", "1GiB")["peak_allocated_bytes"] == pytest.approx(peak_bytes, 0.01)
        result = run_json(*replay)
        assert ("no optimizer" in str(result["notes"])) == (factory == "factories:plain")
        assert "29" in result["smallest_failing"]["ids"]
        assert result["largest_fitting"]["rows"] == [0, 1, 2, 3, 4, 6, 7]


def test_a_batch_that_was_recomputed_needs_in_a_replay_what_its_dump_says(tmp_path):
    Path("blocks.py").write_text("from tests.deep import Deep\nmake = lambda: Deep(layers=6)")
    guard = fit(tmp_path, Deep(layers=6), loader([(20, 2)] * 32 + [(160, 6)] * 8), "2MiB")
    assert (guard.stats.recomputes, guard.stats.steps) == (1, 5)
    replay, dump = ("replay", *dumps(tmp_path), "--model", "blocks.py:make"), load_dump(*dumps(tmp_path))
    result = run_json(*replay)
    assert not result["fits"]
    assert len(result["smallest_failing"]["rows"]) == len(result["largest_fitting"]["rows"]) + 1 < 8
    peak_bytes = run_json(*replay, "--memory-limit", "1GiB")["peak_allocated_bytes"]
    assert peak_bytes <= dump.incident.memory.needed_bytes < 1.1 * peak_bytes


def test_a_batch_from_which_the_rescued_step_took_a_field(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    model, compute_loss = import_module("factories").popping()
    with guarded(tmp_path, model, None) as guard:
        guard.backward(next(iter(loader(lengths(8)))), compute_loss)
    result = run_json("replay", *dumps(tmp_path), "--model", "factories:popping")
    assert (len(result["smallest_failing"]["rows"]), len(result["largest_fitting"]["rows"])) == (3, 2)


def test_a_function_that_was_evaluated(tmp_path):
    with guarded(tmp_path, model := Net(crowded("forward")), None) as guard:
        guard.evaluate(next(iter(loader(lengths(8)))), model)
    result = run_json("replay", dumps(tmp_path)[0], "--model", "factories:plain_evaluated", "--precision", "bf16-mixed")
    assert (len(result["smallest_failing"]["rows"]), len(result["largest_fitting"]["rows"])) == (3, 2)


def test_a_batch_that_fits_in_another_precision_and_limit(dump):
    result = run("replay", dump, "--model", "factories:Halved", "--memory-limit", "1GiB", "--precision", "bf16-mixed")
    assert result.exit_code == NOTHING_FOUND
    assert "fits, with a peak of" in result.stdout


def test_a_failure_in_backward_that_takes_many_examples(tmp_path):
    fit(tmp_path, Toy(optimizer="adam", spike=too_many(5, "late")), loader(lengths(12), 12))
    result = run_json("replay", dumps(tmp_path)[0], "--model", "factories:late")
    assert result["phase"] == "backward"
    assert (len(result["smallest_failing"]["rows"]), len(result["largest_fitting"]["rows"])) == (6, 5)


def test_runs_the_step_of_the_dumps_stage(tmp_path):
    class Validating(Toy):
        def validation_step(self, batch, batch_idx):
            return self.loss(batch)

    model = Validating(spike=too_many(3, "forward"))
    trainer(tmp_path, MemGuard(memory_limit="64MiB")).validate(model, loader(lengths(8)), verbose=False)
    assert load_dump(dumps(tmp_path)[0]).incident.stage == "validate"
    result = run_json("replay", dumps(tmp_path)[0], "--model", "factories:validating")
    assert len(result["smallest_failing"]["rows"]) == 4


def test_a_model_too_large_for_any_batch(dump):
    result = run_json("replay", dump, "--model", "factories:huge")
    assert (result["phase"], result["smallest_failing"]) == ("setup", None)
    assert "whatever the batch" in result["notes"][0]
    assert "This model has 4.1 MiB of weights" in result["notes"][1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["factories"], "give pkg.module:factory"),
        (["absent:make"], "No module named 'absent'"),
        (["absent.py:make"], "No such file"),
        (["factories:absent"], "no attribute 'absent'"),
        (["factories:instance"], "is a model"),
        (["factories:too_many"], "required positional arguments"),
        (["builtins:dict"], "returned a dict"),
        (["factories:Net"], "returned a Net. It must return a LightningModule, (model, compute_loss)"),
        (["factories:swapped"], "returned (function, Net)"),
        (["factories:with_parameters"], "optimizer is a generator"),
        (["factories:unreduced", "--memory-limit", "1GiB"], "It must return a scalar"),
        (["factories:plain", "--precision", "bf16-true"], "cast the model in the factory"),
        (["factories:Broken"], "no out-of-memory error of the device (KeyError: '[/absent]')"),
        (["factories:adam", "--precision", "7"], "Precision '7' is invalid"),
        (["factories:adam", "--memory-limit", "24"], 'did you mean "24GiB"'),
    ],
)
def test_bad_input_gets_one_line(dump, arguments, message):
    result = run("replay", dump, "--model", *arguments)
    assert result.exit_code == BAD_INPUT
    (line,) = result.stderr.splitlines()
    assert message in line


def test_metadata_cannot_be_replayed(tmp_path):
    result = run("replay", dump_outlier(tmp_path, dump_contents="metadata"), "--model", "factories:adam")
    assert result.exit_code == BAD_INPUT
    assert "metadata only" in result.stderr


def search(examples, fails):
    runs = []
    subsets = SubsetSearch(examples, range(len(examples)), lambda rows: runs.append(rows) or not fails(set(rows)))
    return subsets.smallest_failing(), subsets.largest_fitting(), len(runs)


@pytest.mark.parametrize("guilty", [(0,), (200,), (255,), (7, 130), (3, 90, 250)])
def test_search_finds_rows_that_look_like_all_others(guilty):
    smallest, largest, runs = search([Example(10, 1)] * 256, lambda rows: rows >= set(guilty))
    assert smallest == guilty
    assert not set(largest) >= set(guilty)
    assert runs <= 25 * len(guilty)


def test_search_pairs_the_longest_audio_with_the_longest_text():
    examples = [Example(30, 30)] * 20 + [Example(100, 1), Example(1, 100)]

    def fails(rows):
        return max(examples[row].frames for row in rows) * max(examples[row].tokens for row in rows) > 5000

    assert search(examples, fails)[0] == (20, 21)


def test_search_does_not_run_once_for_each_row_of_a_large_batch():
    smallest, largest, runs = search([Example(10, 1)] * 256, lambda rows: len(rows) > 150)
    assert (len(smallest), len(largest)) == (151, 150)
    assert runs < 32


@pytest.mark.parametrize("size", [2, 3, 9, 40])
def test_no_row_can_be_left_out_of_the_failing_subset_of_a_padded_batch(size):
    def cost(rows):
        return len(rows) * max(examples[row].frames for row in rows) * max(examples[row].tokens for row in rows)

    def fails(rows):
        return bool(rows) and cost(rows) > limit

    rng = random.Random(size)
    for _ in range(50):
        examples = [Example(rng.randint(10, 100), rng.randint(1, 30)) for _ in range(size)]
        examples.sort(key=lambda example: -example.frames * example.tokens)
        limit = cost(range(size)) * rng.random()
        smallest, largest, _ = search(examples, fails)
        assert fails(smallest)
        assert not any(map(fails, [largest, *(set(smallest) - {row} for row in smallest)]))
