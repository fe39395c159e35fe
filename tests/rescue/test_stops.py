"""What a run that stops leaves behind, and what the other ranks say."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

from memguard import Guard
from tests.ranks import run_ranks
from tests.rescue.rig import MIB, ROOM, Net, batch_of
from tests.rescue.test_promise import events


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


def test_rescues_do_not_crowd_out_the_dump_of_a_stop_which_is_told_once(tmp_path):
    model = Net(32)
    with Guard(model, memory_limit=ROOM["cpu"], dump_dir=tmp_path, max_dumps=1, max_offload_bytes=2 * MIB) as guard:
        guard.backward(batch_of(3, "cpu"), model)
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                guard.backward(batch_of(1, "cpu"), lambda batch: [torch.ones(MIB // 16) for _ in range(64)])
    assert [(event["phase"], event["dump"] is not None) for event in events(tmp_path, "oom")] == [
        ("forward", True),
        ("forward", True),
        ("forward", False),
    ]
    assert guard.stats.ooms == 3
