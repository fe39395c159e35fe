"""What only a real GPU shows."""

import gc
import os
import statistics
import subprocess
import sys
import warnings
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pynvml
import pytest
import torch

from memguard import MemGuard, MemoryBatchSampler, load_dump
from memguard.batches.registry import reader_of, take
from memguard.batches.tensors import map_tensors
from memguard.memory.allocator import _configure, expandable_segments, page_mib_for, user_settings
from memguard.memory.cuda import CudaMeter
from tests.batches.helpers import assert_same, utterances
from tests.batches.lookalikes import PaddedBatch
from tests.batches.test_microbatches import alternating, named
from tests.execution.test_gradient import PLACES, SIZES, Counting
from tests.execution.test_outputs import Returning
from tests.ranks import run_ranks
from tests.toy import Toy, dumps, events, fit, gradient_error, lengths, loader, too_many, trainer, trying_every_batch

pytestmark = pytest.mark.cuda

GIB, LIMIT, CUDA = 2**30, "2GiB", {"accelerator": "cuda"}
DEVICE = torch.device("cuda", 0)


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
    expected = reference(folder, Toy("token_mean"))
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    for limit, place, size in [(None, "forward", 2 * total_bytes), ("4GiB", "middle", 4 * GIB)]:
        model, run = Toy("token_mean", spike=too_many(3, place, size)), folder / place
        guard = fit(run, model, loader(SIZES), limit, {"dump_snapshot": True}, **CUDA)
        assert (guard.stats.splits, guard.stats.skipped_examples) == (4, 0)
        assert gradient_error(model, expected) < 1e-5
        assert load_dump(dumps(run)[0]).incident.memory.capacity_bytes == (4 * GIB if limit else total_bytes)
        assert all(0 < step["batch_peak_bytes"] < GIB for step in events(run, "step"))
    torch.empty(5 * GIB, dtype=torch.uint8, device=DEVICE)  # The limit is lifted.


def test_cuda_malloc_async_with_and_without_a_limit(tmp_path):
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
        _, total_bytes = torch.cuda.mem_get_info()
        assert growth_mib() == page_mib_for(total_bytes, total_bytes)
    assert growth_mib() == 20


def test_an_allocator_that_the_user_configured_is_left_alone():
    _configure("garbage_collection_threshold:0.99")
    try:
        CudaMeter(DEVICE)
        assert not is_expandable()
    finally:
        _configure("")


@pytest.mark.parametrize(("allocator", "is_mended"), [("auto", True), ("keep", False)])
def test_a_cache_that_retried_under_a_cap_is_mapped_in_one_range(tmp_path, allocator, is_mended):
    class Growing(Toy):
        def training_step(self, batch, batch_idx):
            torch.empty(4 * GIB + batch_idx * 2**26, dtype=torch.uint8, device=self.device)
            return self.loss(batch)

    # Each request is a little more than the cache holds, and the two together are more than the cap.
    with expandable_segments() if allocator == "keep" else nullcontext():
        guard = fit(tmp_path, Growing(), loader([(60, 20)] * 20, 2), "8GiB", {"allocator": allocator}, **CUDA)
    retried = [step["count"] for step in events(tmp_path, "step") if step["retries"]]
    assert retried == ([1] if is_mended else list(range(1, 10)))
    assert guard.stats.ooms == 0
    assert guard.stats.peak_allocated_bytes < 5 * GIB


def test_without_a_cap_no_memory_is_taken_ahead():
    with closing(CudaMeter(DEVICE)) as meter:
        reserved_bytes = meter.read().reserved_bytes
        meter.mend_cache()
        assert meter.read().reserved_bytes == reserved_bytes


@pytest.mark.parametrize("request_bytes", [2**23, 16 * GIB], ids=["left_full", "left_empty"])
def test_a_cache_that_is_fitted_after_an_oom_serves_large_and_small_tensors_without_a_retry(request_bytes):
    take_bytes = partial(torch.empty, dtype=torch.uint8, device=DEVICE)
    with closing(CudaMeter(DEVICE, 8 * GIB)) as meter:
        with suppress(torch.OutOfMemoryError):
            [take_bytes(request_bytes) for _ in range(2000)]
        meter.fit_cache(3 * GIB)
        fitted = meter.read()
        assert fitted.reserved_bytes - fitted.allocated_bytes == pytest.approx(3 * GIB, rel=0.2)
        held = [take_bytes(size) for size in (2 * GIB, *[2**19] * 100)]
        assert meter.read().retries == fitted.retries
        assert meter.read().reserved_bytes - fitted.reserved_bytes <= sum(tensor.nbytes for tensor in held[1:]) + 2**21


