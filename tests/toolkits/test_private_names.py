"""SpeechBrain's private names are used once, so that a release which moves one fails here, and not in a run."""

import pytest
import torch

from memguard.private import speechbrain as private


def test_a_padded_batch_keeps_its_own_books():
    module = pytest.importorskip("speechbrain.dataio.batch")
    batch = module.PaddedBatch([{"sig": torch.ones(length)} for length in (2, 3, 4)])
    assert vars(batch)[private.BATCH_SIZE_ATTRIBUTE] == 3
    assert [name for name in vars(batch) if not name.startswith(private.BOOKKEEPING_PREFIX)] == ["sig"]
