"""`call`: the one function through which every op on tensors goes.

`call` takes a function of nodes. It compiles that for the layouts of its operands and runs it or,
while `jit` traces, only adds it to the trace. The derivative is such a function too.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.graph.compile import lower
from cudnnwrap.graph.derivatives import Pullback
from cudnnwrap.graph.node import Node, NodeFunction, placeholder
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.saved_values import (
    RESULT,
    Needs,
    SavedKey,
    from_saved_values,
    needs_of_derivative,
    with_saved_values,
)
from cudnnwrap.graph.scope import Scope
from cudnnwrap.graph.step import LoweredGraph
from cudnnwrap.graph.template import Signature
from cudnnwrap.tensor.autograd.tape import TapeEntry
from cudnnwrap.tensor.context import Storage, TensorContext
from cudnnwrap.tensor.dropped import LEAST_BYTES, can_drop, dropped, is_dropped
from cudnnwrap.tensor.impl import (
    Deferred,
    Function,
    Options,
    Stored,
    TensorImpl,
    as_tuple,
    check_context,
    escaped_tensor_error,
)
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.versions import NO_VERSIONS, merged

T = TypeVar("T", bound=TensorImpl)
_CONTENT = operator.attrgetter("_content")


class _Saved(NamedTuple):
    """What a plain forward pass computed for its backward pass."""

    keys: tuple[SavedKey, ...]
    tensors: Sequence[Any]
    has_dropped: bool = False
    """Whether the tape has dropped some of the inputs."""


def call(
    kind: type[T],
    context: TensorContext,
    function: Function,
    operands: Sequence[T],
    options: Options,
    saved: _Saved | None = None,
) -> list[T]:
    """The results of `function(*operands, **options)`, as tensors of class `kind`.

    `saved` is given for a backward pass. It only saves work, so the tape does not record it.
    """
    # Every plain op comes this way, so it is written for speed: one loop, and few calls.
    all_stored, has_history, has_large = True, False, False
    for x in operands:
        if x._context is not context:
            check_context(context, operands)
        all_stored = all_stored and type(x._content) is Stored
        if x._grad_edge is not None:
            has_history, has_large = True, has_large or x._descriptor.nbytes >= LEAST_BYTES
    on_tape, for_backward, can_repeat = has_history and modes.gradients, None, False

    if (tracer := modes.tracer) is not None:
        numbers = tracer.apply(function, list(map(tracer.number_of, operands)), options)
        results = list(map(tracer.tensor, numbers))
    elif not all_stored:
        results = _defer(kind, context, function, operands, options)
    elif saved:
        with_keys, all_operands = (*options, ("keys", saved.keys)), [*operands, *saved.tensors]
        results = _run(
            kind, context, _backward_from_saved, all_operands, with_keys, False, saved.has_dropped
        )[0]
    else:
        # Few backward passes are differentiated again, so they save nothing.
        saves = on_tape and function is not _backward
        results, for_backward, program = _run(kind, context, function, operands, options, saves)
        # Each replay of a capture renews its results, and would leave a repeated one behind.
        can_repeat = saves and not (
            program.graph.has_foreign_calls or modes.transforming or context.runtime.capturing
        )

    if (scope := modes.scope) is not None and modes.monitor and tracer is None:
        modes.monitor(function, operands, options, results)
    if on_tape:
        if can_repeat and has_large:
            operands, for_backward = _dropping(function, options, operands, results, for_backward)
        pullback: Any = functools.partial(_pullback, function, options, for_backward)
        if scope is not None:
            pullback = in_gradient_scope(pullback)
        entry = TapeEntry(operands, len(results), pullback, (function, options))
        entry.can_repeat = can_repeat
        for number, result in enumerate(results):
            if result.dtype.is_inexact:
                result._grad_edge = entry, number
    return results


def _dropping(
    function: Function,
    options: Options,
    operands: Sequence[T],
    results: Sequence[T],
    saved: _Saved | None,
) -> tuple[Sequence[T], _Saved | None]:
    """The inputs and the saved values for the tape, without large inputs that it can spare."""
    if not (large := {at for at, x in enumerate(operands) if can_drop(x)}):
        return operands, saved
    context, layouts = operands[0]._context, [x._descriptor for x in operands]

    def find_needs() -> Needs:
        inputs = list(map(placeholder, layouts))
        return needs_of_derivative(_bound(function, options), inputs, context.handler.info)

    # Other sizes seldom have other needs, and then an input is only computed again.
    key = function, Signature().options(options), *[(x.ndim, x.dtype) for x in layouts]
    needs = context.derivative_needs.get(key, find_needs)
    if not (unread := large & needs.unread_inputs):
        return operands, saved
    keys, tensors, _ = saved or _Saved((), ())
    keys += tuple([(RESULT, at) for at in needs.results])
    kept = [results[at] for at in needs.results]
    tensors = [*tensors, *[y._make(context, y._descriptor, y._content, y._versions) for y in kept]]
    inputs = [dropped(x, _repeat) if at in unread else x for at, x in enumerate(operands)]
    return inputs, _Saved(keys, tensors, True)


def _repeat(entry: TapeEntry) -> Sequence[TensorImpl]:
    (function, options), first = entry.recipe, entry.inputs[0]
    with first._context.runtime.outside_capture():  # the results are kept for any later reader
        return _run(type(first), first._context, function, entry.inputs, options, True)[0]


def in_gradient_scope(pullback: Function) -> Function:
    """A pullback whose ops belong to this thread's present scope, whenever it is called."""
    if modes.scope is None:
        return pullback
    return functools.partial(_pull_back_in, modes.scope, pullback)


