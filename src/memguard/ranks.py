"""The guard's messages to other ranks."""

import itertools
from contextlib import suppress
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from memguard.errors import MemGuardError
from memguard.private.torch import default_store, default_timeout

_CPU = torch.device("cpu")
_CONNECT_TIMEOUT = timedelta(seconds=20)
_STOP_KEY = "memguard/stopped"
_failed_runs = itertools.count()


class RankGroup:
    """All ranks of the default process group. Every rank must make it at the same point, once for a run.

    Messages go through the host where they can, so that no step waits for its device: by the default group if that has
    a CPU backend, or else by a gloo group beside it. If gloo cannot connect, they use the default group on ``device``.
    """

    def __init__(self, device: torch.device) -> None:
        self._side_group: dist.ProcessGroup | None = None
        self._device = _CPU if _has_cpu_backend() else device
        if not _has_cpu_backend():
            timeout = default_timeout(device)
            if self._can_connect_gloo(timeout):
                self._side_group, self._device = dist.new_group(backend="gloo", timeout=timeout), _CPU

    @property
    def is_on_host(self) -> bool:
        """False if gloo could not connect, so that each message waits for the device."""
        return self._device == _CPU

    def minimum(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The minimum of each value over all ranks. Every rank must call it, with the same number of values."""
        message = torch.from_numpy(np.array(values, dtype=np.float64, order="C")).to(self._device)
        try:
            dist.all_reduce(message, op=dist.ReduceOp.MIN, group=self._side_group)
        except RuntimeError as error:
            raise MemGuardError(
                "memguard got no answer from the other ranks. One of them has probably stopped or hung: see its log. "
                f"torch.distributed said: {error}"
            ) from error
        return message.cpu().numpy()

    def close(self) -> None:
        """Destroy the gloo group, if one was made. It does not wait for the other ranks."""
        group, self._side_group = self._side_group, None
        _destroy(group)

    def _can_connect_gloo(self, timeout: timedelta) -> bool:
        """The same answer on every rank.

        A rank that fails leaves the others waiting for the whole of a group's timeout, which older releases of torch
        cannot change later. So the connection is tried in a group of its own, with a short one.
        """
        if not self._is_true_on_all(_can_start_gloo()):
            return False
        trial, has_connected = None, False
        with suppress(RuntimeError):
            trial = dist.new_group(backend="gloo", timeout=min(_CONNECT_TIMEOUT, timeout / 4))
            dist.all_reduce(torch.zeros(1, device=_CPU), group=trial)  # Under TORCH_GLOO_LAZY_INIT only this connects.
            has_connected = True
        try:
            return self._is_true_on_all(has_connected)
        finally:
            _destroy(trial)

    def _is_true_on_all(self, condition: bool) -> bool:
        return bool(self.minimum(np.array([condition], dtype=np.float64))[0])


def exchange_stop(rank: int, world_size: int, reason: str | None) -> str | None:
    """Call when a run has failed. Returns another rank's reason for stopping it, or else leaves this one's, if any.

    The others only see a collective fail. This waits for none of them, so a slow one may still have an earlier run's
    reason in the store. Ranks fail together, and their count of failed runs tells that from this run's.
    """
    stamp = f"{next(_failed_runs)} "
    with suppress(RuntimeError, ValueError):  # There is no process group, or its store has gone.
        store = default_store()
        for key in (f"{_STOP_KEY}/{other}" for other in range(world_size)):
            if store.check([key]) and (word := str(store.get(key).decode())).startswith(stamp):
                return word.removeprefix(stamp)
        if reason is not None:
            store.set(f"{_STOP_KEY}/{rank}", stamp + reason)
    return None


def forget_stop(rank: int) -> None:
    """The store outlives a run, and with it the reason for which this rank alone stopped an earlier one."""
    with suppress(RuntimeError, ValueError):
        default_store().set(f"{_STOP_KEY}/{rank}", "")


def _has_cpu_backend() -> bool:
    # Unlike get_backend(), this is always of the form "cpu:gloo,cuda:nccl", however the user spelled it.
    return any(pair.startswith("cpu:") for pair in dist.get_backend_config().split(","))


def _can_start_gloo() -> bool:
    """Whether gloo finds an address to listen on. It asks no other rank, so it fails at once."""
    if not dist.is_gloo_available():
        return False
    try:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, _CONNECT_TIMEOUT)  # type: ignore[attr-defined]
    except RuntimeError:
        return False
    return True


def _destroy(group: dist.ProcessGroup | None) -> None:
    if group is not None:
        with suppress(ValueError):  # It was destroyed along with the default group.
            dist.destroy_process_group(group)
