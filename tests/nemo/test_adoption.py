"""``adopt_sampler`` on the samplers that the real NeMo builds."""

import tarfile
from itertools import islice

import pytest
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

from memguard import MemGuard, MemoryBatchSampler
from memguard.patches import Patches
from memguard.private.nemo import is_broadcasting
from memguard.sampling.loaders import find_sampler, has_sampler
from tests.nemo import tiny
from tests.ranks import ddp, run_ranks
from tests.sampling.data import is_allowed, was_rescued
from tests.toy import events, trainer

IN_TOKENS = {"use_multimodal_sampling": True, "token_equivalent_duration": 0.08, "use_bucketing": True}
TOKEN_BINS = [48, 64, 96, 256]
TABLE = {"bucket_duration_bins": [[2.0, 18], [2.0, 60], [4.0, 30], [4.0, 90]], "bucket_batch_size": [16, 4, 8, 2]}
SALM_SAMPLING = {
    "batch_size": {"batch_size": 16},
    "batch_tokens": {**IN_TOKENS, "batch_tokens": 1000, "bucket_duration_bins": TOKEN_BINS},
    "bucket_batch_size": {**IN_TOKENS, "bucket_duration_bins": TOKEN_BINS, "bucket_batch_size": [24, 16, 12, 6]},
}
QUIET = {"limit_val_batches": 0, "log_every_n_steps": 10**6, "use_distributed_sampler": False}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory)


def check_ceiling(loader):
    """Every example comes once, in batches that NeMo's constraint allows. Returns their sizes."""
    inner = getattr(loader, "_source", loader)
    theirs = inner.dataset.sampler if isinstance(inner.dataset, IterableDatasetWrapper) else inner.sampler
    with Patches() as patches:
        batches = list(find_sampler(loader, "shrink", patches).sampler)
    assert all(is_allowed(theirs.constraint, batch) for batch in batches)
    ours, all_of_theirs = ([example.id for batch in each for example in batch] for each in (batches, theirs))
    assert sorted(ours) == sorted(all_of_theirs)
    assert len(ours) > tiny.COUNT / 2
    return set(map(len, batches))


@pytest.mark.parametrize(
    ("sampling", "sizes"),
    [
        (TABLE, {16, 4, 8, 2}),
        (TABLE | {"bucketing_2d_strict_mode": False}, {16, 4, 8, 2}),
        (IN_TOKENS | {"bucket_duration_bins": [25, 40, 90], "bucket_batch_size": [12, 9, 4]}, {12, 9, 4}),
        (
            IN_TOKENS | {"bucket_duration_bins": [[20, 20], [20, 60], [40, 90]], "bucket_batch_size": [9, 3, 5]},
            {9, 3, 5},
        ),
        (IN_TOKENS | {"batch_tokens": 300, "quadratic_factor": 80, "batch_size": 7, "num_buckets": 3}, {7}),
    ],
    ids=["2d", "2d_lenient", "token_bins", "2d_token_bins", "batch_tokens"],
)
def test_a_ceiling_is_a_ceiling_for_cuts(corpus, sampling, sizes):
    model = tiny.canary(corpus, None, tiny.asr_data(corpus, force_finite=True, **sampling))
    assert check_ceiling(model._train_dl) >= sizes


@pytest.mark.parametrize("sampling", SALM_SAMPLING)
def test_a_ceiling_is_a_ceiling_for_conversations_with_any_number_of_audios(corpus, sampling):
    _, data = tiny.salm(corpus, tiny.salm_data(corpus, "mixed", force_finite=True, **SALM_SAMPLING[sampling]))
    assert max(check_ceiling(data.train_dataloader())) >= 16


def fit_salm(corpus, folder, sampling, limit, steps, **options):
    guard = MemGuard(memory_limit=limit, adopt_sampler="shrink")
    trainer(folder, guard, max_steps=steps, **QUIET, **options).fit(
        *tiny.salm(corpus, tiny.salm_data(corpus, **sampling))
    )
    return guard


