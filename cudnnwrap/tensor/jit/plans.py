"""What one function has recorded and compiled on one handler."""

from dataclasses import dataclass

from cudnnwrap.base.cache import Cache
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.jit.graph import TracedGraph
from cudnnwrap.tensor.jit.jit_plan import JitPlan
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.jit.tracer import Layouts, SourceKind, Tracer
from cudnnwrap.tensor.tensor import Tensor

MOST_PLANS = 16
_REPLAYS_PER_OBSERVATION = 32

Known = tuple[tuple[Trace, JitPlan], ...]
"""The traces for one set of arguments, the latest first."""


@dataclass
class CallHistory:
    """Of the calls that ran their Python, for arguments of one structure, layout and type."""

    names: list[str]
    runs: int = 0
    observations: int = 0
    """Those that gave nothing to replay count several times."""
    compilations: int = 0
    """Those for calls that cannot be replayed."""
    cause: str | None = None
    takes_id: bool = False
    """Whether the function takes the id of a tensor argument, so that no plan can serve it."""


class Plans:
    def __init__(self) -> None:
        self.traces = Cache[Known](limit=MOST_PLANS)
        self.histories = Cache[CallHistory](limit=4 * MOST_PLANS)
        self.layouts = Layouts(limit=2048)
        self.compared: dict[int, Tensor] = {}
        """By id, tensors that the function may tell from an argument by their identity."""
        self.replays = 0
        self._graphs = Cache[TracedGraph](limit=MOST_PLANS)
        self._executables = Cache[JitPlan](limit=MOST_PLANS)
        self._by_steps = Cache[tuple[TracedGraph, list[int]]](limit=MOST_PLANS)

    def clear(self) -> None:
        self.__init__()  # type: ignore[misc]

    def may_observe(self, history: CallHistory) -> bool:
        """Observing costs several plain calls, so where it does not pay, it becomes ever rarer."""
        history.runs += 1
        earned, self.replays = divmod(self.replays, _REPLAYS_PER_OBSERVATION)
        history.observations = max(history.observations - earned, 0)
        return history.observations < 4 + 2 * history.runs.bit_length()

    def graph_of(
        self, tracer: Tracer, roots: list[int], results: int
    ) -> tuple[TracedGraph, list[int]]:
        """The same object for equal graphs. Steps that were met before need no nodes."""

        def make() -> tuple[TracedGraph, list[int]]:
            graph = TracedGraph(tracer, roots, results)
            return self._graphs.get(graph.fingerprint, lambda: graph), graph.numbers

        if not tracer.is_lazy:
            return make()
        return self._by_steps.get((*tracer.steps, results, *roots), make)

    def executable(self, context: TensorContext, trace: Trace) -> tuple[JitPlan, bool]:
        """And whether it is new. A value that differs from the one in the plan becomes an input."""
        key = trace.graph, defaults.now
        varying: set[int] = set()
        if (old := self._executables.find(key)) is not None:
            if not (changed := old.changed(trace)):
                return old, False
            varying = old.varying | changed
            if any(
                trace.inputs[at].kind is SourceKind.NUMBER for at in old.varying
            ):  # more may follow
                varying |= {at for at, x in enumerate(trace.inputs) if x.kind is SourceKind.NUMBER}
        return self._executables.put(key, JitPlan(context, trace, varying)), True
