"""However samplers are combined, an epoch has the examples that it has without a guard, and keeps them on resuming."""

import copy
import pickle
from functools import partial
from itertools import chain, islice

import pytest
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, RoundRobinSampler, ZipSampler
from torch.utils.data import DataLoader

from memguard import Guard, MemGuard, MemGuardError
from tests.ranks import ddp, run_ranks
from tests.sampling.data import FromCuts, make_cuts, resumable_cuts, row_of
from tests.sampling.test_fused import CUTS, SIZES, late_rescues, loader_of, sampler
from tests.sampling.test_guarded import is_for_this_worker
from tests.toy import ROOMY, Toy, events, fit, trainer

pytestmark = pytest.mark.filterwarnings("ignore:You are using Dynamic", "error:.*cannot find its place")

TIGHT = "5MiB"
early = partial(RoundRobinSampler, stop_early=True)


def members(**options):
    """Only the first has batches that are too large."""
    return (
        sampler(CUTS[:300], max_duration=40, **options),
        sampler(CUTS[300:340], max_duration=7, **options),
        sampler(CUTS[400:500], max_duration=10, **options),
    )


ARRANGEMENTS = {
    "flat": early,
    "random": lambda a, b, c: early(a, b, c, randomize=[0.4, 0.3, 0.3], seed=2),
    "nested": lambda a, b, c: early(early(a, b, randomize=True), c),
    "one twice": lambda a, b, c: early(a, b, a, c),
    "to the end inside": lambda a, b, c: early(a, RoundRobinSampler(b, c, randomize=True)),
    "to the end outside": lambda a, b, c: RoundRobinSampler(early(a, b), c, randomize=True),
    "zip inside": lambda a, b, c: early(ZipSampler(a, c), b),
    "zip outside": lambda a, b, c: ZipSampler(RoundRobinSampler(b, c), a),
    "zip that ends first": lambda a, b, c: RoundRobinSampler(ZipSampler(a, b), c),
}


def arranged(name, epoch=0, **options):
    combined = ARRANGEMENTS[name](*members(**options))
    combined.set_epoch(epoch)
    return combined


def rows_of(cut_sets):
    return [list(map(row_of, cuts)) for cuts in cut_sets]


def examples(*runs):
    return sorted(int(row) for batches in runs for row in chain(*batches))


def train(folder, loader, limit=TIGHT, state=None, save=None, steps=None, each=lambda: None, **options):
    """Returns the batches, and what was saved after each."""
    model, batches, states = Toy(), [], []
    optimizer = model.configure_optimizers()
    with Guard(model, optimizer, memory_limit=limit, dump_dir=folder / "memguard", **options) as guard:
        guard.load_state_dict(state or {})
        for batch in islice(guard.batches(loader), steps):
            guard.backward(batch, model.loss)
            optimizer.step()
            optimizer.zero_grad()
            batches.append(list(map(int, batch["ids"])))
            states.append(copy.deepcopy((save or guard.state_dict)()))
            each()
    return batches, states


def prefetching(combined):
    return DataLoader(FromCuts(SIZES), sampler=combined, batch_size=None, num_workers=2)


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_without_a_guard_the_turns_are_lhotses(name, monkeypatch):
    ours = rows_of(arranged(name, epoch=3))
    monkeypatch.setattr("memguard.sampling.cuts.follow_turns", lambda _: None)
    assert ours == rows_of(arranged(name, epoch=3))


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_shrinking_and_resuming_keep_the_epochs_examples(tmp_path, name):
    expected = rows_of(arranged(name, epoch=1))
    batches, states = train(tmp_path, loader_of(arranged(name, epoch=1)))
    assert examples(batches) == examples(expected)
    assert len(batches) > len(expected) + 3
    for steps in (4, 5, 6, len(batches) - 1, len(batches)):
        rest, _ = train(tmp_path, loader_of(arranged(name, epoch=1)), state=states[steps - 1])
        assert examples(batches[:steps], rest) == examples(expected)


def test_batches_that_fit_come_as_they_do_without_a_guard(tmp_path):
    assert train(tmp_path, loader_of(arranged("nested")), ROOMY)[0] == rows_of(arranged("nested"))


def test_the_epoch_after_a_resumed_one_is_whole(tmp_path):
    batches, states = train(tmp_path, loader_of(arranged("flat")))
    loader, model = loader_of(arranged("flat")), Toy()
    with Guard(model, memory_limit=TIGHT, dump_dir=tmp_path) as guard:
        guard.load_state_dict(states[-2])
        for epoch, expected in enumerate([batches[-1:], rows_of(arranged("flat", epoch=1))]):
            loader.sampler.set_epoch(epoch)
            assert examples(batch["ids"] for batch in guard.batches(loader)) == examples(expected)


