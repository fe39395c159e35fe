"""Imports point one way, heavy libraries load only where they are needed, and private names stay in one place."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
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
    {"diagnostics", "rescue"},
    {"formats"},
    {"batches", "memory", "planning"},
    {"errors", "log", "loop", "options", "patches", "private", "ranks", "records", "units", "updates", "_version"},
]
#: They begin with an underscore and are public: those of named tuples, and the prefixes of some names.
PUBLIC = {"_asdict", "_fields", "_make", "_replace", "_foreach_", "_foreach_copy_", "_like", "_memguard_"}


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


@pytest.mark.parametrize("parts", [1, 3], ids=["packages", "modules"])
def test_no_imports_go_round(parts):
    graph = defaultdict(set)
    for name, text in MODULES.items():
        own = tuple(name.removesuffix(".py").split("/")[:parts])
        imported = (each.split(".")[1:] for each in imports_of(text) if each.startswith("memguard."))
        graph[own] |= {tuple(each[:parts]) for each in imported} - {own}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(graph)


def names_in(text):
    """The names that it defines, and those of others' that it uses: as attributes, as strings or by an import."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("memguard"):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return defined, {name for name in used if re.fullmatch(r"_[A-Za-z]\w+", name)}


def test_the_private_names_of_others_are_in_one_package():
    names = {name: names_in(text) for name, text in MODULES.items()}
    assert "_call_impl" in names["private/torch.py"][1]
    found = {name: used - defined - PUBLIC for name, (defined, used) in names.items()}
    assert {name: used for name, used in found.items() if used and not name.startswith("private/")} == {}


def test_only_the_adapters_import_a_framework():
    def frameworks(text):
        by_name = re.findall(r"import_module\(f?.([\w.]+)", text)
        return {name.split(".")[0] for name in [*imports_of(text), *by_name]} & FRAMEWORKS

    found = {name: frameworks(text) for name, text in MODULES.items() if frameworks(text)}
    assert "pytorch_lightning" in found["adapters/lightning.py"]
    # A dump of a BatchEncoding is loaded as one, where transformers is installed.
    assert found.pop("batches/stored.py") == {"transformers"}
    assert [name for name in found if not name.startswith(("adapters/", "demo/", "tools/lightning_replay.py"))] == []


def test_few_files_know_of_cuda():
    found = {name for name, text in MODULES.items() if re.search(r"(?<!call )torch\.cuda\.|pynvml", text)}
    homes = "memory/", "demo/", "private/torch.py", "rescue/retry.py", "splitting/trials.py"
    assert "memory/cuda.py" in found
    assert [name for name in found if not name.startswith(homes)] == []


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import memguard, memguard.cli.main", {"torch", "numpy", "lhotse", "pytorch_lightning", "lightning"}),
        ("import memguard.planning.planner, memguard.tools.export; from memguard import is_oom", {"torch"}),
        (
            "from memguard import MemoryBatchSampler, MemoryBucketingSampler",
            {"memguard.rescue.stage", "memguard.diagnostics"},
        ),
        (
            "from memguard import Guard, load_dump, MemoryBatchSampler; "
            "import memguard.tools.replay, memguard.tools.lightning_replay",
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
