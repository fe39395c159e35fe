"""What only a real GPU shows."""

import gc
import os
import statistics
import subprocess
import sys
import warnings
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import pynvml
import pytest
import torch

from memguard import MemGuard, MemoryBatchSampler, load_dump
from memguard.batches.registry import reader_of, take
from memguard.batches.tensors import map_tensors
from memguard.memory.allocator import expandable_segments, page_mib_for, user_settings
from memguard.memory.cuda import CudaMeter
from memguard.private.torch import configure_allocator
from tests.batches.helpers import assert_same, utterances
from tests.batches.lookalikes import PaddedBatch
from tests.batches.test_microbatches import alternating, named
from tests.ranks import run_ranks
from tests.rescue.rig import Net, compare
from tests.toy import Toy, dumps, events, fit, lengths, loader, too_many, trainer

pytestmark = pytest.mark.cuda

GIB, LIMIT, CUDA = 2**30, "2GiB", {"accelerator": "cuda"}
DEVICE = torch.device("cuda", 0)
SIZES, SPIKE = lengths(32), too_many(3, "middle", 2 * GIB)


@pytest.fixture(autouse=True)
def _empty_gpu():
    gc.collect()
    torch.cuda.empty_cache()


def reference(folder, model, **options):
    trainer(folder, **CUDA, **options).fit(model, loader(SIZES))
    return model


def is_expandable():
    held = torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
    segments = torch.cuda.memory_snapshot()
    (segment,) = (s for s in segments if s["address"] <= held.data_ptr() < s["address"] + s["total_size"])
    del held
    torch.cuda.empty_cache()
    return segment["is_expandable"]


def test_the_limit_covers_the_context_and_is_lifted_afterwards():
    meter = CudaMeter(DEVICE, 4 * GIB)
    gpu = meter.gpu(meter.read().reserved_bytes)
    assert (gpu.capacity_bytes, gpu.attributed) == (4 * GIB, True)
    assert 0.2 * GIB < gpu.outside_bytes < 2 * GIB
    spare_bytes = gpu.usable_bytes - meter.read().reserved_bytes
    torch.empty(spare_bytes - 2**26, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(gpu.usable_bytes + 2**26, dtype=torch.uint8, device=DEVICE)
    assert meter.read().peak_allocated_bytes >= spare_bytes - 2**26
    meter.close()
    assert torch.cuda.get_per_process_memory_fraction(0) == pytest.approx(1)


def test_more_than_the_gpu_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"1\.0 TiB, more than the .* of this GPU"):
        fit(tmp_path, Toy(), loader(SIZES), limit="1TiB", **CUDA)


def test_the_allocator_is_set_up_and_put_back():
    meter = CudaMeter(DEVICE)
    assert is_expandable()
    assert meter.has_expandable_segments
    meter.close()
    assert (is_expandable(), user_settings()) == (False, "")
    meter = CudaMeter(DEVICE, tune_allocator=False)
    assert not is_expandable()
    assert not meter.has_expandable_segments
    with expandable_segments():
        assert meter.has_expandable_segments


def test_segments_stay_fixed_if_the_first_expandable_one_fails(monkeypatch):
    monkeypatch.setattr("memguard.memory.allocator._works_on", {})
    with mock.patch.object(torch, "empty", side_effect=RuntimeError("CUDA driver error: unknown error")):
        meter = CudaMeter(DEVICE)
    with closing(meter):
        assert (is_expandable(), meter.has_expandable_segments, user_settings()) == (False, False, "")


def recovers_under_cuda_malloc_async(folder):
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for options in ({"memory_limit": 5 * GIB}, {"room_bytes": 4 * GIB}):  # Under a cap, and on a GPU that is full.
        stats = compare(folder, Net, [1, 1.1, 0.9, 1, 1, 4], "cuda", **options).stats
        assert (stats.recomputes, stats.offloads) == (1, 0), options
        assert "there is no host reserve" in (folder / "run-rank0.jsonl").read_text()
        torch.empty(6 * GIB, dtype=torch.uint8, device=DEVICE)  # The limit is lifted.


def test_cuda_malloc_async_has_no_reserve_and_still_recomputes(tmp_path):
    """torch chooses the backend when it is imported."""
    code = "import pathlib, sys, tests.test_cuda as t; t.recovers_under_cuda_malloc_async(pathlib.Path(sys.argv[1]))"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the page size cannot be set")