def test_it_works_without_nvml(tmp_path, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert fit(tmp_path, Toy(spike=too_many(3, "middle")), loader(SIZES), LIMIT, **CUDA).stats.splits == 4
    assert not load_dump(dumps(tmp_path)[0]).incident.memory.attributed


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_gradient_and_the_logs(tmp_path, place, accumulate):
    model = Counting(reduction="token_mean", spike=too_many(3, place), checkpointing="reentrant")
    with trying_every_batch():
        fit(tmp_path, model, loader(SIZES), LIMIT, **CUDA, accumulate_grad_batches=accumulate)
    expected = reference(tmp_path, Counting(reduction="token_mean"), accumulate_grad_batches=accumulate)
    assert gradient_error(model, expected) < 1e-5
    assert model.seen == 32
    torch.testing.assert_close(model.trainer.callback_metrics, expected.trainer.callback_metrics)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(tmp_path, precision):
    class Unscaled(Toy):
        def loss(self, batch):
            return super().loss(batch) / 64  # So that the first loss scale overflows nothing.

    model = Unscaled("token_mean", spike=too_many(3, "middle"))
    fit(tmp_path, model, loader(SIZES), LIMIT, **CUDA, precision=precision)
    assert gradient_error(model, reference(tmp_path, Unscaled("token_mean"), precision=precision)) < 0.02


@pytest.mark.parametrize(("width", "home"), [(2**21, "cuda"), (2**25, "cpu")])
def test_large_outputs_come_back_to_the_gpu_if_they_fit(tmp_path, width, home):
    def make(losses):
        return losses.sum(1, keepdim=True).repeat(1, width)

    model, expected = Returning(make, spike=too_many(3, "forward")), Returning(make)
    assert fit(tmp_path, model, loader(SIZES[:8]), LIMIT, **CUDA).stats.skipped_examples == 0
    trainer(tmp_path, **CUDA).fit(expected, loader(SIZES[:8]))
    assert model.extra.device.type == home
    torch.testing.assert_close(model.extra, expected.extra, check_device=False, rtol=1e-4, atol=0)


def test_inductor(tmp_path):
    model = Toy("token_mean", spike=too_many(3, "middle"))
    model.block.compile(dynamic=True)
    assert fit(tmp_path, model, loader(SIZES), LIMIT, **CUDA).stats.splits == 4
    assert gradient_error(model, reference(tmp_path, Toy("token_mean"))) < 1e-5


def test_only_steps_that_compare_parameters_gain_a_synchronisation_and_the_weights_are_bit_identical(tmp_path):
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
    # Steps 1, 2, 4, 8 and so on read the parameters' norms before and after, to find edits through .data.
    assert all(count <= 2 * (step.bit_count() == 1) for step, count in enumerate(gained, 1)), gained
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


def test_the_oom_that_torchaudio_hides(tmp_path):
    rnnt_loss = pytest.importorskip("torchaudio.functional").rnnt_loss

    class Transducer(Toy):
        def loss(self, batch):
            size, frames, _ = batch["features"].shape
            scores = self.join.bias.repeat(1000)[:8000]
            logits = scores.expand(size, frames, batch["tokens"].shape[1] + 1, 8000).contiguous()
            return rnnt_loss(logits, batch["tokens"].int(), batch["feature_lens"].int(), batch["token_lens"].int(), 0)

    # The logits take 2.4 GiB, and the loss's own gradient as much again.
    guard = fit(tmp_path, Transducer(), loader([(200, 50)] * 8), "5GiB", **CUDA)
    assert (guard.stats.splits, guard.stats.offloads) == (1, 0)
    assert load_dump(dumps(tmp_path)[0]).incident.error.kind == "oom"


def test_a_thousand_ooms_leave_memory_where_it_began(tmp_path):
    class Flaky(Toy):
        def training_step(self, batch, batch_idx):
            self.spike = too_many(1, PLACES[batch_idx % 4]) if batch_idx > 1 else None
            return self.loss(batch)

    with trying_every_batch():
        guard = fit(tmp_path, Flaky(), loader([(60, 20)] * 2004, 2), LIMIT, {"loss_reduction": "mean"}, **CUDA)
    assert guard.stats.ooms == 1000
    assert len({step["resting_bytes"] for step in events(tmp_path, "step")[3:]}) == 1


def test_the_snapshot_opens_with_weights_only(tmp_path):
    fit(tmp_path, Toy(spike=too_many(3, "middle")), loader(SIZES[:8]), LIMIT, {"dump_snapshot": True}, **CUDA)
    snapshot = torch.load(dumps(tmp_path)[0], weights_only=True)["snapshot"]
    assert snapshot["segments"]
    assert any(entry["action"] == "oom" for entry in snapshot["device_traces"][0])


def test_a_lean_optimizer_step(tmp_path, capsys):
    class Wide(Toy):
        def __init__(self):
            super().__init__(optimizer="adam")
            self.ballast = torch.nn.ParameterList(torch.ones(2**24) for _ in range(32))

        def loss(self, batch):
            return super().loss(batch) + sum(row[0] for row in self.ballast)

        def on_before_optimizer_step(self, optimizer):
            pass

    # 2 GiB of weights make 8 with gradients and state, and foreach would take 2 more.
    assert fit(tmp_path, Wide(), loader(SIZES), "10GiB", **CUDA).stats.ooms == 0
    assert "foreach=False" in capsys.readouterr().out


NEIGHBOUR = (
    "import sys, torch; x = torch.empty({}, dtype=torch.uint8, device='cuda'); print(flush=True); sys.stdin.read()"
)


def test_the_plan_makes_way_for_another_process_and_moves_back(tmp_path):
    total_bytes = torch.cuda.get_device_properties(0).total_memory

    class Crowded(Toy):
        def loss(self, batch):
            size, frames, _ = batch["features"].shape
            held = torch.empty(size * frames * total_bytes // 2000, dtype=torch.uint8, device=self.device)
            return super().loss(batch) + 0 * held.ndim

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
