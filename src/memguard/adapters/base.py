"""What every guard is, whichever loop it serves: the owner of one run after another, and of what they have shown."""

import weakref
from typing import Any

from torch import nn

from memguard.diagnostics.ledger import Ledger, SignatureRow
from memguard.errors import MemGuardError
from memguard.formats.runlog import Stats
from memguard.log import say
from memguard.loop import Loop
from memguard.memory.choose import open_meter
from memguard.options import Options
from memguard.records import GUARD_STATE_VERSION, check_version
from memguard.session import Session

_guards = weakref.WeakSet["BaseGuard"]()


class BaseGuard:
    """An adapter subclasses it, opens a ``Session`` for each run, and tells that what its loop does."""

    def __init__(self, loop: Loop, options: Options) -> None:
        self.options, self._loop = options, loop
        #: None while the guard is closed, and where there is no memory to measure.
        self._session: Session | None = None
        self._ledger = Ledger()
        #: The state of the last training run, and the model and conditions for which it holds.
        self._state: dict[str, Any] = {}
        self._trained: tuple[weakref.ref[nn.Module], object] | None = None
        self._is_training = self._was_mid_update = self._has_said_idle = False

    @property
    def stats(self) -> Stats:
        """This rank's counts, over all that has been guarded."""
        return self._ledger.stats

    @property
    def skipped_ids(self) -> list[str]:
        """The latest examples that were left out, since not even the host could hold them. The run log has all."""
        return list(self._ledger.skipped_ids)

    @property
    def epoch_progress(self) -> float | None:
        """The share of this epoch's data that is done, from 0 to 1. None without a steered sampler of known size."""
        progress = self._session and self._session.data.position
        return progress.share if progress else None

    @property
    def epoch_seconds_left(self) -> float | None:
        """An estimate, from ``epoch_progress``."""
        progress = self._session and self._session.data.position
        return progress.seconds_left if progress else None

    def table(self) -> list[SignatureRow]:
        """A row for each training signature seen, up to the 10,000 latest."""
        if self._session is not None and not self._session.is_in_step:
            self._session.flush()
        return self._ledger.table()

    def state_dict(self) -> dict[str, Any]:
        """What was learned, and the place in the data after the last batch that the weights hold. Plain data."""
        if self._is_mid_update:
            raise MemGuardError("Not saved: the optimizer stopped half-way through updating these weights.")
        return self._session.state_dict() if self._session is not None and self._is_training else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call before the next pass over the data."""
        if not state_dict:  # From a guard that was idle.
            return
        check_version(state_dict.get("version"), GUARD_STATE_VERSION, "The checkpoint's memguard state")
        self._state, self._trained = state_dict, None
        if self._session is not None and self._is_training:
            self._session.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_trained": None}

    @property
    def _is_mid_update(self) -> bool:
        """Whether an optimizer is, or was stopped, half-way through updating the weights."""
        return self._session.updates.is_updating if self._session and self._is_training else self._was_mid_update

    def _open(self, name: str) -> Session | None:
        """Begin a run, which trains if it is named ``"fit"``. It starts from what the last learned of this model."""
        self._close()
        for other in [guard for guard in _guards if guard is not self]:
            other._make_way()
        _guards.add(self)
        loop, options = self._loop, self.options
        self._is_training = name == "fit"
        self._was_mid_update &= not self._is_training
        meter = open_meter(loop.device, options.limit_bytes, tune_allocator=options.allocator == "auto")
        if meter is not None:
            self._session = Session(name, loop, options, meter, self._ledger)
            if self._is_training and self._trained == (weakref.ref(loop.module), self._conditions()):
                self._session.load_state_dict(self._state, saved_by="run")
        elif loop.rank == 0 and not self._has_said_idle:
            self._has_said_idle = True
            hint = " Give memory_limit= to turn on the CPU meter." if loop.device.type == "cpu" else ""
            say(f"idle: it does not measure memory on {loop.device.type}.{hint}")
        return self._session

    def _close(self, error: BaseException | None = None) -> None:
        if (session := self._session) is None:
            return
        try:
            session.finish(error)
            if self._is_training:
                self._was_mid_update, self._state = self._is_mid_update, session.state_dict()
                self._trained = weakref.ref(self._loop.module), self._conditions()
        finally:
            self._session = None
            session.close(error)

    def _make_way(self) -> None:
        """Another guard is about to open."""

    def _is_another_open(self) -> bool:
        """If none is, this one is told when one opens."""
        _guards.add(self)
        return any(guard._session is not None for guard in _guards if guard is not self)

    def _conditions(self) -> object:
        """What people change between two runs on one model, and changes the memory of a step."""
        loop = self._loop
        is_trained = [parameter.requires_grad for parameter in loop.module.parameters()]
        return is_trained, loop.precision, loop.accumulation, loop.world_size