def test_a_partner_with_small_batches_does_not_keep_another_from_shrinking(tmp_path):
    def make():
        return early(sampler(CUTS[:500], max_duration=40), sampler(CUTS[500:], max_duration=None, max_cuts=2))

    batches, _ = train(tmp_path, loader_of(make()))
    assert examples(batches) == examples(rows_of(make()))
    assert len(batches) > 1.5 * len(rows_of(make()))
    assert not any(late_rescues(tmp_path))


def test_data_of_unknown_size_keep_their_examples(tmp_path):
    def make():
        first, second = (CutSet(cuts).filter(bool) for cuts in (CUTS[:300], CUTS[300:340]))
        return early(sampler(first, max_duration=40), sampler(second, max_duration=7))

    batches, _ = train(tmp_path, loader_of(make()))
    assert examples(batches) == examples(rows_of(make()))
    assert len(batches) > len(rows_of(make()))


def test_adopted_samplers_shrink_and_resume(tmp_path):
    def run(*args, **options):
        combined = arranged("random", cls=DynamicBucketingSampler)
        before = set(vars(combined))
        result = train(tmp_path, loader_of(combined), *args, adopt_sampler="shrink", **options)
        assert set(vars(combined)) == before
        return result

    (expected, _), (batches, states) = run(ROOMY), run()
    assert len(batches) > len(expected)
    assert examples(batches) == examples(batches[:5], run(state=states[4])[0]) == examples(expected)


def test_a_pass_beside_training_leaves_the_turn_alone(tmp_path):
    loader = loader_of(arranged("random"))
    batches, _ = train(tmp_path, loader, each=lambda: next(iter(loader)))
    assert examples(batches) == examples(rows_of(arranged("random")))


@pytest.mark.parametrize("saved", ["the guard", "the sampler"])
def test_the_turn_that_is_saved_is_not_past_what_workers_prefetched(tmp_path, saved):
    combined, expected = arranged("to the end inside"), rows_of(arranged("to the end inside"))
    batches, states = train(tmp_path, prefetching(combined), save=combined.state_dict if saved != "the guard" else None)
    assert len(batches) > len(expected)
    for steps in range(2, len(batches), 4):
        combined, state = arranged("to the end inside"), states[steps - 1]
        if saved == "the sampler":
            state = combined.load_state_dict(state)
        assert examples(batches[:steps], train(tmp_path, loader_of(combined), state=state)[0]) == examples(expected)


@pytest.mark.parametrize(("name", "workers"), [("random", None), ("zip outside", 0), ("flat", 2)])
def test_a_trainer_resumes_in_turn(tmp_path, name, workers):
    def make():
        combined = arranged(name)
        if workers:
            for member in combined.samplers:
                member.filter(is_for_this_worker)
        return loader_of(combined, workers)

    fit(tmp_path, expected := Toy(), make(), max_epochs=2)
    fitter = trainer(tmp_path, MemGuard(memory_limit=TIGHT), max_steps=7)
    fitter.fit(first := Toy(), make())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    fitter = trainer(tmp_path, MemGuard(memory_limit=TIGHT), max_epochs=2)
    fitter.fit(second := Toy(), make(), ckpt_path=tmp_path / "last.ckpt")
    assert examples(first.batches, second.batches) == examples(expected.batches)
    assert len(first.batches + second.batches) > len(expected.batches)


def test_divided_batches_leave_the_order_of_a_workers_later_pools_alone(tmp_path):
    def make():
        return loader_of(early(sampler(CUTS[:600], buffer_size=200), sampler(CUTS[600:612], max_cuts=1)), 1)

    expected, (batches, states) = [batch["ids"] for batch in make()], train(tmp_path, make())
    assert len(batches) > len(expected) + 3
    assert examples(batches) == examples(expected)
    for steps in (6, len(batches) - 6):
        assert examples(batches[:steps], train(tmp_path, make(), state=states[steps - 1])[0]) == examples(expected)


@pytest.mark.parametrize("name", ["random", "zip outside"])
def test_short_epochs_go_on_in_turn_from_the_last_trained_batch(tmp_path, name):
    loader = DataLoader(loader_of(arranged(name), 1).dataset, batch_size=None, num_workers=1, persistent_workers=True)
    fit(tmp_path, model := Toy(), loader, TIGHT, limit_train_batches=2, max_epochs=35)
    expected = [batch["ids"] for batch in loader_of(arranged(name), 1)]
    rows = [int(row) for row in chain(*model.batches)]
    assert sorted(rows[: len(examples(expected))]) == examples(expected)
    assert len(examples(model.batches[: len(expected)])) < len(examples(expected))


