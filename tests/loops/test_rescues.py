"""Whatever overflows in a loop that the user writes, the result is that of an endless GPU."""

import gc
import signal
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from memguard import load_dump
from tests.deep import LONG_AT, Network
from tests.loops.parts import Net, Unguarded, guarded, sgd, summed
from tests.toy import (
    SPIKE_BYTES,
    allocate,
    assert_nothing_is_left,
    collate,
    dumps,
    events,
    loader,
    seed_generators,
    what_training_left,
)
from tests.trainer.test_rescues import BATCHES, LIMIT, PAST_THE_RESERVE, UNKNOWN_LAYOUTS, Greedy, places

SHORT = list(loader([(20, 2)] * 24, 2))


def compare(folder, build, loop, **options):
    """``build()`` gives a model and its optimizers, and ``loop(guard, model, *optimizers)`` what it has logged."""
    results = []
    for is_guarded in (False, True):
        model, *optimizers = build()
        seed_generators()
        with guarded(folder, model, optimizers, **options) if is_guarded else nullcontext(Unguarded()) as guard:
            results.append((loop(guard, model, *optimizers), what_training_left(model)))
    assert results[1] == results[0]
    assert (guard.stats.splits, guard.stats.skipped_examples) == (0, 0)
    return guard.stats


def noisy():
    model = Network("contrastive", layers=6, dropout=0.1, batch_norm=True)
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("layout", [None, *UNKNOWN_LAYOUTS])
@pytest.mark.parametrize("at", [0, LONG_AT])
def test_a_batch_that_is_too_long(tmp_path, layout, at):
    pack, unpack = UNKNOWN_LAYOUTS.get(layout, (dict, dict))

    def loop(guard, model, optimizer):
        losses = []

        def compute_loss(batch):
            losses.append((loss := model(unpack(batch))).item())
            return loss

        for batch in guard.batches(map(pack, BATCHES[LONG_AT - at :])):
            guard.backward(batch, compute_loss)
            optimizer.step()
            optimizer.zero_grad()
        return losses

    assert compare(tmp_path, noisy, loop, memory_limit=LIMIT).recomputes > 0
    assert [load_dump(path).incident.batch_idx for path in dumps(tmp_path)] == [at]


def test_the_dump_has_what_the_step_took_out_of_its_batch(tmp_path):
    model = Net(lambda _: "forward")
    with guarded(tmp_path, model, sgd(model)) as guard:
        guard.backward(dict(SHORT[0]), lambda batch: (model(batch).sum(), batch.pop("tokens")))
    assert torch.equal(load_dump(dumps(tmp_path)[0]).batch["tokens"], SHORT[0]["tokens"])


def test_a_discriminator_that_starts_in_mid_epoch_and_needs_more_than_the_gpu(tmp_path):
    def build():
        torch.manual_seed(0)
        generator = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 8))
        parts = nn.ModuleList([generator, nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))])
        return parts, *(torch.optim.Adam(part.parameters()) for part in parts)

    def loop(guard, model, for_generator, for_discriminator):
        (generator, judge), losses = model, []

        def update(optimizer, batch, compute_loss):
            optimizer.zero_grad()
            losses.append(guard.backward(batch, lambda batch: compute_loss(batch["features"])).loss.item())
            optimizer.step()

        for index, batch in enumerate(guard.batches(loader([(50, 2)] * 80, 4))):
            if index < 6:
                update(for_generator, batch, lambda real: (generator(real) - real).square().mean())
            else:
                update(for_discriminator, batch, lambda real: (judge(generator(real).detach()) - judge(real)).mean())
                update(for_generator, batch, lambda real: -judge(generator(real)).mean())
        return losses

    need_bytes = compare(tmp_path / "roomy", build, loop).peak_allocated_bytes
    assert compare(tmp_path, build, loop, memory_limit=int(need_bytes / 1.4)).offloads >= 14
    assert min(load_dump(path).incident.batch_idx for path in dumps(tmp_path)) == 6


def with_bursts(place, indices, size_bytes):
    """A loop that trains and evaluates, and briefly needs more at ``place`` in the batches at ``indices``."""

    def loop(guard, model, optimizer):
        logged = []

        def reach(here):
            allocate(size_bytes * (here == place and len(logged) in indices))

        def evaluate(batch):
            reach("evaluation")
            return model(batch).tolist()

        optimizer.register_step_post_hook(lambda *_: reach("optimizer"))
        for batch in guard.batches(SHORT):
            reach("transfer")
            loss = guard.backward(batch, lambda batch: reach("step") or model(batch).sum()).loss
            optimizer.step()
            optimizer.zero_grad()
            reach("after the update")
            logged.append((loss.item(), place == "evaluation" and guard.evaluate(batch, evaluate)))
        return logged

    return loop


def small():
    return (model := Net()), sgd(model)


