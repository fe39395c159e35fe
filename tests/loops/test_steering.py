"""A memguard sampler in a loop that the user writes: it settles, and a resumed run trains each example once."""

import copy
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import tqdm

from memguard import MemGuardError, MemoryBatchSampler, MemoryBucketingSampler
from memguard.batches.tensors import map_tensors
from tests.cli.evidence import run
from tests.loops.parts import Net, crowded, guarded, ids_of, sgd, summed, times_trained
from tests.ranks import run_ranks
from tests.sampling.data import FromCuts, make_cuts, resumable_cuts
from tests.toy import dumps, events, lengths, loader

SIZES = [(8, 1), (16, 2), (16, 2)] * 12  # Nine batches of four.
KINDS = ("indices", "cuts", "wrapped")


class Stop(Exception):
    pass


def make(kind, sizes=SIZES, most=4, workers=0):
    """A DataLoader and its sampler, whose batches have ``most`` examples, or grow if that is None."""
    if kind == "indices":
        frames, tokens = zip(*sizes, strict=True)
        ceiling = {"max_batch_size": most, "max_frames": most and 10_000}
        sampler = MemoryBatchSampler(frames, tokens, **ceiling, num_buckets=2, shuffle=True)
        return loader(sizes, batch_sampler=sampler, num_workers=workers), sampler
    cls = DynamicBucketingSampler if kind == "adopted" else MemoryBucketingSampler
    sampler = cls(make_cuts(sizes), max_cuts=most, max_duration=most and 100, num_buckets=2, shuffle=True)
    if kind == "wrapped":
        dataset = IterableDatasetWrapper(FromCuts(sizes), sampler)
        return DataLoader(dataset, batch_size=None, num_workers=workers), sampler
    return DataLoader(FromCuts(sizes), sampler=sampler, batch_size=None, num_workers=workers), sampler


def one_pass(guard, model, optimizer, batches):
    for batch in batches:
        guard.backward(batch, summed(model))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", [*KINDS, "adopted"])
def test_batches_settle_under_the_budget(tmp_path, kind):
    sizes, model = lengths(400, frames=(30, 60)), Net()
    data, _ = make(kind, sizes, most=2 if kind == "adopted" else None)
    with guarded(tmp_path, model, optimizer := sgd(model), memory_limit="1MiB", adopt_sampler="grow") as guard:
        one_pass(guard, model, optimizer, guard.batches(tqdm(data, disable=True, total=0)))
    assert times_trained(model, 400) == [1] * 400
    assert guard.stats.ooms == 0
    assert 0.7 < max(event["batch_peak_bytes"] for event in events(tmp_path, "step")[10:]) / 2**20 < 0.87


def train(folder, kind, way, *, saved=None, sets_epoch=True, workers=0, every=2, on=lambda *_: None):
    """Two epochs. ``on(event, count, save)`` is told of each point at which a loop may save, and ``save()`` gives a
    checkpoint. Returns the ids of the batches that the final weights hold."""
    model, (data, sampler) = Net(), make(kind, workers=workers)
    optimizer, first_epoch, held, pending, count = sgd(model), 0, [], [], 0
    guard = guarded(folder, model, optimizer)
    holder = {"guard": guard, "sampler": sampler}[way]
    if saved:
        state, first_epoch, held = copy.deepcopy(saved)
        holder.load_state_dict(state)

    def save():
        return json.loads(json.dumps([holder.state_dict(), epoch, held]))

    def note_update(*_):
        held.extend(pending)
        pending.clear()
        on("update", count, save)

    optimizer.register_step_post_hook(note_update)
    try:
        with guard:
            epoch = first_epoch
            while epoch < 2:
                if sets_epoch:
                    (data.dataset if kind == "wrapped" else sampler).set_epoch(epoch)
                for batch in guard.batches(data):
                    on("fetched", count := count + 1, save)
                    guard.backward(batch, summed(model))
                    pending.append(ids_of(batch))
                    on("backward", count, save)
                    if len(pending) == every or (len(held) + len(pending)) % 9 == 0:
                        optimizer.step()
                        optimizer.zero_grad()
                        on("stepped", count, save)
                epoch += 1
                on("epoch", count, save)
    except Stop:
        return save()
    return held


@pytest.mark.parametrize(
    ("kind", "way", "sets_epoch"),
    [("indices", "guard", True), ("cuts", "sampler", True), ("wrapped", "guard", False), ("indices", "sampler", False)],
)
def test_a_resumed_run_trains_the_same_batches(tmp_path, kind, way, sets_epoch):
    saves, points = {}, [("fetched", 1), ("backward", 3), ("stepped", 9), ("epoch", 9), ("backward", 14)]

    def on(event, count, save):
        if (event, count) in points:
            saves[event, count] = save()

    whole = train(tmp_path, kind, way, sets_epoch=sets_epoch, on=on)
    assert len(whole) == 18
    assert sorted(row for batch in whole for row in batch) == sorted([*range(36)] * 2)
    for point in points:
        assert train(tmp_path, kind, way, saved=saves[point], sets_epoch=sets_epoch) == whole, point


