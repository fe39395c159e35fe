"""What ``memguard export`` prints, pasted into the real NeMo's config, trains with no guard to recover."""

import pytest

from memguard import MemGuard
from tests.cli.evidence import run
from tests.nemo import tiny
from tests.nemo.test_adoption import IN_TOKENS, QUIET, TABLE
from tests.toy import events, trainer


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory)


def learn_and_paste(folder, fit, sampling, limit):
    """``fit(trainer, sampling)`` trains. Returns the lines that were pasted."""
    fit(trainer(folder, MemGuard(memory_limit=limit, adopt_sampler="grow"), max_steps=30, **QUIET), sampling)
    printed = tiny.OmegaConf.to_container(tiny.OmegaConf.create(run("export", folder).stdout))

    meter = MemGuard(memory_limit=limit, on_oom="raise")  # It only enforces the limit.
    fit(trainer(folder / "pasted", meter, **QUIET), sampling | printed | {"force_finite": True})
    assert (meter.stats.examples, meter.stats.ooms) == (tiny.COUNT, 0)
    assert max(step["batch_peak_bytes"] / step["capacity_bytes"] for step in events(folder / "pasted", "step")) > 0.65
    return printed


@pytest.mark.parametrize(
    "sampling",
    [
        {"batch_duration": 60, "use_bucketing": True, "num_buckets": 3},
        TABLE | {"bucket_duration_bins": [[2.0, 18], [2.0, 90], [4.0, 30], [4.0, 120]], "max_tps": [500.0] * 4},
    ],
    ids=["batch_duration", "oomptimizer"],
)
def test_canary_gets_buckets_of_seconds_and_its_own_tokens(corpus, tmp_path, sampling):
    def fit(fitter, sampling):
        fitter.fit(tiny.canary(corpus, fitter, tiny.asr_data(corpus, **sampling), inner_size=4096))

    printed = learn_and_paste(tmp_path, fit, sampling, "20MiB")
    bins = printed["bucket_duration_bins"]
    assert len(bins) > len({seconds for seconds, _ in bins}) > 1


def test_salm_gets_bins_in_tokens(corpus, tmp_path):
    def fit(fitter, sampling):
        fitter.fit(*tiny.salm(corpus, tiny.salm_data(corpus, **sampling)))

    printed = learn_and_paste(tmp_path, fit, IN_TOKENS | {"batch_tokens": 5000, "num_buckets": 3}, "12MiB")
    assert printed["use_multimodal_sampling"]
    assert all(type(top) is int and top > 20 for top in printed["bucket_duration_bins"])
