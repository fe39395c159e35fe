"""What a guarded run is told: the cause that fits the place and the loss, and no more lines than it needs."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from memguard import Guard, MemGuard, MemoryBatchSampler
from memguard.units import MIB
from tests.toy import Toy, Utterances, events, fit, lengths, loader, pl, trainer


def batch(*frames):
    return {"inputs": torch.randn(len(frames), max(frames), 8), "input_lens": torch.tensor(frames)}


def attend(model, batch):
    x = model(batch["inputs"])
    return ((x @ x.mT).softmax(-1) @ x).square().mean()


def said(capsys):
    return capsys.readouterr().out.splitlines()


def test_a_kept_checkpoint_is_named_with_its_size(tmp_path):
    model = nn.Sequential(nn.Linear(8, 256), *[nn.Linear(256, 256) for _ in range(8)])
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    with Guard(model, optimizer, memory_limit="13MiB", dump_dir=tmp_path / "memguard") as guard:
        guard.evaluate(batch(2), lambda _: kept.append(torch.zeros(6 * MIB, dtype=torch.uint8)))
        guard.backward(batch(20, 20), lambda b: model(b["inputs"]).square().mean())
        optimizer.step()
    (oom,) = events(tmp_path, "oom")
    assert (oom["phase"], oom["cause"]) == ("optimizer", "held")
    assert oom["evidence"].startswith("6.0 MiB of the GPU's 13.0 MiB is held between steps")


def test_long_validation_clips_are_told_once_and_are_no_culprits(tmp_path, capsys):
    model = nn.Linear(8, 8)
    with Guard(model, memory_limit="4MiB", dump_dir=tmp_path / "memguard") as guard:
        for _ in range(3):
            guard.backward(batch(100, 100), lambda b: attend(model, b))
        for more in range(12):
            guard.evaluate(batch(1000 + more), lambda b: attend(model, b))
    ooms, lines = events(tmp_path, "oom"), said(capsys)
    assert [(oom["cause"], oom["culprits"]) for oom in ooms] == [("batch_too_large", [])] * 12
    assert "no training batch had more than 100" in ooms[0]["evidence"]
    assert len(list(tmp_path.glob("memguard/oom-*.pt"))) == 12
    assert sum("training length" in line for line in lines) == 1
    assert sum("That makes 10 such rescues" in line for line in lines) == 1
    assert len(lines) < 10


def test_one_loss_is_not_judged_by_the_others_history(tmp_path):
    model, data = nn.Linear(8, 8), batch(600, 600)
    with Guard(model, memory_limit="4MiB", dump_dir=tmp_path / "memguard") as guard:
        guard.backward(data, lambda b: model(b["inputs"]).mean())
        guard.backward(data, lambda b: attend(model, b))
    assert [oom["cause"] for oom in events(tmp_path, "oom")] == ["batch_too_large"]


@pytest.mark.parametrize("keeps_all", [False, True])
def test_batches_of_rising_length_are_no_leak_and_hide_none(tmp_path, keeps_all):
    model, kept = nn.Linear(8, 256), []

    def loss(batch):
        kept[:] = [*kept * keeps_all, (outputs := model(batch["inputs"])).detach()]
        return outputs.square().mean()

    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Guard(model, optimizer, memory_limit="16MiB", dump_dir=tmp_path / "memguard") as guard:
        for frames in range(100, 2600, 40):
            guard.backward(batch(frames, frames), loss)
            optimizer.step()
            if guard.stats.offloads:
                break
    kinds = {notice["kind"] for notice in events(tmp_path, "notice")}
    assert events(tmp_path, "oom")[0]["cause"] == ("leak" if keeps_all else "batch_too_large")
    assert ("leak" in kinds) == keeps_all


def test_a_long_batch_explains_no_later_rise(tmp_path):
    model, kept = nn.Linear(8, 256), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def loss(batch):
        kept.extend([torch.zeros(MIB, dtype=torch.uint8)] if step == 20 else [])
        return model(batch["inputs"]).square().mean()

    with Guard(model, optimizer, memory_limit="16MiB", dump_dir=tmp_path / "memguard") as guard:
        for step in range(30):
            guard.backward(batch(1000 if step == 10 else 50), loss)
            optimizer.step()
    assert "held" in {notice["kind"] for notice in events(tmp_path, "notice")}


@pytest.mark.parametrize("on_oom", ["auto", "raise"])
def test_a_callback_is_named(tmp_path, capsys, on_oom):
    class Averager(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step >= 12:
                torch.zeros(18 * MIB, dtype=torch.uint8)

    run = trainer(tmp_path, MemGuard(memory_limit="16MiB", on_oom=on_oom), Averager())
    with pytest.raises(torch.OutOfMemoryError) if on_oom == "raise" else nullcontext():
        run.fit(Toy(), loader([(20, 2)] * 32, 2))
    name = "Averager." * (sys.version_info >= (3, 11)) + "on_train_batch_end"
    assert sum(f"in {name}." in line for line in said(capsys)) == 1
    assert [oom["cause"] for oom in events(tmp_path, "oom")] == ["outside_step"]


@pytest.mark.parametrize("width", [8, 700])
@pytest.mark.parametrize("is_before_update", [False, True])
def test_a_plain_loops_own_function_is_named(tmp_path, capsys, is_before_update, width):
    """The wide model's optimizer could need that much itself, until the next step shows the place."""
    model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def average_weights(is_due):
        torch.zeros(is_due * (9 if width == 8 else 5) * MIB, dtype=torch.uint8)

    with Guard(model, optimizer, memory_limit="8MiB", dump_dir=tmp_path / "memguard") as guard:
        for step, each in enumerate(guard.batches([batch(2)] * 16)):
            guard.backward(each, lambda b: model(b["inputs"]).mean())
            average_weights(step >= 12 and is_before_update)
            optimizer.step()
            average_weights(step >= 12 and not is_before_update)
    assert sum("in average_weights (test_guarded.py, line" in line for line in said(capsys)) == 1