@pytest.mark.parametrize(("kind", "way"), [("cuts", "sampler"), ("indices", "guard"), ("wrapped", "guard")])
def test_a_state_saved_after_an_exception_leaves_out_what_workers_prefetched(tmp_path, kind, way):
    def on(event, count, save):
        if (event, count) == ("backward", 3):
            raise Stop

    saved = train(tmp_path, kind, way, workers=1, on=on)
    assert len(saved[2]) == 2
    assert train(tmp_path, kind, way, saved=saved, workers=1) == train(tmp_path, kind, way, workers=1)


@pytest.mark.parametrize("way", ["guard", "sampler"])
@pytest.mark.parametrize("moment", ["update", "fetch"])
def test_a_signal_saves_whole_weights_and_their_place(tmp_path, way, moment, monkeypatch):
    saves, latest, fetch = [], {}, FromCuts.__getitem__

    def on(event, count, save):
        latest.update(count=count, save=save)
        if (event, count) == (moment, 4):
            signal.raise_signal(signal.SIGUSR1)
            assert not saves

    def fetch_with_signal(dataset, cuts):
        if moment == "fetch" and latest.get("count") == 4 and not saves:
            signal.raise_signal(signal.SIGUSR1)
        return fetch(dataset, cuts)

    monkeypatch.setattr(FromCuts, "__getitem__", fetch_with_signal)
    previous = signal.signal(signal.SIGUSR1, lambda *_: saves.append(latest["save"]()))
    try:
        whole = train(tmp_path, "cuts", way, on=on)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(saves[0][2]) == 4
    assert train(tmp_path, "cuts", way, saved=saves[0]) == whole


def test_weights_that_an_optimizer_left_half_updated_are_not_saved(tmp_path):
    class Failing(torch.optim.SGD):
        def step(self):
            torch.empty(2**31, dtype=torch.uint8)

    model = Net()
    optimizer = Failing(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), guarded(tmp_path, model, optimizer, offload=False) as guard:
        one_pass(guard, model, optimizer, guard.batches(make("indices")[0]))
    with pytest.raises(MemGuardError, match="half-way"):
        guard.state_dict()
    assert events(tmp_path, "oom")[0]["phase"] == "optimizer"


def rest_of_epoch(folder, state):
    model = Net()
    with guarded(folder, model, optimizer := sgd(model)) as guard:
        guard.load_state_dict(state)
        one_pass(guard, model, optimizer, guard.batches(make("indices")[0]))
    return times_trained(model, 36)


@pytest.mark.parametrize("clear", ["top", "bottom"])
def test_a_step_that_the_scaler_skipped_is_not_trained_again(tmp_path, clear):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**127)
    with guarded(
        tmp_path, model, optimizer := sgd(model), backward=lambda loss: scaler.scale(loss).backward()
    ) as guard:
        batch = next(guard.batches(make("indices")[0]))
        guard.backward(batch, lambda batch: 1e6 * model(batch).sum())
        scaler.step(optimizer)
        if clear == "bottom":
            optimizer.zero_grad()
        state = guard.state_dict()
    assert times_trained(model, 36) == [0] * 36
    assert rest_of_epoch(tmp_path, state) == [int(row not in ids_of(batch)) for row in range(36)]


def prefetched(batches, count=2):
    waiting = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.pop(0)
    yield from waiting


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("habit", ["prefetch", "continue", "twice"])
def test_loops_that_prefetch_continue_and_break(tmp_path, habit, is_moved):
    model, left_out = Net(), []
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        batches = guard.batches(make("indices")[0])
        for index, batch in enumerate(batches if habit == "continue" else prefetched(batches)):
            if habit == "continue" and index == 1:
                left_out = ids_of(batch)
                continue
            batch = map_tensors(batch, torch.clone) if is_moved else batch
            if habit == "twice":
                guard.backward(batch, lambda batch: 0 * model(batch).sum())
            one_pass(guard, model, optimizer, [batch])
            if index == 4:
                break
        state = guard.state_dict()
    both = map(sum, zip(times_trained(model, 36), rest_of_epoch(tmp_path, state), strict=True))
    assert list(both) == [int(row not in left_out) for row in range(36)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_is_a_whole_epoch_however_the_last_one_ended(tmp_path, kind):
    model, (data, sampler) = Net(), make(kind)
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        for index, batch in enumerate(guard.batches(data)):
            if index < 8:
                one_pass(guard, model, optimizer, [batch])
        assert guard.state_dict()["loop"]["epoch"] == 1
        for epoch in (5, 6):
            sampler.set_epoch(epoch)
            one_pass(guard, model, optimizer, prefetched(guard.batches(data)))
            assert guard.state_dict()["loop"]["epoch"] == epoch
    assert sorted(times_trained(model, 36)) == [2] * 4 + [3] * 32


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in KINDS), ("wrapped", 1)])
@pytest.mark.parametrize("way", ["look", "no optimizer"])
def test_a_resume_after_a_look_at_the_first_batch_or_without_an_optimizer(tmp_path, kind, workers, way):
    model, state = Net(), {}
    optimizer = sgd(model)
    for stop in (3, None):
        data, _ = make(kind, workers=workers)
        with guarded(tmp_path, model, optimizer if way == "look" else None) as guard:
            guard.load_state_dict(state)
            if way == "look":
                next(iter(guard.batches(data)))
            for count, batch in enumerate(guard.batches(data), 1):
                optimizer.zero_grad()
                guard.backward(batch, summed(model))
                optimizer.step()
                if count == stop:
                    state = guard.state_dict()
                    break
    assert times_trained(model, 36) == [1] * 36


