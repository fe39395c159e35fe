"""Holding a DataLoader's prefetching back while batches grow.

A plan acts only behind the batches that the DataLoader has asked for, which are 16 with 8 workers, and growth takes a
few plans in a row. So a pass begins with few requests, and the others are made once the sizes are found.

1. Requests are only made later. Their order, and the worker that gets each, stay the same.
2. Only those that fill the queue at the start of a pass are held. A batch that arrives, or a worker that ends, is
   followed by a request as always. So the queue is never empty, which torch would take for the end of the data.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import DataLoader, _MultiProcessingDataLoaderIter

from memguard.patches import Patches


class PrefetchHold:
    """Until it is released, the passes for which ``is_training_pass`` have only ``batches`` in flight."""

    def __init__(self, batches: int, is_training_pass: Callable[[], bool]) -> None:
        self.batches = batches
        self._is_training_pass: Callable[[], bool] | None = is_training_pass

    @property
    def is_on(self) -> bool:
        return self._is_training_pass is not None and self._is_training_pass()

    def apply(self, loader: DataLoader[Any], patches: Patches) -> None:
        """A subclass with an iterator of its own, such as torchdata's, is left alone."""
        if loader.num_workers and type(loader)._get_iterator is DataLoader._get_iterator:
            patches.wrap(loader, "_get_iterator", lambda make: _HeldIterator(loader, self) if self.is_on else make())
            patches.callback(self.release)

    def release(self) -> None:
        self._is_training_pass = None


class _HeldIterator(_MultiProcessingDataLoaderIter):
    """torch's iterator over workers, but for the time at which it makes its first requests."""

    def __init__(self, loader: DataLoader[Any], hold: PrefetchHold) -> None:
        self._hold = hold
        super().__init__(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Begin a pass. Persistent workers have one iterator for all of theirs."""
        self._owed, self._is_starting = 0, True
        super()._reset(loader, first_iter)
        self._is_starting, self._owed = False, self._owed - self._hold.batches
        for _ in range(self._hold.batches):
            super()._try_put_index()
        self._catch_up()

    def _try_put_index(self) -> None:
        """Ask a worker for the next batch."""
        if self._is_starting:
            self._owed += 1
        else:
            super()._try_put_index()
            self._catch_up()

    def _catch_up(self) -> None:
        while self._owed and not self._hold.is_on:
            self._owed -= 1
            super()._try_put_index()
