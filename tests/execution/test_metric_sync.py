"""One rank splits a validation step that syncs a torchmetrics sum."""

import torch
from torch import nn
from torchmetrics import SumMetric

from memguard import MemGuard
from tests.ranks import ddp, run_ranks
from tests.toy import ROOMY, Toy, lengths, loader, trainer

#: How the step uses its metric, and after how many syncs a batch of more than three rows fails.
CASES = [("reset", 0), ("reset", 1), ("forward", 0), ("running", 0), ("fused", 0), ("fused", 1), ("fused", 3)]


class Counting(Toy):
    def __init__(self, style, fails_after):
        super().__init__()
        self.style, self.fails_after, self.counts = style, fails_after, []
        self.joint = nn.Module()
        self.joint.wer = SumMetric(dist_sync_on_step=True)
        self.joint.fuse_loss_wer, self.joint.fused_batch_size = style == "fused", 4

    def validation_step(self, batch, batch_idx):
        tokens, metric = batch["token_lens"], self.joint.wer
        for syncs, part in enumerate([*(tokens.split(4) if self.style == "fused" else [tokens]), None]):
            if syncs == self.fails_after and len(tokens) > 3:
                torch.empty(2**31, dtype=torch.uint8)
            if part is not None and self.style == "forward":
                self.counts.append(float(metric(part)))
            elif part is not None:
                metric.update(part)
                self.counts.append(float(metric.compute()))
                if self.style != "running":
                    metric.reset()


def validate(rank, folder):
    results = []
    for style, fails_after in CASES:
        model, guard = Counting(style, fails_after if rank else None), MemGuard(memory_limit=ROOMY)
        fitter = trainer(folder, guard, use_distributed_sampler=False, **ddp())
        fitter.validate(model, loader(lengths(20, seed=rank), 10), verbose=False)
        results.append((model.counts[-1] if style == "running" else sum(model.counts), guard.stats.splits))
    return results


def test_every_rank_gets_the_counts_of_the_whole_batches(tmp_path):
    total = sum(tokens for rank in (0, 1) for _, tokens in lengths(20, seed=rank))
    for rank, outcome in enumerate(run_ranks(validate, tmp_path)):
        assert outcome.value == [(total, 2 * rank)] * len(CASES)
