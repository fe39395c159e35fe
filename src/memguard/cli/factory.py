"""Finding the user's function from ``pkg.module:name`` or ``file.py:name``."""

import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any


def find_factory(reference: str) -> Callable[[], Any]:
    source, _, name = reference.strip().rpartition(":")
    if not source or not name:
        raise ValueError("give pkg.module:factory or file.py:factory")
    sys.path.insert(0, str(Path.cwd()))
    module = _import_file(Path(source).expanduser().resolve()) if source.endswith(".py") else import_module(source)
    factory: object = reduce(getattr, name.split("."), module)
    if not callable(factory):
        raise TypeError(f"{name} is a {type(factory).__name__}, not a function")
    if hasattr(factory, "named_parameters") and not isinstance(factory, type):
        raise TypeError(f"{name} is a model. Give a function that takes no arguments and returns it")
    return factory


def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, since a dump finds a batch's classes by their module's name."""
    name = path.stem if path.stem not in sys.modules else f"_memguard_{path.stem}"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
