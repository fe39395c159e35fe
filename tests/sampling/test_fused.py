"""Samplers inside other samplers, and DataLoaders inside wrappers: each is steered, or named."""

from functools import partial
from itertools import chain

import pytest
from lhotse import CutSet
from lhotse.dataset import (
    DynamicBucketingSampler,
    IterableDatasetWrapper,
    RoundRobinSampler,
    SimpleCutSampler,
    ZipSampler,
)
from torch.utils.data import DataLoader

from memguard import Guard, MemGuard, MemGuardError, MemoryBucketingSampler
from tests.cli.evidence import run
from tests.ranks import ddp, run_ranks
from tests.sampling.data import FromCuts, make_cuts, resumable_cuts, was_rescued
from tests.toy import ROOMY, Toy, events, fit, lengths, trainer

pytestmark = pytest.mark.filterwarnings("ignore:You are using Dynamic", "error:.*cannot find its place")

SIZES = lengths(700)
CUTS = list(make_cuts(SIZES))
LIMIT = "6MiB"


def sampler(cuts=CUTS, cls=MemoryBucketingSampler, **options):
    return cls(cuts, **{"max_duration": 24, "shuffle": True, "num_buckets": 3} | options)


def loader_of(batches, workers=None):
    """With ``workers``, the sampler is inside the dataset."""
    if workers is None:
        return DataLoader(FromCuts(SIZES), sampler=batches, batch_size=None)
    return DataLoader(IterableDatasetWrapper(FromCuts(SIZES), batches), batch_size=None, num_workers=workers)


def fused(wrap, **options):
    return wrap(sampler(CUTS[:350], **options), sampler(CUTS[350:], **options))


