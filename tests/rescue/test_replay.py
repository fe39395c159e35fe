"""Whatever a block does, it is either replayed without a trace, or seen not to be replayable and left alone."""

import gc
import random
import weakref
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from memguard import MemGuardError
from memguard.private.torch import TorchDispatchMode
from memguard.rescue.blocks import blocks_of
from tests.rescue.rig import Block, Net, PlainBlock, compare, train
from tests.rescue.test_promise import events

#: A first batch, of which nothing is known, and later ones that are foreseen.
SCALES = [4, 1, 1, 1, 4, 4]
LOG, COUNT, TOTAL = [], 0, torch.zeros((), dtype=torch.long)


def make_block(forward, **attributes):
    """``forward(block, hidden)`` changes a usual block's input. Each attribute is made by its function."""

    class Odd(Block):
        def __init__(self, width):
            super().__init__(width)
            for name, make in attributes.items():
                value = make()
                self.register_buffer(name, value) if name == "buffer" else setattr(self, name, value)

        def forward(self, hidden):
            return super().forward(forward(self, hidden))

    return partial(Net, block=Odd)


def counts_in_an_attribute(block, hidden):
    block.calls = getattr(block, "calls", 0) + 1
    return hidden * (1 + block.calls / 10)


def keeps_its_attention(block, hidden):
    block.attention = hidden.softmax(-1)
    return hidden + block.attention


def edits_a_buffer(block, hidden):
    block.buffer.data.mul_(0.9).add_(hidden.detach().mean())
    return hidden + block.buffer


def rebinds_a_buffer(block, hidden):
    block.buffer = torch.cat([block.buffer, hidden.detach().mean()[None]])
    return hidden + block.buffer.sum()


def masks_its_scores(block, hidden):
    scores = hidden * block.linear.weight.data.mean()
    scores.data[..., :2] = -9
    return hidden + scores.softmax(-1)


class Makes(OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


def draws(block, hidden):
    own = block.python.random() + block.numpy.random() + torch.rand((), generator=block.torch)
    return hidden * (0.5 + (own + random.random() + np.random.rand() + torch.rand(())) / 6)


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden.sin(), hidden.cos())
        return hidden * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] ** 2 + ctx.saved_tensors[1] ** 2)


def penalises(block, hidden):
    (gradient,) = torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)
    return hidden + gradient / 9


generators = {"python": partial(random.Random, 1), "numpy": partial(np.random.default_rng, 2), "torch": torch.Generator}
REPLAYED = {
    "counter": make_block(counts_in_an_attribute),
    "kept attention": make_block(keeps_its_attention),
    "buffer": make_block(edits_a_buffer, buffer=lambda: torch.ones(1)),
    "rebound buffer": make_block(rebinds_a_buffer, buffer=lambda: torch.ones(1)),
    "own tensor through data": make_block(masks_its_scores),
    "table of classes": make_block(lambda b, x: b.table["tanh"](x), table=lambda: Makes(tanh=nn.Tanh)),
    "large tables": make_block(
        lambda b, x: x * b.rates[5] * len(b.words[0]), rates=lambda: list(np.ones(30_000)), words=lambda: [[1]] * 2000
    ),
    "data beside a fast path": make_block(
        lambda b, x: x + b.frozen.eval()(x.data[:1, :4]).mean(),
        frozen=lambda: nn.TransformerEncoderLayer(32, 2, 4, batch_first=True).requires_grad_(False),
    ),
    "generators": make_block(draws, **generators),
    "saved tensors read twice": make_block(lambda _, hidden: ReadsTwice.apply(hidden)),
    "sparse": make_block(lambda _, x: x + torch.sparse.mm(torch.eye(x.shape[1]).to_sparse(), x[0])),
    "complex": make_block(lambda _, x: x + torch.fft.irfft(torch.fft.rfft(x).conj()) / 9),
}


@pytest.mark.parametrize("make", REPLAYED.values(), ids=REPLAYED)
def test_a_block_is_replayed_as_it_was_called_and_leaves_no_trace(tmp_path, make):
    trained = compare(tmp_path, make, SCALES)
    assert trained.stats.recomputes >= 3
    ours, theirs = trained.model.blocks[0], trained.plain.blocks[0]
    assert vars(ours).keys() == vars(theirs).keys()
    assert getattr(ours, "calls", None) == getattr(theirs, "calls", None)


