"""What a tensor is beneath its methods, and `call`: the one point through which every op goes.

An op is a function from nodes to nodes. `call` compiles it once for each layout of its operands
and runs it, or, while `jit` records, only applies it. Its derivative is such a function too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import Array, TensorDescriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentError, StateError
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.node import Node, placeholder
from cudnnwrap.graph.program import Program
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.readings import NO_READINGS, Reading, readings_of
from cudnnwrap.tensor.session import Session, Storage
from cudnnwrap.tensor.tape import Call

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


class Recorded(NamedTuple):
    number: int
    recording: Any


class Deferred(NamedTuple):
    recipe: Recipe | None
    """None if it is fed."""


class Value:
    """Elements that never change: in memory, as a node of a recording, or still to be computed."""

    __slots__ = (
        "__weakref__",
        "content",
        "descriptor",
        "dtype",
        "name",
        "origin",
        "readings",
        "session",
        "variable",
        "view_of",
    )

    session: Session
    descriptor: TensorDescriptor
    dtype: DataType
    content: Stored | Recorded | Deferred
    origin: tuple[Any, int] | None
    """The call, variable or barrier that derivatives flow back to, and which output this is."""

    name: str | None
    variable: Any
    """The variable whose value this is, when it has just been taken."""
    view_of: Recipe | None
    """How it views a variable, so that a plan can follow one that has no gradient."""
    readings: frozenset[Reading]

    @classmethod
    def make(
        cls, session: Session, descriptor: TensorDescriptor, data: Stored | Recorded | Deferred
    ) -> Self:
        value = object.__new__(cls)
        value.session, value.descriptor, value.dtype = session, descriptor, descriptor.dtype
        value.content, value.readings = data, NO_READINGS
        value.origin = value.name = value.variable = value.view_of = None
        return value

    @property
    def is_symbolic(self) -> bool:
        """Whether it depends on a placeholder."""
        return type(getattr(self, "content", None)) is Deferred

    def buffer(self) -> Buffer:
        if type(self.content) is Stored:
            return self.content.buffer(self.descriptor)
        raise symbolic() if self.is_symbolic else escaped()

    def check_readable(self) -> None:
        if (recording := modes.recording) is not None:
            recording.refusal = StateError(
                "a tensor's value cannot be read while jit records, since later calls would not "
                "read it again; return the tensor and read it outside, and use cw.where for `if`"
            )
            raise recording.refusal
        self.buffer()
        self.session.raise_fault()

    def read(self) -> Array:
        self.check_readable()
        buffer = self.buffer()
        return (
            buffer.read(self.descriptor)
            if buffer.nbytes
            else np.empty(self.descriptor.shape, self.dtype.dtype)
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


def check_session(session: Session, values: Sequence[Value]) -> None:
    for value in values:
        if value.session is not session:
            raise ArgumentError(
                f"tensors of two handlers ({session.handler} and {value.session.handler}) cannot "
                "be mixed; copy one over with cw.tensor(x.numpy())"
            )


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


V = TypeVar("V", bound=Value)


def call(
    kind: type[V], session: Session, function: Function, operands: Sequence[V], options: Options
) -> list[V]:
    """The results of `function(*operands, **options)`, as values of class `kind`."""
    # Every plain op comes this way, so it is written for speed: one loop, and few calls.
    stored, has_history = True, False
    for x in operands:
        if x.session is not session:
            check_session(session, operands)
        stored, has_history = (
            stored and type(x.content) is Stored,
            has_history or x.origin is not None,
        )
    if (recording := modes.recording) is not None:
        numbers = recording.apply(function, list(map(recording.number_of, operands)), options)
        results = list(map(recording.tensor, numbers))
    elif stored:
        results = _run(kind, session, function, operands, options)
    else:
        results = _defer(kind, session, function, operands, options)
    if has_history and modes.gradients:
        pull = functools.partial(_pull, function, options)
        origin = Call(operands, len(results), pull, (function, options))
        for number, result in enumerate(results):
            if result.dtype.is_inexact:
                result.origin = origin, number
    return results


def _defer(
    kind: type[V], session: Session, function: Function, operands: Sequence[V], options: Options
) -> list[V]:
    if not any(x.is_symbolic for x in operands):
        raise escaped()
    nodes = as_tuple(function(*[placeholder(x.descriptor) for x in operands], **dict(options)))
    return [
        kind.make(session, x.descriptor, Deferred((function, operands, options, number)))
        for number, x in enumerate(nodes)
    ]


def _compile(session: Session, function: Function, options: Options, *layouts: Any) -> Program:
    inputs = [placeholder(descriptor) for descriptor in layouts]
    return Program(session.handler, inputs, as_tuple(function(*inputs, **dict(options))))


def _run(
    kind: type[V], session: Session, function: Function, operands: Sequence[Any], options: Options
) -> list[V]:
    buffers, memories, parts, readings = [], [], [function, options], NO_READINGS
    for x in operands:
        memories.append(x.content)
        buffers.append(x.content.buffer(x.descriptor))
        parts.append(x.descriptor)
        readings = readings or x.readings
    key: Any = tuple(parts)
    program = session.programs.find(key) or session.programs.put(key, _compile(session, *key))
    memories.append(None)  # the fault flag
    for buffer in session.run(program, buffers):
        memories.append(Stored(Storage(buffer)))
    readings, results = readings and readings_of(operands), []
    for number, offset, descriptor in program.results:
        data = memories[number]
        data = Stored(data.storage, data.offset + offset) if offset else data
        results.append(result := kind.make(session, descriptor, data))
        result.readings = readings
    is_view = len(operands) == 1 and program.results[0][0] == 0
    if is_view and (operands[0].variable is not None or operands[0].view_of):
        results[0].view_of = function, operands, options, 0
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
    return call(type(inputs[0]), inputs[0].session, _pullback, operands, settings)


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
