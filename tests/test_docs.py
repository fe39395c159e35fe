"""The manual's Python runs, its links lead somewhere, and its reference is complete."""

import inspect
import logging
import re
import shutil
from ast import literal_eval
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import memguard
from memguard import MemGuard
from memguard.batches import registry
from memguard.diagnostics.ledger import SignatureRow
from memguard.formats.incident import Incident, MemoryState
from memguard.formats.runlog import OomEvent, StartEvent, Stats, StepRecord
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import Toy, Utterances, collate, lengths, loader, pl, trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
SIZES = lengths(200)


@dataclass
class ConversationBatch:
    turns: list

    @classmethod
    def collate(cls, turns):
        return cls(turns)


def run_block(code, folder):
    """The names that the pages leave to the reader. Runs are short, and on a CPU the guard needs a limit."""
    guards = []

    def guard(**options):
        guards.append(MemGuard(**{"memory_limit": "16MiB", **options}))
        return guards[-1]

    def short_trainer(callbacks, **options):
        return trainer(folder, *callbacks, **options | {"max_steps": 3})

    model, plain_guard = Toy(), partial(memguard.Guard, memory_limit="16MiB")
    names = {name: getattr(memguard, name) for name in memguard.__all__} | {
        "memguard": memguard,
        "MemGuard": guard,
        "Trainer": short_trainer,
        "pl": SimpleNamespace(Trainer=short_trainer),
        "Path": Path,
        "DataLoader": DataLoader,
        "Guard": plain_guard,
        "model": model,
        "device": model.device,
        "optimizer": torch.optim.SGD(model.parameters()),
        "compute_loss": model.loss,
        "loader": loader(SIZES[:8], 2),
        "valid_loader": loader(SIZES[:2]),
        "cuts": make_cuts(SIZES),
        "dataset": FromCuts(SIZES),
        "utterances": Utterances(SIZES),
        "frames": [frames for frames, _ in SIZES],
        "tokens": [tokens for _, tokens in SIZES],
        "collate": collate,
        "batch": next(iter(loader(SIZES))),
        "ConversationBatch": ConversationBatch,
        "cfg": SimpleNamespace(trainer={}, memguard={"memory_fraction": 0.8}),
        "resolve_trainer_cfg": dict,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memguard, "MemGuard", guard, raising=False)
        patch.setattr(memguard, "Guard", plain_guard, raising=False)
        patch.setattr(registry, "_layouts", list(registry._layouts))
        exec(code, names)
    return guards


@pytest.mark.parametrize("name", BLOCKS)
def test_the_code_runs(name, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "memguard")  # It is put back afterwards, and a page changes it.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memguard").mkdir()
    (tmp_path / "bad.txt").write_text("3\n")
    shutil.copy(ROOT / "tests/data/dump-format-1.pt", tmp_path / "memguard/oom-step4-rank0.pt")
    guards = run_block(BLOCKS[name], tmp_path)
    assert sum(guard.stats.steps for guard in guards) == 3 * (".fit(" in BLOCKS[name])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def missing_from(page, names):
    code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))
    return [name for name in names if not re.search(rf"\b{name}\b", code)]


def test_the_reference_names_everything():
    classes = (MemGuard, memguard.Guard, memguard.MemoryBucketingSampler, memguard.MemoryBatchSampler)
    classes += (memguard.StepResult, Stats, SignatureRow)
    names = [*memguard.__all__, *(name for cls in classes for name in inspect.signature(cls).parameters)]
    assert missing_from("reference.md", names) == []


def test_the_reference_has_each_options_default():
    text = (ROOT / "docs/reference.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", text, re.MULTILINE))
    defaults = {name: option.default for name, option in inspect.signature(MemGuard).parameters.items()}
    assert {name: literal_eval(documented[name]) for name in defaults} == defaults


def test_the_reference_names_every_metric(tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)
    trainer(tmp_path, MemGuard(memory_limit="16MiB"), logger=logger, log_every_n_steps=1).fit(Toy(), loader(SIZES[:2]))
    metrics = re.findall(r"memguard/\w+", Path(logger.log_dir, "metrics.csv").read_text())
    assert metrics
    assert missing_from("reference.md", metrics) == []


def test_the_stored_keys_are_documented():
    for page, records in {"report.md": (StepRecord, StartEvent, OomEvent), "dumps.md": (Incident, MemoryState)}.items():
        assert missing_from(page, [field.name for record in records for field in fields(record)]) == []


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.sh))`", (ROOT / "docs/architecture.md").read_text())
    assert "session.py" in paths
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/memguard"))] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^(pip install .* pytest .*?)  #", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()
