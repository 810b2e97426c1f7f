"""What one jitted function has traced and compiled on one handler, within a budget of memory."""

import itertools
import weakref
from collections.abc import Hashable, Set
from dataclasses import dataclass, field

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.gc_pause import without_collector
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.jit.compiler import CompiledTrace, TraceTemplates
from cudnnwrap.tensor.jit.graph import TracedOps
from cudnnwrap.tensor.jit.history import CallHistory, EarlierObservers, ObservationBudget
from cudnnwrap.tensor.jit.jit_plan import JitPlan, SharedMemory
from cudnnwrap.tensor.jit.sources import SourceKind, input_roles
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.jit.tracer import Tracer
from cudnnwrap.tensor.tensor import Tensor

MEMORY_BUDGET = 512 << 20
"""The bytes, of device and host together, that a function's older plans may keep alive."""
_ALWAYS_KEPT = 16
"""The latest plans stay whatever they hold, or a few large models could evict each other."""
_CHECKS_PER_BUDGET = 16
"""All plans are counted whenever new ones have added this part of the budget."""

# Estimates of the host's memory, from `tracemalloc` on a transformer.
_BYTES_PER_PLAN, _BYTES_PER_STEP, _BYTES_PER_OP, _BYTES_PER_GUARD = 16 << 10, 8 << 10, 512, 512

_TRACES_PER_KEY = 8
"""How many traces, with different guards, are kept for one set of arguments."""
_KEYS_PER_PLAN = 64
"""For how many sets of arguments a plan keeps traces. Those keep any object among them alive."""


@dataclass(eq=False, slots=True)
class PlanEntry:
    """A plan, with what the cache must know to evict it."""

    plan: JitPlan
    key: Hashable
    ops: TracedOps
    """Those of its latest trace, which the next one is expected to repeat."""
    own_bytes: int
    """What no other plan shares."""
    last_use: int = 0
    trace_bytes: dict[Hashable, int] = field(default_factory=dict)
    """What its guarded traces hold, by the key of their arguments, oldest first."""

    def count_generic_run(self, trace: Trace) -> JitPlan:
        """The plan to run. One from a template is replaced by an exact one, once that pays."""
        plan = self.plan
        if not plan._context.fault_flag._runtime.capturing and plan.program.turns_hot():
            exact = without_collector(JitPlan, plan._context, trace, plan._shared, plan._varying)
            plan = self.plan = exact
        return plan


GuardedTrace = tuple[Trace, PlanEntry]