def test_segments_grow_by_pages_that_suit_the_gpu_and_then_by_torchs_own():
    def growth_mib():
        torch.cuda.empty_cache()
        before_bytes = torch.cuda.memory_reserved()
        with torch.cuda.stream(torch.cuda.Stream()):  # A new stream gets a new segment.
            torch.empty(2**21, dtype=torch.uint8, device=DEVICE)
        return (torch.cuda.memory_reserved() - before_bytes) / 2**20

    with closing(CudaMeter(DEVICE)):
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        assert growth_mib() == page_mib_for(free_bytes + torch.cuda.memory_reserved(), total_bytes) > 20
    assert growth_mib() == 20


def test_an_allocator_that_the_user_configured_is_left_alone():
    configure_allocator("garbage_collection_threshold:0.99")
    try:
        CudaMeter(DEVICE)
        assert not is_expandable()
    finally:
        configure_allocator("")


@pytest.mark.parametrize(("allocator", "is_mended"), [("auto", True), ("keep", False)])
def test_a_cache_that_retried_under_a_cap_is_mapped_in_one_range(tmp_path, allocator, is_mended):
    class Growing(Toy):
        def training_step(self, batch, batch_idx):
            torch.empty(4 * GIB + batch_idx * 2**26, dtype=torch.uint8, device=self.device)
            return self.loss(batch)

    # Each request is a little more than the cache holds, and the two together are more than the cap.
    options = {"allocator": allocator, "offload": False}
    with expandable_segments() if allocator == "keep" else nullcontext():
        guard = fit(tmp_path, Growing(), loader([(60, 20)] * 20, 2), "8GiB", options, **CUDA)
    retried = [step["count"] for step in events(tmp_path, "step") if step["retries"]]
    assert retried == ([1] if is_mended else list(range(1, 10)))
    assert guard.stats.ooms == 0
    assert guard.stats.peak_allocated_bytes < 5 * GIB


def test_without_a_cap_no_memory_is_taken_ahead():
    with closing(CudaMeter(DEVICE)) as meter:
        reserved_bytes = meter.read().reserved_bytes
        meter.mend_cache()
        assert meter.read().reserved_bytes == reserved_bytes


