"""The jitted function: replays a plan where its guards hold, and otherwise runs its Python."""

import functools
import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.base.gc_pause import without_collector
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.plan import Plan
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.context import TensorContext, current_context
from cudnnwrap.tensor.impl import Deferred, check_context
from cudnnwrap.tensor.jit.guards.guard_set import Guard
from cudnnwrap.tensor.jit.guards.observer import Observer, is_traced
from cudnnwrap.tensor.jit.plans import MOST_PLANS, CallHistory, Plans
from cudnnwrap.tensor.jit.trace import Trace, is_data, layout_of
from cudnnwrap.tensor.jit.tracer import Layouts, Tracer
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor

_MOST_TRACES = 8
"""For one set of arguments."""
_COMPILATIONS_BEFORE_WARNING = 6
_COST_OF_FAILING = 4
"""How many observations one counts as, if it gives nothing to replay."""
_MODES = "the structure of the arguments", "no_grad", "autocast", "cw.defaults"

P = ParamSpec("P")
R = TypeVar("R")
Key = tuple[Any, ...]
"""What _MODES names, then each leaf of the arguments, then which of them are the same object."""


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    def __init__(self, function: Callable[P, R], check: bool) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"jit takes a function or a layer; got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._check = function, check
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._plans = weakref.WeakKeyDictionary[TensorContext, Plans]()
        self._compilations, self._has_warned = Counter[str](), False
        self._plan: weakref.ref[Plan] | None = None
        self._last_key: Key = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest call that used one."""
        return self._plan() if self._plan else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.tracer is not None or modes.transforming:
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        structure, context = tree.flatten_call(args, kwargs, leaves), None
        parts: list[Hashable] = [structure, modes.gradients, modes.autocast, defaults.now]
        for leaf in leaves:
            if type(leaf) is Tensor:
                if type(leaf._content) is Deferred:
                    return self._function(*args, **kwargs)
                parts.append((leaf._descriptor, leaf._grad_edge is None, leaf.name))
            elif isinstance(leaf, np.ndarray):
                parts.append((layout_of(leaf), True, None))
            else:
                parts.append(tree.identity(leaf))
            if isinstance(leaf, Tensor) and leaf._context is not context:
                if context:
                    check_context(context, [leaf])
                context = leaf._context
        if len(leaves) > 1 and len({*map(id, leaves)}) < len(leaves):
            parts += _repeated(leaves)
        context, key, broken = context or current_context(), tuple(parts), None
        plans = self._plans.get(context) or self._start_on(context)
        result: R
        if plans.compared and not plans.compared.keys().isdisjoint(map(id, leaves)):
            result = self._plain_call(context, structure, leaves)
            return result
        known = () if is_traced() else plans.traces.find(key) or ()
        for pair in known:
            trace, executable = pair
            if (guard := trace.guards.first_broken()) is None:
                if broken:
                    plans.traces.put(key, (pair, *(x for x in known if x is not pair)))
                if self._check:
                    self._verify(context, plans, key, leaves, trace)
                plans.replays += 1
                self._plan, executable.cause = executable.reference, None
                result = executable.call(trace, leaves)
                return result
            broken = broken or guard
        result = self._run_python(context, plans, key, leaves, broken)
        return result

    def _start_on(self, context: TensorContext) -> Plans:
        plans = self._plans.setdefault(context, Plans())
        context.caches.add(plans)
        return plans

    def _run_python(
        self,
        context: TensorContext,
        plans: Plans,
        key: Key,
        leaves: list[Any],
        broken: Guard | None,
    ) -> Any:
        """Records the call, and finds its plan by the graph."""
        structure, last_key, self._last_key = key[0], self._last_key, key
        parts = zip(key[len(_MODES) :], leaves)
        types: list[Any] = [part[:2] if is_data(leaf) else type(leaf) for part, leaf in parts]
        history = plans.histories.get(
            (*key[: len(_MODES)], *types), lambda: CallHistory(self._names(structure))
        )
        if history.takes_id:
            return self._plain_call(context, structure, leaves)
        change = f"{broken.name} (used at {broken.where})" if broken else None
        change = change or _changed_argument(key, last_key, history.names)
        observer, cause = None, None
        if is_traced():  # that is meant to be slow, so it needs no warning
            cause = "a debugger or coverage tool is tracing it"
        elif plans.may_observe(history):
            observer = Observer(context.handler)
        else:
            cause = history.cause or f"{change or 'what it depends on'} keeps changing"
            self._warn(f"runs the Python of {self._name} at every call, since {cause}")
        if not observer and history.compilations >= MOST_PLANS:  # its graph keeps changing
            return self._plain_call(context, structure, leaves)

        trace = self._trace(context, plans, structure, leaves, history.names, observer)
        if observer:
            history.cause = cause = observer.cause
            history.observations += _COST_OF_FAILING if cause else 1
            plans.compared |= observer.compared()
            if observer.takes_id or not plans.compared.keys().isdisjoint(map(id, leaves)):
                observer.require_repeatable()
                if observer.takes_id:
                    history.takes_id = True
                    self._warn(f"does not compile {self._name}, since {observer.takes_id}")
                return self._plain_call(context, structure, leaves)

        executable, is_new = without_collector(plans.executable, context, trace)
        if observer and not cause:
            earlier = plans.traces.find(key) or ()
            plans.traces.put(key, ((trace, executable), *earlier[: _MOST_TRACES - 1]))
        if is_new:
            self._count_compilation(history, cause, change)
        self._plan, executable.cause = executable.reference, cause
        return executable.call(trace, leaves)

    def _trace(
        self,
        context: TensorContext,
        plans: Plans,
        structure: tree.Structure,
        leaves: list[Any],
        names: Sequence[str],
        observer: Observer | None,
    ) -> Trace:
        layouts: Layouts | None = None if observer or self._check else plans.layouts
        tracer = Tracer(context, observer, layouts)
        trace = without_collector(  # whose callbacks would seem to be part of the function
            Trace, tracer, self._function, structure, leaves, names, plans.graph_of
        )
        # The function has caught the error, and so gone another way than the plain call. Under a
        # debugger, it is more likely that someone has tried to look at a tensor.
        if tracer.refusal and not is_traced():
            raise tracer.refusal
        return trace

    def _plain_call(
        self, context: TensorContext, structure: tree.Structure, leaves: list[Any]
    ) -> Any:
        arrays = {id(x): as_tensor(x, context) for x in leaves if isinstance(x, np.ndarray)}
        args, kwargs = tree.rebuild(structure, (arrays.get(id(x), x) for x in leaves))
        return self._function(*args, **kwargs)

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

    def _verify(
        self, context: TensorContext, plans: Plans, key: Key, leaves: list[Any], earlier: Trace
    ) -> None:
        trace = self._trace(context, plans, key[0], leaves, self._names(key[0]), None)
        if difference := trace.difference(earlier):
            plans.traces.put(key, ())
            raise StateError(
                f"{self._name} did something else than when jit recorded it, though nothing that "
                f"it depends on seems to have changed: {difference}"
            )

    def _count_compilation(
        self, history: CallHistory, cause: str | None, change: str | None
    ) -> None:
        if cause:
            history.compilations += 1
        elif change:
            self._compilations[change] += 1
            if self._compilations[change] == _COMPILATIONS_BEFORE_WARNING:
                self._warn(f"compiles {self._name} again and again, since {change} keeps changing")

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned, level, frame = True, 1, sys._getframe()
            while frame.f_back and frame.f_globals is globals():
                level, frame = level + 1, frame.f_back
            warnings.warn(f"jit {what}. The results are right, but it is slower", stacklevel=level)


def _repeated(leaves: list[Any]) -> list[tuple[int, int]]:
    """The positions of tensors and arrays that have come before, each with its first."""
    first: dict[int, int] = {}
    pairs = [(at, first.setdefault(id(x), at)) for at, x in enumerate(leaves) if is_data(x)]
    return [(at, earlier) for at, earlier in pairs if at != earlier]


def _changed_argument(key: Key, last_key: Key, names: list[str]) -> str | None:
    parts = [*_MODES, *(f"the argument {name}" for name in names)]
    return next((part for part, now, last in zip(parts, key, last_key) if now != last), None)


@overload
def jit(function: Callable[P, R], *, check: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, check: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, *, check: bool = False) -> Any:
    """Compile a function of tensors. A jitted call gives what the plain call gives, or raises.

    Its Python is skipped only while everything that it used is known to be as it was. Otherwise it
    runs at every call, and one warning says why; the compiled plan is still used.

    Args:
        function: a function or a layer. Without it, `jit` gives a decorator.
        check: run the Python even where it could be skipped, and raise if it does anything else.
    """
    return functools.partial(Jitted, check=check) if function is None else Jitted(function, check)
