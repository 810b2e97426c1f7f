"""What a tensor is beneath its methods, and `call`: the one point through which every op goes.

An op is a function from nodes to nodes. `call` compiles it once for each layout of its operands
and runs it, or, while `jit` records, only applies it. Its derivative is such a function too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, StateError
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.node import Node, placeholder
from cudnnwrap.graph.program import Program
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.autograd.tape import TapeEntry
from cudnnwrap.tensor.context import Storage, TensorContext
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.versions import NO_VERSIONS, VariableVersion, versions_of

Function = Callable[..., Any]
Options = tuple[tuple[str, Any], ...]
Recipe = tuple[Function, Sequence[Any], Options | None, int]
"""A function of nodes, its operands and options, and the number of the result.

Where the options are None, it is a function of tensors.
"""


class Stored:
    __slots__ = ("offset", "storage")

    def __init__(self, storage: Storage, offset: int = 0) -> None:
        self.storage, self.offset = storage, offset

    def buffer(self, descriptor: TensorDescriptor) -> Buffer:
        whole = self.storage.buffer
        exact = not self.offset and whole.nbytes == descriptor.nbytes
        return whole if exact else whole.slice(self.offset, descriptor.nbytes)


class Traced(NamedTuple):
    number: int
    tracer: Any


class Deferred(NamedTuple):
    recipe: Recipe | None
    """None if it is fed."""


class TensorImpl:
    """Elements that never change: in memory, as a node of a recording, or still to be computed."""

    __slots__ = (
        "__weakref__",
        "_content",
        "_context",
        "_descriptor",
        "_grad_edge",
        "_variable",
        "_versions",
        "_view_of",
        "dtype",
        "name",
    )

    _context: TensorContext
    _descriptor: TensorDescriptor
    dtype: DataType
    _content: Stored | Traced | Deferred
    _grad_edge: tuple[Any, int] | None
    """The call, variable or barrier that derivatives flow back to, and which output this is."""

    name: str | None
    _variable: Any
    """The variable whose value this is, when it has just been taken."""
    _view_of: Recipe | None
    """How it views a variable, so that a plan can follow one that has no gradient."""
    _versions: frozenset[VariableVersion]

    @classmethod
    def _make(
        cls, context: TensorContext, descriptor: TensorDescriptor, data: Stored | Traced | Deferred
    ) -> Self:
        value = object.__new__(cls)
        value._context, value._descriptor, value.dtype = context, descriptor, descriptor.dtype
        value._content, value._versions = data, NO_VERSIONS
        value._grad_edge = value.name = value._variable = value._view_of = None
        return value

    @property
    def is_symbolic(self) -> bool:
        """Whether it depends on a placeholder."""
        return type(getattr(self, "_content", None)) is Deferred

    def _buffer(self) -> Buffer:
        if type(self._content) is Stored:
            return self._content.buffer(self._descriptor)
        raise symbolic() if self.is_symbolic else escaped()

    def _check_readable(self) -> None:
        if (tracer := modes.tracer) is not None:
            tracer.refusal = StateError(
                "a tensor's value cannot be read while jit records, since later calls would not "
                "read it again; return the tensor and read it outside, and use cw.where for `if`"
            )
            raise tracer.refusal
        self._buffer()
        self._context.raise_fault()

    def _read(self) -> Array:
        self._check_readable()
        buffer = self._buffer()
        return (
            buffer.read(self._descriptor)
            if buffer.nbytes
            else np.empty(self._descriptor.shape, self.dtype.dtype)
        )


def escaped() -> StateError:
    return StateError(
        "this tensor was kept from a call of a jitted function, and so has no value; "
        "return it from the function, or assign it to a Variable"
    )


def symbolic() -> StateError:
    return StateError(
        "this tensor depends on a placeholder, and so has no value; get it with cw.evaluate or "
        "cw.compile, and write to variables in a cw.jit function"
    )


def check_context(context: TensorContext, values: Sequence[TensorImpl]) -> None:
    for value in values:
        if value._context is not context:
            raise ArgumentError(
                f"tensors of two handlers ({context.handler} and {value._context.handler}) cannot "
                "be mixed; copy one over with cw.tensor(x.numpy())"
            )


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


V = TypeVar("V", bound=TensorImpl)


def call(
    kind: type[V],
    context: TensorContext,
    function: Function,
    operands: Sequence[V],
    options: Options,
) -> list[V]:
    """The results of `function(*operands, **options)`, as values of class `kind`."""
    # Every plain op comes this way, so it is written for speed: one loop, and few calls.
    stored, has_history = True, False
    for x in operands:
        if x._context is not context:
            check_context(context, operands)
        stored, has_history = (
            stored and type(x._content) is Stored,
            has_history or x._grad_edge is not None,
        )
    if (tracer := modes.tracer) is not None:
        numbers = tracer.apply(function, list(map(tracer.number_of, operands)), options)
        results = list(map(tracer.tensor, numbers))
    elif stored:
        results = _run(kind, context, function, operands, options)
    else:
        results = _defer(kind, context, function, operands, options)
    if has_history and modes.gradients:
        pull = functools.partial(_pull, function, options)
        origin = TapeEntry(operands, len(results), pull, (function, options))
        for number, result in enumerate(results):
            if result.dtype.is_inexact:
                result._grad_edge = origin, number
    return results


def _defer(
    kind: type[V],
    context: TensorContext,
    function: Function,
    operands: Sequence[V],
    options: Options,
) -> list[V]:
    if not any(x.is_symbolic for x in operands):
        raise escaped()
    nodes = as_tuple(function(*[placeholder(x._descriptor) for x in operands], **dict(options)))
    return [
        kind._make(context, x.descriptor, Deferred((function, operands, options, number)))
        for number, x in enumerate(nodes)
    ]


def _compile(
    context: TensorContext, function: Function, options: Options, *layouts: Any
) -> Program:
    inputs = [placeholder(descriptor) for descriptor in layouts]
    return Program(context.handler, inputs, as_tuple(function(*inputs, **dict(options))))


def _run(
    kind: type[V],
    context: TensorContext,
    function: Function,
    operands: Sequence[Any],
    options: Options,
) -> list[V]:
    buffers, memories, parts, versions = [], [], [function, options], NO_VERSIONS
    for x in operands:
        memories.append(x._content)
        buffers.append(x._content.buffer(x._descriptor))
        parts.append(x._descriptor)
        versions = versions or x._versions
    key: Any = tuple(parts)
    program = context.programs.find(key) or context.programs.put(key, _compile(context, *key))
    memories.append(None)  # the fault flag
    for buffer in context.run(program, buffers):
        memories.append(Stored(Storage(buffer)))
    versions, results = versions and versions_of(operands), []
    for number, offset, descriptor in program.results:
        data = memories[number]
        data = Stored(data.storage, data.offset + offset) if offset else data
        results.append(result := kind._make(context, descriptor, data))
        result._versions = versions
    is_view = len(operands) == 1 and program.results[0][0] == 0
    if is_view and (operands[0]._variable is not None or operands[0]._view_of):
        results[0]._view_of = function, operands, options, 0
    return results


def _pull(
    function: Function,
    options: Options,
    inputs: Sequence[V],
    cotangents: Sequence[V | None],
    wanted: tuple[bool, ...],
) -> list[V]:
    given = tuple(g is not None for g in cotangents)
    settings = ("function", function), ("options", options), ("wanted", wanted), ("given", given)
    operands = [*inputs, *(g for g in cotangents if g is not None)]
    return call(type(inputs[0]), inputs[0]._context, _pullback, operands, settings)


def _pullback(
    *nodes: Node,
    function: Function,
    options: Options,
    wanted: tuple[bool, ...],
    given: tuple[bool, ...],
) -> list[Node]:
    """Applies the function again; whatever of that the derivative does not need is dropped."""
    inputs, cotangents = nodes[: len(wanted)], iter(nodes[len(wanted) :])
    return pull_back(
        lambda *sources: as_tuple(function(*sources, **dict(options))),
        inputs,
        [next(cotangents) if present else None for present in given],
        wanted,
    )