def _on_a_rank(rank, folder):
    def run(path=None, **options):
        guard, model = MemGuard(memory_limit=[ROOMY, TIGHT][rank]), Toy()
        fitter = trainer(folder, guard, use_distributed_sampler=False, **ddp(), **options)
        fitter.fit(model, loader_of(arranged("random")), ckpt_path=path)
        fitter.save_checkpoint(folder / "last.ckpt")
        return model.batches

    return run(max_steps=5) + run(folder / "last.ckpt")


def test_two_ranks_shrink_and_resume_in_turn(tmp_path):
    for rank, outcome in enumerate(run_ranks(_on_a_rank, tmp_path)):
        expected = rows_of(arranged("random", world_size=2, rank=rank))
        assert examples(outcome.value) == examples(expected)
        assert len(outcome.value) > len(expected)


@pytest.mark.parametrize("name", ["zip inside", "zip outside"])
def test_zipped_samplers_that_grow_are_refused_where_one_would_cut_another_short(tmp_path, name):
    growing = sampler(CUTS[:300], max_duration=None)
    with pytest.raises(MemGuardError, match="each with a max_duration"):
        train(tmp_path, loader_of(ARRANGEMENTS[name](growing, *members()[1:])))


def test_so_they_are_over_lazily_filtered_data(tmp_path):
    first, second = (CutSet(cuts).filter(bool) for cuts in (CUTS[:300], CUTS[300:]))
    with pytest.raises(MemGuardError, match="each with a max_duration"):
        train(tmp_path, loader_of(ZipSampler(sampler(first, max_duration=None), sampler(second))))


def test_a_round_robin_with_one_that_grows_passes_the_turn_at_every_step(tmp_path):
    batches, _ = train(tmp_path, loader_of(early(members()[0], sampler(CUTS[300:], max_duration=None))))
    assert len(batches) > 20
    assert [max(rows) >= 300 for rows in batches] == [index % 2 == 1 for index in range(len(batches))]


class ZipLongest(ZipSampler):
    def _next_batch(self):
        if not (batches := [batch for each in self.samplers if (batch := next(each, None)) is not None]):
            raise StopIteration
        return CutSet.from_cuts(chain(*batches))


class OwnPass(ZipSampler):
    def __iter__(self):
        for each in self.samplers:
            iter(each)
        return self


@pytest.mark.parametrize("cls", [ZipLongest, OwnPass])
def test_a_subclass_that_combines_by_its_own_rule_gets_its_own_batches(tmp_path, cls):
    batches, states = train(tmp_path, loader_of(cls(*members()[:2])))
    assert batches == rows_of(cls(*members()[:2]))
    assert "own_batching" in [event["kind"] for event in events(tmp_path, "notice")]
    assert train(tmp_path, loader_of(cls(*members()[:2])), state=states[2])[0] == batches[3:]


def test_a_sampler_that_had_run_out_takes_its_turns_again_if_its_data_have_changed(tmp_path):
    _, states = train(tmp_path, loader_of(RoundRobinSampler(sampler(CUTS[:300]), sampler(CUTS[300:320]))), steps=10)
    changed = RoundRobinSampler(sampler(CUTS[:300]), sampler(CUTS[300:500]))
    with pytest.warns(UserWarning, match="cannot find its place"):
        batches, _ = train(tmp_path, loader_of(changed), state=states[-1])
    assert [row for row in examples(batches) if row >= 300] == list(range(300, 500))


def test_a_validation_that_shares_a_sampler_leaves_the_turn_alone(tmp_path):
    training = early(*members())
    validation = RoundRobinSampler(sampler(CUTS[600:640]), training.samplers[2])
    batches, _ = train(tmp_path, loader_of(training), each=lambda: rows_of(validation))
    assert examples(batches) == examples(rows_of(arranged("flat")))


def test_a_place_that_is_loaded_into_a_later_loaders_sampler_counts(tmp_path):
    optimizer = (model := Toy()).configure_optimizers()
    with Guard(model, optimizer, memory_limit=ROOMY, dump_dir=tmp_path) as guard:

        def run(batches):
            for batch in guard.batches(loader_of(batches)):
                guard.backward(batch, model.loss)
                optimizer.step()
                yield batch["ids"], copy.deepcopy(batches.state_dict())

        batches, states = zip(*run(members()[0]), strict=True)
        (later := members()[0]).load_state_dict(states[2])
        assert [ids for ids, _ in run(later)] == list(batches[3:])


