"""Imports point one way, heavy libraries load only where they are needed, and private names stay in one place."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memguard

SOURCE = Path(memguard.__file__).parent
MODULES = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
FRAMEWORKS = {*LIGHTNING, "accelerate", "transformers", "nemo", "deepspeed"}
LAYERS = [
    {"cli", "demo", "__main__", "__init__"},
    {"adapters", "tools"},
    {"session"},
    {"sampling", "splitting"},
    {"overflows"},
    {"stage", "updates"},
    {"rescue"},
    {"diagnostics"},
    {"formats"},
    {"planning"},
    {"options"},
    {"memory"},
    {"batches"},
    {"log", "loop", "patches", "ranks"},
    {"errors", "private", "records", "units", "_version"},
]


def depth(module):
    return next((index for index, layer in enumerate(LAYERS) if module in layer), 0)


def imports_of(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module == "memguard":
            yield from (f"memguard.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    own = {name: re.split(r"[/.]", name)[0] for name in MODULES}
    assert set(own.values()) <= set().union(*LAYERS)
    upward = [
        (name, imported)
        for name, text in MODULES.items()
        for imported in imports_of(text)
        if imported.startswith("memguard.") and depth(imported.split(".")[1]) < depth(own[name])
    ]
    assert upward == []


def test_only_the_adapters_import_a_framework():
    def frameworks(text):
        by_name = re.findall(r"import_module\(f?.([\w.]+)", text)
        return {name.split(".")[0] for name in [*imports_of(text), *by_name]} & FRAMEWORKS

    found = {name: frameworks(text) for name, text in MODULES.items() if frameworks(text)}
    assert "pytorch_lightning" in found["adapters/lightning.py"]
    # A dump of a BatchEncoding is loaded as one, where transformers is installed.
    assert found.pop("batches/stored.py") == {"transformers"}
    assert [name for name in found if not name.startswith(("adapters/", "demo/"))] == []


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"(?<!call )torch\.cuda\.|pynvml", ("memory/", "demo/", "rescue/retry.py", "splitting/trials.py")),
        (
            r"(?<!self\.)\b_(make_closure|data_source|results|logger_connector|current_fx_name|data_fetcher)\b",
            ("private/lightning.py",),
        ),
        (r"\b_(pre_forward|post_forward|check_reducer_finalized)\b", ("splitting/strategy.py",)),
        (r"\._(filter_fn|transforms)\b", ("private/lhotse.py",)),
    ],
)
def test_each_secret_has_one_home(pattern, homes):
    found = [name for name, text in MODULES.items() if re.search(pattern, text)]
    assert found
    assert [name for name in found if not name.startswith(homes)] == []


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import memguard, memguard.cli.main", {"torch", "numpy", "lhotse", "pytorch_lightning", "lightning"}),
        ("import memguard.planning.planner, memguard.tools.export; from memguard import is_oom", {"torch"}),
        ("from memguard import MemoryBatchSampler, MemoryBucketingSampler", {"memguard.stage", "memguard.diagnostics"}),
        (
            "from memguard import Guard, load_dump, MemoryBatchSampler; "
            "import memguard.tools.replay, memguard.adapters.lightning_replay",
            {"lhotse", *FRAMEWORKS},
        ),
    ],
)
def test_what_an_import_pays_for(statement, absent):
    code = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert absent & set(loaded) == set()


def test_every_public_name_loads():
    assert all(getattr(memguard, name).__name__ == name for name in memguard.__all__)
