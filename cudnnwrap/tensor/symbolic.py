"""Graphs by hand: ops on a placeholder run nothing until they are evaluated or compiled."""

from collections.abc import Mapping
from typing import Any

from cudnnwrap.base.arguments import Ints, integers
from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.base.gc_pause import without_collector
from cudnnwrap.base.toposort import toposort
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.context import current_context
from cudnnwrap.tensor.impl import Deferred, Recipe, call
from cudnnwrap.tensor.jit.jit_plan import JitPlan
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.jit.tracer import Tracer
from cudnnwrap.tensor.modes import modes, no_grad
from cudnnwrap.tensor.tensor import Tensor, host_array, run


def placeholder(shape: Ints, dtype: Any = DataType.FLOAT32, name: str | None = None) -> Tensor:
    """Stands for a value that `evaluate` or a plan is given later."""
    descriptor = dense(integers(shape, "shape", least=0), DataType.of(dtype))
    tensor = Tensor._make(current_context(), descriptor, Deferred(None))
    tensor.name = name
    if tensor.dtype.is_inexact:
        tensor._grad_edge = tape.TapeEntry((), 1, lambda *nothing: ()), 0
    return tensor


def _recipe(tensor: Tensor) -> Recipe | None:
    """What makes a tensor again.

    A view of a variable and a value with a history are made again too, so that they follow it.
    """
    if isinstance(tensor._content, Deferred):
        return tensor._content.recipe
    origin, number = tensor._grad_edge or (None, 0)
    if isinstance(origin, tape.TapeEntry) and origin.recipe:
        return origin.recipe[0], origin.inputs, origin.recipe[1], number
    return tensor._view_of


class SymbolicPlan(JitPlan):
    """A plan that is called with a dict from placeholders to values."""

    def __init__(self, outputs: Any) -> None:
        leaves: list[Any] = []
        nesting = tree.flatten(outputs, leaves)
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise ArgumentTypeError("compile and evaluate take a tensor, or a list or dict of them")
        if modes.tracer is not None:
            raise StateError("compile and evaluate cannot be called while jit records")
        roots = [leaf._current() for leaf in leaves]
        graph = toposort(roots, lambda x: (_recipe(x) or (None, ()))[1])
        # By their data, which a detached placeholder shares.
        fed = {id(x._content): x for x in graph if x.is_symbolic and not _recipe(x)}
        self._placeholders = list(fed.values())
        constants = [x for x in graph if x._variable is None and not _recipe(x)]
        self._readings = {reading for x in constants for reading in x._versions}

        def build(*feeds: Tensor) -> Any:
            given = dict(zip(fed, feeds))
            values: dict[int, Tensor] = {}
            for x in graph:
                if recipe := _recipe(x):
                    function, operands, options, number = recipe
                    inputs = [values[id(a)] for a in operands]
                    values[id(x)] = (
                        function(*inputs)
                        if options is None
                        else call(Tensor, x._context, function, inputs, options)[number]
                    )
                else:
                    values[id(x)] = (
                        x._variable._current()
                        if x._variable is not None
                        else given.get(id(x._content), x)
                    )
            return tree.rebuild(nesting, (values[id(root)].detach() for root in roots))

        names = [x.name or f"placeholder {number}" for number, x in enumerate(self._placeholders)]
        structure = tree.flatten((tuple(self._placeholders), {}), [])
        self._trace = without_collector(
            Trace,
            Tracer(roots[0]._context),
            no_grad()(build),
            structure,
            self._placeholders,
            names,
        )
        super().__init__(roots[0]._context, self._trace)

    def __call__(self, feeds: Mapping[Tensor, Any] | None = None) -> Any:
        feeds = {} if feeds is None else feeds
        if not isinstance(feeds, Mapping) or not all(
            isinstance(key, Tensor) and key.is_symbolic and not _recipe(key) for key in feeds
        ):
            raise ArgumentTypeError("a plan is called with a dict whose keys are placeholders")
        for reading in self._readings:
            if reading.outdated:
                source = f"the variable {reading.name!r}" if reading.name else "a variable"
                raise StateError(
                    f"this plan holds a value with no history, computed from {source}, which has "
                    "changed since; use cw.jit to follow it, or that value's detach() to keep it"
                )
        given = {id(key._content): value for key, value in feeds.items()}
        return self.call(
            self._trace, [_fed(x, given.get(id(x._content))) for x in self._placeholders]
        )


def _fed(placeholder: Tensor, value: Any) -> Any:
    if value is None:
        raise ArgumentError(f"no value was given for {placeholder!r}")
    if not isinstance(value, Tensor):
        value = host_array(value, placeholder.dtype)
    elif value.dtype is not placeholder.dtype:
        raise ArgumentTypeError(f"{placeholder!r} was given a tensor of {value.dtype}")
    if value.shape != placeholder.shape:
        raise ShapeError(f"{placeholder!r} was given shape {value.shape}")
    return run(packed, value.detach()) if isinstance(value, Tensor) else value


def compile(outputs: Any) -> SymbolicPlan:
    """A plan for tensors that were computed from placeholders: `plan({p: array})`.

    It reads the variables in the graph anew at each call.
    """
    return SymbolicPlan(outputs)


def evaluate(outputs: Any, feeds: Mapping[Tensor, Any] | None = None) -> Any:
    """Compile, and call once."""
    return SymbolicPlan(outputs)(feeds)