class PlanCache:
    """Finds a plan by the guards of an earlier trace, or else by the ops of a new one."""

    def __init__(self) -> None:
        self.traces: dict[Hashable, tuple[GuardedTrace, ...]] = {}
        """By the key of the arguments. The last one used comes first."""
        self.histories = Cache[CallHistory](limit=1 << 14)
        self.budget, self.observers = ObservationBudget(), EarlierObservers()
        self.compared: dict[int, Tensor] = {}
        """By id, tensors that the function may compare with an argument by identity."""
        self.clock = itertools.count(1)
        self._ops_by_entries = weakref.WeakValueDictionary[Hashable, TracedOps]()
        self._ops_by_graph = weakref.WeakValueDictionary[Hashable, TracedOps]()
        self._templates = TraceTemplates()
        self._shared: weakref.ref[SharedMemory] | None = None
        self._current: dict[Hashable, PlanEntry] = {}
        """By ops and defaults, the plan that new traces get."""
        self._entries: set[PlanEntry] = set()
        """Those too that only guarded traces still use."""
        self._counted: set[int] = set()
        """The ids of the memory that plans were last known to hold."""
        self._added_bytes = 0

    def clear(self) -> None:
        self.__init__()  # type: ignore[misc]

    def ops_of(self, tracer: Tracer, roots: list[int], results: int) -> TracedOps:
        """`tracer.ops`, but traces that did the same get one object."""
        ops = tracer.ops(roots, results)
        if ops is tracer.expected:
            return ops
        key = *ops.entries, results, *roots
        known = self._ops_by_entries.setdefault(key, ops)
        if ops.graph is None or known is ops:
            return known
        known.graph = known.graph or ops.graph
        if known.graph.fingerprint == ops.graph.fingerprint:
            return known
        # A function of nodes, such as the formula of `cw.update`, has changed what it does.
        self._ops_by_entries[key], self._templates = ops, TraceTemplates()
        return ops

    def plan_for(self, context: TensorContext, trace: Trace) -> tuple[PlanEntry, bool]:
        """The plan, and whether it took an exact compile.

        A constant that has changed becomes an input of the plan.
        """
        entry, compiled = self._find(trace.ops), None
        varying = {at for at, x in enumerate(trace.inputs) if x.key is None}
        if entry is None:
            compiled = self._from_template(context, trace, varying)
            if compiled is None and trace.ops.graph is None:
                trace.ops.made_graph()
                entry = self._find(trace.ops)
        if entry is not None:
            if not (changed := entry.plan._changed(trace)):
                entry.ops, entry.last_use = trace.ops, next(self.clock)
                return entry, False
            varying |= entry.plan._varying | changed
            numbers = {at for at, x in enumerate(trace.inputs) if x.kind is SourceKind.NUMBER}
            if numbers & entry.plan._varying:  # one changed before, so expect the others to follow
                varying |= numbers
            compiled = self._from_template(context, trace, varying)
        return self._add_plan(context, trace, varying, compiled), compiled is None

    def _find(self, ops: TracedOps) -> PlanEntry | None:
        entry = self._current.get((ops.same_as or ops, defaults.current))
        if entry is None and ops.graph and not ops.same_as:
            first = self._ops_by_graph.setdefault(ops.graph.fingerprint, ops)
            if first is not ops:
                ops.same_as = first
                return self._current.get((first, defaults.current))
        return entry

    def _from_template(
        self, context: TensorContext, trace: Trace, varying: Set[int]
    ) -> CompiledTrace | None:
        roles = input_roles(trace.inputs, varying, hoists=True)
        return self._templates.compile(context.handler, trace.ops, trace.inputs, roles)

    def _add_plan(
        self,
        context: TensorContext,
        trace: Trace,
        varying: Set[int],
        compiled: CompiledTrace | None,
    ) -> PlanEntry:
        # Where nothing orders the streams, two plans may be running at once.
        can_share = context.fault_flag._runtime.options.track_streams
        shared = (self._shared and self._shared()) or SharedMemory(context.handler)
        if can_share:
            self._shared = weakref.ref(shared)
        plan = JitPlan(context, trace, shared, varying, compiled=compiled)
        ops, steps = trace.ops, plan.program.steps
        own_bytes = (
            _BYTES_PER_PLAN + _BYTES_PER_STEP * len(steps) + _BYTES_PER_OP * len(ops.entries)
        )
        if not can_share:
            own_bytes += plan.peak_memory
        key = ops.same_as or ops, defaults.current
        entry = PlanEntry(plan, key, ops, own_bytes, next(self.clock))
        with context.lock:
            replaced, self._current[key] = self._current.get(key), entry
            if replaced and not replaced.trace_bytes:
                self._entries.discard(replaced)
            self._entries.add(entry)
            self._grow(own_bytes + _uncounted_bytes(plan, self._counted))
        return entry

    def add_trace(self, key: Hashable, trace: Trace, entry: PlanEntry) -> None:
        """Keep a trace with guards, to be replayed for the arguments that `key` describes."""
        with entry.plan._context.lock:
            if entry not in self._entries:  # another thread has evicted it
                return
            self.traces[key] = ((trace, entry), *self.traces.get(key, ())[: _TRACES_PER_KEY - 1])
            nbytes = _trace_bytes(trace)
            entry.trace_bytes[key] = nbytes * sum(x is entry for _, x in self.traces[key])
            if len(entry.trace_bytes) > _KEYS_PER_PLAN:
                self._drop_traces(next(iter(entry.trace_bytes)), entry)
            self._grow(nbytes)

    def move_to_front(self, key: Hashable, found: GuardedTrace) -> None:
        with found[1].plan._context.lock:
            if found in (traces := self.traces.get(key, ())):
                self.traces[key] = (found, *(x for x in traces if x is not found))

    def _drop_traces(self, key: Hashable, entry: PlanEntry) -> None:
        del entry.trace_bytes[key]
        if others := tuple(x for x in self.traces.pop(key, ()) if x[1] is not entry):
            self.traces[key] = others

    def _grow(self, nbytes: int) -> None:
        """Note new memory. Now and then, evict the least recently used plans beyond the budget."""
        self._added_bytes += nbytes
        if self._added_bytes < MEMORY_BUDGET // _CHECKS_PER_BUDGET:
            return
        self._added_bytes, self._counted, total = 0, set(), 0
        for rank, entry in enumerate(sorted(self._entries, key=lambda x: -x.last_use)):
            if total <= MEMORY_BUDGET:
                held = _uncounted_bytes(entry.plan, self._counted)
                if rank >= _ALWAYS_KEPT:
                    total += held + entry.own_bytes + sum(entry.trace_bytes.values())
            if total > MEMORY_BUDGET:
                self._evict(entry)

    def _evict(self, entry: PlanEntry) -> None:
        self._entries.discard(entry)
        if self._current.get(entry.key) is entry:
            del self._current[entry.key]
        for key in list(entry.trace_bytes):
            self._drop_traces(key, entry)


def _uncounted_bytes(plan: JitPlan, counted: set[int]) -> int:
    """What the plan holds beyond the `counted` memory, to which it is added."""
    held = plan._held()
    nbytes = sum(held[owner] for owner in held.keys() - counted)
    counted.update(held)
    return nbytes


def _trace_bytes(trace: Trace) -> int:
    arrays = sum(len(x.key) for x in trace.inputs if isinstance(x.key, bytes))
    return _BYTES_PER_GUARD * len(trace.guards) * trace.has_own_guards + arrays
