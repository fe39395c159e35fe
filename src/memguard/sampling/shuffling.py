"""A shuffle of data that can be read in any order."""

from collections.abc import Iterator

import numpy as np


def shuffled_indices(count: int, seed: int, epoch: int) -> Iterator[int]:
    return map(int, np.random.default_rng([seed, epoch, 0, 1]).permutation(count))
