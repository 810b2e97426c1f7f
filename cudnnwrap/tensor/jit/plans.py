"""What one jitted function has traced and compiled on one handler."""

from dataclasses import dataclass

from cudnnwrap.base.cache import Cache
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.jit.graph import TracedGraph
from cudnnwrap.tensor.jit.jit_plan import JitPlan
from cudnnwrap.tensor.jit.trace import Trace, new_graph
from cudnnwrap.tensor.jit.tracer import Layouts, SourceKind, Tracer
from cudnnwrap.tensor.tensor import Tensor

MAX_PLANS = 16

# Building guards costs as much as several plain calls, so a function has a budget of observations.
# It starts with a few, and gains some whenever the number of traces doubles, or replays succeed.
_FREE_OBSERVATIONS = 4
_OBSERVATIONS_PER_DOUBLING = 2
_REPLAYS_PER_OBSERVATION = 32
_COST_OF_GIVING_UP = 4
"""An observation that gives up will most likely do so again, so it counts as this many."""

GuardedTraces = tuple[tuple[Trace, JitPlan], ...]
"""The traces for one set of arguments, each with its plan. The last one used comes first."""


@dataclass
class CallHistory:
    """Counts the calls that were no replays, for arguments of one structure, layout and type."""

    names: list[str]
    """The name of each leaf of the arguments."""
    traces: int = 0
    observations: int = 0
    """How much of the budget is spent."""
    compilations: int = 0
    """Only those for calls that cannot be replayed."""
    cause: str | None = None
    """Why the last observation gave up."""
    takes_id: bool = False
    """Whether the function takes the id of a tensor argument, so that no plan can serve it."""

    def count_observation(self, cause: str | None) -> None:
        self.cause = cause
        self.observations += _COST_OF_GIVING_UP if cause else 1


class PlanCache:
    """Finds a plan by the guards of an earlier trace, or else by the graph of a new one."""

    def __init__(self) -> None:
        self.traces = Cache[GuardedTraces](limit=MAX_PLANS)
        self.histories = Cache[CallHistory](limit=4 * MAX_PLANS)
        self.layouts = Layouts(limit=2048)
        self.compared: dict[int, Tensor] = {}
        """By id, tensors that the function may compare with an argument by identity."""
        self.replays = 0
        self._graphs = Cache[TracedGraph](limit=MAX_PLANS)
        self._graphs_by_steps = Cache[tuple[TracedGraph, list[int]]](limit=MAX_PLANS)
        self._plans = Cache[JitPlan](limit=MAX_PLANS)

    def clear(self) -> None:
        self.__init__()  # type: ignore[misc]

    def may_observe(self, history: CallHistory) -> bool:
        """Count a trace, and say whether the budget allows guards to be built for it."""
        history.traces += 1
        earned, self.replays = divmod(self.replays, _REPLAYS_PER_OBSERVATION)
        history.observations = max(history.observations - earned, 0)
        budget = _FREE_OBSERVATIONS + _OBSERVATIONS_PER_DOUBLING * history.traces.bit_length()
        return history.observations < budget

    def graph_of(
        self, tracer: Tracer, roots: list[int], results: int
    ) -> tuple[TracedGraph, list[int]]:
        """`new_graph`, but equal graphs are one object, and known steps need no new nodes."""

        def make() -> tuple[TracedGraph, list[int]]:
            graph, numbers = new_graph(tracer, roots, results)
            return self._graphs.get(graph.fingerprint, lambda: graph), numbers

        if not tracer.is_lazy:
            return make()
        return self._graphs_by_steps.get((*tracer.steps, results, *roots), make)

    def plan_for(self, context: TensorContext, trace: Trace) -> tuple[JitPlan, bool]:
        """The plan, and whether it is new. A constant that has changed becomes an input of it."""
        key = trace.graph, defaults.now
        varying: set[int] = set()
        old = self._plans.find(key)
        if old is not None:
            changed = old._changed(trace)
            if not changed:
                return old, False
            varying = old._varying | changed
            numbers = {at for at, x in enumerate(trace.inputs) if x.kind is SourceKind.NUMBER}
            if numbers & old._varying:  # a number changed before, so expect the others to follow
                varying |= numbers
        return self._plans.put(key, JitPlan(context, trace, varying)), True
