"""Choosing, while a step runs, which calls of its blocks to compute again in backward."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memguard.batches.tensors import tensors_in
from memguard.memory.footprint import size_of
from memguard.memory.peaks import PeakTracker
from memguard.patches import Patches
from memguard.private.torch import (
    CALL_OVERRIDE,
    are_saved_tensor_hooks_allowed,
    is_in_backward,
    is_in_forward_mode,
    is_in_transform,
    plain_call,
    saved_tensor_hooks,
)
from memguard.rescue.blocks import blocks_of, can_be_called_again, intercept
from memguard.rescue.replay import BlockCall, Copies


class Recomputer:
    """Records the calls of a model's blocks in one forward and backward, and drops their activations as needed.

    It drops the oldest calls until ``planned_bytes`` are saved, and all of them once it is plain that the step does not
    fit. So with nothing planned, a step that fits recomputes nothing. ``on_overflow`` is called before each block that
    is not going to fit.
    """

    def __init__(self, device: torch.device, on_overflow: Callable[[], None]) -> None:
        #: Of the latest pass: how many calls were dropped, and about the most that dropping could have saved, if known.
        self.dropped_calls = self._kept_bytes = 0
        self.droppable_bytes: int | None = None
        self._device, self._on_overflow = device, on_overflow
        #: Classes of blocks that a watched step has seen to edit their parameters past torch.
        self._editing = set[type]()
        self._calls: list[weakref.ref[BlockCall]] = []
        self._copies: Copies = weakref.WeakValueDictionary()
        #: For each group of blocks: the bytes that its latest call was given, and those that it kept.
        self._latest: dict[int, tuple[int, int]] = {}
        self._planned_bytes: float = 0
        self._trusted_bytes = 0
        self._is_recording = self._is_watched = False

    @property
    def can_drop(self) -> bool:
        """Whether ``drop_all`` is still to come in this step."""
        return self._is_recording and self._planned_bytes < float("inf")

    @contextmanager
    def recording(
        self, module: nn.Module, tracker: PeakTracker, planned_bytes: int, *, trusted_bytes: int, is_watched: bool
    ) -> Iterator[None]:
        """Recording takes the host's time, so it waits until the blocks are on course to pass ``trusted_bytes``."""
        self._tracker, self._planned_bytes, self._is_watched = tracker, planned_bytes, is_watched
        self._latest, self._kept_bytes, self._trusted_bytes = {}, 0, trusted_bytes
        with Patches() as patches:
            for group, blocks in enumerate(blocks_of(module)):
                for index, block in enumerate(blocks):
                    call = partial(_call_block, block, partial(self._run, group, len(blocks) - index))
                    patches.set(block, CALL_OVERRIDE, intercept(block, call))
            patches.set(self, "_is_recording", True)
            patches.callback(self._keep_the_rest)
            yield
        if is_watched and not trusted_bytes:  # One block's activations are there again while it is replayed.
            self.droppable_bytes = max(self._kept_bytes - max((k for _, k in self._latest.values()), default=0), 0)

    def drop_all(self) -> bool:
        """Also the calls that are yet to come in this step. Returns whether there was any to drop now."""
        self._planned_bytes = float("inf")
        return self._is_recording and self._drop()

    def _run(
        self, group: int, blocks_left: int, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Hooks that are set already are the user's own checkpointing or offloading.
        if not torch.is_grad_enabled() or is_in_backward() or saved_tensor_hooks() is not None:
            return forward(*args, **kwargs)
        if is_in_transform() or is_in_forward_mode():  # Backward runs outside them, and so would a replay.
            return forward(*args, **kwargs)
        meter, usable_bytes = self._tracker.meter, self._tracker.usable_bytes
        given_bytes = size_of([each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)][:1])
        like_bytes, kept_bytes = self._latest.get(group, (0, 0))
        before_bytes = meter.read().allocated_bytes
        if before_bytes + kept_bytes * (like_bytes == given_bytes) > usable_bytes:
            self._on_overflow()
            if self.drop_all():
                before_bytes = meter.read().allocated_bytes
        if before_bytes + blocks_left * kept_bytes < self._trusted_bytes and not self._planned_bytes:
            outputs = forward(*args, **kwargs)
            self._latest[group] = given_bytes, meter.read().allocated_bytes - before_bytes
            return outputs
        self._trusted_bytes = 0
        is_allowed = are_saved_tensor_hooks_allowed() and type(block) not in self._editing
        # A step that is not watched has been measured, so the plan is all that it needs.
        is_wanted = self._is_watched or self._tracker.dropped_bytes < self._planned_bytes
        if not (is_allowed and is_wanted and can_be_called_again(block)):
            return forward(*args, **kwargs)

        call = BlockCall(block, forward, meter, self._device, self._note_replay, checks_values=self._is_watched)
        outstanding_bytes = self._tracker.dropped_bytes
        outputs = call.run(args, kwargs)
        if call.can_drop and not self._planned_bytes:
            call.park_inputs(self._copies)
        kept_bytes = meter.read().allocated_bytes - before_bytes + self._tracker.dropped_bytes - outstanding_bytes
        self._latest[group] = given_bytes, kept_bytes
        gain_bytes = kept_bytes - size_of(tensors_in(outputs)[:1])
        if gain_bytes <= given_bytes / 2:  # As where it has checkpointing of its own.
            call.keep()
        elif call.can_drop:
            self._kept_bytes += gain_bytes
            self._calls.append(weakref.ref(call))
            self._drop()
        return outputs

    def _drop(self) -> bool:
        tracker, count = self._tracker, self.dropped_calls
        while self._calls and tracker.dropped_bytes < self._planned_bytes:
            if (call := self._calls.pop(0)()) is None:
                continue
            tracker.fold()
            if call.drop(self._copies):
                self.dropped_calls += 1
                tracker.note_dropped(call.freed_bytes)
                continue
            call.keep()
            if call.has_edited_values:
                self._editing.add(call.block_type)
        return self.dropped_calls > count

    def _keep_the_rest(self) -> None:
        while self._calls:
            if (call := self._calls.pop()()) is not None:
                call.keep()

    def _note_replay(self, call: BlockCall) -> None:
        if self._is_recording:
            self._tracker.fold()
            self._tracker.note_dropped(-call.freed_bytes)
        call.freed_bytes = 0


def _call_block(block: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The block's hooks, FSDP2's among them, run once and around what is recorded."""

    def forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        patches.close()
        return run(block, original, *args, **kwargs)

    with Patches() as patches:
        patches.wrap(block, "forward", forward)
        return plain_call(block)(*args, **kwargs)
