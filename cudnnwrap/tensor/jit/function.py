"""The jitted function: picks the plan for a call, and records when none fits."""

import functools
import inspect
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from cudnnwrap.core.cache import Cache
from cudnnwrap.core.errors import ArgumentTypeError, StateError
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.plan import Plan
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.executable import Executable
from cudnnwrap.tensor.jit.guards import Guard, identity, same_array
from cudnnwrap.tensor.jit.trace import Trace, layout_of
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.session import Session, current_session
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.value import check_session

_MOST_PLANS = 16
_MOST_TRACES = 8
"""For one kind of arguments."""
_RECORDINGS_BEFORE_WARNING = 6

P = ParamSpec("P")
R = TypeVar("R")
Known = list[tuple[Trace, Executable]]
"""The traces for one kind of arguments, the latest first."""


class _Plans:
    """What one function has recorded and compiled on one handler."""

    def __init__(self) -> None:
        self.traces = Cache[Known](limit=_MOST_PLANS)
        self.executables = Cache[Executable](limit=_MOST_PLANS)
        self.last_key: Sequence[Hashable] = ()
        self.choosing = threading.RLock()

    def clear(self) -> None:
        self.traces.clear()
        self.executables.clear()


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    def __init__(self, function: Callable[P, R], check: bool) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"jit takes a function or a layer; got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._check = function, check
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._plans = weakref.WeakKeyDictionary[Session, _Plans]()
        self._causes: Counter[str] | None = Counter()
        self._plan: weakref.ref[Plan] | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest call."""
        return self._plan() if self._plan else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.recording is not None or modes.transforming:
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        structure, session = tree.flatten_call(args, kwargs, leaves), None
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                if leaf.is_symbolic:
                    return self._function(*args, **kwargs)
                if leaf.session is not (session := session or leaf.session):
                    check_session(session, [leaf])
        session = session or current_session()
        plans = self._plans.get(session) or self._start_on(session)
        key = (structure, modes.gradients, modes.autocast, defaults.now, *map(_key_of, leaves))
        with plans.choosing:
            known, broken = plans.traces.get(key, list), None
            for position, (trace, _) in enumerate(known):
                if (guard := trace.guards.broken()) is None:
                    if position:
                        known.insert(0, known.pop(position))
                    executable = known[0][1]
                    trace.calls += 1
                    if self._check or not trace.calls & (trace.calls - 1):
                        self._verify(session, structure, leaves, known)
                    break
                broken = broken or guard
            else:
                trace, executable = self._record(session, key, leaves, known, broken)
            self._plan, plans.last_key = weakref.ref(executable), key
        result: R = executable.call(trace, leaves)
        return result

    def _start_on(self, session: Session) -> _Plans:
        plans = self._plans.setdefault(session, _Plans())
        session.caches.add(plans)
        return plans

    def _trace(self, session: Session, structure: Any, leaves: list[Any]) -> Trace:
        return Trace(session, self._function, structure, leaves, self._names(structure))

    def _names(self, structure: Any) -> list[str]:
        """Each leaf of the arguments, as the function's signature names it."""
        (_, _, positional), (_, keywords, by_keyword) = structure[2]
        try:
            parameters = inspect.signature(self._function).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except (TypeError, ValueError):
            names = []
        names += [f"number {position}" for position in range(len(names), len(positional))]
        named = [*zip(names, positional), *zip(keywords, by_keyword)]
        return [path for name, part in named for path in tree.paths(part, name)]

    def _verify(self, session: Session, structure: Any, leaves: list[Any], known: Known) -> None:
        """Record again, to catch state that no guard can see."""
        if difference := self._trace(session, structure, leaves).difference(known[0][0]):
            del known[0]
            raise StateError(
                f"{self._name} did something else than when jit recorded it: {difference}. "
                "It depends on state that jit cannot see, such as np.random, a clock or an "
                "iterator; pass that in as an argument, or use cw.uniform and its kin"
            )

    def _record(
        self,
        session: Session,
        key: tuple[Any, ...],
        leaves: list[Any],
        known: Known,
        broken: Guard | None,
    ) -> tuple[Trace, Executable]:
        trace, plans = self._trace(session, key[0], leaves), self._plans[session]
        executable = plans.executables.get(
            (defaults.now, trace.fingerprint), lambda: Executable(session, trace)
        )
        reused = any(executable is other for _, other in known)
        # A call that changes what it depends on has effects in Python, so it must run every time.
        if trace.changed_by_call is None:
            known[:] = [(trace, executable), *known[: _MOST_TRACES - 1]]
        guard = trace.changed_by_call or broken
        if not (guard and guard.same is same_array and reused):  # an array is meant to change
            self._count(guard.path if guard else self._changed_argument(key, plans.last_key))
        return trace, executable

    def _changed_argument(self, key: tuple[Any, ...], last_key: Sequence[Hashable]) -> str | None:
        names = [f"the argument {name}" for name in self._names(key[0])]
        parts = ["the structure of the arguments", "no_grad", "autocast", "cw.defaults", *names]
        changes = (part for part, now, last in zip(parts, key, last_key) if now != last)
        return next(changes, None)

    def _count(self, cause: str | None) -> None:
        if cause and (causes := self._causes) is not None:
            causes[cause] += 1
            if causes[cause] == _RECORDINGS_BEFORE_WARNING:
                self._causes = None
                warnings.warn(
                    f"jit records and compiles {self._name} again and again, since {cause} keeps "
                    "changing; keep a changing number in a tensor or Variable, and shapes fixed",
                    stacklevel=4,
                )


def _key_of(leaf: Any) -> Hashable:
    if type(leaf) is Tensor:
        return leaf.descriptor, leaf.origin is None
    return (layout_of(leaf), True) if isinstance(leaf, np.ndarray) else identity(leaf)


@overload
def jit(function: Callable[P, R], *, check: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, check: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, *, check: bool = False) -> Any:
    """Compile a function of tensors. A jitted call gives what the plain call gives, or raises.

    Calls 2, 4, 8, ... of a plan record again and compare; with `check`, every call does.
    """
    return functools.partial(Jitted, check=check) if function is None else Jitted(function, check)
