"""A block reaches past itself, through helpers, callbacks and hooks, and the step changes things before the replay."""

import contextvars
import copy
import gc
import itertools
import os
import pickle
import queue
import sys
import weakref
from dataclasses import dataclass
from functools import cache, partial, wraps

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from memguard import Guard, MemGuardError
from tests.rescue.rig import GIB, KIB, Block, Net, batch_of, compare, helps, train
from tests.rescue.test_replay import SCALES, make_block

LOSSES, SCALE = [], 1.0
SCALE_IN_CONTEXT = contextvars.ContextVar("scale", default=1.0)
CONFIG = OmegaConf.create({"encoder": {"layer": {"gain": 1.0001}}})


def save_loss(loss):
    LOSSES.append(loss)


class Tracker:
    @classmethod
    def save(cls, loss):
        cls.losses.append(loss)

    losses = LOSSES


@dataclass(slots=True)
class Slotted:
    losses: list


class Recorder:
    def save(self, loss):
        LOSSES.append(loss)


class Saver:
    def __call__(self, loss):
        LOSSES.append(loss)


class Router(nn.Module):
    def route(self, loss):
        LOSSES.append(loss)


def saves_first(function):
    @wraps(function)
    def wrapper(loss):
        LOSSES.append(loss)
        return function(loss)

    return wrapper


@saves_first
def decorated(loss):
    return loss


def with_saved_losses(model, batch):
    """As a mixture of experts collects its routers' losses."""
    loss = model(batch) + sum(LOSSES)
    LOSSES.clear()
    return loss


SAVES = {
    "function": lambda _, loss: save_loss(loss),
    "class method": lambda _, loss: Tracker.save(loss),
    "function of a module": lambda _, loss: THIS.save_loss(loss),
    "bound method": lambda block, loss: block.bound(loss),
    "partial": lambda block, loss: block.partial(loss),
    "slots": lambda block, loss: block.slotted.losses.append(loss),
    "weak reference": lambda block, loss: block.weak().save(loss),
    "method of a held object": lambda block, loss: block.recorder.save(loss),
    "method of a global object": lambda _, loss: RECORDER.save(loss),
    "callable object": lambda block, loss: block.saver(loss),
    "method of a part": lambda block, loss: block.router.route(loss),
    "decorator": lambda _, loss: decorated(loss),
    "deep in a held object": lambda block, loss: block.deep[0][0][0][0].append(loss),
    "default argument": lambda _, loss, losses=LOSSES: losses.append(loss),
}
HELD = {
    "bound method": {"bound": lambda: LOSSES.append},
    "partial": {"partial": lambda: partial(list.append, LOSSES)},
    "slots": {"slotted": lambda: Slotted(LOSSES)},
    "weak reference": {"weak": lambda: weakref.ref(Tracker)},
    "method of a held object": {"recorder": Recorder},
    "callable object": {"saver": Saver},
    "method of a part": {"router": Router},
    "deep in a held object": {"deep": lambda: [[[[LOSSES]]]]},
}
THIS, RECORDER, STREAM = sys.modules[__name__], Recorder(), sys.stderr


@pytest.mark.parametrize("how", SAVES)
def test_a_loss_that_a_block_saves_elsewhere_is_saved_once(tmp_path, how):
    save = SAVES[how]
    make = make_block(lambda block, x: (save(block, x.square().mean()), x)[1], **HELD.get(how, {}))
    LOSSES.clear()
    assert compare(tmp_path, make, SCALES, step=with_saved_losses).stats.offloads >= 3


class CallsBack(Net):
    class Layer(Block):
        def forward(self, hidden, report):
            report(hidden.detach().mean().item())
            return super().forward(hidden)

    def __init__(self, width):
        super().__init__(width, self.Layer)
        total = 0.0

        def report(value):
            nonlocal total
            total += value
            return total

        self.report = report

    def encode(self, hidden):
        for block in self.blocks:
            hidden = block(hidden, self.report)
        return hidden + self.report(0) / 99


def has_a_loss_of_its_own(block, hidden):
    block.linear(hidden.detach()).square().mean().backward()
    return hidden


def hooks_a_parameter(block, hidden):
    block.linear.weight.register_hook(lambda gradient: gradient / 2)
    return hidden


class TagsItsTensors(Net):
    class Layer(Block):
        def forward(self, hidden):
            return super().forward(hidden * getattr(hidden, "gain", 1))

    def __init__(self, width):
        super().__init__(width, self.Layer)

    def encode(self, hidden):
        for block in self.blocks:
            hidden.gain = 1.0001
            hidden = block(hidden)
        return hidden


