"""What only a GPU that is really full shows of the host reserve."""

import gc
import sys
import threading

import pytest
import torch
from torch import nn

from benchmarks.ballast import ballast
from memguard import Guard
from memguard.memory.reserve import pooled_bytes
from memguard.private.torch import configure_allocator
from tests.ranks import run_ranks
from tests.rescue.rig import GIB, Net, batch_of, compare, helps, reserve_of, train

pytestmark = pytest.mark.cuda


class Spectral(Net):
    """cuFFT, cuDNN and cuBLAS are first used when the GPU is full."""

    def __init__(self, width):
        super().__init__(width)
        self.convolution = nn.Conv1d(width, 8, 3)

    def forward(self, batch):
        held = [batch["features"].new_ones(2**23) for _ in range(128)]
        held += [batch["features"].new_ones(2**16) for _ in range(64)]
        hidden = self.encode(self.front(batch["features"]))
        spectrum = torch.fft.rfft(hidden[:, :2999], dim=1).abs()
        return self.loss(hidden, batch) + self.convolution(spectrum.mT).mean() / 100 + 0 * held[-1][0]


def cold(rank, folder, make, scales):
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    # On a full GPU cuDNN may choose a convolution that needs less workspace, and rounds differently.
    return helps(compare(folder, make, scales, "cuda", atol=1e-6 * (make is Adversarial)))


def test_a_cold_process_whose_libraries_meet_a_full_gpu(tmp_path):
    (outcome,) = run_ranks(cold, tmp_path, Spectral, [1, 1.1], world_size=1)
    assert outcome.value[2] == 2


def test_a_cold_process_whose_first_batch_is_four_times_the_gpu(tmp_path):
    (outcome,) = run_ranks(cold, tmp_path, Net, [6, 1], world_size=1)
    assert outcome.value[:2] == (1, 1)


class Adversarial(Net):
    """From the sixth step on it has a discriminator, with kernels that were never loaded."""

    def __init__(self, width):
        super().__init__(width)
        layers = [layer for _ in range(20) for layer in (nn.Conv1d(width, width, 3, padding=1), nn.Mish(), nn.ELU())]
        self.critic, self.steps = nn.Sequential(*layers), 0

    def loss(self, hidden, batch):
        self.steps += 1
        verdict = self.critic(hidden.mT).cumsum(-1).erf().var() if self.steps > 5 else 0
        return super().loss(hidden, batch) + verdict


def test_a_cold_process_whose_discriminator_starts_late(tmp_path):
    (outcome,) = run_ranks(cold, tmp_path, Adversarial, [1.2] * 8, world_size=1)
    assert outcome.value[0] == 1


def test_the_reserve_is_given_back_and_what_was_born_there_is_brought_back(tmp_path):
    model = Net(512).cuda()
    with ballast(3 * GIB), Guard(model, dump_dir=tmp_path, recompute=False) as guard:
        guard.backward(batch_of(3, "cuda"), model)
        assert reserve_of(guard).size_bytes > 2 * GIB
        guard.backward(batch_of(0.5, "cuda"), model)
        assert not any(reserve_of(guard).holds(parameter.grad) for parameter in model.parameters())
    assert guard.stats.offloads == 1
    assert guard.stats.peak_reserved_bytes <= 3.1 * GIB
    assert pooled_bytes(0) == 0
    assert torch.cuda.memory_reserved() <= 3 * GIB


@pytest.mark.parametrize("whose", ["ours", "the_users"])
def test_under_a_cap_the_reserve_does_not_count_against_it(tmp_path, whose):
    model, total_bytes = Net(512).cuda(), torch.cuda.mem_get_info()[1]
    fraction = 4 * GIB / total_bytes if whose == "the_users" else 1.0
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        with Guard(
            model, dump_dir=tmp_path, recompute=False, memory_limit=5 * GIB if whose == "ours" else None
        ) as guard:
            guard.backward(batch_of(3, "cuda"), model)
            assert total_bytes - torch.cuda.mem_get_info()[0] < 6 * GIB
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (guard.stats.ooms, guard.stats.offloads) == (1, 1)


