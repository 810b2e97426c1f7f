"""A plan together with the memory that its inputs are copied into."""

import weakref
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.assignments import Assignment
from cudnnwrap.graph.passes.folding import fold_scales
from cudnnwrap.graph.passes.hoisting import Hoisted, hoist
from cudnnwrap.graph.plan import Plan, Timing
from cudnnwrap.graph.program import for_libraries
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import Buffer, allocate, require_buffer
from cudnnwrap.tensor.context import Storage, TensorContext
from cudnnwrap.tensor.impl import Stored
from cudnnwrap.tensor.jit.hoisted import HoistedValues
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.jit.tracer import CONSTANTS, Source, SourceKind
from cudnnwrap.tensor.tensor import Tensor, as_scalar

_LAUNCH_BYTES, _CALL_BYTES = 1 << 24, 1 << 18
"""Copying as many takes about as long as starting a step outside a graph: on a GPU, on the CPU."""
_ARGUMENT = SourceKind.ARGUMENT  # a member of an enum is slow to look up


class JitPlan(Plan):
    """Serves every trace of one graph whose constants are those that it holds."""

    def __init__(
        self,
        context: TensorContext,
        trace: Trace,
        varying: Set[int] = frozenset(),
        folds: bool = True,
    ) -> None:
        """`varying` are the positions of the trace's constants that are to be copied in."""
        self._context, handler = context, context.handler
        self.reference = weakref.ref[Plan](self)
        inputs = self._sources = trace.inputs  # keeps the ids among their keys taken
        self.varying = {at for at, x in enumerate(inputs) if at in varying or x.key is None}
        held = {at for at, x in enumerate(inputs) if x.kind in CONSTANTS} - self.varying
        self._held = [(at, inputs[at].key) for at in held]
        results, assignments, positions = trace.graph.specialized(inputs, self.varying)
        constants = {node for node, at in positions.items() if at in held}
        variables = {
            node for node, at in positions.items() if inputs[at].kind is SourceKind.VARIABLE
        }
        memories = {
            node: self._memory(inputs[at] if at in held or node in variables else None, node)
            for node, at in positions.items()
        }
        (results, assignments, values), finite = _hoisted(
            results, assignments, constants, variables, handler, folds
        )
        self._hoisted_values = HoistedValues(context, values, memories, finite) if values else None
        self._unfolded: JitPlan | None = None
        memories |= self._hoisted_values.memories if self._hoisted_values else {}
        program = defaults.now.compiler(handler, list(memories), results, assignments)
        names = [str(inputs[at].name) for at in positions.values()]
        names += ["kept between calls"] * (len(memories) - len(names))
        super().__init__(handler, program, list(memories.values()), context.flag, names)
        checks = dict(program.checks)
        self._copied = [
            (number, at, memories[node], node.descriptor, checks.get(number))
            for number, (node, at) in enumerate(positions.items())
            if node not in constants and node not in variables
        ]
        copies = sum(each[2].nbytes for each in self._copied) + sum(program.fresh)
        step = _LAUNCH_BYTES if handler.info.asynchronous else _CALL_BYTES
        self._inputs = len(memories)
        self._saves_copies = (
            copies > step * len(program.steps)
            and not (program.assigned or program.ordered)
            and all(number > self._inputs for number, _, _ in program.results)
        )

    def changed(self, trace: Trace) -> set[int]:
        """The positions of the trace's constants that are not the ones that it holds."""
        return {at for at, key in self._held if trace.inputs[at].key != key}

    def _memory(self, source: Source | None, node: Node) -> Buffer:
        handler, descriptor = self._context.handler, node.descriptor
        if source is None:
            buffer = defaults.now.argument_allocator(handler, descriptor.nbytes)
            require_buffer(
                buffer, self._context.flag.runtime, descriptor.nbytes, "the allocator's result"
            )
            buffer.fill(0)  # a profile may come before the first call
        elif source.kind is SourceKind.VARIABLE:
            buffer = source.thing._memory
        elif source.kind is SourceKind.TENSOR:
            source.thing._content.storage.stop_borrowing(handler)  # the plan keeps this address
            buffer = source.thing._buffer()
        else:
            buffer = handler.buffer(source.thing, descriptor)
        assert isinstance(buffer, Buffer)
        return buffer

    def profile(self, runs: int = 5) -> list[Timing]:
        with self._context.lock:
            if self._hoisted_values:
                self._hoisted_values.refresh()
            return super().profile(runs)

    def call(self, trace: Trace, arguments: Sequence[Any]) -> Any:
        context = self._context
        in_place = self._saves_copies and defaults.now.evaluator is Plan.replay
        given = self._memories[: self._inputs] if in_place else []
        with context.lock:  # the plan's memory serves one call at a time
            if self._hoisted_values:
                self._hoisted_values.refresh()
                if not self._hoisted_values.usable:
                    self._hoisted_values.settle()
                    self._unfolded = self._unfolded or JitPlan(context, trace, self.varying, False)
                    return self._unfolded.call(trace, arguments)
            for number, at, memory, descriptor, check in self._copied:
                kind, _, value, _ = trace.inputs[at]
                if kind is _ARGUMENT:
                    value = arguments[value]
                elif kind is SourceKind.GRADIENT:
                    value = value.tensor
                elif kind is SourceKind.NUMBER:
                    value = as_scalar(value, context, descriptor.dtype)
                if isinstance(value, np.ndarray):
                    if check is not None:
                        check.check_on_host(value)
                    memory.write(value, descriptor)
                elif in_place:
                    given[number] = value._buffer()
                else:
                    memory.copy_from(value._buffer())
            for variable in trace.written:
                if variable._shared_storage is not None:
                    variable._before_write()
            results = self._run_on(given) if in_place else self._replay()
            if self._hoisted_values:
                self._hoisted_values.settle()
            context.ran(self.program)
        return trace.finish(results)

    def _replay(self) -> list[Tensor]:
        defaults.now.evaluator(self)
        results = []
        for memory, descriptor in self._results:
            own = allocate(memory.runtime, memory.nbytes)
            own.copy_from(memory)
            results.append(Tensor._make(self._context, descriptor, Stored(Storage(own))))
        return results

    def _run_on(self, given: list[Buffer]) -> list[Tensor]:
        """Step by step, from the arguments' own memory into that of the results."""
        fresh = [Storage(buffer) for buffer in self.program.run([*given, self._context.flag])]
        return [
            Tensor._make(
                self._context, descriptor, Stored(fresh[number - self._inputs - 1], offset)
            )
            for number, offset, descriptor in self.program.results
        ]


def _hoisted(
    results: list[Node],
    assignments: list[Assignment],
    constants: set[Node],
    variables: set[Node],
    handler: Handler,
    folds: bool,
) -> tuple[Hoisted, Node | None]:
    """With the condition under which scales may be folded, if any were."""
    # A single number, such as a rate, may well change between any two calls.
    weights = {node for node in variables if node.ndim}
    written, count = dict(assignments), len(results)
    roots, finite = [*results, *written.values()], None
    if getattr(defaults.now.compiler, "fuse", True):
        if folds:
            roots, finite = fold_scales(roots, constants | (weights - written.keys()))
        roots = for_libraries(roots, handler)
    return hoist(roots[:count], list(zip(written, roots[count:])), constants, weights), finite
