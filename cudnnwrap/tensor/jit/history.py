"""Decides when a call is observed, which builds its guards.

A new observer costs several plain calls. One that resumes for another shape costs less than one.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from cudnnwrap.base.cache import Cache
from cudnnwrap.tensor.jit.graph import TracedOps
from cudnnwrap.tensor.jit.guards.observer import Observer

_SHAPES_OBSERVED_AT_ONCE = 2
"""Of the shapes for which no observer can resume, the first are observed at their first call."""
_FEW_SHAPES = 8
"""While it has seen no more shapes than this, each is observed at its second call."""
_CALLS_BEFORE_OBSERVING = 50
"""Any other is first traced this often without guards, which costs about what observing it does."""

# Each shape has a budget of observations. It starts with a few, and gains some whenever the number
# of traces doubles, or replays succeed.
_FREE_OBSERVATIONS = 4
_OBSERVATIONS_PER_DOUBLING = 2
_REPLAYS_PER_OBSERVATION = 32
_COST_OF_GIVING_UP = 4
"""An observation that gives up will most likely do so again, so it counts as this many."""
_OBSERVERS_PER_KIND = 4
"""Calls may alternate between states, such as training and evaluation, that each need one."""


@dataclass(slots=True)
class CallHistory:
    """Counts the calls that were no replays, for arguments of one structure, layout and type."""

    names: list[str]
    """The name of each leaf of the arguments."""
    calls_put_off: int = 0
    """Those that came before it was worth observing."""
    traces: int = 0
    """Those that came after."""
    observations: int = 0
    """How much of the budget is spent."""
    compilations: int = 0
    """Only those for calls that cannot be replayed."""
    cause: str | None = None
    """Why the last observation gave up."""
    takes_id: bool = False
    """Whether the function takes the id of a tensor argument, so that no plan can serve it."""
    _last_ops: weakref.ref[TracedOps] | None = None

    def count_observation(self, cause: str | None) -> None:
        self.cause = cause
        self.observations += _COST_OF_GIVING_UP if cause else 1

    def expect(self, ops: TracedOps) -> None:
        self._last_ops = weakref.ref(ops)

    def expected(self) -> TracedOps | None:
        """What the last call did, while a plan still holds that."""
        return self._last_ops() if self._last_ops else None


class ObservationBudget:
    """What one function has spent on observations, and has earned by replays."""

    def __init__(self) -> None:
        self.replays = 0
        self.takes_id = False
        """Whether any shape `takes_id`. All are then observed, so that all make plain calls."""
        self._shapes = 0

    def puts_off(self, history: CallHistory) -> bool:
        """Count a call, and say whether its shape has yet to show that guards will pay."""
        if history.traces or self.takes_id:
            return False
        if not history.calls_put_off:
            self._shapes += 1
        if self._shapes <= _SHAPES_OBSERVED_AT_ONCE:
            return False
        history.calls_put_off += 1
        return history.calls_put_off <= (
            1 if self._shapes <= _FEW_SHAPES else _CALLS_BEFORE_OBSERVING
        )

    def may_observe(self, history: CallHistory) -> bool:
        """Count a trace, and say whether the budget allows guards to be built for it."""
        history.traces += 1
        earned, self.replays = divmod(self.replays, _REPLAYS_PER_OBSERVATION)
        history.observations = max(history.observations - earned, 0)
        budget = _FREE_OBSERVATIONS + _OBSERVATIONS_PER_DOUBLING * history.traces.bit_length()
        return history.observations < budget


class EarlierObservers:
    """The latest observers of each kind of call. Each lives as long as one of its traces does."""

    def __init__(self) -> None:
        self._by_kind = Cache[list[weakref.ref[Observer]]](limit=256)

    def add(self, kind: Hashable, observer: Observer) -> None:
        earlier = self._by_kind.find(kind) or []
        self._by_kind.put(kind, [weakref.ref(observer), *earlier[: _OBSERVERS_PER_KIND - 1]])

    def find(self, kind: Hashable) -> Observer | None:
        """One that can resume."""
        observers = (reference() for reference in self._by_kind.find(kind) or ())
        return next((x for x in observers if x and x.can_resume()), None)