def test_the_reserve_grows_although_a_segment_from_before_the_guard_is_past_its_limit(tmp_path):
    model = Net(512).cuda()
    torch.cuda.empty_cache()
    torch.empty(6 * GIB, dtype=torch.uint8, device="cuda")
    holder = torch.empty(GIB // 4, dtype=torch.uint8, device="cuda")  # It keeps all of that segment.
    with Guard(model, dump_dir=tmp_path, memory_limit=4 * GIB) as guard:
        guard.backward(batch_of(0.1, "cuda"), lambda batch: model(batch) + holder.new_ones(7 * GIB)[0])
    assert guard.stats.offloads == 1


@pytest.mark.parametrize("settings", ["expandable_segments:False", "max_split_size_mb:128"])
def test_with_the_users_own_allocator_settings(tmp_path, settings):
    configure_allocator(settings)
    try:
        assert compare(tmp_path, Net, [4, 1], "cuda", recompute=False).stats.offloads >= 1
    finally:
        configure_allocator("")


def test_the_generator_of_the_gpu_is_put_back_for_a_block_that_is_called_by_keyword(tmp_path):
    class ByKeyword(Net):
        def encode(self, hidden):
            for block in self.blocks:
                hidden = block(hidden=hidden)
            return hidden

    assert compare(tmp_path, ByKeyword, [3], "cuda").stats.recomputes == 1


def test_the_oom_that_torchaudio_hides(tmp_path):
    rnnt_loss = pytest.importorskip("torchaudio.functional").rnnt_loss

    class Transducer(Net):
        def forward(self, batch):
            # The logits take 1.8 GiB, and the loss's own gradient as much again.
            logits = self.head.bias.repeat(1600).expand(4, 300, 51, 8000).contiguous()
            ones = torch.ones(4, dtype=torch.int32, device="cuda")
            return rnnt_loss(logits, ones[:, None].repeat(1, 50), 300 * ones, 50 * ones, 0)

    guarded, plain = (train(Transducer, [1], "cuda", folder) for folder in (tmp_path, None))
    assert guarded.stats.offloads == 1
    torch.testing.assert_close(guarded.state, plain.state)


def test_a_watched_step_empties_the_cache_before_it_uses_the_host(tmp_path):
    def step(model, batch):
        held = [batch["features"].new_empty(GIB // 32) for _ in range(18)][::2]  # Gaps of an eighth of a GiB.
        large = batch["features"].new_ones(GIB // 4)
        assert torch.cuda.max_memory_allocated() < 3 * GIB  # The plugs do not show.
        return model(batch) + 0 * large[len(held)]

    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    trained = train(Net, [0.05] * 8, "cuda", tmp_path, step=step, offload="always")
    assert torch.cuda.memory_stats()["num_alloc_retries"] > retries + 3
    assert helps(trained) == (0, 0, 0)


def test_pools_are_filled_while_another_thread_reads_the_allocator(tmp_path):
    (outcome,) = run_ranks(beside_a_monitor, tmp_path, world_size=1)
    assert outcome.value > 0


def beside_a_monitor(rank, folder):
    def monitor():
        while True:
            torch.cuda.memory_stats_as_nested_dict()

    torch.cuda.init()
    sys.setswitchinterval(1e-4)
    threading.Thread(target=monitor, daemon=True).start()
    return train(Net, [3], "cuda", folder, recompute=False).stats.offloads


def test_steps_inside_a_pool_of_the_users_own(tmp_path):
    model, pool = Net(512).cuda(), torch.cuda.MemPool()
    with ballast(4 * GIB), Guard(model, dump_dir=tmp_path, offload="always") as guard:
        while guard.stats.steps < 3 or reserve_of(guard).is_pinning:
            guard.backward(batch_of(0.05, "cuda"), model)
        with torch.cuda.use_mem_pool(pool):
            guard.backward(batch_of(0.7, "cuda"), model)
    assert guard.stats.ooms == 0
