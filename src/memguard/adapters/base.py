"""What every guard is, whichever loop it serves: the owner of one run after another, and of what they have shown."""

import weakref
from typing import Any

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
    """The statistics and the state that all guards offer. An adapter opens a ``Session`` through it for each run."""

    def __init__(self, options: Options) -> None:
        self.options = options
        #: None while the guard is closed, and where there is no memory to measure.
        self._session: Session | None = None
        #: The loop of that session, if it trains.
        self._training: Loop | None = None
        self._ledger = Ledger()
        #: The state of the last training run, and the conditions for which it holds. A loaded state has none.
        self._state: dict[str, Any] = {}
        self._conditions: object = None
        self._was_mid_update = self._has_said_idle = False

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
        return self._session.state_dict() if self._session and self._training else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call before the next pass over the data."""
        if not state_dict:  # From a guard that was idle.
            return
        check_version(state_dict.get("version"), GUARD_STATE_VERSION, "The checkpoint's memguard state")
        self._state, self._conditions = state_dict, None
        if self._session and self._training:
            self._session.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_training": None, "_conditions": None}

    @property
    def _is_mid_update(self) -> bool:
        """Whether an optimizer is, or was stopped, half-way through updating the weights."""
        return self._session.updates.is_updating if self._session and self._training else self._was_mid_update

    def _open(self, name: str, loop: Loop, *, takes_loaded_state: bool = True) -> Session | None:
        """Begin a run, which trains if it is named ``"fit"``. It starts from what the last learned of this model."""
        self._close()
        for other in [guard for guard in _guards if guard is not self]:
            other._make_way()
        _guards.add(self)
        options = self.options
        self._was_mid_update &= name != "fit"
        meter = open_meter(loop.device, options.memory_limit, tune_allocator=options.allocator == "auto")
        if meter is None:
            if loop.rank == 0 and not self._has_said_idle:
                self._has_said_idle = True
                hint = " Give memory_limit= to turn on the CPU meter." if loop.device.type == "cpu" else ""
                say(f"idle: it does not measure memory on {loop.device.type}.{hint}")
            return None
        self._session = session = Session(name, loop, options, meter, self._ledger)
        if name == "fit":
            self._training = loop
            if self._conditions == _conditions_of(loop):
                session.load_state_dict(self._state, saved_by="run")
            elif self._state and self._conditions is None and takes_loaded_state:
                session.load_state_dict(self._state)
        return session

    def _close(self, error: BaseException | None = None) -> None:
        if (session := self._session) is None:
            return
        try:
            session.finish(error)
            if self._training:
                self._was_mid_update, self._state = self._is_mid_update, session.state_dict()
                self._conditions = _conditions_of(self._training)
        finally:
            self._session = self._training = None
            session.close(error)

    def _make_way(self) -> None:
        """Another guard is about to open."""

    def _is_another_open(self) -> bool:
        """If none is, this one is told when one opens."""
        _guards.add(self)
        return any(guard._session is not None for guard in _guards if guard is not self)


def _conditions_of(loop: Loop) -> object:
    """The model, and what people change between two runs on it that changes the memory of a step."""
    is_trained = [parameter.requires_grad for parameter in loop.module.parameters()]
    return weakref.ref(loop.module), is_trained, loop.precision, loop.accumulation, loop.world_size
