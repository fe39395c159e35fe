"""Whatever the lengths, the limit and the model, ``keep_batches`` gives an unguarded run's updates."""

import random

import pytest

from tests.deep import EXACT_LOSSES, INEXACT_LOSSES
from tests.splitting.parts import KEEP, HearsPadding, same_updates, small
from tests.toy import loader


def random_run(folder, rng):
    loss, make = rng.choice([*EXACT_LOSSES, *EXACT_LOSSES, *INEXACT_LOSSES]), rng.choice([small, small, HearsPadding])
    sizes, rows = [], []
    for _ in range(4):
        frames, tokens = rng.choice([(60, 60), (20, 100), (12, 400)]), rng.choice([(3, 3), (1, 1), (1, 5), (0, 4)])
        batch = [(rng.randint(*frames), rng.randint(*tokens)) for _ in range(rng.choice([1, 2, 3, 7, 20]))]
        rows.append(range(len(sizes), len(sizes) + len(batch)))
        sizes += [(batch[0][0], max(batch[0][1], 1)), *batch[1:]]
    data, limit = list(loader(sizes, batch_sampler=rows)), rng.choice(["768KiB", "2MiB", "16MiB"])
    return same_updates(folder, lambda: make(loss), data, limit=limit, **KEEP).stats.splits


@pytest.mark.parametrize("seed", range(3))
def test_random_runs(tmp_path, seed):
    rng = random.Random(seed)
    assert sum(random_run(tmp_path, rng) for _ in range(6)) > 0