def late_rescues(folder):
    steps = events(folder, "step")
    return list(map(was_rescued, steps[len(steps) // 2 :]))


def notices(folder, kind):
    return [event["text"] for event in events(folder, "notice") if event["kind"] == kind]


@pytest.mark.parametrize(
    ("workers", "cls"),
    [(None, MemoryBucketingSampler), pytest.param(1, DynamicBucketingSampler, marks=pytest.mark.slow)],
)
def test_each_sampler_of_a_round_robin_is_steered(tmp_path, workers, cls):
    model, both = Toy(), fused(RoundRobinSampler, cls=cls)
    theirs = both.samplers
    guard = fit(tmp_path, model, loader_of(both, workers), LIMIT, guard={"adopt_sampler": True}, max_epochs=2)
    assert model.times_trained[:700].tolist() == [2] * 700
    assert guard.stats.offloads > 0
    assert not any(late_rescues(tmp_path))
    assert (both.samplers, both._transforms) == (theirs, [])
    assert "drew from 2 samplers" in run("export", tmp_path).stderr


def test_zipped_samplers_share_the_budget(tmp_path):
    model = Toy()
    fit(tmp_path, model, loader_of(fused(ZipSampler)), LIMIT, max_steps=50)
    rescues = late_rescues(tmp_path)
    assert sum(rescues) <= len(rescues) // 8
    assert max(step["batch_peak_bytes"] / step["capacity_bytes"] for step in events(tmp_path, "step")[25:]) > 0.6
    assert all(min(batch) < 350 <= max(batch) for batch in model.batches)


def short_and_long(workers=None):
    """The one has eight examples in a batch for each of the other's, and far more to spare."""
    short, long = ([cut for cut in CUTS if low < cut.duration <= high] for low, high in ((0, 0.9), (1.1, 2)))
    return loader_of(ZipSampler(sampler(short, max_duration=24), sampler(long, max_duration=6)), workers)


def trained_with_room(folder, workers=None):
    trainer(folder).fit(model := Toy(), short_and_long(workers))
    return model


@pytest.mark.parametrize(("limit", "workers"), [("8MiB", None), ("1MiB", None), ("8MiB", 1)])
def test_zipped_samplers_shrink_together_and_train_what_they_would_with_room(tmp_path, limit, workers):
    expected, model = trained_with_room(tmp_path, workers), Toy()
    fit(tmp_path, model, short_and_long(workers), limit)
    assert model.times_trained.tolist() == expected.times_trained.tolist()
    assert len(model.batches) > 2 * len(expected.batches)
    assert all({CUTS[row].duration > 1 for row in batch} == {False, True} for batch in model.batches)
    assert limit == "1MiB" or sum(rescues := late_rescues(tmp_path)) <= len(rescues) // 6


def test_cut_sets_in_memory_that_are_added_or_mixed_have_a_size():
    parts = make_cuts(SIZES[:30]), make_cuts(SIZES[:20])
    combined = parts[0] + parts[1], CutSet.mux(*parts), CutSet.mux(*parts, stop_early=True), parts[0].repeat()
    assert [sampler(cuts).core.source.size for cuts in combined] == [50, 50, None, None]


def test_an_endless_round_robin_shrinks_one_sampler_whatever_the_others_batches_are(tmp_path):
    options = {"buffer_size": 300, "num_cuts_for_bins_estimate": 300}
    endless = [
        sampler(make_cuts(SIZES).repeat(), **options, **size) for size in ({"max_duration": 40}, {"max_cuts": 1})
    ]
    guard = fit(tmp_path, Toy(), loader_of(RoundRobinSampler(*endless, stop_early=True)), LIMIT, max_steps=40)
    assert guard.stats.offloads > 0
    assert sum(late_rescues(tmp_path)) <= 2


@pytest.mark.parametrize("steps", [9, 10])
def test_zipped_samplers_resume_in_the_middle_of_a_divided_batch(tmp_path, steps):
    first, second = Toy(), Toy()
    fitter = trainer(tmp_path, MemGuard(memory_limit="8MiB"), max_steps=steps)
    fitter.fit(first, short_and_long())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    trainer(tmp_path, MemGuard(memory_limit="8MiB")).fit(second, short_and_long(), ckpt_path=tmp_path / "last.ckpt")
    assert (first.times_trained + second.times_trained).tolist() == trained_with_room(tmp_path).times_trained.tolist()


@pytest.mark.parametrize("wrap", [ZipSampler, partial(RoundRobinSampler, stop_early=True), RoundRobinSampler])
def test_the_progress_of_unequal_samplers_rises_evenly_to_the_epochs_end(tmp_path, wrap):
    batches, model = loader_of(wrap(sampler(CUTS[:40], max_duration=4), sampler(CUTS[40:200], max_duration=4))), Toy()
    shares = []
    with Guard(model, memory_limit=ROOMY, dump_dir=tmp_path) as guard:
        for batch in guard.batches(batches):
            guard.backward(batch, model.loss)
            shares.append(guard.epoch_progress)
    assert shares[-1] == 1
    assert shares == pytest.approx([(step + 1) / len(shares) for step in range(len(shares))], abs=0.2)


NESTED = {
    "turns in a zip": lambda a, b, c: ZipSampler(a, RoundRobinSampler(b, c)),
    "a zip in turns": lambda a, b, c: RoundRobinSampler(ZipSampler(a, b), c),
    "turns in an early stop": lambda a, b, c: RoundRobinSampler(a, RoundRobinSampler(b, c), stop_early=True),
    "an endless partner": lambda a, b, _: ZipSampler(a, sampler(b.cuts[0].repeat(), max_duration=4)),
}


@pytest.mark.parametrize("kind", NESTED)
def test_so_does_that_of_nested_and_endless_ones(tmp_path, kind):
    members = (sampler(cuts, max_duration=4) for cuts in (CUTS[:60], CUTS[60:200], CUTS[200:300]))
    model, shares = Toy(), []
    with Guard(model, memory_limit=ROOMY, dump_dir=tmp_path) as guard:
        for batch in guard.batches(loader_of(NESTED[kind](*members))):
            guard.backward(batch, model.loss)
            shares.append(guard.epoch_progress)
    assert shares[-1] == 1
    assert shares == pytest.approx([(step + 1) / len(shares) for step in range(len(shares))], abs=0.2)


def _zipped_on_a_rank(rank, folder, limits):
    fit(folder, model := Toy(), short_and_long(), limits[rank], use_distributed_sampler=False, **ddp())
    return model.batches


def test_zipped_samplers_shrink_together_on_two_ranks(tmp_path):
    roomy, tight = (
        [outcome.value for outcome in run_ranks(_zipped_on_a_rank, tmp_path, limits)]
        for limits in ([ROOMY] * 2, [ROOMY, "8MiB"])
    )
    assert len(tight[0]) == len(tight[1]) > len(roomy[0])
    for expected, found in zip(roomy, tight, strict=True):
        assert sorted(chain(*found)) == sorted(chain(*expected))


def test_zipped_samplers_that_grow_need_endless_data(tmp_path):
    with pytest.raises(MemGuardError, match="each with a max_duration"):
        fit(tmp_path, Toy(), loader_of(fused(ZipSampler, max_duration=None)), LIMIT)
    options = {"max_duration": None, "buffer_size": 300, "num_cuts_for_bins_estimate": 300}
    endless = [sampler(make_cuts(SIZES).repeat(), seed=seed, **options) for seed in range(2)]
    fit(tmp_path, model := Toy(), loader_of(ZipSampler(*endless, merge_batches=True)), LIMIT, max_steps=20)
    assert max(map(len, model.batches)) > 2 * len(model.batches[0])


def test_so_do_those_whose_batches_stay_apart(tmp_path):
    class Apart(FromCuts):
        def __getitem__(self, cut_sets):
            return [FromCuts.__getitem__(self, cuts) for cuts in cut_sets]

    class Both(Toy):
        def training_step(self, batch, batch_idx):
            return sum(map(self.loss, batch))

    def make():
        both = ZipSampler(sampler(CUTS[:500]), sampler(CUTS[500:], max_duration=12), merge_batches=False)
        return DataLoader(Apart(SIZES), sampler=both, batch_size=None)

    guard = fit(tmp_path, model := Both(), make(), LIMIT)
    trainer(tmp_path).fit(expected := Both(), make())
    assert model.times_trained.tolist() == expected.times_trained.tolist()
    assert guard.stats.offloads > 0
    assert sum(rescues := late_rescues(tmp_path)) <= len(rescues) // 8


def test_zipped_batches_that_fit_stay_as_they_are(tmp_path):
    def make():
        return loader_of(ZipSampler(sampler(CUTS[:600], max_duration=16), sampler(CUTS[600:], max_duration=2)))

    model, reference = Toy(), Toy()
    fit(tmp_path, model, make(), "64MiB", max_steps=12)
    trainer(tmp_path, max_steps=12).fit(reference, make())
    assert model.batches == reference.batches


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_a_round_robin_resumes_with_nothing_lost_or_repeated(tmp_path, workers):
    first, second = Toy(), Toy()
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), max_steps=7)
    fitter.fit(first, loader_of(fused(RoundRobinSampler), workers))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY))
    fitter.fit(second, loader_of(fused(RoundRobinSampler), workers), ckpt_path=tmp_path / "last.ckpt")
    assert (first.times_trained + second.times_trained)[:700].tolist() == [1] * 700