def test_it_works_without_nvml(tmp_path, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert fit(tmp_path, Toy(spike=SPIKE), loader(SIZES), LIMIT, **CUDA).stats.offloads == 4
    assert not load_dump(dumps(tmp_path)[0]).incident.memory.attributed


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_in_a_trainer(tmp_path, precision):
    model, options = Toy("token_mean", spike=SPIKE), {"precision": precision, "accumulate_grad_batches": 2}
    assert fit(tmp_path, model, loader(SIZES), LIMIT, **CUDA, **options).stats.offloads == 4
    torch.testing.assert_close(model.state_dict(), reference(tmp_path, Toy("token_mean"), **options).state_dict())


def test_a_usual_step_gains_no_synchronisation_and_the_weights_are_bit_identical(tmp_path):
    class Watched(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            warnings.warn("next step", stacklevel=1)
            torch.cuda.set_sync_debug_mode("warn")

        def on_train_end(self):
            torch.cuda.set_sync_debug_mode("default")

    def run(*guard):
        model, sampler = Watched(), MemoryBatchSampler(*zip(*lengths(400), strict=True), max_frames=600)
        model.norm = torch.nn.BatchNorm1d(4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer(tmp_path, *guard, **CUDA, deterministic=True).fit(
                model, loader(lengths(400), batch_sampler=sampler)
            )
        _, *steps = " ".join(str(warning.message) for warning in caught).split("next step")
        return model, [step.count("synchronizing CUDA operation") for step in steps]

    run()
    try:
        (plain, plain_waits), (guarded, guarded_waits) = run(), run(MemGuard())
    finally:
        torch.use_deterministic_algorithms(False)
    gained = [ours - theirs for ours, theirs in zip(guarded_waits, plain_waits, strict=True)]
    assert sum(plain_waits) > 0
    assert len(gained) > 32
    assert not any(gained[2:-1]), gained
    assert all(map(torch.equal, plain.parameters(), guarded.parameters()))


def as_lhotse_collates(examples):
    inputs, frames, _, _ = alternating(examples)
    starts, rows = torch.zeros_like(frames), torch.arange(len(examples))
    return {"inputs": inputs, "supervisions": {"sequence_idx": rows, "start_frame": starts, "num_frames": frames}}


@pytest.mark.parametrize("collate", [alternating, named, as_lhotse_collates, PaddedBatch])
def test_only_the_first_microbatch_of_a_batch_waits_for_the_device(collate):
    batch = collate(utterances([(9, 4), (7, 5), (6, 2), (3, 3)]))
    reader = reader_of(map_tensors(batch, torch.Tensor.cuda))
    reader.take([0, 1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        piece = reader.take([2, 3])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(map_tensors(piece, torch.Tensor.cpu), take(batch, [2, 3]))


def test_many_rescues_leave_memory_where_it_began(tmp_path):
    guard = fit(tmp_path, Toy(spike=SPIKE), loader([(60, 20)] * 160, 4), LIMIT, **CUDA)
    assert guard.stats.offloads == 40
    assert len({step["resting_bytes"] for step in events(tmp_path, "step")[3:]}) == 1


def test_the_snapshot_opens_with_weights_only(tmp_path):
    fit(tmp_path, Toy(spike=SPIKE), loader(SIZES[:8]), LIMIT, {"dump_snapshot": True}, **CUDA)
    snapshot = torch.load(dumps(tmp_path)[0], weights_only=True)["snapshot"]
    assert snapshot["segments"]
    assert any(entry["action"] == "oom" for entry in snapshot["device_traces"][0])


NEIGHBOUR = (
    "import sys, torch; x = torch.empty({}, dtype=torch.uint8, device='cuda'); print(flush=True); sys.stdin.read()"
)


def test_the_plan_makes_way_for_another_process_and_moves_back(tmp_path):
    total_bytes = torch.cuda.get_device_properties(0).total_memory

    class Crowded(Toy):
        def loss(self, batch):
            size, frames, _ = batch["features"].shape
            held = [
                torch.empty(frames * total_bytes // 2000, dtype=torch.uint8, device=self.device) for _ in range(size)
            ]
            return super().loss(batch) + 0 * len(held)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 60:
                torch.cuda.empty_cache()
                command = [sys.executable, "-c", NEIGHBOUR.format(total_bytes // 3)]
                self.neighbour = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                self.neighbour.stdout.readline()
            elif self.global_step == 100:
                self.neighbour.communicate(timeout=60)

    sizes = lengths(4000)
    data = loader(sizes, batch_sampler=MemoryBatchSampler(*zip(*sizes, strict=True), shuffle=True, num_buckets=4))
    guard = fit(tmp_path, Crowded(), data, None, **CUDA, max_steps=180)
    steps = events(tmp_path, "step")
    alone, crowded, again = (
        statistics.median(s["real_frames"] for s in steps[end - 20 : end]) for end in (60, 100, 180)
    )
    assert steps[90]["other_process_bytes"] > total_bytes // 3
    assert crowded < 0.7 * alone
    assert again == pytest.approx(alone, rel=0.12)
    assert guard.stats.skipped_examples == 0
    assert "other_process" in {notice["kind"] for notice in events(tmp_path, "notice")}
    assert "memory outside this process's allocator changed" in {plan["reason"] for plan in events(tmp_path, "plan")}


def kills_the_context(rank, folder):
    class OutOfRange(Toy):
        def training_step(self, batch, batch_idx):
            print("attempt", batch_idx)
            loss = self.loss({**batch, "tokens": batch["tokens"] + 100 * batch_idx})
            torch.cuda.synchronize()
            return loss

    fit(folder, OutOfRange(), loader(SIZES), None, **CUDA)


def test_a_broken_context_is_never_tried_again(tmp_path):
    (outcome,) = run_ranks(kills_the_context, tmp_path, world_size=1, may_fail=True)
    assert "device-side assert" in outcome.error
    assert outcome.output.count("attempt 1") == 1
    assert "no memory problem" in outcome.output
    assert [load_dump(path).diagnosis.cause for path in dumps(tmp_path)] == ["not_oom"]
