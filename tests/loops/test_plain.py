"""A loop that the user writes trains, under real OOMs, the weights that it trains without a guard."""

import logging
import pickle
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from memguard import Guard, MemGuardError, load_dump
from tests.loops.parts import (
    Net,
    Unguarded,
    assert_same_training,
    crowded,
    guarded,
    ids_of,
    sgd,
    summed,
    times_trained,
    weights_of,
)
from tests.ranks import run_ranks
from tests.toy import dumps, events, lengths, loader

SIZES = lengths(48, frames=(8, 24))
BATCHES = list(loader(SIZES, 4))


class Custom(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
            parameter.data.sub_(average.lerp_(parameter.grad, 0.5), alpha=0.01)


class Lookalike:
    def __init__(self, parameters):
        self.param_groups, self.state = [{"params": list(parameters)}], defaultdict(dict)

    step = Custom.step

    def zero_grad(self, set_to_none):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None


OPTIMIZERS = {
    "sgd": lambda model: [sgd(model)],
    "custom": lambda model: [Custom(model.parameters())],
    "lookalike": lambda model: [Lookalike(model.parameters())],
    "two": lambda model: [Custom(list(model.parameters())[:2]), torch.optim.SGD(list(model.parameters())[2:], 0.01)],
}


def train(folder, spike, *, batches=BATCHES[:6], every=3, clear="bottom", set_to_none=True, overflow=None, edit=None,
          optimizer="sgd", wrap=None, no_sync=False, gives_module=False):  # fmt: skip
    """Without a folder there is no guard. Returns the weights, each batch's metrics, and the guard."""
    module = Net(spike)
    model = wrap(module) if wrap else module
    optimizers, scaler = OPTIMIZERS[optimizer](module), torch.amp.GradScaler("cpu", 4.0, enabled=overflow is not None)

    def backward(loss):
        scaler.scale(loss).backward()

    def zero_grad():
        for each in optimizers:
            each.zero_grad(set_to_none=set_to_none)

    given = module if gives_module else model
    guard, metrics = guarded(folder, given, optimizers, backward=backward) if folder else Unguarded(backward), []
    for index, batch in enumerate(guard.batches(batches)):
        is_last = index % every == every - 1
        if clear == "top" and index % every == 0:
            zero_grad()
        if index == overflow:
            batch = {**batch, "features": batch["features"] * torch.nan}
        with model.no_sync() if no_sync and not is_last else nullcontext():
            metrics.append(guard.backward(batch, summed(model)).outputs)
        if edit:
            edit(module)
        if is_last:
            for each in optimizers:
                scaler.step(each)
            scaler.update()
            if clear == "bottom":
                zero_grad()
    if folder:
        guard.close()
    return weights_of(module), metrics, guard


def assert_as_unguarded(folder, spike, rescues=1, **options):
    seen = []
    found, metrics, guard = train(folder, lambda ids: seen.append(ids) or spike(ids), **options)
    expected, whole, _ = train(None, None, **options)
    assert seen == list(map(ids_of, options.get("batches", BATCHES[:6])))
    assert_same_training(found, expected)
    for ours, theirs in zip(metrics, whole, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), rel=0, abs=0, nan_ok=True)
    assert (guard.stats.offloads, guard.stats.splits, guard.stats.skipped_examples) == (rescues, 0, 0)
    return guard


