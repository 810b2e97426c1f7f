"""A trace: what is left of a recording, from which the call can be done again without Python."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd.tape import Backward, Barrier, Gradient
from cudnnwrap.tensor.jit.graph import TracedGraph
from cudnnwrap.tensor.jit.guards.guard_set import UNEQUAL, Guards
from cudnnwrap.tensor.jit.guards.observer import Observer
from cudnnwrap.tensor.jit.tracer import CONSTANTS, SourceKind, Tracer
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

_INTO_CALL = Barrier(
    "backward() inside a jitted function reached an argument that has a history outside it; "
    "pass its detach(), or compute it inside the function"
)
_OUT_OF_CALL = (
    Barrier(
        "backward() reached the result of a jitted function, which keeps no history; "
        "call backward() inside the function, or use the result's detach()"
    ),
    0,
)

Graphs = Callable[[Tracer, list[int], int], tuple[TracedGraph, list[int]]]
"""From what `Graph` takes, to a graph and the numbers of its inputs in that recording."""


def layout_of(value: Tensor | Array) -> TensorDescriptor:
    if isinstance(value, Tensor):
        return value._descriptor
    return dense(value.shape, DataType.of(value.dtype))


def is_data(leaf: object) -> bool:
    """Whether an argument is copied in at each call, rather than built into the plan."""
    return type(leaf) is Tensor or isinstance(leaf, np.ndarray)


def new_graph(tracer: Tracer, roots: list[int], results: int) -> tuple[TracedGraph, list[int]]:
    graph = TracedGraph(tracer, roots, results)
    return graph, graph.numbers


class Computed(NamedTuple):
    """Stands for the plan's result `number`."""

    number: int
    grad_edge: tuple[Barrier, int] | None


