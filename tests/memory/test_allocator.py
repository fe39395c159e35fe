import pytest

from memguard.memory.allocator import page_mib_for
from memguard.units import GIB


@pytest.mark.parametrize(("gib", "page_mib"), [(0.5, 20), (15.8, 20), (31.75, 60), (79.2, 160), (139.8, 280)])
def test_a_large_gpu_gets_large_pages_and_a_small_one_torchs_own(gib, page_mib):
    assert page_mib_for(int(gib * GIB), int(gib * GIB)) == page_mib


@pytest.mark.parametrize(("cap_gib", "page_mib"), [(0.5, 20), (2, 20), (8, 40), (15.8, 80), (31.75, 160), (60, 160)])
def test_pages_stay_a_small_share_of_a_cap(cap_gib, page_mib):
    assert page_mib_for(int(79.2 * GIB), int(cap_gib * GIB)) == page_mib