PLACES = {
    "step": ("train", "forward"),
    "optimizer": ("train", "optimizer"),
    "evaluation": ("validate", "forward"),
    "transfer": ("train", "outside a step"),
    "after the update": ("train", "outside a step"),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_standing_reserve_catches_bursts_that_nothing_foretold(tmp_path, place):
    stats = compare(tmp_path, small, with_bursts(place, [6, 7, 8, 9, 10], SPIKE_BYTES))
    assert (stats.offloads, set(places(tmp_path))) == (5, {PLACES[place]})
    assert "near_the_top" not in [event["kind"] for event in events(tmp_path, "notice")]


@pytest.mark.parametrize("place", ["step", "optimizer", "evaluation"])
def test_a_burst_past_the_standing_reserve_is_survived_only_where_it_is_watched(tmp_path, capsys, place):
    assert compare(tmp_path / "first", small, with_bursts(place, [0], PAST_THE_RESERVE)).offloads == 1
    assert (
        compare(tmp_path / "always", small, with_bursts(place, [9], PAST_THE_RESERVE), offload="always").offloads == 1
    )
    with pytest.raises(torch.OutOfMemoryError):
        compare(tmp_path, small, with_bursts(place, [9], PAST_THE_RESERVE))
    assert places(tmp_path) == [PLACES[place]]
    assert load_dump(dumps(tmp_path)[0]).batch["ids"] == SHORT[9]["ids"]
    assert 'offload="always" would help' in capsys.readouterr().out


@pytest.mark.parametrize(("limit", "is_state_on_host"), [("19MiB", False), ("12MiB", True)])
def test_an_optimizer_that_does_not_fit(tmp_path, capsys, limit, is_state_on_host):
    def build():
        model = nn.ParameterList(torch.ones(2**16) for _ in range(16))
        return model, torch.optim.Adam(model.parameters(), foreach=True)

    def loop(guard, model, optimizer):
        for batch in guard.batches(SHORT[:6]):
            guard.backward(batch, lambda batch: sum(row.square().mean() for row in model) * batch["features"].sum())
            optimizer.step()
            optimizer.zero_grad()

    assert compare(tmp_path, build, loop, memory_limit=limit).offloads > 0
    assert places(tmp_path) == [("train", "optimizer")] * (not is_state_on_host)
    assert ("state stays on the host" in capsys.readouterr().out) == is_state_on_host


@pytest.mark.parametrize("ending", ["closed", "error", "dropped", "dropped inside a pass"])
def test_everything_is_undone(tmp_path, ending):
    (model, optimizer), handler = noisy(), signal.getsignal(signal.SIGINT)
    guard = guarded(tmp_path, model, optimizer, memory_limit=LIMIT)
    batches = guard.batches(BATCHES[LONG_AT:])
    guard.backward(next(batches), model)
    optimizer.step()
    assert (guard.stats.recomputes, torch._C._len_torch_dispatch_stack()) == (1, 2)
    if ending == "closed":
        guard.close()
        assert len(list(batches)) == 1
    elif ending == "error":
        with pytest.raises(KeyError), guard:
            guard.backward(next(batches), lambda batch: model(batch) + batch["no such field"])
    else:
        assert ending != "dropped" or len(list(batches)) == 1
        del guard, batches
        gc.collect()
    assert_nothing_is_left(*model.modules(), optimizer, torch.autograd.graph)
    assert signal.getsignal(signal.SIGINT) is handler
    assert [event["failed"] for event in events(tmp_path, "end")] == [ending == "error"]


def test_two_open_guards_close_in_any_order_and_leave_the_users_mode_in_place(tmp_path):
    models = [Net(lambda _: "forward") for _ in range(2)]
    guards = [guarded(tmp_path / str(index), model, sgd(model)) for index, model in enumerate(models)]
    with FlopCounterMode(display=False) as counter:
        for guard, model in zip(guards, models, strict=True):
            guard.backward(SHORT[0], summed(model))
        guards[0].close()
        flops = counter.get_total_flops()
        guards[1].backward(SHORT[0], summed(models[1]))
        assert counter.get_total_flops() == 1.5 * flops > 0
    guards[1].backward(SHORT[0], summed(models[1]))
    guards[1].close()
    assert guards[1].stats.offloads >= 3
    assert_nothing_is_left()


def test_a_dataloaders_workers_do_not_inherit_the_meter(tmp_path):
    data, (model, optimizer) = DataLoader(Greedy([(20, 2)] * 2), collate_fn=collate, num_workers=1), small()
    with guarded(tmp_path, model, optimizer, memory_limit="4MiB") as guard:
        guard.backward(SHORT[0], summed(model))
        assert torch._C._len_torch_dispatch_stack() > 0
        assert [batch["ids"] for batch in guard.batches(data)] == [["0"], ["0"]]
    assert guard.stats.offloads == 0