class Trace:
    """One recorded call of `function`, whose flattened arguments are `structure` and `leaves`."""

    def __init__(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        structure: tree.Structure,
        leaves: Sequence[Any],
        names: Sequence[str],
        graphs: Graphs = new_graph,
    ) -> None:
        returns: list[Any] = []
        returned = _record(tracer, function, structure, leaves, names)
        self._structure = tree.flatten(returned, returns)
        self._arguments = [leaf for leaf in leaves if not is_data(leaf)]  # their ids are keys
        self.guards = Guards([])
        self.writes: list[Callable[[], None]] = []
        """What the function does in Python that a replay does in its place."""
        results: list[int] = []

        def computed(tensor: Tensor) -> Computed:
            results.append(tracer.number_of(tensor))
            return Computed(len(results) - 1, _OUT_OF_CALL if tensor._grad_edge else None)

        self._returns = [computed(x) if type(x) is Tensor else _static(x) for x in returns]
        self._note_gradients(tracer, computed)
        self.written = list(tracer.assigned)
        roots = [*results, *map(tracer.initial, self.written), *tracer.assigned.values()]
        if tracer.observer:
            self._note_guards(tracer, tracer.observer)
        self.graph, numbers = graphs(tracer, roots, len(results))
        self.inputs = [tracer.sources[number] for number in numbers]
        tracer.gradients.clear()  # they would hold its tensors until the next collection

    def _note_gradients(self, tracer: Tracer, computed: Callable[[Tensor], Computed]) -> None:
        """Keeps the net effect on gradients, and on the record of which have been stepped on."""
        carriers = dict(tracer.stand_ins.values())
        self._stepped_on = [real for source, real in carriers.items() if source.applied]
        self._gradients: list[tuple[Gradient, Computed | None, list[Gradient | Backward]]] = []
        for real, first, last in tracer.gradients.values():
            if last.tensor is not first:
                result = None if last.tensor is None else computed(last.tensor)
                self._gradients.append((real, result, [carriers.get(s, s) for s in last.sources]))

    def _note_guards(self, tracer: Tracer, observer: Observer) -> None:
        for real, first, _ in tracer.gradients.values():
            if first is None:
                observer.guard("which gradients exist", "{0}.tensor", real)
            else:
                observer.guard("which gradients exist", "{0}.signature()", real, differs=UNEQUAL)
        sources = tracer.sources
        uses = [(array, sources[number].key) for number, array in tracer.arrays.items()]
        guards, self.writes, read_anew = observer.finish(uses)
        self.guards = Guards(guards)
        for number, array in tracer.arrays.items():
            if id(array) in read_anew:
                sources[number] = sources[number]._replace(key=None, thing=array)

    def difference(self, earlier: "Trace") -> str | None:
        """What this call did that an earlier one did not."""
        if difference := self.graph.difference(earlier.graph):
            return difference
        for now, then in zip(self.inputs, earlier.inputs):
            if now.kind in CONSTANTS and then.key not in (None, now.key):
                return f"{now.name} changed"
        if self._structure != earlier._structure:
            return "the structure of the result changed"
        for leaf, earlier_leaf in zip(self._returns, earlier._returns):
            if _comparable(leaf) != _comparable(earlier_leaf):
                return f"the returned {earlier_leaf!r} became {leaf!r}"
        return None

    def finish(self, results: Sequence[Tensor]) -> Any:
        """Leave the gradients as the plain call would have, and build what it returns."""
        if self._gradients or self._stepped_on:
            self._update_gradients(results)
        for write in self.writes:
            write()
        leaves: list[Any] = []
        for leaf in self._returns:
            if type(leaf) is Computed:
                results[leaf.number]._grad_edge = leaf.grad_edge
                leaves.append(results[leaf.number])
            else:
                leaves.append(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        return tree.rebuild(self._structure, iter(leaves)) if self._structure else leaves[0]

    def _update_gradients(self, results: Sequence[Tensor]) -> None:
        for gradient in self._stepped_on:
            for source in gradient.sources:
                source.applied = True
                source.release()
        models = {model for _, _, models in self._gradients for model in models}
        sources = {
            model: model.sources if isinstance(model, Gradient) else (Backward(model.applied),)
            for model in models
        }
        for gradient, result, its_models in self._gradients:
            gradient.tensor = None if result is None else results[result.number]
            gradient.sources = tuple({s: None for model in its_models for s in sources[model]})


def _record(
    tracer: Tracer,
    function: Callable[..., Any],
    structure: tree.Structure,
    leaves: Sequence[Any],
    names: Sequence[str],
) -> Any:
    tensors: dict[int, Tensor] = {}
    for position, (leaf, name) in enumerate(zip(leaves, names)):
        if is_data(leaf) and id(leaf) not in tensors:
            number = tracer.input(SourceKind.ARGUMENT, position, position, layout_of(leaf), name)
            tensors[id(leaf)] = tensor = tracer.tensor(number)
            if type(leaf) is Tensor:
                tensor.name, tensor._grad_edge = (
                    leaf.name,
                    (_INTO_CALL, 0) if leaf._grad_edge else None,
                )
    given = [tensors.get(id(leaf), leaf) for leaf in leaves]
    arguments = args, kwargs = tree.rebuild(structure, iter(given))
    call = function
    if observer := tracer.observer:
        observer.start(function, structure, list(zip(given, names)))
        call = partial(observer.run, function)
    before = modes.tracer, modes.gradients, modes.autocast, modes.transforming
    try:  # not `with`, since Ctrl-C may come as any `__exit__` starts, the function's own too
        modes.tracer = tracer
        returned = call(*args, **kwargs)
    except BaseException:
        modes.tracer, modes.gradients, modes.autocast, modes.transforming = before
        raise
    modes.tracer = before[0]
    after: list[Any] = []
    if tree.flatten(arguments, after) != structure or any(map(operator.is_not, after, given)):
        raise StateError(
            "a jitted function changed a list or dict among its arguments, which the caller "
            "would never see; return the new one"
        )
    return returned


def _static(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not isinstance(leaf, (Variable, *tree.PLAIN)):
        raise ArgumentTypeError(
            "a jitted function returns tensors, arrays and plain values, in tuples, lists and "
            f"dicts; got {type(leaf).__name__}"
        )
    return leaf


def _comparable(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    return leaf if type(leaf) is Computed else tree.identity(leaf)
