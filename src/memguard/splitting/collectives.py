"""Letting one rank run a step again although it holds collectives: they return what they did the first time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from memguard.batches.tensors import tensors_in
from memguard.errors import MemGuardError
from memguard.ranks import collective_count
from memguard.splitting.attributes import is_in_backward

UNSEEN = "the step talks to other ranks in a way that memguard cannot repeat, so one rank cannot run it again."
# Every function of torch.distributed ends in one of these methods, however it was imported.
_COLLECTIVES = ("all_", "allgather", "_allgather", "allreduce", "alltoall", "barrier", "monitored_barrier", "broadcast")
_COLLECTIVES += ("gather", "reduce", "_reduce_scatter", "scatter")  # type: ignore[assignment]
_POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Sent:
    """A collective, and its tensors as it left them."""

    name: str
    tensors: list[Tensor]


class CollectiveRefusedError(RuntimeError):
    """A micro-batch or a trial run, which the other ranks do not have, reached a collective."""


class _Completed:
    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


def syncs_lengths(module: nn.Module) -> bool:
    """NeMo's encoders say that they send a collective in every forward. Of other models, only a step shows that."""
    return any(vars(child).get("sync_max_audio_length") is True for child in module.modules())


@cache
def _method_names() -> list[str]:
    return [name for name in vars(dist.ProcessGroup) if name.startswith((*_COLLECTIVES, *_POINT_TO_POINT))]


def _install(methods: dict[str, Any]) -> None:
    for name, method in methods.items():
        setattr(dist.ProcessGroup, name, method)


class Collectives:
    """However often this rank runs a batch, the others see each of its collectives once.

    Without ``is_on`` they go unwatched, for steps that are never run again.
    """

    def __init__(self, *, is_on: bool) -> None:
        #: Some step has sent one, some has in backward, and some has sent one that could not be recorded.
        self.were_seen = self.were_seen_in_backward = self.were_unseen = False
        #: The latest attempt reached one that it was not allowed to send.
        self.was_refused = False
        #: DDP's hook sends its buckets by the same calls, so those of backward cannot be told from them.
        self.has_comm_hook = False
        self._has_peers = is_on and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._sent: list[Sent] | None = None
        self._index = self._thread = 0
        self._may_send = self._is_in_backward = False
        self._counts: list[int] = []
        self._originals: dict[str, Any] = {}
        self._wrappers: dict[str, Any] = {}

    @contextmanager
    def watching(self, sent: list[Sent], *, may_send: bool) -> Iterator[None]:
        """Around one attempt. Calls that are in ``sent`` are answered from it, and later ones are added to it."""
        self.was_refused = False
        if not self._has_peers:
            yield
            return
        self._sent, self._index, self._may_send, self._thread = sent, 0, may_send, threading.get_ident()
        self._counts = collective_count()
        originals = {name: vars(dist.ProcessGroup)[name] for name in _method_names()}
        if originals != self._originals:  # They are wrapped once, unless someone else has patched one since.
            self._originals = originals
            self._wrappers = {name: self._intercepted(name, getattr(dist.ProcessGroup, name)) for name in originals}
        try:
            _install(self._wrappers)
            yield
        finally:
            _install(originals)
            self._sent = None
            self.were_unseen |= collective_count() != self._counts

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Inside ``watching``, around what may send collectives that are known, such as DDP's own."""
        if self._sent is None:
            yield
            return
        self.were_unseen |= collective_count() != self._counts
        try:
            yield
        finally:
            self._counts = collective_count()

    @contextmanager
    def in_backward(self, *, may_send: bool) -> Iterator[None]:
        before, self._is_in_backward = self._may_send, True
        self._may_send &= may_send
        try:
            yield
        finally:
            self._may_send, self._is_in_backward = before, False

    def forbid_more(self) -> None:
        """For the rest of this attempt. Those that were sent before are still answered."""
        self._may_send = False

    def check_all_were_seen(self) -> None:
        if self.were_unseen:
            raise MemGuardError(f"memguard cannot finish this batch: {UNSEEN}")

    def _intercepted(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            is_steps = threading.get_ident() == self._thread or is_in_backward()
            is_ddps = self._is_in_backward and self.has_comm_hook
            if self._sent is None or not is_steps or is_ddps or group.size() == 1:
                return method(group, *args, **kwargs)
            if name.startswith(_POINT_TO_POINT):  # Waiting for one at once, to record it, could deadlock.
                self.were_unseen = True
                return method(group, *args, **kwargs)
            return self._send_once(name, lambda: method(group, *args, **kwargs), tensors_in([args, kwargs]))

        return call

    def _send_once(self, name: str, send: Callable[[], Any], tensors: list[Tensor]) -> Any:
        assert self._sent is not None
        self.were_seen = True
        self.were_seen_in_backward |= self._is_in_backward
        if self._index < len(self._sent):
            earlier, self._index = self._sent[self._index], self._index + 1
            if (earlier.name, [t.shape for t in earlier.tensors]) != (name, [t.shape for t in tensors]):
                raise MemGuardError(
                    f"memguard cannot finish this batch: run again, the step sent another collective ({name}) than at "
                    f"first ({earlier.name}), or tensors of other shapes."
                )
            for tensor, result in zip(tensors, earlier.tensors, strict=True):
                tensor.data.copy_(result)
            return _Completed()
        if not self._may_send:
            self.was_refused = True
            raise CollectiveRefusedError(f"memguard did not let this rank send {name} by itself, or out of turn.")
        copies = [torch.empty_like(tensor) for tensor in tensors]  # First, since it may run out of memory.
        with self.expecting():
            if (work := send()) is not None:
                work.wait()
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor.detach())
        self._sent.append(Sent(name, copies))
        self._index += 1
        return work
