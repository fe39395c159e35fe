"""Steps whose need does not follow their shape, as under LayerDrop or random augmentation."""

import random
from functools import partial

import pytest
import torch

from memguard import Guard
from tests.rescue.rig import MIB, Net, batch_of, compare, is_watched
from tests.rescue.test_promise import events

ROOM_BYTES = MIB * 3 // 4


@pytest.mark.parametrize(
    ("heavy_steps", "unforeseen"),
    [((0, 1, 20, 40, 60), 2), ((0, 6, 100, 200, 300, 460), 3)],
    ids=["its first return comes late", "the gaps grow past 128"],
)
@pytest.mark.parametrize("can_recompute", [True, False])
def test_a_step_of_one_shape_that_is_at_times_far_too_large(tmp_path, heavy_steps, unforeseen, can_recompute):
    """As under LayerDrop, or where some batches get augmented copies. The standing reserve would not hold it."""

    class Varying(Net):
        steps = 0

        def forward(self, batch):
            copies, self.steps = 6 if self.steps in heavy_steps else 1, self.steps + 1
            if can_recompute:
                return super().forward({"features": batch["features"].repeat(copies, 1, 1)})
            return super().forward(batch) + torch.ones(copies * MIB // 24).sum()

    trained = compare(tmp_path, partial(Varying, layers=4), [1] * (heavy_steps[-1] + 1), room_bytes=ROOM_BYTES)
    assert events(tmp_path, "step")[-1]["needed_bytes"] > 1.6 * ROOM_BYTES
    assert trained.stats.ooms == unforeseen


def train_with_copies(folder, shapes, is_heavy, state=None):
    """A heavy step triples its batch. Returns the guard's state, and each step's help."""
    model, helped = Net(32, layers=4), []

    def step(batch):
        helped.append([is_watched(), guard.stats.recomputes])
        return model({"features": batch["features"].repeat(3 if is_heavy(len(helped) - 1) else 1, 1, 1)})

    with Guard(model, memory_limit=ROOM_BYTES, dump_dir=folder) as guard:
        if state is not None:
            guard.load_state_dict(state)
        for rows, frames in shapes:
            guard.backward({"features": torch.ones(rows, frames, 8), "feature_lens": torch.full((rows,), frames)}, step)
            helped[-1][1] = guard.stats.recomputes > helped[-1][1]
            model.zero_grad()
        return guard.state_dict(), helped


@pytest.mark.parametrize("seed", range(2))
def test_shapes_that_vary_too_are_survived_and_are_left_alone_once_the_heavy_steps_end(tmp_path, seed):
    draw = random.Random(seed)
    shapes = [(rows := draw.randint(2, 8), draw.randint(40, 120) // rows) for _ in range(560)]
    shapes[:2] = [(4, 26), (4, 26)]
    _, helped = train_with_copies(tmp_path, shapes, lambda index: index % 12 == 1 and index < 130)
    assert sum(step["needed_bytes"] > 1.5 * ROOM_BYTES for step in events(tmp_path, "step")) >= 3
    assert not any(is_recomputed for _, is_recomputed in helped[260:])
    assert sum(was_watched for was_watched, _ in helped[-20:]) < 10


def test_a_resumed_run_knows_that_its_steps_are_erratic(tmp_path):
    shapes = [(4, 28)] * 14
    state, _ = train_with_copies(tmp_path / "first", shapes, lambda index: index == 1)
    _, helped = train_with_copies(tmp_path, shapes, lambda index: index == 13, state)
    assert helped[-1] == [True, True]
    with pytest.raises(torch.OutOfMemoryError):
        train_with_copies(tmp_path / "anew", shapes, lambda index: index == 13)


def test_a_checkpoint_forgets_them_when_the_run_does(tmp_path):
    state, _ = train_with_copies(tmp_path / "first", [(4, 28)] * 270, lambda index: index == 0)
    _, helped = train_with_copies(tmp_path, [(4, 28)] * 8, lambda index: False, state)
    assert helped[-1] == [False, False]


def test_layers_that_are_frozen_thawed_and_frozen_again_are_not_erratic(tmp_path):
    model, helped = Net(32), []

    def step(batch):
        helped.append(is_watched())
        return model(batch)

    with Guard(model, memory_limit=2 * MIB, dump_dir=tmp_path) as guard:
        for is_trained in [True] * 12 + [False] * 12 + [True] * 12 + [False] * 24:
            model.requires_grad_(is_trained).head.requires_grad_(True)
            recomputes = guard.stats.recomputes
            guard.backward(batch_of(3, "cpu"), step)
            helped[-1] |= guard.stats.recomputes > recomputes
            model.zero_grad()
    assert all(helped[24:36])
    assert not any(helped[-12:])