def estimates(block, hidden):
    """As Zipformer's Balancer does, which keeps a running estimate in a plain object."""
    block.estimator.count += 1
    return hidden * (1 + block.estimator.count / 10)


def appends(block, hidden):
    block.history.append(len(block.history))
    return hidden * (1 + len(block.history) / 10)


def edits_a_parameter(block, hidden):
    with torch.no_grad():
        block.linear.weight.mul_(0.9999)
    return hidden


def edits_a_parameter_unseen(block, hidden):
    block.linear.weight.data.mul_(0.9999)
    return hidden


def edits_a_parameter_past_torch(block, hidden):
    block.linear.weight.detach().numpy()[:] *= 0.9999
    return hidden


def rolls_a_parameter(block, hidden):
    block.queue.data = block.queue.data.roll(1, 0)
    return hidden


def flips_a_parameter(block, hidden):
    block.queue.data.copy_(block.queue.data.flip(0))
    return hidden


def swaps_two_rows(block, hidden):
    block.queue.data[[5, 6]] = block.queue.data[[6, 5]]
    return hidden


def swaps_two_elements(block, hidden):
    block.queue.data[7] = block.queue.data[7].flip(0)
    return hidden


def appends_to_one_of_many(block, hidden):
    block.uses[3].append(1)
    return hidden


def a_queue(arrange=lambda values: values):
    return nn.Parameter(arrange(torch.arange(48.0).view(12, 4)), requires_grad=False)


class Logs(Block):
    def forward(self, hidden):
        LOG.append(1)
        return super().forward(hidden)


class Counts(Block):
    def forward(self, hidden):
        global COUNT
        COUNT += 1
        return super().forward(hidden)


class AddsUp(Block):
    def forward(self, hidden):
        TOTAL.data.add_(1)
        return super().forward(hidden)


class Record:
    def __init__(self):
        LOG.append(1)


class Records(Block):
    def forward(self, hidden):
        Record()
        return super().forward(hidden)


class Timer:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        LOG.append(1)


class Timed(Block):
    def forward(self, hidden):
        with Timer():
            return super().forward(hidden)


class Hooked(Block):
    def __init__(self, width):
        super().__init__(width)
        self.linear.register_forward_hook(lambda *_: LOG.append(1))


class EditsItsInputUnseen(PlainBlock):
    def forward(self, hidden):
        hidden.data.mul_(0.9)
        return super().forward(hidden)


LEFT_ALONE = {
    "held object": make_block(estimates, estimator=partial(SimpleNamespace, count=0)),
    "held list": make_block(appends, history=list),
    "parameter": make_block(edits_a_parameter),
    "parameter through data": make_block(edits_a_parameter_unseen),
    "parameter past torch": make_block(edits_a_parameter_past_torch),
    "parameter reordered": make_block(rolls_a_parameter, queue=a_queue),
    "transposed parameter reordered": make_block(flips_a_parameter, queue=partial(a_queue, torch.t)),
    "two rows of many swapped": make_block(
        swaps_two_rows, queue=lambda: nn.Parameter(torch.arange(8192.0).view(4096, 2), requires_grad=False)
    ),
    "two elements of many swapped": make_block(
        swaps_two_elements, queue=lambda: nn.Parameter(torch.arange(8192.0).view(2, 4096).t(), requires_grad=False)
    ),
    "one list of many": make_block(appends_to_one_of_many, uses=lambda: {code: [] for code in range(1024)}),
    "one list of too many": make_block(appends_to_one_of_many, uses=lambda: [[] for _ in range(20_001)]),
    "input through data": partial(Net, block=EditsItsInputUnseen),
    "input": partial(
        Net, block=type("InPlace", (PlainBlock,), {"forward": lambda b, x: PlainBlock.forward(b, x.mul_(0.9))})
    ),
    "rnn with dropout": make_block(
        lambda b, x: x + b.rnn(x[:, :2])[0].mean(), rnn=lambda: nn.GRU(32, 2, 2, dropout=0.1)
    ),
    "gradient in forward": make_block(penalises),
    "torch.func": make_block(lambda _, x: x + torch.func.grad(lambda y: y.sin().sum())(x) / 9),
}


