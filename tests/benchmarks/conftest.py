import logging

import pytest


@pytest.fixture(autouse=True)
def _own_log_level():
    """Some benchmarks silence the guard."""
    level = (logger := logging.getLogger("memguard")).level
    yield
    logger.setLevel(level)
