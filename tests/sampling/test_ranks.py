"""Real ranks share one stream, and agree on its plan."""

from collections import Counter
from dataclasses import replace

import pytest

from memguard import MemGuard, MemoryBatchSampler
from tests.ranks import ddp, run_ranks
from tests.sampling.data import make_cuts, was_rescued
from tests.sampling.test_guarded import SIZES, cut_loader, index_loader
from tests.sampling.test_resume import KillAt, Killed
from tests.toy import Toy, events, lengths, loader, pl, trainer

pytestmark = pytest.mark.slow

LIMITS = ("12MiB", "5MiB", "8MiB")


def train(rank, folder, world_size, max_duration=None, kill_at=None, resumes=False, epochs=1):
    """The ranks differ in memory and in workers."""
    model, guard = Toy(), MemGuard(memory_limit=LIMITS[rank])
    data = cut_loader(make_cuts(SIZES), workers=2 * (rank == 0), max_duration=max_duration, buffer_size=400)
    callbacks = [pl.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=kill_at), KillAt(kill_at)]
    options = {"use_distributed_sampler": False, "enable_checkpointing": bool(kill_at), "max_epochs": epochs}
    fitter = trainer(folder, guard, *callbacks * bool(kill_at), **ddp(world_size), **options)
    try:
        fitter.fit(model, data, ckpt_path=folder / "last.ckpt" if resumes else None)
    except Killed:
        del model.batches[kill_at:]
    return model.batches, guard.stats


def assert_each_trained(outcomes, times, padding):
    counts = Counter(row for outcome in outcomes for batch in outcome.value[0] for row in batch)
    assert sorted(counts) == list(range(len(SIZES)))
    assert min(counts.values()) == times
    assert counts.total() - times * len(SIZES) <= padding


@pytest.mark.parametrize("max_duration", [None, 30])
def test_unlike_ranks_take_the_same_steps_and_train_everything_once(tmp_path, max_duration):
    outcomes = run_ranks(train, tmp_path, 3, max_duration, None, False, 2, world_size=3)
    assert len({len(outcome.value[0]) for outcome in outcomes}) == 1
    assert_each_trained(outcomes, times=2, padding=2 * 2)
    assert (outcomes[1].value[1].ooms > 0) is bool(max_duration)
    steps = [events(tmp_path, "step", rank)[-25:-1] for rank in range(3)]
    assert not any(was_rescued(step) for own in steps for step in own)
    assert 0.8 < max(step["batch_peak_bytes"] / step["capacity_bytes"] for step in steps[1]) <= 0.86
    peaks = [[step["batch_peak_bytes"] for step in together] for together in zip(*steps, strict=True)]
    assert sorted(min(together) / max(together) for together in peaks)[len(peaks) // 4] > 0.8


@pytest.mark.parametrize("world_size", [2, 3])
def test_resuming_on_the_same_or_another_number_of_ranks(tmp_path, world_size):
    first = run_ranks(train, tmp_path, 2, None, 35)
    second = run_ranks(train, tmp_path, world_size, None, None, True, world_size=world_size)
    assert_each_trained(first + second, times=1, padding=world_size - 1)
    assert ("world size of 2, and this run has 3" in second[0].output) is (world_size == 3)


def misconfigured(rank, folder, fault):
    data = index_loader(lengths(300, seed=rank * (fault == "data")), seed=rank * (fault == "seed"), num_buckets=1)
    options = {"use_distributed_sampler": fault == "flag"}
    trainer(folder, MemGuard(memory_limit="8MiB"), **ddp(), **options).fit(Toy(), data)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("flag", "use_distributed_sampler=False"), ("data", "the same data"), ("seed", "the same data")],
)
def test_what_would_lose_data_is_refused_on_every_rank(tmp_path, fault, words):
    assert all(words in outcome.error for outcome in run_ranks(misconfigured, tmp_path, fault, may_fail=True))


def reads_its_own(rank, folder, limits):
    data = index_loader([(100, 10)] * 200, max_frames=1000, world_size=1, rank=0)
    guard = MemGuard(memory_limit=limits[rank])
    trainer(folder, guard, **ddp(), use_distributed_sampler=False, max_epochs=2).fit(Toy(), data)
    return guard.stats.steps


def test_ranks_with_their_own_data_stop_rather_than_hang_when_one_runs_out(tmp_path):
    assert [outcome.value for outcome in run_ranks(reads_its_own, tmp_path, ("16MiB", "16MiB"))] == [40, 40]
    outcomes = run_ranks(reads_its_own, tmp_path, ("16MiB", "3MiB"), may_fail=True)
    assert all("out of data while others have more" in outcome.error for outcome in outcomes)


def ends_abruptly(rank, folder, options):
    data = index_loader([(100, 10)] * (60, 150)[rank], max_frames=500, buffer_size=10, world_size=1, rank=0)
    trainer(folder, MemGuard(memory_limit="16MiB"), **ddp(), use_distributed_sampler=False, **options).fit(Toy(), data)


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 1000}])
def test_and_so_they_do_with_a_buffer_of_few_batches(tmp_path, options):
    outcomes = run_ranks(ends_abruptly, tmp_path, options, may_fail=True)
    assert all("out of data while others have more" in outcome.error for outcome in outcomes)


def test_a_shrink_after_one_rank_has_drawn_the_end_adds_no_step_on_the_other():
    options = {"max_frames": 2000, "buffer_size": 160, "drop_last": True, "world_size": 2}
    ahead, behind = (MemoryBatchSampler([100] * 198, rank=rank, **options) for rank in range(2))
    steps, batches = len(list(ahead)), iter(behind)
    next(batches)
    smaller = replace(behind.core.plan, reach_size=5)
    behind.core.schedule(smaller, max(ahead.core.next_step, behind.core.next_step))
    assert 1 + len(list(batches)) == steps == 4


def with_a_corrupt_transcript(rank, folder, options, is_cropped):
    given = [(110, 90_000) if row in (700, 1199) else size for row, size in enumerate(SIZES)]
    sampler = MemoryBatchSampler(*zip(*given, strict=True), buffer_size=200, num_buckets=4, **options)
    model, guard = Toy(), MemGuard(memory_limit="4MiB", max_offload_bytes="8MiB")
    data = loader(SIZES if is_cropped else given, batch_sampler=sampler)
    trainer(folder, guard, **ddp(), use_distributed_sampler=False).fit(model, data)
    return model.times_trained[:1200].bool().tolist(), guard.skipped_ids


@pytest.mark.parametrize("is_cropped", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_frames": 600}], ids=["growing", "ceiling"])
def test_an_example_is_left_out_only_if_it_is_hopeless_as_loaded(tmp_path, options, is_cropped):
    first, second = (each.value for each in run_ranks(with_a_corrupt_transcript, tmp_path, options, is_cropped))
    left_out = [] if is_cropped else [700, 1199]
    assert [row for row, is_trained in enumerate(first[0]) if not is_trained] == left_out
    assert sorted(map(int, first[1] + second[1])) == left_out
