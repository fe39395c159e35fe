import pytest

from memguard.meters.allocator import page_mib_for
from memguard.units import GIB


@pytest.mark.parametrize(
    ("gib", "page_mib"), [(0.5, 20), (15.8, 20), (31.75, 20), (39.5, 40), (79.2, 80), (139.8, 140)]
)
def test_a_large_card_gets_large_pages_and_a_small_one_torchs_own(gib, page_mib):
    assert page_mib_for(int(gib * GIB)) == page_mib