def check_shrunk(folder, rank=0):
    steps = events(folder, "step", rank)
    assert any(map(was_rescued, steps[:4]))
    assert not any(map(was_rescued, steps[-4:]))
    assert 0.6 < max(step["batch_peak_bytes"] / step["capacity_bytes"] for step in steps[-4:]) <= 0.87


@pytest.mark.parametrize("sampling", SALM_SAMPLING)
def test_salm_is_steered_behind_its_own_data_module(corpus, tmp_path, sampling):
    fit_salm(corpus, tmp_path, SALM_SAMPLING[sampling], "12MiB", 12)
    check_shrunk(tmp_path)


def _salm_on_a_rank(rank, folder, corpus):
    sampling = SALM_SAMPLING["batch_tokens"] | {"shard_seed": "trng", "force_map_dataset": True}
    fit_salm(corpus, folder, sampling, "12MiB", 14, **ddp(find_unused_parameters=True))


@pytest.mark.slow
def test_salm_on_two_ranks_with_nemos_default_random_seed(corpus, tmp_path):
    run_ranks(_salm_on_a_rank, tmp_path, corpus)
    check_shrunk(tmp_path, rank=1)


@pytest.mark.parametrize(("fusion", "limit"), [("randomized_round_robin", "10MiB"), ("zip", "20MiB")])
def test_each_sampler_of_a_multi_config_is_steered(corpus, tmp_path, fusion, limit):
    shared = {"use_lhotse": True, "seed": 0, "shard_seed": 0, "shuffle": True, "sample_rate": 16_000}
    parts = {
        "bucketed": tiny.asr_data(corpus, batch_duration=40, use_bucketing=True, num_buckets=2),
        "plain": tiny.asr_data(corpus, batch_size=20),
    }
    guard = MemGuard(memory_limit=limit, adopt_sampler="shrink")
    fitter = trainer(tmp_path, guard, max_steps=24, **QUIET)
    fitter.fit(tiny.ctc(corpus, fitter, {**shared, "multi_config": True, "sampler_fusion": fusion, **parts}))
    assert guard.stats.ooms > 0
    assert sum(map(was_rescued, events(tmp_path, "step")[-10:])) <= 1


def test_tarred_data_start_and_resume_with_at_most_twice_lhotses_reading(corpus, monkeypatch):
    def reads_for_a_batch(make):
        before = len(reads)
        next(iter(make()))
        return len(reads) - before

    def adopted(state=None):
        with Patches() as patches:
            sampler = find_sampler(loader, "shrink", patches).sampler
        if state:
            sampler.load_state_dict(state)
        return sampler

    reads, extract = [], tarfile.TarFile.extractfile
    monkeypatch.setattr(tarfile.TarFile, "extractfile", lambda *args: reads.append(1) or extract(*args))
    sampling = {"batch_duration": 60, "bucket_duration_bins": [1.0, 2.0], "bucket_buffer_size": 400}
    loader = tiny.ctc(corpus, None, tiny.tarred_data(corpus, shard_seed="trng", **sampling))._train_dl
    ours = reads_for_a_batch(adopted)
    trained = adopted()
    assert sum(map(len, islice(trained, 80))) > 2000
    resuming = reads_for_a_batch(lambda: adopted(trained.state_dict()))
    assert 400 < ours <= 2 * reads_for_a_batch(lambda: loader.dataset.sampler)
    assert resuming < trained.core.cursor.read


def test_a_loader_that_broadcasts_to_other_ranks_is_left_alone(monkeypatch):
    from nemo.collections.common.data.lhotse import broadcasting

    inner = DataLoader(range(8), batch_sampler=MemoryBatchSampler([5] * 8))
    assert has_sampler(alone := broadcasting.BroadcastingDataLoader(inner, None), "no")
    monkeypatch.setattr(broadcasting, "_is_noop", lambda *_: False)
    monkeypatch.setattr(broadcasting, "is_dp_source_rank", lambda *_: True)
    source = broadcasting.BroadcastingDataLoader(inner, "a mesh")
    assert (is_broadcasting(alone), is_broadcasting(source), has_sampler(source, "no")) == (False, True, False)