@pytest.mark.parametrize("make", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_a_block_that_cannot_be_replayed_goes_to_the_host(tmp_path, make):
    stats = compare(tmp_path, make, SCALES).stats
    assert stats.recomputes == 0
    assert stats.offloads >= 3


@pytest.mark.parametrize("block", [Logs, Counts, Hooked, AddsUp, Records, Timed])
def test_what_a_block_does_outside_itself_is_done_once(tmp_path, block):
    before = len(LOG) + COUNT + int(TOTAL)
    assert train(partial(Net, block=block), SCALES, "cpu", tmp_path).stats.offloads == 3
    assert len(LOG) + COUNT + int(TOTAL) - before == 12 * len(SCALES)


def test_a_block_that_edits_a_parameter_only_in_a_late_step_is_left_alone_in_that(tmp_path):
    class Restarts(Block):
        calls = 0

        def forward(self, hidden):
            output, self.calls = super().forward(hidden), self.calls + 1
            if self.calls == 7:
                self.linear.weight.data[:2] = 0.5
            return output

    trained = compare(tmp_path, partial(Net, block=Restarts), [4, 1, 1, 1, 3, 3, 3])
    assert (trained.stats.recomputes, trained.stats.offloads) == (3, 1)


@pytest.mark.parametrize("transform", ["jvp", "vmap", "dual"])
def test_blocks_inside_a_transform_go_to_the_host(tmp_path, transform):
    def step(model, batch):
        hidden = model.front(batch["features"])
        if transform == "vmap":
            return torch.vmap(model.encode)(hidden).square().mean()
        if transform == "jvp":
            return sum(each.square().mean() for each in torch.func.jvp(model.encode, (hidden,), (hidden.detach(),)))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model.encode(forward_ad.make_dual(hidden, hidden.detach())))[1].mean()

    stats = compare(tmp_path, partial(Net, block=PlainBlock), [0.3, 6], step=step, atol=1e-6).stats
    assert (stats.recomputes, stats.offloads) == (0, 1)


def test_a_variable_that_a_block_makes_in_the_first_step_is_counted_up_once(tmp_path):
    class Tallies(Block):
        def forward(self, hidden):
            Tallies.calls = getattr(Tallies, "calls", 0) + 1
            return super().forward(hidden)

    assert train(partial(Net, block=Tallies), [3], "cpu", tmp_path).stats.offloads == 1
    assert Tallies.calls == 12


def test_a_counter_on_a_function_or_behind_getattr_is_counted_up_once(tmp_path):
    class Tally:
        calls = 0

    def on_a_function(block, hidden):
        on_a_function.calls += 1
        return hidden

    def by_a_string(block, hidden):
        setattr(Tally, "calls", getattr(Tally, "calls") + 1)  # noqa: B009, B010
        return hidden

    on_a_function.calls = 0
    for forward in on_a_function, by_a_string:
        assert train(make_block(forward), [3, 3], "cpu", tmp_path).stats.offloads == 2
    assert on_a_function.calls == Tally.calls == 24


def test_a_variable_that_the_step_has_deleted_is_gone_again_after_the_replay(tmp_path):
    class Shared:
        pass

    def step(model, batch):
        assert not hasattr(Shared, "gain")
        Shared.gain = 1.5
        loss = model(batch)
        del Shared.gain
        return loss

    assert compare(tmp_path, make_block(lambda _, x: x * Shared.gain), [3, 3], step=step).stats.recomputes == 2


def test_a_variable_that_the_step_makes_after_the_forward_is_hidden_from_the_replay(tmp_path):
    class Shared:
        pass

    def step(model, batch):
        if hasattr(Shared, "gain"):
            del Shared.gain
        loss = model(batch)
        Shared.gain = 1.0001
        return loss

    make = make_block(lambda _, x: x * getattr(Shared, "gain", 1.0))
    assert compare(tmp_path, make, [3, 3], step=step).stats.recomputes == 2
    assert Shared.gain == 1.0001


class RoundsFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result + (result.half().float() - result).detach() if func is nn.functional.linear else result


class RoundsOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.half().float() if func is torch.ops.aten.addmm.default else result


@pytest.mark.parametrize("mode", [RoundsFunctions, RoundsOperators])
def test_a_mode_around_the_forward_is_around_the_replay(tmp_path, mode):
    def step(model, batch):
        with mode():
            return model(batch)

    assert compare(tmp_path, Net, [3, 3], step=step).stats.recomputes == 2


def test_a_block_with_frozen_float8_weights_is_recomputed(tmp_path):
    gain = partial(a_queue, lambda values: values.to(torch.float8_e4m3fn))
    make = make_block(lambda block, x: x * block.gain.float().mean() / 20, gain=gain)
    assert compare(tmp_path, make, [0.2, 3]).stats.recomputes == 1


class EditsItsInputLater(Net):
    def encode(self, hidden):
        for block in self.blocks:
            hidden += block(hidden) / 9
        return hidden


class SharesACache(Net):
    """As a decoder's layers do, each adds to an object that it is given."""

    class Layer(Block):
        def forward(self, hidden, *, cache):
            cache.keys.append(hidden.mean())
            return super().forward(hidden) + sum(cache.keys) / 99

    def __init__(self, width):
        super().__init__(width, self.Layer)

    def encode(self, hidden):
        cache = SimpleNamespace(keys=[])
        for block in self.blocks:
            hidden = block(hidden, cache=cache)
        return hidden


class Attends(Net):
    """The choice of kernel is made around the model, and is gone by the time of the replay."""

    def __init__(self, width):
        super().__init__(width, lambda width: nn.TransformerEncoderLayer(width, 2, 32, 0.0, batch_first=True), 6)

    def encode(self, hidden):
        with sdpa_kernel(SDPBackend.MATH):
            return super().encode(hidden)


class MasksOutputs(Net):
    """Each block has saved its output, so the edit reaches its backward."""

    class Layer(Block):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    def __init__(self, width):
        super().__init__(width, self.Layer)

    def encode(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
            hidden.data[..., :8] = 0
        return hidden


class EditsAnOutputLater(Net):
    """A head that no loss uses has saved it, so autograd has no objection."""

    class Layer(PlainBlock):
        def forward(self, hidden):
            return (output := super().forward(hidden)), self.linear(output)

    def __init__(self, width):
        super().__init__(width, self.Layer)

    def encode(self, hidden):
        hidden, self.unused = self.blocks[0](hidden)
        for block in self.blocks[1:]:
            output, _ = block(hidden)
            hidden = hidden.add_(output).mul(0.5) if block is self.blocks[1] else output
        return hidden


class DividesByAStatistic(Net):
    def loss(self, hidden, batch):
        return super().loss(hidden * self.blocks[0].norm.num_batches_tracked, batch)


class RunsTwice(Net):
    def encode(self, hidden):
        return super().encode(hidden[:2]) + super().encode(hidden[2:])


def backward_twice(model, batch):
    (loss := model(batch)).backward(retain_graph=True)
    return loss


def second_order(model, batch):
    loss = model(batch)
    return loss + torch.autograd.grad(loss, model.front.weight, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (partial(EditsItsInputLater, block=PlainBlock), None),
        (SharesACache, None),
        (Attends, None),
        (RunsTwice, None),
        (Net, backward_twice),
        (Net, second_order),
        (MasksOutputs, None),
        (EditsAnOutputLater, None),
        (DividesByAStatistic, backward_twice),
    ],
    ids=["input", "cache", "kernel", "twice", "retained", "second order", "masked output", "added output", "buffer"],
)
def test_whatever_the_step_does_around_its_blocks(tmp_path, make, step):
    assert compare(tmp_path, make, [6, 1, 1, 1, 6, 6], step=step).stats.recomputes >= 3