def _pull_back_in(scope: Scope, pullback: Function, *arguments: Any) -> Any:
    outer = modes.scope
    try:
        modes.scope = scope.of_gradient()
        return pullback(*arguments)
    finally:
        modes.scope = outer


def _bound(function: Function, options: Options) -> NodeFunction:
    return lambda *inputs: as_tuple(function(*inputs, **dict(options)))


def _defer(
    kind: type[T],
    context: TensorContext,
    function: Function,
    operands: Sequence[T],
    options: Options,
) -> list[T]:
    """Results that only say how they are computed, since an operand depends on a placeholder."""
    if not any(x.is_symbolic for x in operands):
        raise escaped_tensor_error()
    nodes = _bound(function, options)(*[placeholder(x._descriptor) for x in operands])
    return [
        kind._make(
            context,
            dense(y.shape, y.dtype),
            Deferred((function, operands, options, number), modes.scope),
        )
        for number, y in enumerate(nodes)
    ]


def _compile(
    context: TensorContext,
    function: Function,
    options: Options,
    saves: bool,
    operands: Sequence[Any],
    exact: bool = False,
) -> tuple[tuple[SavedKey, ...], Program]:
    """The keys of the saved values, and the program, whose last results they are."""

    def lowered(options: Options, layouts: Sequence[TensorDescriptor]) -> tuple[Any, LoweredGraph]:
        inputs, forward = list(map(placeholder, layouts)), _bound(function, options)
        if not saves:
            return (), lower(context.handler, inputs, forward(*inputs))
        results, saved = with_saved_values(forward, inputs, context.handler.info)
        return tuple(saved), lower(context.handler, inputs, [*results, *saved.values()])

    layouts, variables = [x._descriptor for x in operands], [x._variable for x in operands]
    return context.compiler.compile((function, saves), options, layouts, variables, lowered, exact)


def _run(
    kind: type[T],
    context: TensorContext,
    function: Function,
    operands: Sequence[Any],
    options: Options,
    saves: bool,
    has_dropped: bool = False,
) -> tuple[list[T], _Saved | None, Program]:
    buffers: list[Any] = []
    parts, versions = [function, options, saves], NO_VERSIONS
    for x in operands:
        parts.append(descriptor := x._descriptor)
        buffers.append(None if has_dropped and is_dropped(x) else x._content.buffer(descriptor))
        if (more := x._versions) and more is not versions:
            versions = merged(versions, more) if versions else more
    key = tuple(parts)
    compiled = context.ops.find(key)
    if compiled is None or (compiled[1].runs_until_hot and compiled[1].turns_hot()):
        compiled = _compile(context, function, options, saves, operands, compiled is not None)
        context.ops.put(key, compiled, briefly=compiled[1].graph.is_template)
    saved_keys, program = compiled
    if has_dropped:
        for at, buffer in enumerate(buffers):
            if buffer is None:
                is_unread = at in program.unread_inputs
                buffers[at] = context.fault_flag if is_unread else operands[at]._buffer()

    made = [] if program.only_views else context.run(program, buffers)
    results = []
    if program.graph.has_plain_results:
        for buffer, (_, _, descriptor) in zip(made, program.results):
            results.append(kind._make(context, descriptor, Stored(Storage(buffer)), versions))
    else:
        # These are numbered as the program's buffers, with None for the fault flag.
        contents: list[Any] = [*map(_CONTENT, operands), None, *map(Stored, map(Storage, made))]
        for number, offset, descriptor in program.results:
            content = contents[number]
            if offset:
                content = Stored(content.storage, content.offset + offset)
            results.append(kind._make(context, descriptor, content, versions))
        is_view = len(operands) == 1 and program.results[0][0] == 0
        if is_view and (operands[0]._variable is not None or operands[0]._view_of):
            results[0]._view_of = function, operands, options, 0
    if not saved_keys:
        return results, None, program
    return results[: -len(saved_keys)], _Saved(saved_keys, results[-len(saved_keys) :]), program


def _pullback(
    function: Function,
    options: Options,
    saved: _Saved | None,
    inputs: Sequence[T],
    cotangents: Sequence[T | None],
    wanted: tuple[bool, ...],
) -> list[T]:
    """The tape's step back through one call, which is itself a call."""
    operands, given = [*inputs], []
    for g in cotangents:
        given.append(g is not None)
        if g is not None:
            operands.append(g)
    forward = ("function", function), ("options", options)
    settings = *forward, ("wanted", wanted), ("given", tuple(given))
    return call(type(inputs[0]), inputs[0]._context, _backward, operands, settings, saved)


def _backward(
    *nodes: Node,
    function: Function,
    options: Options,
    wanted: tuple[bool, ...],
    given: tuple[bool, ...],
) -> list[Node]:
    """From a call's inputs, then the cotangents that are `given`, to the `wanted` cotangents."""
    return Pullback(_bound(function, options), given, wanted)(*nodes)


def forward_of(function: Function, options: Options) -> tuple[Function, Options] | None:
    """If a call is the derivative of another, of any order, that one's function and options."""
    if function is not _backward:
        return None
    forward = dict(options)["function"], dict(options)["options"]
    return forward_of(*forward) or forward


def _backward_from_saved(*nodes: Node, keys: tuple[SavedKey, ...], **settings: Any) -> list[Node]:
    """`_backward`, whose last operands are the saved values that `keys` name."""
    operands, saved = nodes[: len(nodes) - len(keys)], nodes[len(nodes) - len(keys) :]
    forward = _bound(settings["function"], settings["options"])
    outputs = forward(*operands[: len(settings["wanted"])])
    return from_saved_values(outputs, _backward(*operands, **settings), dict(zip(keys, saved)))
