"""The jitted function: replays a plan where its guards hold, and otherwise runs its Python."""

import functools
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.base.gc_pause import without_collector
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.plan import Plan
from cudnnwrap.runtime.exchange import ExportedArray
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.context import TensorContext, current_context
from cudnnwrap.tensor.impl import Deferred, check_context
from cudnnwrap.tensor.jit import keys
from cudnnwrap.tensor.jit.guards.guard_set import Guard
from cudnnwrap.tensor.jit.guards.observer import Observer, is_debugging
from cudnnwrap.tensor.jit.history import CallHistory
from cudnnwrap.tensor.jit.plans import PlanCache
from cudnnwrap.tensor.jit.trace import Trace, can_pass_through, layout_of
from cudnnwrap.tensor.jit.tracer import Tracer
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of

_COMPILATIONS_BEFORE_PLAIN_CALLS = 16
"""For a function that cannot be replayed, and whose ops keep changing. New sizes do not count."""
_COMPILATIONS_BEFORE_WARNING = 6

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Jitted(Generic[P, R]):
    """What `jit` returns. It is called like the function, and also works as a method."""

    def __init__(self, function: Callable[P, R], check: bool) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"jit takes a function or a layer; got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._check = function, check
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._caches = weakref.WeakKeyDictionary[TensorContext, PlanCache]()
        self._compilations = Counter[str]()
        """By the name of the value whose change caused them."""
        self._has_warned = False
        self._plan: weakref.ref[Plan] | None = None
        self._last_key: keys.Key = ()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest call that used one, to print or profile. None before that."""
        return self._plan() if self._plan else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Give the function's result, by a replay if an earlier trace still holds.

        Args:
            *args, **kwargs: the function's arguments. NumPy arrays and views of buffers among them
                become tensors.
        """
        # Every replay comes this way, so it makes few calls.
        if modes.tracer is not None or modes.transforming:
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        structure, context = tree.flatten_call(args, kwargs, leaves), None
        parts: list[Hashable] = [
            structure,
            modes.gradients,
            modes.autocast,
            modes.algorithms,
            defaults.current,
        ]
        for leaf in leaves:
            if type(leaf) is Tensor:
                if type(leaf._content) is Deferred:  # it depends on a placeholder
                    return self._function(*args, **kwargs)
                parts.append((leaf._descriptor, leaf._grad_edge is None, leaf.name))
            elif isinstance(leaf, np.ndarray):
                parts.append((layout_of(leaf), True, None))
            elif type(leaf) is ExportedArray:
                args, kwargs = tree.rebuild(structure, iter(_views_as_tensors(leaves)))
                return self(*args, **kwargs)
            else:
                parts.append(tree.identity(leaf))
            if isinstance(leaf, Tensor) and leaf._context is not context:
                if context:
                    check_context(context, [leaf])
                context = leaf._context
        if len(leaves) > 1 and len({*map(id, leaves)}) < len(leaves):
            parts += keys.repeated(leaves)
        context, key = context or current_context(), tuple(parts)
        cache = self._caches.get(context) or self._new_cache(context)
        if cache.compared and not cache.compared.keys().isdisjoint(map(id, leaves)):
            return self._plain_call(context, structure, leaves)
        broken = None
        candidates = () if is_debugging() else cache.traces.get(key, ())
        for pair in candidates:
            trace, entry = pair
            if (guard := trace.guards.first_broken()) is None:
                if broken:  # try this trace first next time
                    cache.move_to_front(key, pair)
                if self._check:
                    self._verify(context, cache, key, leaves, trace)
                cache.budget.replays += 1
                plan, entry.last_use = entry.plan, next(cache.clock)
                if plan.program.runs_until_hot:
                    plan = entry.count_generic_run(trace)
                self._plan, plan.cause = plan._reference, None
                result: R = plan._call(trace, leaves)
                return result
            broken = broken or guard
        return self._run_python(context, cache, key, leaves, broken)

    def compile(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Make the plan for a call without running it, to read its steps and its `peak_memory`.

        The function's Python runs, but no variable or gradient changes, and the plan takes no
        memory for its temporaries yet. A later call with such arguments uses this plan.

        Args:
            *args, **kwargs: the function's arguments. A `placeholder` can stand for an array. For
                a method, pass the object too.

        Example:
            >>> w = cw.Variable([1.0, 2.0])
            >>> step = cw.jit(lambda x: w.assign(w + x))
            >>> step.compile(cw.placeholder(2)).peak_memory, w.tolist()
            (768, [1.0, 2.0])
        """
        if modes.tracer is not None or modes.transforming:
            raise StateError(
                "compile cannot be called while jit records, nor inside a transform such as grad"
            )
        leaves: list[Any] = []
        structure = tree.flatten_call(args, kwargs, leaves)
        detached = {id(x): x.detach() for x in leaves if type(x) is Tensor and x.is_symbolic}
        leaves = _views_as_tensors([detached.get(id(x), x) for x in leaves])
        context = context_of(leaves)
        check_context(context, [x for x in leaves if isinstance(x, Tensor)])
        cache = self._caches.get(context) or self._new_cache(context)
        names = keys.leaf_names(self._function, structure)
        trace = self._trace(Tracer(context), cache, structure, leaves, names)
        plan = without_collector(cache.plan_for, context, trace)[0].plan
        self._plan = plan._reference
        return plan

    def _new_cache(self, context: TensorContext) -> PlanCache:
        cache = self._caches.setdefault(context, PlanCache())
        context.caches.add(cache)
        return cache

    def _run_python(
        self,
        context: TensorContext,
        cache: PlanCache,
        key: keys.Key,
        leaves: list[Any],
        broken: Guard | None,
    ) -> R:
        """Trace the call, with guards if the budget allows, and run the plan of its graph."""
        structure, last_key, self._last_key = key[0], self._last_key, key
        history = cache.histories.get(
            keys.without_values(key, leaves),
            lambda: CallHistory(keys.leaf_names(self._function, structure)),
        )
        if history.takes_id:
            return self._plain_call(context, structure, leaves)
        if broken:
            change: str | None = f"{broken.name} (used at {broken.location})"
        else:
            change = keys.changed_argument(key, last_key, history.names)
        kind = keys.without_shapes(key, leaves)
        earlier = cache.observers.find(kind)
        observer, cause = self._choose_observer(context, cache, history, earlier, leaves, change)
        if cause and history.compilations >= _COMPILATIONS_BEFORE_PLAIN_CALLS:
            return self._plain_call(context, structure, leaves)

        # A new observer must see the functions that make nodes run.
        is_lazy = not self._check and (observer is None or observer is earlier)
        layouts, expected = (context.layouts, history.expected()) if is_lazy else (None, None)
        tracer = Tracer(context, observer, layouts, expected)
        trace = self._trace(tracer, cache, structure, leaves, history.names)
        if observer:
            cause = observer.cause
            history.count_observation(cause)
            cache.compared |= observer.compared_tensors()
            # If the identity of an argument mattered, the trace may differ from the plain call.
            if observer.takes_id or not cache.compared.keys().isdisjoint(map(id, leaves)):
                observer.require_repeatable()
                if observer.takes_id:
                    history.takes_id = cache.budget.takes_id = True
                    self._warn(f"does not compile {self._name}, since {observer.takes_id}")
                return self._plain_call(context, structure, leaves)

        history.expect(trace.ops)
        entry, is_compilation = without_collector(cache.plan_for, context, trace)
        if observer and not cause:
            cache.add_trace(key, trace, entry)
            if observer is not earlier:
                cache.observers.add(kind, observer)
        if is_compilation:
            self._count_compilation(history, cause, change)
        plan = entry.count_generic_run(trace) if entry.plan.program.runs_until_hot else entry.plan
        self._plan, plan.cause = plan._reference, cause
        result: R = plan._call(trace, leaves)
        return result

    def _choose_observer(
        self,
        context: TensorContext,
        cache: PlanCache,
        history: CallHistory,
        earlier: Observer | None,
        leaves: list[Any],
        change: str | None,
    ) -> tuple[Observer | None, str | None]:
        """An observer to build the call's guards. Without one, any reason to tell the user."""
        if is_debugging():  # nobody expects speed in a debugger, so there is no warning
            return None, "a debugger or coverage tool is tracing it"
        may_wait = not (self._check or earlier)
        if may_wait and cache.budget.puts_off(history) and all(map(can_pass_through, leaves)):
            return None, None  # one of many shapes, which may never come again
        if cache.budget.may_observe(history):
            return earlier if earlier and earlier.resume() else Observer(context.handler), None
        cause = history.cause or f"{change or 'what it depends on'} keeps changing"
        self._warn(f"runs the Python of {self._name} at every call, since {cause}")
        return None, cause

    def _trace(
        self,
        tracer: Tracer,
        cache: PlanCache,
        structure: tree.Structure,
        leaves: list[Any],
        names: Sequence[str],
    ) -> Trace:
        # The garbage collector's callbacks would look like a part of the function.
        trace = without_collector(
            Trace, tracer, self._function, structure, leaves, names, cache.ops_of
        )
        # The function has caught the error for reading a tensor, and so taken another path than the
        # plain call would. In a debugger, it is more likely that someone has tried to print one.
        if tracer.read_error and not is_debugging():
            raise tracer.read_error
        return trace

    def _plain_call(
        self, context: TensorContext, structure: tree.Structure, leaves: list[Any]
    ) -> R:
        arrays = {id(x): as_tensor(x, context) for x in leaves if isinstance(x, np.ndarray)}
        args, kwargs = tree.rebuild(structure, (arrays.get(id(x), x) for x in leaves))
        return self._function(*args, **kwargs)

    def _verify(
        self,
        context: TensorContext,
        cache: PlanCache,
        key: keys.Key,
        leaves: list[Any],
        earlier: Trace,
    ) -> None:
        """For `check=True`: trace again, and raise if that differs from the trace to replay."""
        names = keys.leaf_names(self._function, key[0])
        trace = self._trace(Tracer(context), cache, key[0], leaves, names)
        if difference := trace.difference(earlier):
            cache.traces.pop(key, None)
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
                self._warn(
                    f"compiles {self._name} again and again, since {change} keeps changing; if it "
                    "is a number, pass cw.tensor(number)"
                )

    def _warn(self, what: str) -> None:
        """Warn once, at the line that called the jitted function."""
        if not self._has_warned:
            self._has_warned, level, frame = True, 1, sys._getframe()
            while frame.f_back and frame.f_globals is globals():
                level, frame = level + 1, frame.f_back
            warnings.warn(f"jit {what}. The results are right, but it is slower", stacklevel=level)


def _views_as_tensors(leaves: list[Any]) -> list[Any]:
    context = context_of(leaves)
    views = {id(x): x for x in leaves if type(x) is ExportedArray}
    tensors = {key: as_tensor(view, context) for key, view in views.items()}
    return [tensors.get(id(x), x) for x in leaves]


@overload
def jit(function: Callable[P, R], *, check: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, check: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, *, check: bool = False) -> Any:
    """Compile a function of tensors. A jitted call gives what the plain call gives, or raises.

    The first call traces the function and compiles a plan. A later call skips the Python only while
    everything that it used is known to be unchanged. Where that cannot be known, the Python runs
    at every call, and one warning says why; the compiled plan is still used. Each shape has its own
    plan, and after the first few those share their code and their memory.

    The function may call `backward()` and write to variables. It cannot read a tensor's value or
    make a variable. Its results have no history.

    Args:
        function: a function or a layer. Its arguments and results may be nested tuples, lists,
            dicts and dataclasses of tensors. Without it, `jit` gives a decorator.
        check: run the Python even where it could be skipped, and raise if it traces anything else.

    Returns:
        A function with the same arguments, whose `plan` is the plan that it used last.

    Example:
        >>> w = cw.Variable([1.0, 2.0])
        >>> @cw.jit
        ... def step(x):
        ...     loss = (w * x).sum()
        ...     loss.backward()
        ...     w.assign(w - 0.5 * w.take_grad())
        ...     return loss
        >>> [step(cw.ones(2)).item() for _ in range(3)]
        [3.0, 2.0, 1.0]
    """
    return functools.partial(Jitted, check=check) if function is None else Jitted(function, check)
