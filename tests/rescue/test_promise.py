"""A batch that does not fit gives the result of an endless GPU, with the step called once. A GPU is really full."""

import json
import random
from functools import partial

import pytest
import torch
from torch import nn

from memguard import load_dump
from memguard.private.torch import MODES_SUIT_COMPILED
from memguard.rescue.keeper import ReserveKeeper
from tests.rescue.rig import DEVICES, ROOM, Block, Net, PlainBlock, compare, helps, train

pytestmark = pytest.mark.parametrize("device", DEVICES)

USUAL = [0.8, 1, 0.6, 0.9, 0.7, 1]


def events(folder, kind):
    lines = map(json.loads, (folder / "run-rank0.jsonl").read_text().splitlines())
    return [event for event in lines if event["event"] == kind]


class LayerDrop(Net):
    def encode(self, hidden):
        for block in self.blocks:
            hidden = hidden if random.random() < 0.1 or torch.rand(()) < 0.05 else block(hidden)
        return hidden


class Contrastive(Net):
    def loss(self, hidden, batch):
        rows = hidden.mean(1)
        return (rows @ rows.T).logsumexp(1).mean()


class Joint(Net):
    """Its head alone needs more than the GPU has."""

    def loss(self, hidden, batch):
        joint = hidden[:, :, None] + self.front.weight.T.repeat(2, 1)
        return self.head(joint.tanh()).logsumexp(-1).mean()


def test_a_run_that_fits_is_left_alone(tmp_path, device):
    train(Net, [1.3], device)  # Libraries that load after the ballast would take a twelfth of the room that it leaves.
    assert helps(compare(tmp_path, Net, [1.3, *USUAL, 1.3], device)) == (0, 0, 0)
    assert not list(tmp_path.glob("*.pt"))


def test_a_run_that_only_just_fits_is_not_pushed_over_by_what_a_replay_would_need(tmp_path, device):
    make = partial(Net, block=PlainBlock)
    peak_bytes = train(make, [2, 2], device, tmp_path / "roomy", room_bytes=8 * ROOM[device], on_oom="raise")
    room_bytes = int(peak_bytes.stats.peak_allocated_bytes / {"cpu": 0.98, "cuda": 0.9}[device])
    stats = compare(tmp_path, make, [2] * 3, device, room_bytes=room_bytes).stats
    assert (stats.ooms, stats.recomputes) == (0, 0)


def test_an_input_that_the_block_does_not_save_comes_back_from_the_host_for_its_replay(tmp_path, device):
    assert compare(tmp_path, partial(Net, block=PlainBlock), [8], device).stats.recomputes == 1


@pytest.mark.parametrize("make", [Net, LayerDrop, Contrastive])
def test_a_first_batch_of_three_times_the_gpu(tmp_path, device, make):
    assert helps(compare(tmp_path, make, [5, 1], device))[:2] == (1, 1)


def test_a_late_batch_is_foreseen_and_only_as_many_blocks_as_it_takes_are_recomputed(tmp_path, device):
    trained = compare(tmp_path, Net, [*USUAL, 2, 1, 5, 2, 5], device)
    assert helps(trained)[:2] == (0, 4)
    assert trained.stats.offloads <= 2 * (device == "cuda")  # The largest two leave a real cache no room for gaps.
    steps = events(tmp_path, "step")
    blocks = [step["recomputed_blocks"] for step in steps[6:]]
    assert blocks[1] == 0 < blocks[0] < blocks[2]
    assert blocks[3] <= (7 if device == "cpu" else 10)  # Of twelve. A real allocator makes the margin wider.
    # The true need is learned, although the GPU never held it.
    needs = [step["needed_bytes"] - step["resting_bytes"] for step in (steps[5], steps[8])]
    assert needs[1] == pytest.approx(5 * needs[0], rel=0.12)
    assert steps[8]["batch_peak_bytes"] < ROOM[device] < steps[8]["needed_bytes"]
    dump = load_dump(sorted(tmp_path.glob("*.pt"), key=lambda path: path.stat().st_mtime)[1])
    assert dump.batch["features"].shape[1] == dump.signature.frames == steps[8]["signature"]["frames"]
    assert "blocks recomputed" in events(tmp_path, "oom")[0]["outcome"]


def test_a_head_that_recomputing_cannot_shrink_goes_to_the_host(tmp_path, device):
    trained = compare(tmp_path, Joint, [3, 0.3, 3], device)
    assert helps(trained)[1:] == (2, 2)


def test_without_recomputing_the_host_holds_it_all(tmp_path, device):
    assert helps(compare(tmp_path, Net, [3, 1], device, recompute=False)) == (1, 0, 1)


