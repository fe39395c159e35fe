"""The gradient check sees every row, notices a step that changes, and leaves no trace."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from memguard import Guard, is_trial
from memguard.rescue.retry import RetryOperators
from tests.deep import Network
from tests.splitting.parts import KEEP, LIMIT, SIZE, batches, said, same_updates, small, train
from tests.toy import loader


def each_loss(model, batch):
    hidden = model.blocks(model.front(batch["features"]))
    is_real = torch.arange(hidden.shape[1]) < batch["feature_lens"][:, None]
    return ((hidden.square().mean(2) * is_real).sum(1)) / batch["feature_lens"]


def is_row(batch, row):
    return torch.tensor([int(name) == row for name in batch["ids"]])


@pytest.mark.parametrize("row", range(0, SIZE, 3))
@pytest.mark.parametrize("rarity", ["class", "term"])
def test_what_only_one_row_has_cannot_slip_past(tmp_path, row, rarity):
    def step(model, batch, _):
        losses, is_rare = each_loss(model, batch), is_row(batch, row)
        if rarity == "class":
            return (losses * (1 + 20 * is_rare)).sum() / (1 + 20 * is_rare).sum()
        return losses.mean() + (losses[is_rare].mean() if is_rare.any() else 0)

    assert same_updates(tmp_path, small, batches(1), step).counts == [1]


@pytest.mark.parametrize("frames", [40, 800])  # Groups of many rows, and of two.
@pytest.mark.parametrize("rows", [(6, 7), (7, 8), (5, 10), (5, 6, 9, 10)])
def test_nor_can_what_several_like_rows_have(tmp_path, rows, frames):
    def step(model, batch, _):
        weights = 1 + 20 * sum(is_row(batch, row) for row in rows)
        return (each_loss(model, batch) * weights).sum() / weights.sum()

    data = list(loader([(frames, 4)] * 16, 16))
    assert same_updates(tmp_path, small, data, step, limit="1280KiB" if frames > 40 else "512KiB", **KEEP).counts == [1]


def two_classes(losses):
    return losses[:, None] * torch.tensor([1.0, -1.0])


def refuses_few_rows(losses, is_rare):
    assert len(losses) == SIZE or not is_rare.any()
    return losses.mean()


def always_computed(total):
    """A term with no branch, whose divisor is 1 with one rare row as with none."""
    return lambda losses, is_rare: losses.mean() + total(losses, is_rare) / is_rare.sum().clamp(min=1)


RARITIES = {
    "multiplied": always_computed(lambda losses, is_rare: (losses * is_rare).sum()),
    "multiplied twice": always_computed(lambda losses, is_rare: (is_rare.float() * losses * 3).sum()),
    "where": always_computed(lambda losses, is_rare: torch.where(is_rare, losses, 0).sum()),
    "filled": always_computed(lambda losses, is_rare: losses.masked_fill(~is_rare, 0).sum()),
    "indexed": always_computed(lambda losses, is_rare: losses[is_rare].sum()),
    "labelled": always_computed(
        lambda each, is_rare: cross_entropy(two_classes(each), -100 * ~is_rare, reduction="sum")
    ),
    "term": lambda losses, is_rare: losses.mean() + losses[is_rare].mean() if is_rare.any() else losses.mean(),
    "weight": lambda losses, is_rare: (losses * (1 + 20 * is_rare)).sum() / (1 + 20 * is_rare).sum(),
    "class": lambda losses, is_rare: cross_entropy(two_classes(losses), is_rare.long(), torch.tensor([1.0, 20.0])),
    "no label": lambda losses, is_rare: cross_entropy(two_classes(losses), -100 * is_rare),
    "left out": lambda losses, is_rare: losses[~is_rare].mean(),
    "error": refuses_few_rows,
}


@pytest.mark.parametrize("place", [0, SIZE // 2, -1])
@pytest.mark.parametrize("rarity", RARITIES)
def test_what_one_row_of_a_later_batch_has_is_found_before_the_update(tmp_path, rarity, place):
    data = batches(3)
    row = int(data[1]["ids"][data[1]["feature_lens"].argsort()[place]])

    def step(model, batch, _):
        return RARITIES[rarity](each_loss(model, batch), is_row(batch, row))

    run = same_updates(tmp_path, small, data, step)
    assert (run.counts[0] > 1, len(run.calls[1][-1])) == (True, SIZE)


def test_class_weights_are_split_by_a_function_that_counts_them(tmp_path):
    def step(model, batch, _):
        return RARITIES["class"](each_loss(model, batch), is_row(batch, SIZE + 1))

    run = same_updates(
        tmp_path, small, None, step, loss_reduction=lambda b: (1 + 19 * is_row(b, SIZE + 1)).sum(), **KEEP
    )
    assert (run.stats.splits, run.trials[1]) == (2, 0)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_batch_that_is_taken_back_leaves_the_gradients_as_they_were(tmp_path, has_gradients):
    model, (first, second), calls = small(dropout=0.3), batches(), []

    def step(batch):  # The shortest row makes it skip its batch.
        calls.append(len(batch["ids"]))
        return None if second["ids"][second["feature_lens"].argmin()] in batch["ids"] else model(batch)

    with Guard(model, memory_limit=LIMIT, dump_dir=tmp_path, **KEEP) as guard:
        guard.backward(first, step)
        if not has_gradients:
            model.zero_grad()
        before = [p.grad.clone() if has_gradients else None for p in model.parameters()]
        calls.clear()
        guard.backward(second, step)
    assert (calls[0] < SIZE, calls[-1]) == (True, SIZE)
    torch.testing.assert_close([p.grad for p in model.parameters()], before, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_generator_that_cannot_be_put_back_is_announced(tmp_path, is_outside):
    model, generator, data = small(), torch.Generator().manual_seed(0), batches()
    model.generator = None if is_outside else generator
    row = int(data[1]["ids"][data[1]["feature_lens"].argmin()])

    def step(model, batch, _):
        gains = torch.rand(len(batch["ids"]), generator=generator)
        return RARITIES["error"](each_loss(model, batch) * gains, is_row(batch, row))

    assert train(tmp_path, model, data, step, **KEEP).stats.splits == 1
    assert ["other losses" in text for text in said(tmp_path, "check_changed")] == [True] * is_outside


def test_a_metric_that_is_too_large_to_copy_is_no_edit(tmp_path):
    model = small()
    model.confusions = torchmetrics.ConfusionMatrix("multiclass", num_classes=800)

    def step(model, batch, _):
        model.confusions.update(batch["token_lens"], batch["token_lens"])
        return model(batch)

    data = list(loader([(400, 2 + row % 5) for row in range(2 * 96)], 96))
    assert train(tmp_path, model, data, step, "32MiB", **KEEP).stats.splits == 2
    assert model.confusions.compute().sum() == 2 * 96


def adds_a_term(model, batch, index):
    return (
        model.with_loss("ctc", batch) + model.with_loss("attention", batch)
        if index > 1
        else model.with_loss("ctc", batch)
    )


def ramps_a_term_up(model, batch, index):
    return model.with_loss("ctc", batch) + model.with_loss("attention", batch) * max(index - 1, 0)


def ramps_a_tensor_up(model, batch, index):
    return model.with_loss("ctc", batch) + model.with_loss("attention", batch) * torch.tensor(float(index > 1))


def alternates(model, batch, index):
    return model.with_loss("ctc_sum" if index % 2 else "attention", batch)


def starts_at_zero(model, batch, index):
    return model.with_loss("attention", batch) * torch.tensor(float(index > 1))


class Tasks(Network):
    def __init__(self):
        super().__init__("ctc_and_attention", layers=3)

    def with_loss(self, name, batch):
        self.loss_name = name
        try:
            return self(batch)
        finally:
            self.loss_name = "ctc_and_attention"


@pytest.mark.parametrize(
    ("step", "splits", "checks"),
    [
        (adds_a_term, 2, [0, 2]),
        (ramps_a_term_up, 2, [0, 2]),
        (ramps_a_tensor_up, 2, [0, 2]),
        (alternates, 4, [0, 1]),
        (starts_at_zero, 1, [0, 1, 3]),
    ],
)
def test_a_loss_that_changes_is_checked_before_it_trains(tmp_path, step, splits, checks):
    run = same_updates(tmp_path, Tasks, batches(4), step)
    assert (run.stats.splits, np.flatnonzero(run.trials).tolist()) == (splits, checks)


class Balancer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.signs = hidden.mean((0, 1)).sign()
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.3 * gradient.abs() * ctx.signs


def test_a_function_that_changes_gradients_in_some_steps_is_checked_when_it_comes(tmp_path):
    def step(model, batch, index):
        with model.front.register_forward_hook(lambda *args: Balancer.apply(args[2]) if index > 1 else None):
            return model(batch)

    assert same_updates(tmp_path, small, batches(4), step).stats.splits == 2


MIXUPS = {
    "numpy": ("features", lambda rows: rows + np.random.beta(2, 2) * rows.roll(1, 0)),
    "torch": ("features", lambda rows: rows + rows[torch.randperm(len(rows))]),
    "hidden": ("hidden", lambda rows: rows + rows.flip(0)),
}


@pytest.mark.parametrize("name", MIXUPS)
def test_mixup_that_begins_later_is_found_before_it_trains(tmp_path, name):
    place, mix = MIXUPS[name]

    def step(model, batch, index):
        if index > 1 and place == "features":
            batch = {**batch, "features": mix(batch["features"])}
        with model.front.register_forward_hook(lambda *args: mix(args[2]) if index > 1 and place == "hidden" else None):
            return model(batch)

    assert same_updates(tmp_path, small, batches(4), step).stats.splits == 2


LAYERS = {
    "compares_rows": (lambda hidden: hidden - hidden.mean((0, 1)), 2),
    "hears_padding": (lambda hidden: hidden + nn.functional.avg_pool1d(hidden.mT, 15, 1, 7).mT, 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_begins_later_is_checked_before_it_trains(tmp_path, name):
    layer, splits = LAYERS[name]

    def step(model, batch, index):
        with model.front.register_forward_hook(lambda *args: layer(args[2]) if index > 1 else None):
            return model(batch)

    assert same_updates(tmp_path, small, batches(4), step).stats.splits == splits


def test_a_number_that_was_zero_or_absent_is_checked_when_it_comes(tmp_path):
    def numbers(batch, index):
        frames = batch["feature_lens"].float()
        late = {"frames": frames.sum()} if index in (2, 4) else {}
        return {"index": index, "count": (frames * index > 20).sum().float(), **late}

    data = batches(5)
    run = same_updates(tmp_path, small, data, lambda model, batch, index: (model(batch), numbers(batch, index)))
    assert (run.stats.splits, np.flatnonzero(run.trials).tolist()) == (5, [0, 1, 2])
    assert [result.outputs for result in run.results] == [numbers(batch, index) for index, batch in enumerate(data)]


def test_only_trial_runs_of_a_new_size_are_watched(tmp_path):
    modes = []

    def step(model, batch, _):
        if is_trial():
            modes.append(any(isinstance(mode, RetryOperators) for mode in _get_current_dispatch_mode_stack()))
        return model(batch)

    train(tmp_path, small(), batches(1, size=96), step, "4MiB", **KEEP)
    assert (modes[0], modes[3], any(modes[1::3] + modes[2::3])) == (True, True, False)  # Groups, and their halves.


def test_a_lazy_layer_is_made_by_a_whole_batch(tmp_path):
    def make():
        model = small()
        model.front = nn.LazyLinear(48)
        return model

    assert [count > 1 for count in same_updates(tmp_path, make).counts] == [False, True]


def test_a_change_that_no_outline_shows_is_announced_by_the_next_check(tmp_path):
    def step(model, batch, index):
        return (each_loss(model, batch) / len(batch["ids"]) ** (0.5 if index > 3 else 1)).sum()

    run = train(tmp_path, small(), batches(10, size=16), step, **KEEP)
    assert (run.stats.splits, run.trials[1:8]) == (8, [0] * 7)
    assert "since the last check" in said(tmp_path, "check_changed")[0]


@pytest.mark.parametrize("is_rounding", [True, False])
def test_a_small_error_passes_only_if_rounding_does_as_much(tmp_path, is_rounding):
    def step(model, batch, _):  # A GPU's kernels round differently for each shape, and a long lattice magnifies that.
        size, features = len(batch["ids"]), batch["features"]
        noise = 0.01 * (features.double() * (1 + 1e-6 * size) * 1e7).sin().float()
        return model({**batch, "features": features + (noise if is_rounding else 0.002 * size * features)})

    assert train(tmp_path, small(), batches(1), step, **KEEP).stats.splits == is_rounding


@pytest.mark.parametrize("power", [1, 2])
def test_large_weights_are_judged_by_their_projections(tmp_path, power):
    def step(model, batch, _):
        return model(batch["features"]).tanh().square().sum() ** power / 1e8

    assert train(tmp_path, nn.Linear(8, 1024, bias=False), batches(1), step, "8MiB", **KEEP).stats.splits == 2 - power


@pytest.mark.parametrize(("loss", "kind"), [("ctc", "mean"), ("ctc_sum", "sum"), ("attention", "token_mean")])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_reduction_is_found_in_bf16(tmp_path, loss, kind, is_mixed):
    def step(model, batch, _):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            return model(batch)

    model = small(loss).to(torch.float32 if is_mixed else torch.bfloat16)
    assert train(tmp_path, model, batches(1), step, **KEEP).stats.splits == 1
    (text,) = said(tmp_path, "split")
    assert (f'"{kind}"' in text, "16 bits" in text) == (True, not is_mixed)


# Steps that keep state.


class Keeps(Network):
    """Its second block has all kinds of state, and ``edit`` changes some in each call."""

    def __init__(self, edit):
        super().__init__(layers=3)
        block, self.edit = self.blocks[1], edit
        block.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
        block.register_buffer("seen", torch.zeros(()))
        block.calls, block.history, block.carried = 0, [], torch.zeros(())

    def forward(self, batch):
        block = self.blocks[1]
        scale = 1 + block.calls / 10 + len(block.history) / 10 + block.carried + block.seen + block.teacher.sum()
        self.edit(block, batch)
        return super().forward(batch) * scale


EDITS = {
    "seen": lambda block, _: block.seen.data.add_(0.1),
    "calls": lambda block, _: setattr(block, "calls", block.calls + 1),
    "history": lambda block, batch: block.history.append(len(batch["ids"])),
    "carried": lambda block, batch: setattr(block, "carried", batch["features"].std()),
    "teacher": lambda block, _: block.teacher.add_(0.1),
    "a parameter": lambda block, _: block.teacher.data.add_(0.1),
    "parameter": lambda block, _: setattr(block.teacher, "data", block.teacher + 0.1),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_step_that_edits_state_runs_whole(tmp_path, name):
    assert same_updates(tmp_path, lambda: Keeps(EDITS[name]), batches(3)).counts == [1] * 3
    assert name in said(tmp_path, "whole")[0]


@pytest.mark.parametrize("name", ["seen", "calls", "history"])
def test_an_edit_that_begins_later_is_made_once(tmp_path, name):
    def edit(block, batch):
        return EDITS[name](block, batch) if int(batch["ids"][0]) >= SIZE else None

    assert same_updates(tmp_path, lambda: Keeps(edit), batches(3)).stats.splits == 1


def test_an_edit_of_a_parameter_that_begins_later_cannot_be_taken_back_and_says_so(tmp_path):
    model = Keeps(lambda block, batch: block.teacher.add_(1) if int(batch["ids"][0]) >= SIZE else None)
    assert train(tmp_path, model, batches(3), **KEEP).stats.splits == 1
    assert model.blocks[1].teacher.tolist() == [3] * 3
    assert "blocks.1.teacher, and for this one batch it does so twice" in said(tmp_path, "check_changed")[0]


def test_scratch_and_a_cache_that_grows_are_no_edits(tmp_path):
    def edit(block, batch):
        block.weights = batch["features"].softmax(1)
        if len(getattr(block, "table", ())) < (frames := batch["features"].shape[1]):
            block.table = torch.arange(frames)

    data = [*batches(1), *loader([(120 - row, 3 + row) for row in range(SIZE)], SIZE)]
    assert same_updates(tmp_path, lambda: Keeps(edit), data).stats.splits == 2


@pytest.mark.parametrize("what", ["scheduler", "zero_grad", "reshape"])
def test_a_step_that_micro_batches_cannot_repeat_runs_whole(tmp_path, what):
    weights = []
    for is_guarded in (False, True):
        optimizer = torch.optim.SGD((model := small()).parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step)
        optimizer.step()
        action = {"scheduler": scheduler.step, "zero_grad": optimizer.zero_grad}.get(what)

        def compute_loss(batch, model=model, action=action):
            action() if action else batch["token_lens"].view(SIZE)
            return model(batch)

        with Guard(model, optimizer, memory_limit=LIMIT if is_guarded else None, dump_dir=tmp_path, **KEEP) as guard:
            for batch in batches(3):
                optimizer.zero_grad()
                guard.backward(batch, compute_loss)
                optimizer.step()
        weights.append(model.state_dict())
    assert (guard.stats.steps, guard.stats.splits) == (3, 0)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_trial_runs_leave_gradients_and_generators_alone(tmp_path):
    outside, draws = [nn.Parameter(torch.ones(())) for _ in range(2)], []
    for parameter, limit in zip(outside, (None, LIMIT), strict=True):

        def step(model, batch, _, parameter=parameter):
            return model(batch) * parameter * (random.random() + np.random.rand() + torch.rand(()))

        run = train(tmp_path, small("contrastive", dropout=0.1), batches(2), step, limit, **KEEP)
        draws.append((random.random(), np.random.rand(), float(torch.rand(())), float(parameter.grad)))
    assert (run.trials[0] > 0, is_trial()) == (True, False)
    assert draws[0] == draws[1]
