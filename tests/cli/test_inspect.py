import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lhotse import CutSet, load_manifest
from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset
from lhotse.testing.dummies import dummy_cut, dummy_supervision
from torch.utils.data import DataLoader

from memguard import load_dump
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK
from tests.cli.evidence import CULPRIT, Named, dump_outlier, imported_by, run, run_json
from tests.toy import Toy, dumps, fit, lengths, loader, pl, too_many


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return dump_outlier(tmp_path_factory.mktemp("run"), Named())


class Reader(pl.LightningModule):
    """Needs a kilobyte for each character of a K2 batch's longest text."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(256))

    def training_step(self, batch, batch_idx):
        return (self.weight * torch.ones(max(map(len, batch["supervisions"]["text"])), 1)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def dump_cuts(folder, *, in_memory=False):
    """cut-2 is the culprit. cut-0 has two supervisions, so that rows and supervisions differ."""
    cuts = []
    for index, texts in enumerate([["one", "two"], ["three"], ["long " * 2000], ["four"], ["five"]]):
        supervisions = [replace(dummy_supervision(index, text=text), id=text[:4]) for text in texts]
        cuts.append(dummy_cut(index, supervisions=supervisions, with_data=True).with_id(f"cut-{index}"))
    batch = K2SpeechRecognitionDataset(return_cuts=True, input_strategy=AudioSamples())[CutSet(cuts)]
    if not in_memory:
        batch["supervisions"]["cut"] = [
            dummy_cut(0, supervisions=cut.supervisions).with_id(cut.id) for cut in batch["supervisions"]["cut"]
        ]
    fit(folder, Reader(), DataLoader([batch], batch_size=None, collate_fn=lambda batch: batch), limit="2MiB")
    return dumps(folder)[0]


@pytest.fixture(scope="module")
def cut_dump(tmp_path_factory):
    return dump_cuts(tmp_path_factory.mktemp("cuts"))


def edited(dump, path, **changes):
    torch.save(torch.load(dump, weights_only=True) | changes, path)
    return path


def test_text_names_the_place_the_cause_and_the_culprit(dump):
    result = run("inspect", dump, "--top", 3, "--traceback")
    assert result.exit_code == OK
    for fact in ("outlier", "train, forward, at step 4", "CPU meter, 12.0 MiB", "of weights", "5 more", "toy.py"):
        assert fact in result.stdout
    (marked,) = [line for line in result.stdout.splitlines() if " culprit " in line]
    assert marked.split()[0] == "5"
    assert f"said {CULPRIT}|[bold red]<script>alert(1)</script>[/]\\x1b[2J" in marked
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("up", [0, 1])
def test_json_from_the_guards_folder_or_the_one_above(dump, up):
    (record,) = run_json("inspect", dump.parents[up])
    assert (record["cause"], record["culprits"], record["step"]) == ("outlier", [5], 4)
    costs = [example["cost_bytes"] for example in record["examples"]]
    assert costs == sorted(costs, reverse=True)
    assert [example["culprit"] for example in record["examples"]] == [True] + [False] * 7


def test_ranks_by_size_before_the_model_has_slopes(dump, tmp_path):
    (record,) = run_json("inspect", edited(dump, tmp_path / "early.pt", slopes=(0.0,) * 6))
    assert (record["examples"][0]["row"], record["examples"][0]["cost_bytes"]) == (5, None)


def test_metadata_has_ids_but_no_text(tmp_path):
    dump = dump_outlier(tmp_path, Named(), dump_contents="metadata")
    result = run("inspect", dump, "--ids", tmp_path / "ids.txt")
    assert "metadata only" in result.stdout
    assert "said" not in result.stdout
    assert (tmp_path / "ids.txt").read_text().startswith(f"{CULPRIT}|")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda dump, path: path.write_bytes(dump.read_bytes()[:-100]), "is cut off"),
        (lambda dump, path: path.write_text("hello"), "is not a memguard dump"),
        (lambda dump, path: torch.save({"weight": torch.ones(1)}, path), "not a memguard dump"),
        (lambda dump, path: edited(dump, path, version=2), "Upgrade memguard"),
        (lambda dump, path: edited(dump, path, step="four"), "step cannot be 'four'"),
        (lambda dump, path: edited(dump, path, memory={}), "capacity_bytes is missing"),
        (lambda dump, path: edited(dump, path, failed_alone=(99,)), "blames a row"),
    ],
)
def test_a_bad_file_gets_one_line_and_hides_no_other(dump, tmp_path, damage, message):
    damage(dump, tmp_path / "oom-step1-rank0.pt")
    shutil.copy(dump, tmp_path)
    result = run("inspect", tmp_path, "--json")
    assert result.exit_code == BAD_INPUT
    (line,) = result.stderr.splitlines()
    assert message in line
    assert len(json.loads(result.stdout)) == 1


@pytest.mark.parametrize("name", ["a\nb", "a\r\nb\x0b", "a\u2028b", "caf\udce9", "x" * 3_000_000], ids=len)
def test_an_id_takes_one_line_whatever_it_holds(dump, tmp_path, name):
    examples = [example | {"id": name} for example in torch.load(dump)["examples"]]
    edited(dump, tmp_path / "odd.pt", examples=examples)
    result = run("inspect", tmp_path / "odd.pt", "--ids", tmp_path / "ids.txt")
    (line,) = (tmp_path / "ids.txt").read_text().splitlines()
    assert line.encode().decode("unicode_escape") == name
    assert len(result.stdout) < 20_000


def test_a_folder_is_read_in_the_order_of_its_steps(dump, tmp_path):
    names = ["oom-step9-rank2.pt", "oom-step9-rank10.pt", "oom-step10-rank0.pt"]
    for name in names:
        edited(dump, tmp_path / name, a_later_field=1)
    assert [Path(record["path"]).name for record in run_json("inspect", tmp_path)] == names


def test_a_dump_of_format_1_stays_readable():
    path = Path(__file__).parents[1] / "data/dump-format-1.pt"
    (record,) = run_json("inspect", path)
    assert (record["cause"], record["examples"][0]["id"]) == ("outlier", "37")
    assert load_dump(path).batch["tokens"].shape == (8, 900)


def test_no_dump(tmp_path):
    assert run("inspect", tmp_path).exit_code == NOTHING_FOUND
    assert run_json("inspect", tmp_path) == []
    assert run("inspect", tmp_path / "absent").exit_code == BAD_INPUT


def test_writes_each_culprit_once_as_a_manifest_and_as_ids(cut_dump, tmp_path):
    manifest, ids = tmp_path / "bad.jsonl.gz", tmp_path / "bad.txt"
    result = run("inspect", cut_dump, cut_dump, "--manifest", manifest, "--ids", ids, "--json")
    assert result.exit_code == OK
    assert [(cut.id, cut.supervisions[0].text) for cut in load_manifest(manifest)] == [("cut-2", "long " * 2000)]
    assert ids.read_text() == "cut-2\n"
    texts = {example["id"]: example["text"] for example in json.loads(result.stdout)[0]["examples"]}
    assert (texts["cut-0"], texts["cut-3"]) == ("one two", "four")


def test_says_what_to_do_where_no_manifest_can_be_written(dump, tmp_path):
    for source, advice in ((dump, "return_cuts=True"), (dump_cuts(tmp_path, in_memory=True), "audio in memory")):
        result = run("inspect", source, "--manifest", tmp_path / "bad.jsonl")
        assert result.exit_code == BAD_INPUT
        assert advice in result.stderr
        assert not (tmp_path / "bad.jsonl").exists()


def test_writes_nothing_where_no_example_is_to_blame(tmp_path):
    fit(tmp_path, Toy(spike=too_many(4, "forward")), loader(lengths(8, frames=(50, 60))))
    assert run("inspect", tmp_path, "--ids", tmp_path / "ids.txt").exit_code == NOTHING_FOUND
    assert not (tmp_path / "ids.txt").exists()


def test_replaces_a_file_only_by_force_and_a_dump_never(dump, tmp_path):
    renamed, notes = shutil.copy(dump, tmp_path / "kept.bak"), tmp_path / "notes.txt"
    for target in (dump, renamed):
        assert run("inspect", dump, "--ids", target, "--force").exit_code == BAD_INPUT
        assert load_dump(target).diagnosis.cause == "outlier"
    notes.write_text("mine")
    assert run("inspect", dump, "--ids", notes).exit_code == BAD_INPUT
    assert notes.read_text() == "mine"
    assert run("inspect", dump, "--ids", notes, "--force").exit_code == OK


def test_imports_neither_lightning_nor_lhotse(cut_dump):
    assert not imported_by("inspect", cut_dump) & {"lhotse", "lightning", "pytorch_lightning", "matplotlib"}


def test_help_imports_nothing_heavy():
    assert not imported_by("--help") & {"torch", "numpy", "matplotlib"}