def test_one_that_grows_beside_endless_ones_is_trained_whole(tmp_path):
    options = {"max_duration": None, "buffer_size": 300, "num_cuts_for_bins_estimate": 300}
    both = ZipSampler(sampler(CUTS[:100], **options), sampler(CutSet(CUTS[100:]).repeat(), **options))
    assert [row for row in examples(train(tmp_path, loader_of(both))[0]) if row < 100] == list(range(100))


def test_which_data_are_known_to_be_endless():
    finite = make_cuts(SIZES[:30])
    endless = finite.repeat().filter(bool), CutSet.infinite_mux(finite), CutSet.mux(finite, finite.repeat())
    others = finite, finite.repeat(2), CutSet.mux(finite, finite.repeat(), stop_early=True), finite.mix(endless[0])
    assert [sampler(cuts).core.source.is_endless for cuts in (*endless, *others)] == [True] * 3 + [False] * 4


# With no guard to steer.


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_a_loop_of_its_own_resumes_after_the_last_batch_that_it_got(name):
    combined, expected = arranged(name), rows_of(arranged(name))
    steps = [(list(map(int, batch["ids"])), copy.deepcopy(combined.state_dict())) for batch in prefetching(combined)]
    assert [batch for batch, _ in steps] == expected
    for taken, (_, state) in enumerate([*steps, (None, combined.state_dict())], 1):
        (resumed := arranged(name)).load_state_dict(state)
        assert rows_of(resumed) == expected[taken:]
        resumed.set_epoch(1)
        assert rows_of(resumed) == rows_of(arranged(name, epoch=1))


def test_a_state_from_the_end_of_an_epoch_gives_the_next_whole():
    rows_of(combined := arranged("to the end outside"))
    (resumed := arranged("to the end outside")).load_state_dict(combined.state_dict())
    resumed.set_epoch(1)
    assert rows_of(resumed) == rows_of(arranged("to the end outside", epoch=1))


def test_a_state_without_a_turn_goes_by_the_round_robins_own():
    rows_of(islice(combined := arranged("flat"), 4))
    state = combined.state_dict()
    for own in state["samplers"]:
        del own["cursor"]["turn"]
    (resumed := arranged("flat")).load_state_dict(state)
    assert rows_of(resumed) == rows_of(arranged("flat"))[4:]


def test_a_turn_among_lhotses_samplers_counts_before_ours_has_drawn(tmp_path):
    def make():
        theirs = DynamicCutSampler(resumable_cuts(SIZES[:300], tmp_path), max_cuts=10)
        return early(theirs, sampler(CUTS[300:400], max_duration=7))

    rows_of(islice(combined := make(), 1))
    (resumed := make()).load_state_dict(combined.state_dict())
    assert rows_of(resumed) == rows_of(make())[1:]


@pytest.mark.parametrize("name", ["flat", "zip outside"])
def test_a_stateful_loader_that_was_saved_after_an_epoch_gives_all_of_the_next(name):
    def make():
        stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
        return stateful(FromCuts(SIZES), sampler=arranged(name), batch_size=None)

    list(loader := make())
    (resumed := make()).load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert examples(batch["ids"] for batch in resumed) == examples(rows_of(arranged(name, epoch=1)))


def test_combined_samplers_can_be_pickled_in_a_pass():
    rows_of(islice(combined := arranged("nested"), 4))
    assert rows_of(pickle.loads(pickle.dumps(combined))) == rows_of(arranged("nested"))[4:]


@pytest.mark.parametrize("steps", [1, 5, 6, 7, None])
def test_a_guard_beside_such_a_loop_refuses_only_a_repeat(tmp_path, steps):
    def run(loader, state=None):
        with Guard(model := Toy(), memory_limit=ROOMY, dump_dir=tmp_path) as guard:
            guard.load_state_dict(state or {})
            for batch in loader:
                guard.backward(batch, model.loss)
            return guard.state_dict()

    state = run(islice(prefetching(combined := arranged("random")), steps))
    (resumed := arranged("random")).load_state_dict(combined.state_dict())
    run(loader_of(resumed), state)
    if steps is None:
        run(loader_of(arranged("random")), state)
    else:
        with pytest.raises(MemGuardError, match="is giving them again"):
            run(loader_of(arranged("random")), state)
