"""A growing sampler keeps every tensor under a kernel's 32-bit index limit, although memory would allow more."""

import statistics

import pytest
import torch

from memguard import MemGuard, MemoryBatchSampler, Signature
from memguard.memory.bounds import IndexLimit
from memguard.rescue.recompute import Recomputer
from tests.ranks import ddp, run_ranks
from tests.rescue.rig import is_watched
from tests.toy import ROOMY, Toy, events, fit, lengths, loader, trainer

SIZES = lengths(2500, frames=(10, 60), tokens_a_frame=(0.05, 0.5))
#: From batch size, frames and tokens. Each passes 2^31 elements at some 30 usual examples.
SHAPES = {
    "conv": lambda b, t, u: (b, t, 2**21),
    "attention": lambda b, t, u: (b, 2**16, t, t),
    "joint": lambda b, t, u: (b, t, u + 1, 2**17),
    "flat logits": lambda b, t, u: (b * (t + 3 * u), 2**20),
    "fixed window": lambda b, t, u: (b, 2**26),
}


class Wide(Toy):
    """Its largest tensor is a view, which takes no memory."""

    def __init__(self, shape):
        super().__init__(width=4)
        self.shape_of, self.shares = SHAPES[shape], []

    def loss(self, batch):
        wide = torch.zeros(()).expand(self.shape_of(*batch["features"].shape[:2], batch["tokens"].shape[1]))
        self.shares.append(wide.numel() / 2**31)
        return super().loss(batch)


def data(sizes=SIZES, workers=0, **options):
    sampler = MemoryBatchSampler(*zip(*sizes, strict=True), shuffle=True, num_buckets=4, **options)
    return loader(sizes, batch_sampler=sampler, num_workers=workers)


def check(shares):
    assert max(shares) < 1
    assert statistics.median(shares[-20:]) > 0.4


@pytest.mark.parametrize("shape", SHAPES)
def test_batches_grow_to_the_limit_and_never_past_it(tmp_path, shape):
    sizes = [*SIZES, *[(150, 70)] * 40]  # Far past the last bucket's usual example.
    fit(tmp_path, model := Wide(shape), data(sizes))
    check(model.shares)
    assert model.times_trained[: len(sizes)].tolist() == [1] * len(sizes)


def test_so_they_do_behind_workers_that_prefetch_and_with_one_length(tmp_path):
    fit(tmp_path, model := Wide("joint"), data([(40, 10)] * 2000, workers=2))
    check(model.shares)


def test_with_the_limit_lowered_it_holds_for_real_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(IndexLimit, "most_elements", 300_000)
    fit(tmp_path, Toy(), data(), max_steps=60)
    shapes = [Signature(**step["signature"]) for step in events(tmp_path, "step")]
    check([shape.batch_size * shape.frames * shape.tokens * 32 / 400_000 for shape in shapes])


def test_a_step_that_is_watched_only_for_its_tensors_sizes_does_not_record_its_blocks(tmp_path, monkeypatch):
    """Recording copies the blocks' inputs to the host, which can take several steps' time."""
    model, watched, recorded, recording = Toy(), [], [], Recomputer.recording

    def spy(*args, trusted_bytes, **kwargs):
        recorded.extend([model.global_step] * (not trusted_bytes))
        return recording(*args, trusted_bytes=trusted_bytes, **kwargs)

    monkeypatch.setattr(Recomputer, "recording", spy)
    monkeypatch.setattr(IndexLimit, "is_unsure", lambda *_: True)
    model.on_after_backward = lambda: watched.append(is_watched())
    fit(tmp_path, model, data([*SIZES, *[(150, 70)] * 40]), limit="8MiB", max_steps=40)
    assert watched == [True] * 40
    assert 0 in recorded
    assert max(recorded) < 8


def test_weights_past_the_limit_do_not_hold_batches_down(tmp_path, monkeypatch):
    class Experts(Toy):
        def loss(self, batch):
            return super().loss(batch) + self.experts.mT.mean()

    monkeypatch.setattr(IndexLimit, "most_elements", 300_000)
    model = Experts()
    model.experts = torch.nn.Parameter(torch.zeros(4, 256, 512))
    model.on_before_optimizer_step = lambda optimizer: None
    fit(tmp_path, model, data(), max_steps=40)
    assert statistics.median(map(len, model.batches[-10:])) > 8


def test_a_recording_that_the_dataset_crops_vouches_for_no_other(tmp_path):
    given = [(6_000_000, 5) if row % 100 == 0 else size for row, size in enumerate(SIZES)]
    sampler = MemoryBatchSampler(*zip(*given, strict=True), shuffle=True)
    fit(tmp_path, model := Wide("conv"), loader(SIZES, batch_sampler=sampler))
    assert 0.5 < max(model.shares) < 1


def test_batches_that_the_user_sized_are_left_as_they_are(tmp_path):
    fit(tmp_path, model := Wide("conv"), data(max_frames=2000), max_steps=10)
    assert min(model.shares) > 1


def test_a_run_that_resumes_on_a_larger_gpu_knows_the_limit_before_its_first_batch(tmp_path):
    first, second = Wide("joint"), Wide("joint")
    fitter = trainer(tmp_path, MemGuard(memory_limit="1MiB"), max_steps=30)
    fitter.fit(first, data())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    trainer(tmp_path, MemGuard(memory_limit=ROOMY)).fit(second, data(workers=1), ckpt_path=tmp_path / "last.ckpt")
    assert max(first.shares) < 0.4
    check(second.shares)


def _on_a_rank(rank, folder):
    fit(folder, model := Wide("flat logits"), data(), use_distributed_sampler=False, **ddp())
    return model.shares


def test_ranks_agree_on_it(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(_on_a_rank, tmp_path))
    assert len(first) == len(second)
    check(first)
    check(second)