def test_without_the_host_recomputing_still_works(tmp_path, device):
    assert helps(compare(tmp_path, Net, [4, 1, 4], device, offload=False))[1:] == (2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(tmp_path, device, dtype):
    def step(model, batch):
        with torch.autocast(device, dtype):
            return model(batch)

    assert compare(tmp_path, Net, [6, 1, 6], device, step=step).stats.recomputes == 2


def with_burst(at, share, device):
    """At one step, in backward, something that its batch does not show needs this share of the memory."""
    steps = []

    def step(model, batch):
        steps.append(1)
        loss = model(batch)
        if len(steps) % 100 == at + 1:
            size = int(share * ROOM[device] / 8)
            loss.register_hook(lambda g: g * sum(t[0] for t in [g.new_ones(size // 4) for _ in range(8)]) / 8)
        if len(steps) % 100 == 12:
            steps.extend([1] * 88)
        return loss

    return step


def test_the_standing_reserve_catches_a_surprise_in_a_usual_step(tmp_path, device):
    trained = compare(tmp_path, Net, [1] * 12, device, step=with_burst(8, 0.7, device))
    assert (trained.stats.ooms, trained.stats.offloads) == (1, 1)
    assert [(event["step"], event["phase"]) for event in events(tmp_path, "oom")] == [(8, "backward")]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"on_oom": "raise"}, 'on_oom="raise"'),
        ({"offload": False}, "offload=False"),
        ({"max_offload_bytes": 0.2}, "Raise max_offload_bytes"),
    ],
    ids=["raise", "no_host", "small_host"],
)
def test_what_cannot_be_held_stops_with_its_dump_and_the_option_that_would_have_saved_it(
    tmp_path, device, options, remedy
):
    options = {name: int(value * ROOM[device]) if value == 0.2 else value for name, value in options.items()}
    with pytest.raises(torch.OutOfMemoryError):
        train(Joint, [4], device, tmp_path, **options)
    (event,) = events(tmp_path, "oom")
    assert remedy in event["outcome"]
    assert load_dump(tmp_path / event["dump"]).signature.batch_size == 4


class Wide(Net):
    """Its weights, gradients and Adam's state take 1.2 times the memory."""

    def __init__(self, width):
        super().__init__(width, layers=2)
        size = int(0.3 * ROOM["cuda" if width > 100 else "cpu"] / 4 / 16)
        self.tables = nn.ParameterList(torch.randn(size) for _ in range(16))

    def loss(self, hidden, batch):
        return super().loss(hidden, batch) + sum(table[:10].sum() for table in self.tables)


@pytest.mark.parametrize("kind", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
def test_an_optimizer_that_does_not_fit(tmp_path, device, kind):
    trained = compare(tmp_path, Wide, [0.5] * 8, device, optimizer=partial(torch.optim.AdamW, **kind))
    assert trained.stats.offloads >= 1
    assert events(tmp_path, "oom") == []
    assert "state_on_host" in [event["kind"] for event in events(tmp_path, "notice")]


@pytest.mark.skipif(not MODES_SUIT_COMPILED, reason="this torch compiles again under any dispatch mode")
def test_a_compiled_model_is_compiled_no_more_often_for_the_guard(tmp_path, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    # As a function, so that nothing in the model shows it.
    step = torch.compile(lambda model, batch: model(batch), backend=backend, fullgraph=True, dynamic=True)
    trained = compare(tmp_path, partial(Net, block=PlainBlock, layers=5), [12, 1, 1, 1, 1, 1, 12], device, step=step)
    assert helps(trained)[1:] == (0, 2)
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_reserve_grows_as_inductors_code_asks_for_memory(tmp_path, device, monkeypatch):
    """That code allocates past the dispatcher, and nothing is pinned ahead for it."""
    asked, grow = [], ReserveKeeper.grow
    monkeypatch.setattr(ReserveKeeper, "grow", lambda *args: asked.append(args[2]) or grow(*args))
    torch.compiler.reset()
    step = torch.compile(lambda model, batch: model(batch), fullgraph=True)
    trained = compare(tmp_path, partial(Net, block=PlainBlock, layers=3), [20, 20], device, step=step)
    assert helps(trained)[1:] == (0, 2)
    assert asked or not MODES_SUIT_COMPILED


def test_a_block_with_checkpointing_of_its_own(tmp_path, device):
    class Checkpointed(Block):
        def forward(self, hidden):
            hidden = torch.utils.checkpoint.checkpoint(torch.sin, hidden, use_reentrant=False)
            return super().forward(torch.utils.checkpoint.checkpoint(torch.cos, hidden, use_reentrant=True))

    assert compare(tmp_path, partial(Net, block=Checkpointed), [3], device).stats.recomputes == 1


def test_a_relative_folder_stays_where_it_was_when_the_guard_opened(tmp_path, monkeypatch, device):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)

    def step(model, batch):
        monkeypatch.chdir(elsewhere)
        return model(batch)

    train(Net, [3], device, "dumps", step=step)
    assert len(list(tmp_path.glob("dumps/*.pt"))) == 1
    assert not list(elsewhere.iterdir())