def test_a_pass_beside_training_takes_nothing_from_a_round_robin(tmp_path):
    model, data = Toy(), loader_of(fused(RoundRobinSampler))
    with Guard(model, optimizer := model.configure_optimizers(), memory_limit=ROOMY, dump_dir=tmp_path) as guard:
        rows = []
        for batch in guard.batches(data):
            optimizer.zero_grad()
            guard.backward(batch, model.loss)
            optimizer.step()
            rows += map(int, batch["ids"])
            next(iter(data))
    assert sorted(rows) == list(range(700))


def _round_robin_on_a_rank(rank, folder):
    model = Toy()
    data = loader_of(fused(RoundRobinSampler))
    fit(folder, model, data, [LIMIT, ROOMY][rank], use_distributed_sampler=False, **ddp())
    return model.batches


def test_a_round_robin_on_two_ranks(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(_round_robin_on_a_rank, tmp_path))
    # Where one example is left for a sampler's last step, both ranks get it.
    second = [batch for other, batch in zip(first, second, strict=True) if batch != other or len(batch) > 1]
    assert len(first) - len(second) <= 2
    assert sorted(row for batch in first + second for row in batch) == list(range(700))
    assert not any(late_rescues(tmp_path)[2:])


class Passing:
    def __init__(self, source):
        self._source = source

    def __iter__(self):
        yield from self._source


