import gc
import os
import sys
from unittest import mock

import pytest
import torch
from hypothesis import settings

from memguard.private.torch import MODES_SUIT_COMPILED

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The guard passes over its own failures in measuring and logging. Here they fail the test, in child processes too.
os.environ["MEMGUARD_STRICT"] = "1"

# The models are tiny, and several test processes share the cores.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning's launchers leave their variables behind."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _own_compiler():
    """With torch 2.8 a process that has loaded Inductor has no watched steps, which later tests need."""
    yield
    if not MODES_SUIT_COMPILED:
        sys.modules.pop("torch._inductor.compile_fx", None)


@pytest.fixture
def forgiving(monkeypatch):
    """The guard as users have it, which goes on after a failure of its own."""
    monkeypatch.delenv("MEMGUARD_STRICT")


def pytest_collection_finish():
    gc.freeze()  # Lightning and memguard collect garbage, and would go through all that has been imported each time.


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
