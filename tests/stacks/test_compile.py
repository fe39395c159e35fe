import pytest
import torch

from memguard import MemGuard, MemoryBatchSampler
from memguard.private.torch import MODES_SUIT_COMPILED
from tests.toy import Toy, lengths, loader, trainer


class Plain(Toy):
    def training_step(self, batch, batch_idx):
        return self.token_losses(batch).sum(1).mean()


@pytest.mark.slow
@pytest.mark.skipif(not MODES_SUIT_COMPILED, reason="this torch compiles again under the CPU meter")
def test_growing_batches_are_compiled_a_few_times_and_then_no_more(tmp_path):
    model, sizes, compiled_at = Plain(), lengths(1500), []

    def backend(graph, inputs):
        compiled_at.append(len(model.batches))
        return graph

    torch.compiler.reset()
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), shuffle=True, num_buckets=4)
    fitter = trainer(tmp_path, MemGuard(memory_limit="16MiB"), max_steps=40)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        fitter.fit(torch.compile(model, backend=backend), loader(sizes, batch_sampler=sampler))
    assert len({len(batch) for batch in model.batches}) > 10
    assert 0 < len(compiled_at) <= 5  # Once for the first shape, and once for each size that turns out to vary.