class Halving(Passing):
    def __iter__(self):
        return (batch for index, batch in enumerate(self._source) if index % 2)


class Copying(Passing):
    def __iter__(self):
        return map(dict, self._source)


class FirstTwo(DynamicBucketingSampler):
    def _next_batch(self):
        return super()._next_batch().subset(first=2)


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_a_sampler_is_found_behind_wrappers_that_pass_batches_on(tmp_path, workers):
    model, data = Toy(), Passing(Passing(loader_of(sampler(cls=DynamicBucketingSampler), workers)))
    fit(tmp_path, model, data, LIMIT, guard={"adopt_sampler": True}, max_epochs=2)
    assert model.times_trained[:700].tolist() == [2] * 700
    assert not any(late_rescues(tmp_path))
    assert len(set(map(frozenset, model.batches))) == len(model.batches)
    assert list(vars(data)) == ["_source"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Halving(loader_of(sampler())), "MemoryBucketingSampler is not steered: Halving does not simply pass"),
        (lambda: Copying(loader_of(sampler(cls=DynamicBucketingSampler), 0)), "DynamicBucketingSampler is not steered"),
        (
            lambda: loader_of(RoundRobinSampler(sampler(), SimpleCutSampler(make_cuts(SIZES), max_cuts=4))),
            "combined with those of a SimpleCutSampler",
        ),
        (lambda: loader_of(sampler(cls=FirstTwo)), "FirstTwo is not steered: a stand-in would not run FirstTwo._next"),
        (lambda: loader_of(SimpleCutSampler(make_cuts(SIZES), max_cuts=4)), "DynamicCutSampler, but SimpleCutSampler"),
    ],
)
def test_a_sampler_that_is_not_steered_is_named(tmp_path, make, words):
    guard = fit(tmp_path, Toy(), make(), guard={"adopt_sampler": True}, max_steps=2)
    [text] = notices(tmp_path, "unsteered") + notices(tmp_path, "no_sampler")
    assert words in text
    assert guard.stats.steps == 2


@pytest.mark.parametrize("is_loaded", [False, True])
def test_adopting_a_sampler_that_loaded_its_own_state_says_that_the_epoch_starts_again(tmp_path, is_loaded):
    earlier, later = (sampler(resumable_cuts(SIZES, tmp_path), DynamicBucketingSampler) for _ in range(2))
    next(iter(earlier))
    if is_loaded:
        later.load_state_dict(earlier.state_dict())
    fit(tmp_path, Toy(), loader_of(later), guard={"adopt_sampler": True}, max_steps=1)
    assert ["epoch starts again" in text for text in notices(tmp_path, "resume")] == [True] * is_loaded


@pytest.mark.parametrize("from_hook", [False, True])
def test_a_validation_sampler_without_a_ceiling_is_named_before_the_first_step(tmp_path, from_hook):
    class Validating(Toy):
        def validation_step(self, batch, batch_idx):
            return self.loss(batch)

    model, validation = Validating(), loader_of(sampler(max_duration=None))
    model.val_dataloader = lambda: validation
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY))
    with pytest.raises(MemGuardError, match=r"MemoryBucketingSampler of a validation DataLoader.*max_duration="):
        fitter.fit(model, loader_of(sampler()), None if from_hook else validation)
    assert fitter.global_step == 0