@pytest.mark.parametrize(
    ("place", "index"), [("forward", 0), ("backward", 1), ("forward", 2), ("backward", 3), ("backward", 5)]
)
def test_an_oom_in_any_batch_of_an_accumulation(tmp_path, place, index):
    guard = assert_as_unguarded(tmp_path, crowded(place, [4 * index]))
    assert (guard.stats.steps, guard.stats.examples, guard.stats.ooms > 0) == (6, 24, True)
    incident = load_dump(dumps(tmp_path)[0]).incident
    assert (incident.step, incident.batch_idx, incident.phase) == (index // 3, index, place)


@pytest.mark.parametrize("clear", ["top", "bottom"])
@pytest.mark.parametrize(("set_to_none", "overflow"), [(True, None), (True, 1), (False, 1)])
def test_the_guard_sees_where_an_accumulation_ends(tmp_path, clear, set_to_none, overflow):
    """With an overflow the scaler skips the first step."""
    assert_as_unguarded(tmp_path, crowded("backward", [16]), clear=clear, set_to_none=set_to_none, overflow=overflow)
    assert [event["step"] for event in events(tmp_path, "step")] == [0, 0, 0, 1, 1, 1]


EDITS = {
    "clip": lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "penalty": lambda model: model.join.weight.square().sum().backward(),
    "replace": lambda model: setattr(model.join.bias, "grad", model.join.bias.grad + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_the_user_does_to_gradients_between_calls_is_kept(tmp_path, edit):
    assert_as_unguarded(tmp_path, crowded("backward", [4, 20]), rescues=2, edit=EDITS[edit])


def change_between_calls(folder, spike, change):
    """Updates of two batches, in a loop that changes something after each."""
    model = Net(spike)
    first, second = sgd(model.front), sgd(torch.nn.ModuleList([model.embed, model.join]))
    guard = guarded(folder, model, first) if folder else Unguarded()
    for count, batch in enumerate(BATCHES[:4], 1):
        model.join.requires_grad_(change != "frozen" or count % 2 == 1)
        guard.backward(batch, lambda part: model(part).sum() * (count if change == "variable" else 1))  # noqa: B023
        if change == "weights":
            model.join.weight.data.mul_(1.1)
        for optimizer, name in ((first, "given optimizer"), (second, "other optimizer")):
            if count % 2 == 0 or change == name:
                optimizer.step()
                optimizer.zero_grad()
    if folder:
        guard.close()
        assert guard.stats.offloads == 2
    return weights_of(model)


@pytest.mark.parametrize("change", ["variable", "weights", "frozen", "given optimizer", "other optimizer"])
def test_what_the_loop_changes_inside_an_accumulation_does_not_reach_its_earlier_batches(tmp_path, change):
    found = change_between_calls(tmp_path, crowded("backward", [4, 12]), change)
    assert_same_training(found, change_between_calls(None, None, change))


def test_a_missing_loss_is_pointed_out(tmp_path):
    model = Net()
    with guarded(tmp_path, model, sgd(model)) as guard:
        assert guard.backward(BATCHES[0], lambda batch: None).loss == 0
    (notice,) = events(tmp_path, "notice")
    assert "returned no loss" in notice["text"]


def test_gradients_that_are_never_cleared_are_kept(tmp_path):
    assert_as_unguarded(tmp_path, crowded("backward", [12]), clear="never")


@pytest.mark.parametrize("optimizer", ["custom", "lookalike", "two"])
def test_optimizers(tmp_path, optimizer):
    guard = assert_as_unguarded(tmp_path, crowded("backward", [16]), optimizer=optimizer, clear="top")
    assert guard.state_dict()["loop"]["step"] == 2


DDP_CASES = [
    {"place": place, "index": index, "no_sync": no_sync}
    for no_sync in (True, False)
    for place, index in [("forward", 2), ("backward", 0), ("backward", 4), ("backward", 5)]
] + [
    {"place": "backward", "index": 5, "no_sync": True, "gives_module": True, "overflow": 1},
    {
        "place": "backward",
        "index": 4,
        "no_sync": False,
        "set_to_none": False,
        "wrap": {"gradient_as_bucket_view": True},
    },
    {"place": "backward", "index": 5, "no_sync": True, "wrap": {"find_unused_parameters": True}},
]


def _icefall_rank(rank, folder):
    dist.init_process_group("gloo")
    for number, case in enumerate(DDP_CASES):
        print(options := dict(case))
        spike, settings = crowded(options.pop("place"), [8 * options.pop("index") + 4]), options.pop("wrap", {})
        options["wrap"] = lambda module, settings=settings: DistributedDataParallel(module, **settings)
        guard = assert_as_unguarded(folder / str(number), spike, rescues=rank, batches=BATCHES[rank::2], **options)
        assert (guard.stats.ooms > 0) == (rank == 1)

    module = Net(crowded("backward", [12]))
    with guarded(folder, module, sgd(module)) as guard:
        guard.evaluate(BATCHES[0], summed(module))
        model = DistributedDataParallel(module)  # Only now.
        with model.no_sync():
            guard.backward(BATCHES[rank], summed(model))
        guard.backward(BATCHES[2 + rank], summed(model))
    assert module.tally.grad[:16].tolist() == [0.5] * 16

    module = Net(crowded("forward", [4]))
    model, optimizer = DistributedDataParallel(module), sgd(module)
    with guarded(folder, model, optimizer) as guard:
        for _ in range(2):
            guard.backward(BATCHES[2 + rank], summed(model))
            optimizer.step()
            assert guard.evaluate(BATCHES[rank], summed(model))[1]["utterances"] == 4
            if rank == 1:
                assert guard.evaluate(BATCHES[1], summed(module))[1]["utterances"] == 4
    return weights_of(module)[:200].tolist()


def test_two_ranks_of_which_one_runs_out_of_memory(tmp_path):
    first, second = run_ranks(_icefall_rank, tmp_path)
    assert first.value == second.value


def _rank_with_wrappers_that_the_guard_is_not_given(rank, folder):
    """Only the first rank is short of memory, so its micro-batches would send collectives that the other does not."""
    dist.init_process_group("gloo")
    splits = []
    for is_whole_model in (True, False):
        wrapped = DistributedDataParallel(model := Net(crowded("forward") if rank == 0 else None))
        given = model if is_whole_model else torch.nn.ModuleList([model])
        with guarded(folder, given, optimizer := sgd(model), on_oom="split") as guard:
            for batch in BATCHES[:3]:
                guard.backward(batch, summed(wrapped))
                optimizer.step()
                optimizer.zero_grad()
        assert times_trained(model, 12) == [1] * 12
        splits.append(guard.stats.splits > 0)
    return splits


def test_a_wrapper_of_the_model_is_found_and_one_of_a_part_keeps_batches_whole(tmp_path):
    first, _ = run_ranks(_rank_with_wrappers_that_the_guard_is_not_given, tmp_path)
    assert first.value == [True, False]
    assert any("wrappers of their own" in event["text"] for event in events(tmp_path, "notice"))


def test_an_open_guard_can_be_pickled(tmp_path):
    model = Net()
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        guard.backward(BATCHES[0], summed(model))
        optimizer.step()
        assert pickle.loads(pickle.dumps(guard)).stats.steps == 1


def test_an_autocast_around_the_call(tmp_path):
    found = []
    for spike in (None, crowded("forward")):
        model = Net(spike)
        with guarded(tmp_path, model, optimizer := sgd(model)) as guard, torch.autocast("cpu"):
            guard.backward(BATCHES[0], summed(model))
            optimizer.step()
        found.append(weights_of(model))
    assert guard.stats.offloads == 1
    assert_same_training(*found)


def test_an_evaluation_between_a_backward_and_its_update(tmp_path):
    model, whole = Net(crowded("forward", [4])), Net()
    with guarded(tmp_path, model, optimizer := sgd(model)) as guard:
        guard.backward(BATCHES[0], summed(model))
        loss, info = guard.evaluate(BATCHES[1], summed(model))
        rows = guard.evaluate(BATCHES[1], model)
        optimizer.step()
    expected_loss, expected = summed(whole)(BATCHES[1])
    assert (loss.item(), dict(info)) == (expected_loss.item(), dict(expected))
    assert torch.equal(rows, whole(BATCHES[1]))
    assert guard.stats.offloads == 2
    assert not rows.requires_grad
    assert times_trained(model, 8) == [1] * 4 + [0] * 4


def test_a_loop_that_catches_an_error_goes_on(tmp_path):
    model = Net(crowded("backward", [4]))
    with guarded(tmp_path, model, optimizer := sgd(model), on_oom="raise") as guard:
        for batch in BATCHES[:3]:
            optimizer.zero_grad()
            try:
                guard.backward(batch, summed(model))
            except torch.OutOfMemoryError:
                continue
            optimizer.step()
    assert times_trained(model, 12) == [1] * 4 + [0] * 4 + [1] * 4
    assert len(dumps(tmp_path)) == 1


def test_the_table_and_the_log_are_up_to_date_in_an_open_guard(tmp_path):
    model = Net()
    guard = guarded(tmp_path, model, optimizer := torch.optim.Adam(model.parameters()))
    for _ in range(2):
        for batch in guard.batches(BATCHES[:2]):
            guard.backward(batch, summed(model))
            optimizer.step()
            optimizer.zero_grad()
    assert (guard.stats.steps, len(guard.table()), guard.state_dict()["loop"]["epoch"]) == (4, 2, 2)
    guard.close()
    assert all(event["optimizer_peak_bytes"] > 0 for event in events(tmp_path, "step"))
    assert not optimizer._optimizer_step_pre_hooks


def test_idle_on_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = Net()
    with Guard(model, optimizer := sgd(model)) as guard:
        for batch in guard.batches(BATCHES[:2]):
            assert guard.backward(batch, summed(model)).outputs["utterances"] == 4
        optimizer.step()
        assert len(guard.evaluate(batch, model)) == 4
        guard.load_state_dict(guard.state_dict())
    assert times_trained(model, 8) == [1] * 8
    assert (capsys.readouterr().out.count("idle"), guard.table(), list(tmp_path.iterdir())) == (1, [], [])


def test_bad_input_is_named(tmp_path):
    model = Net()
    for arguments, message in [
        ((sgd(model), model), "model is a SGD"),
        ((model, model.parameters()), "optimizer is a generator"),
        ((model, torch.optim.lr_scheduler.StepLR(sgd(model), 1)), "optimizer is a StepLR"),
    ]:
        with pytest.raises(TypeError, match=message):
            Guard(*arguments)
    with guarded(tmp_path, model, sgd(model)) as guard, pytest.raises(TypeError, match=r"shape \(4,\)"):
        guard.backward(BATCHES[0], model)
    with guarded(tmp_path, model, sgd(model)) as guard, pytest.raises(MemGuardError, match="after moving the model"):
        guard.backward(BATCHES[0], summed(model.to("meta")))


@pytest.mark.parametrize(("setup", "printed"), [("default", 1), ("basic", 1), ("silenced", 0), ("routed", 0)])
def test_notices_go_through_logging(setup, printed, tmp_path, monkeypatch, capsys):
    logger, level = logging.getLogger("memguard"), logging.root.level
    monkeypatch.setattr(logging.root, "handlers", [])
    if setup == "basic":
        logging.basicConfig()
    if setup == "routed":
        monkeypatch.setattr(logger, "handlers", [logging.FileHandler(tmp_path / "notices.log")])
    logger.setLevel(logging.ERROR if setup == "silenced" else logging.INFO)
    try:
        train(tmp_path, crowded("forward"), batches=BATCHES[:1], every=1)
    finally:
        logger.setLevel(logging.INFO)
        logging.root.setLevel(level)
    shown = "".join(capsys.readouterr())
    assert (shown.count("oom-step0-rank0.pt"), bool(shown)) == (printed, bool(printed))
    if setup == "routed":
        logger.handlers[0].close()
        assert "oom-step0-rank0.pt" in (tmp_path / "notices.log").read_text()
