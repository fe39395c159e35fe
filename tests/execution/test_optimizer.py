import pytest
import torch

from memguard.memory.footprint import make_lean
from memguard.patches import Patches

WEIGHT_BYTES = 4000


@pytest.mark.parametrize(
    ("free_weights", "goes_lean", "is_cured"),
    [(0, True, False), (1, True, False), (2, True, True), (3, True, True), (4, False, False)],
)
def test_adam_goes_lean_unless_its_state_and_temporaries_fit(free_weights, goes_lean, is_cured):
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.zeros(WEIGHT_BYTES // 4))])
    with Patches() as patches:
        assert make_lean(optimizer, free_weights * WEIGHT_BYTES, patches, foreach_is_default=True) is is_cured
        assert optimizer.param_groups[0]["foreach"] is (False if goes_lean else None)
    assert optimizer.param_groups[0]["foreach"] is None
