"""What the other ranks say when one stops the run."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

from memguard import Guard
from tests.ranks import run_ranks


def stop_and_then_fail(rank, folder):
    """Rank 1 stops the first run. Rank 0 fails in the second while rank 1 has yet to begin it."""
    dist.init_process_group("gloo")
    model = nn.Linear(8, 256)
    options = {"memory_limit": "1MiB", "on_oom": "raise"}
    with suppress(RuntimeError), Guard(model, dump_dir=folder / "first", **options) as guard:
        if rank == 0:
            dist.barrier()
            raise RuntimeError("a collective has failed")
        guard.backward({"x": torch.randn(64, 50, 8)}, lambda batch: model(batch["x"]).mean())
    if rank == 1:
        dist.barrier()
    else:
        with pytest.raises(KeyError), Guard(model, dump_dir=folder / "second", **options) as guard:
            guard.backward({"x": torch.randn(2, 5, 8)}, lambda batch: batch["typo"])
    dist.barrier()


def test_a_ranks_reason_is_given_for_its_own_run_and_no_later_one(tmp_path):
    run_ranks(stop_and_then_fail, tmp_path)
    assert "rank 1 stopped the run" in (tmp_path / "first/run-rank0.jsonl").read_text()
    assert "stopped the run" not in (tmp_path / "second/run-rank0.jsonl").read_text()