@pytest.mark.parametrize("how", ["output", "operations"])
def test_a_replay_that_differs_stops_the_run_before_the_update(tmp_path, how):
    def drifts(block, hidden):
        is_replay = torch._C._current_graph_task_id() != -1  # State that no snapshot can see.
        return hidden * (1 + is_replay / 9) if how == "output" else hidden.sin() if is_replay else hidden

    class Watched(torch.optim.SGD):
        def step(self):
            pytest.fail("The optimizer stepped.")

    with pytest.raises(MemGuardError, match=r"computed again.*recompute=False"):
        train(make_block(drifts), [4], "cpu", tmp_path, optimizer=Watched)


@pytest.mark.parametrize("scale", [1, 4])
def test_autograd_still_refuses_a_saved_tensor_that_was_edited(tmp_path, scale):
    make = make_block(lambda _, hidden: hidden.tanh().mul_(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(make, [scale], "cpu", tmp_path)


@pytest.mark.parametrize("ending", ["relu", "attention"])
def test_recomputing_is_enough_for_blocks_that_save_what_they_return(tmp_path, ending):
    class Layer(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear = nn.Linear(width, width)

        def forward(self, hidden):
            if ending == "relu":
                return self.linear(hidden).sin().relu(), None
            weights = (self.linear(hidden) @ hidden.mT).softmax(-1)
            return hidden + weights @ hidden / 9, weights

    class Stack(Net):
        def encode(self, hidden):
            for block in self.blocks:
                hidden = block(hidden)[0]
            return hidden

    stats = compare(tmp_path, partial(Stack, block=Layer), [8 if ending == "relu" else 4] * 3).stats
    assert stats.recomputes == 3
    assert [step["offloaded_bytes"] for step in events(tmp_path, "step")][1:] == [0, 0]


def test_autograd_refuses_an_output_that_the_step_edits_after_its_block_was_dropped(tmp_path):
    class Doubling(MasksOutputs):
        def encode(self, hidden):
            return super().encode(hidden).mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(Doubling, [4], "cpu", tmp_path)


def test_it_stands_aside_for_the_users_own_hooks(tmp_path):
    def step(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()):
            return model(batch)

    stats = compare(tmp_path, Net, [8], step=step).stats
    assert (stats.recomputes, stats.offloads) == (0, 1)


def sizes_of(module):
    return [len(group) for group in blocks_of(module)]


def test_blocks_are_the_outermost_like_modules_but_not_whole_networks_or_single_layers():
    assert sizes_of(Net(8)) == [12]
    assert sizes_of(nn.ModuleList([Net(8), Net(8, layers=5)])) == [12, 5]
    assert sizes_of(nn.Transformer(8, 2, 3, 2, 8, batch_first=True)) == [3, 2]
    assert sizes_of(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))) == []
    assert sizes_of(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6)))) == [6]


def test_finding_blocks_draws_no_random_number():
    class DropsWhenIterated(nn.ModuleList):
        def __iter__(self):
            return (layer for layer in super().__iter__() if torch.rand(()) > 0.5)

    layers = DropsWhenIterated(Block(8) for _ in range(9))
    before = torch.get_rng_state()
    assert sizes_of(layers) == [9]
    assert torch.equal(torch.get_rng_state(), before)


def test_blocks_in_a_compiled_region_are_not_found():
    model = Net(8)
    assert sizes_of(torch.compile(model)) == []
    model.blocks[0].compile()
    assert sizes_of(model) == [11]


def test_nothing_keeps_a_recomputed_model_whose_layers_have_classes_of_their_own(tmp_path):
    def block(width):
        torch.nn.utils.parametrizations.weight_norm((made := Block(width)).linear)
        return made

    trained = train(lambda width: Net(width, block), [3], "cpu", tmp_path)
    assert trained.stats.recomputes == 1
    layer = weakref.ref(trained.model.blocks[0].linear)
    del trained
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("scale", [0.3, 4])
def test_nothing_keeps_a_model_that_holds_an_output_which_no_loss_has_used(tmp_path, scale):
    trained = train(EditsAnOutputLater, [scale], "cpu", tmp_path)
    assert trained.stats.recomputes == (scale > 1)
    model = weakref.ref(trained.model)
    del trained
    gc.collect()
    assert model() is None