def test_a_rescued_request_that_is_larger_than_the_gpu_is_named(tmp_path):
    model = nn.Linear(8, 8)
    with Guard(model, memory_limit="4MiB", dump_dir=tmp_path / "memguard") as guard:
        guard.backward(batch(2048), lambda b: attend(model, b))
    (oom,) = events(tmp_path, "oom")
    assert "One tensor of 16.0 MiB is larger than the whole GPU (4.0 MiB)" in oom["evidence"]


def test_a_rescue_is_not_told_again_as_a_jump(tmp_path):
    sizes = [(20, 2)] * 240 + [(900, 20)] + [(20, 2)] * 39
    stats = fit(tmp_path, Toy(), loader(sizes), limit="4MiB").stats
    assert (stats.offloads, events(tmp_path, "notice")) == (1, [])


def test_a_healthy_run_prints_a_few_lines(tmp_path, capsys):
    data = Utterances(sizes := lengths(1500))
    sampler = MemoryBatchSampler(data.frames, data.tokens, shuffle=True)
    stats = fit(tmp_path, Toy(), loader(sizes, batch_sampler=sampler), limit="4MiB").stats
    lines = said(capsys)
    assert (stats.plan_changes > 2, stats.ooms) == (True, 0)
    assert len(lines) <= 5


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_only_what_counts_as_an_oom_is_told_as_one(tmp_path, capsys, is_foreseen):
    model = nn.Linear(8, 8)
    with Guard(model, memory_limit="4MiB", dump_dir=tmp_path / "memguard") as guard:
        for frames in [*range(75, 300, 25), 700] if is_foreseen else [700]:
            guard.backward(batch(frames, frames), lambda b: attend(model, b))
    output = capsys.readouterr().out
    assert (guard.stats.offloads, guard.stats.ooms, len(events(tmp_path, "oom"))) == (1, int(not is_foreseen), 1)
    assert ("foresaw that a batch" in output, "ran out of memory" in output) == (is_foreseen, not is_foreseen)


@pytest.mark.usefixtures("forgiving")
def test_steps_are_logged_although_their_trends_fail(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("memguard.diagnostics.trends.Trends.add", lambda *_, **__: 1 / 0)
    fit(tmp_path, Toy(), loader([(20, 2)] * 80, 2))
    assert [step["count"] for step in events(tmp_path, "step")] == list(range(40))
    assert sum("following trends failed" in line for line in said(capsys)) == 1