LEFT_ALONE = {
    "attribute of an input": TagsItsTensors,
    "backward in forward": make_block(has_a_loss_of_its_own),
    "hook on a parameter": make_block(hooks_a_parameter),
    "iterator": make_block(lambda block, x: x * (1 + next(block.count) / 1e5), count=itertools.count),
    "queue": make_block(lambda block, x: block.sent.put(1) or x, sent=queue.SimpleQueue),
    "large array": make_block(lambda block, x: np.add.at(block.seen, 0, 1) or x, seen=lambda: np.zeros(2**20)),
}


@pytest.mark.parametrize("make", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_a_block_whose_effects_cannot_be_put_back_goes_to_the_host(tmp_path, make):
    stats = compare(tmp_path, make, SCALES).stats
    assert (stats.recomputes, stats.offloads) == (0, 3)


def sets_variables(model, batch):
    global SCALE
    SCALE, token = 1.0001, SCALE_IN_CONTEXT.set(1.0001)
    loss = model(batch)
    SCALE = 1.0
    SCALE_IN_CONTEXT.reset(token)
    return loss


def freezes_for_the_forward(model, batch):
    """As a generator's loss does with the discriminator."""
    model.blocks.requires_grad_(False)
    loss = model(batch)
    model.blocks.requires_grad_(True)
    return loss


def swaps_a_buffers_data(block, hidden):
    scaled = hidden * block.buffer
    block.buffer.data = block.buffer * 0.9 + 0.1 * hidden.detach().mean()
    return scaled


def hands_its_history_over(model, batch):
    loss = model(batch)
    for block in model.blocks:
        history, block.history = block.history, []
        history.append(1)
        vars(model).setdefault("histories", []).append(history)
    return loss * sum(map(len, model.histories)) / len(model.histories)


def hooks_its_activations(block, hidden):
    hidden.register_hook(lambda gradient: gradient / 2)
    block.kept = hidden.tanh()
    block.kept.retain_grad()
    return block.kept


def counts_through_data(block, hidden):
    block.count.data += 1
    return hidden * (1 + block.count.sum() / 1e6)


class Logger:
    """As NeMo's, it holds streams, which a block that does not log leaves alone."""

    def warning(self, text):
        print(text, file=STREAM)


def hooks_after_the_forward(model, batch):
    loss, calls = model(batch), vars(model).setdefault("calls", [])
    for handle in vars(model).pop("handles", ()):
        handle.remove()
    if not hasattr(model, "has_hooked"):
        model.has_hooked = True
        model.handles = [block.linear.register_forward_hook(lambda *_: calls.append(1)) for block in model.blocks]
    return loss * (1 + len(calls) / 99)


def routes(block, hidden):
    block.balance = hidden.softmax(-1).square().mean()
    return hidden


def parametrized(width):
    model = Net(width)
    for block in model.blocks:
        nn.utils.parametrizations.weight_norm(block.linear), nn.utils.parametrizations.spectral_norm(block.project)
    return model


REPLAYED = {
    "variables set around the model": (make_block(lambda _, x: x * SCALE * SCALE_IN_CONTEXT.get()), sets_variables),
    "nested config, as NeMo's": (make_block(lambda _, x: x * CONFIG.encoder.layer.gain), None),
    "frozen for the forward": (Net, freezes_for_the_forward),
    "data of a buffer swapped": (make_block(swaps_a_buffers_data, buffer=lambda: torch.ones(1)), None),
    "counter in a parameter": (
        make_block(counts_through_data, count=lambda: nn.Parameter(torch.tensor(0), requires_grad=False)),
        None,
    ),
    "logger": (make_block(lambda block, x: x if len(x) else block.log.warning("empty"), log=Logger), None),
    "transposed tensor": (make_block(counts_through_data, count=lambda: torch.zeros(2, 3).t()), None),
    "hook that is added after the forward": (Net, hooks_after_the_forward),
    "list handed over": (make_block(lambda _, x: x, history=list), hands_its_history_over),
    "hooks on activations": (make_block(hooks_its_activations), None),
    "loss in an attribute": (make_block(routes), lambda m, batch: m(batch) + sum(b.balance for b in m.blocks)),
    "callback with a closure": (CallsBack, None),
    "rnn, which has weak references": (
        make_block(lambda b, x: x + b.rnn(x[:1, :2])[0].mean(), rnn=lambda: nn.GRU(32, 2)),
        None,
    ),
    "parametrizations": (parametrized, None),
}


@pytest.mark.parametrize(("make", "step"), REPLAYED.values(), ids=REPLAYED)
def test_a_replay_finds_what_the_call_found_and_leaves_what_the_step_left(tmp_path, make, step):
    assert compare(tmp_path, make, SCALES, step=step).stats.recomputes >= 3


def test_a_block_whose_parametrized_weights_are_cached_goes_to_the_host(tmp_path):
    def step(model, batch):
        with nn.utils.parametrize.cached():
            return model(batch) + model(batch)

    assert helps(compare(tmp_path, parametrized, [2], step=step)) == (1, 0, 1)


def test_weights_that_change_between_a_call_and_its_replay_stop_the_run(tmp_path):
    """Under autocast autograd has saved casts of them, and does not object."""

    def step(model, batch):
        with torch.autocast("cpu"):
            loss = model(batch)
        with torch.no_grad():
            model.blocks[0].linear.weight.mul_(1.01)
        return loss

    with pytest.raises(MemGuardError, match=r"weights.*recompute=False"):
        train(Net, [8], "cpu", tmp_path, step=step)


def test_an_edit_past_torch_that_no_watched_step_has_shown_stops_the_run(tmp_path):
    def edits_late(block, hidden):
        block.calls += 1
        block.linear.weight.detach().numpy()[:] *= 0.9999 if block.calls == 16 else 1
        return hidden

    with pytest.raises(MemGuardError, match=r"weights.*recompute=False"):
        train(make_block(edits_late, calls=int), [3] * 16, "cpu", tmp_path)


def test_a_loss_that_is_saved_where_no_snapshot_reaches_stops_the_run(tmp_path):
    losses = cache(list)
    with pytest.raises(MemGuardError, match=r"such as a loss.*recompute=False"):
        train(make_block(lambda _, x: losses().append(x.square().mean()) or x), [8], "cpu", tmp_path)


def test_noise_that_no_generator_gives_is_noticed_beside_a_large_residual(tmp_path):
    class Faint(Block):
        def forward(self, hidden):
            return hidden + (super().forward(hidden) - hidden) * os.urandom(1)[0] / 9999

    def step(model, batch):
        with torch.autocast("cpu"):
            return model.loss(model.encode(model.front(batch["features"]).float()), batch)

    with pytest.raises(MemGuardError, match="another output"):
        train(partial(Net, block=Faint), [8], "cpu", tmp_path, step=step)


def test_what_a_block_keeps_from_each_step_does_not_pile_up(tmp_path):
    """Nothing uses the loss, so its graph is never freed by a backward."""
    counts = []

    def step(model, batch):
        gc.collect()
        counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
        return model(batch)

    assert train(make_block(routes), [3] * 9, "cpu", tmp_path, step=step).stats.recomputes == 9
    assert counts[-1] <= counts[4]


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_run_that_fits_is_not_pushed_over_by_the_attention_of_the_step_before(tmp_path, monkeypatch, is_detached):
    monkeypatch.setattr("memguard.rescue.state._MOST_COPIED_BYTES", KIB)  # In proportion to this GPU.

    def attends(block, hidden):
        attention = (hidden @ hidden.mT).softmax(-1)
        block.attention = attention.detach() if is_detached else attention
        return attention @ hidden

    scales = [2, 4, 4.1, 4.3]
    roomy = train(make_block(attends), scales, "cpu", tmp_path, room_bytes=GIB, recompute=False).stats
    trained = compare(tmp_path, make_block(attends), scales, room_bytes=int(roomy.peak_allocated_bytes / 0.97))
    assert helps(trained) == (0, 0, 0)


def test_a_batch_that_fits_because_it_opens_an_accumulation_is_left_alone(tmp_path):
    def run(limit_bytes):
        model = Net(128, layers=6)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with Guard(model, optimizer, memory_limit=limit_bytes, dump_dir=tmp_path) as guard:
            for index, scale in enumerate([1, 1, 1.2, 1.1, 1.3, 1, 3, 1, 3, 1]):
                guard.backward(batch_of(scale, "cpu"), model)
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return guard.stats

    stats = run(int(run(GIB).peak_allocated_bytes / 0.95))
    assert (stats.ooms, stats.recomputes, stats.offloads) == (0, 0, 0)


def test_a_copy_of_the_model_in_mid_run_carries_nothing_of_the_guard(tmp_path):
    """An RNN and a parametrized layer are copied with all their attributes. This RNN is idle, and so has a tripwire."""

    def make(width):
        model = Net(width)
        model.idle = nn.GRU(2, 2)
        model.convolutions = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1)) for _ in "ab"))
        return model

    def step(model, batch):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model.idle))):
            assert all(part._compiled_call_impl is None for part in twin.modules())
        return model(batch)

    assert compare(tmp_path, make, [3, 3], step=step).stats.recomputes == 2