def test_a_pass_in_another_thread_is_refused(tmp_path):
    model = Net()
    with guarded(tmp_path, model, sgd(model)) as guard, ThreadPoolExecutor(1) as pool:
        batches = guard.batches(make("indices")[0])
        with pytest.raises(MemGuardError, match="num_workers"):
            guard.backward(pool.submit(next, batches).result(), summed(model))


def test_a_loader_that_is_not_trained_is_pointed_out(tmp_path, capsys):
    model = Net()
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        one_pass(guard, model, optimizer, guard.batches(make("indices")[0]))
        for _ in guard.batches(make("indices")[0]):
            assert len(list(guard.batches(make("indices")[0]))) == 9
    shown = capsys.readouterr().out
    assert (shown.count("a second DataLoader"), shown.count("training DataLoader only")) == (1, 1)


def test_the_state_of_lhotses_own_sampler_gets_a_notice(tmp_path, capsys):
    old = DynamicBucketingSampler(resumable_cuts(SIZES, tmp_path), max_cuts=4, max_duration=100, num_buckets=2)
    model, (data, sampler) = Net(), make("cuts")
    old.set_epoch(3)
    next(iter(old))
    sampler.load_state_dict(old.state_dict())
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        one_pass(guard, model, optimizer, guard.batches(data))
    assert "Epoch 3 starts from its beginning" in capsys.readouterr().out
    assert times_trained(model, 36) == [1] * 36


def test_an_adopted_sampler_resumes_from_the_guards_state(tmp_path, capsys):
    model, state = Net(), None
    for stop in (3, None):
        data, _ = make("adopted")
        with guarded(tmp_path, model, optimizer := sgd(model), adopt_sampler=True) as guard:
            guard.load_state_dict(state)
            for index, batch in enumerate(guard.batches(data)):
                one_pass(guard, model, optimizer, [batch])
                if index == stop:
                    state = guard.state_dict()
                    break
    assert times_trained(model, 36) == [1] * 36
    assert "save guard.state_dict()" in capsys.readouterr().out


def _steered_rank(rank, folder):
    dist.init_process_group("gloo")
    sizes, module, state, seen = (
        lengths(200, frames=(30, 60)),
        Net(crowded("backward", [7], 0), spike_bytes=2**20),
        [None],
        [],
    )
    model, optimizer = DistributedDataParallel(module), sgd(module)
    for stop in (9, None):
        data, sampler = make("cuts", sizes, most=None)
        if state[0]:
            sampler.load_state_dict(state[0])
        guard = guarded(folder, model, optimizer, memory_limit=f"{1 + rank}MiB")
        for index, batch in enumerate(guard.batches(data)):
            one_pass(guard, model, optimizer, [batch])
            seen += ids_of(batch)
            if index == stop:
                state = [sampler.state_dict()]
                dist.broadcast_object_list(state)
                break
        if stop is None:
            dist.destroy_process_group()  # As icefall does before it exits.
        guard.close()
    return seen, guard.stats.steps


def test_two_ranks_resume_from_the_first_ones_sampler(tmp_path):
    (first, steps), (second, other_steps) = (outcome.value for outcome in run_ranks(_steered_rank, tmp_path))
    assert (set(first + second), steps) == (set(range(200)), other_steps)
    assert len(first + second) <= 201


def test_the_commands_read_the_run(tmp_path):
    model = Net(crowded("backward", [7]))
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        one_pass(guard, model, optimizer, guard.batches(make("cuts")[0]))
    folder = tmp_path / "memguard"
    assert "backward" in run("inspect", dumps(tmp_path)[0]).stdout
    assert run("report", folder, "-o", tmp_path / "report.html").exit_code == 0
    assert "oom-step" in (tmp_path / "report.html").read_text()
    assert run("export", folder, "-o", tmp_path / "plan.json").exit_code == 0
    assert len(list(MemoryBucketingSampler(make_cuts(SIZES), plan=tmp_path / "plan.json"))) >= 9
