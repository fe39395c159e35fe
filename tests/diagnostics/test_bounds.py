"""The guard's own memory stays bounded over a million steps."""

import gc
import pickle
import random

import pytest

from memguard import MemoryBatchSampler, MemoryModel, Signature
from memguard.diagnostics.ledger import MAX_SIGNATURES, Ledger
from memguard.formats.runlog import StepRecord, is_logged
from tests.toy import Toy, fit, loader


@pytest.mark.slow
def test_a_third_of_a_million_signatures():
    ledger, model, rng, sizes = Ledger(), MemoryModel(), random.Random(0), []
    for count in range(330_000):
        signature = Signature(1 + rng.getrandbits(8), 1 + rng.getrandbits(11), count % 300)
        peak_bytes = 1000 * signature.batch_size * signature.frames
        ledger.add(StepRecord(count, count, signature, 0, peak_bytes, 0, peak_bytes, None, 0, 0, 2**35, 2**34))
        if count % 50 == 0:
            model.observe(signature, peak_bytes)
            model.predict(signature)
        if count in (110_000, 329_999):
            sizes.append(len(pickle.dumps((ledger, model))))
    assert len(ledger.table()) == MAX_SIGNATURES
    assert sizes[1] < 1.1 * sizes[0] < 3_000_000


def test_the_run_log_thins_out():
    assert all(map(is_logged, range(2000)))
    assert sum(map(is_logged, range(1_000_000))) < 7000


@pytest.mark.slow
def test_nothing_else_in_a_run_grows_with_its_steps(tmp_path):
    class Counted(Toy):
        counts = ()

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step in (400, 900):
                gc.collect()
                ours = (type(item) for item in gc.get_objects())
                self.counts += (sum(str(kind.__module__).startswith("memguard") for kind in ours),)

    sizes, model = [(10, 2)] * 50, Counted(width=4)
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), max_frames=20)
    fit(tmp_path, model, loader(sizes, batch_sampler=sampler), max_steps=901)
    assert model.counts[1] - model.counts[0] < 50
