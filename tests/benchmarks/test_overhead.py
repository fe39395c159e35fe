import json
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks import loops, overhead
from benchmarks.networks import BatchNormCtc
from benchmarks.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.mark.parametrize("interface", loops.INTERFACES)
@pytest.mark.parametrize(("variant", "updates"), [("fixed", 4), ("accumulating", 1)])
def test_the_clock_counts_a_hook_and_not_the_model_or_its_graph(interface, variant, updates, monkeypatch):
    """Time passes only here: a second in a hook before the update, as a guard has, and far more in the user's code."""
    clock, forward, turns = SimpleNamespace(seconds=0), BatchNormCtc.forward, []

    def spend(seconds):
        clock.seconds += seconds

    def slow_forward(model, **batch):
        loss = forward(model, **batch)
        loss.register_hook(lambda _: spend(100))
        weakref.finalize(loss, spend, 100)
        spend(100)
        return loss

    monkeypatch.setattr(BatchNormCtc, "forward", slow_forward)
    monkeypatch.setattr(overhead, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    with register_optimizer_step_pre_hook(lambda *_: spend(1)):
        overhead.train_in_turns([overhead.Run(interface, "small", variant, 1, is_tiny=True)], None, turns.append)
    assert [turn.outside_seconds for turn in turns[2:]] == [updates] * 5
    assert turns[-1].calls == [[]] * 4
    assert torch.autograd.is_multithreading_enabled()


def test_each_interface_is_measured_with_its_guard_on(tmp_path, capsys):
    overhead.main(f"--tiny --out={tmp_path} --models small --variants accumulating steered --turns 2".split())
    (lines, table), store = capsys.readouterr().out.split("\n\n"), Store(tmp_path)
    assert len([json.loads(line) for line in lines.splitlines()]) == 3 * len(loops.INTERFACES)
    assert [line.split()[1] for line in table.splitlines()[2:]] == list(loops.INTERFACES)
    assert [row["interface"] for row in store.read("start_up")] == list(loops.INTERFACES)
    for row in store.read("overhead"):
        assert row["calls"] > row["calls_in_model"]
        assert (row["files"], len(row["turns_ms"])) == (len(row["calls_by_file"]), 2)


def test_a_failed_interface_leaves_the_others_their_turn(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(loops.INTERFACES, "run", lambda *_: 1 / 0)
    overhead.main(f"--tiny --out={tmp_path} --models small --turns 1 --interfaces run plain --null".split())
    store = Store(tmp_path)
    assert "A run through run failed" in capsys.readouterr().err
    assert "ZeroDivisionError" in store.log.read_text()
    assert [(row["interface"], row["calls"]) for row in store.read("overhead")] == [("plain", 0)] * 2
