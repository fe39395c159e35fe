import gc
import os
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import settings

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


@pytest.fixture
def forgiving(monkeypatch):
    """The guard as users have it, which goes on after a failure of its own."""
    monkeypatch.delenv("MEMGUARD_STRICT")


def pytest_collection_finish():
    gc.freeze()  # Lightning and memguard collect garbage, and would go through all that has been imported each time.


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run what the markers one_in and costly leave out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-cases"):
        counts, kept, left_out = Counter(), [], []
        for item in items:
            mark, test = item.get_closest_marker("one_in"), item.nodeid.partition("[")[0]
            is_left_out = item.get_closest_marker("costly") or (mark and counts[test] % mark.args[0])
            (left_out if is_left_out and not item.get_closest_marker("cuda") else kept).append(item)
            counts[test] += 1
        items[:] = kept
        config.hook.pytest_deselected(items=left_out)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
