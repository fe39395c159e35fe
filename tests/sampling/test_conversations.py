"""Conversations of which only some have audio. NeMo's speech LMs raise on a batch that has none."""

import random
from dataclasses import dataclass, replace
from itertools import chain

import pytest

from memguard import MemoryBucketingSampler


@dataclass(unsafe_hash=True)
class Conversation:
    id: str
    total_length: int
    audios: int

    @property
    def has_audio_turns(self):
        return self.audios > 0


def conversations(audio_share, count=600):
    """Those of text alone are the shortest, so sorting by length puts them together."""
    rng = random.Random(0)
    kinds = [rng.random() < audio_share for _ in range(count)]
    return [Conversation(str(row), rng.randint(10, 30) + 40 * kind, kind) for row, kind in enumerate(kinds)]


def epoch(examples, sizes, **options):
    """``sizes`` are the most that memory allows from each of some steps on."""
    sampler = MemoryBucketingSampler(examples, max_cuts=32, shuffle=True, num_buckets=4, **options)
    batches = iter(sampler)
    for step, size in sizes.items():
        sampler.core.schedule(replace(sampler.core.plan, reach_size=size), step)
    return [list(batch) for batch in batches]


@pytest.mark.parametrize("audio_share", [0.15, 0.5, 0.9])
@pytest.mark.parametrize("buffer_size", [100, 1000])
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_batch_has_audio_however_far_it_shrinks(audio_share, buffer_size, world_size):
    examples, options = conversations(audio_share), {"buffer_size": buffer_size, "world_size": world_size}
    ranks = [epoch(examples, {2: 5, 9: 1, 20: 3}, rank=rank, **options) for rank in range(world_size)]
    batches = list(chain(*ranks))
    assert all(any(each.has_audio_turns for each in batch) for batch in batches)
    assert set(chain(*batches)) == set(examples)
    assert len(set(map(len, ranks))) == 1
    assert len(set(chain(*(chain(*rank[:-1]) for rank in ranks)))) == sum(len(b) for rank in ranks for b in rank[:-1])
    assert len(batches) > 600 * min(audio_share, 0.3) * 0.7


@pytest.mark.parametrize("audio_share", [0, 0.005])
def test_with_too_little_audio_the_users_ceiling_holds_and_nothing_is_lost(audio_share):
    batches = epoch(examples := conversations(audio_share), {2: 5}, buffer_size=100)
    assert sorted(chain(*batches), key=lambda each: int(each.id)) == examples
    assert max(map(len, batches)) <= 32
