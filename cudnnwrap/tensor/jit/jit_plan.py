"""The plan of a jitted function, with the buffers that its arguments are copied into."""

import weakref
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.plan import Plan, Timing
from cudnnwrap.runtime.buffer import Buffer, allocate, require_buffer
from cudnnwrap.tensor.context import Storage, TensorContext
from cudnnwrap.tensor.impl import Stored
from cudnnwrap.tensor.jit.hoisted import HoistedValues
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.jit.tracer import CONSTANTS, Source, SourceKind
from cudnnwrap.tensor.tensor import Tensor, as_scalar

_BYTES_PER_GPU_STEP, _BYTES_PER_CPU_STEP = 1 << 24, 1 << 18
"""Copying this many bytes takes about as long as starting one step outside a captured graph."""
_ARGUMENT = SourceKind.ARGUMENT  # a member of an enum is slow to look up


class _CopiedInput(NamedTuple):
    """An input whose value is copied in at each call."""

    number: int
    """Among the program's buffers."""
    position: int
    """Among the trace's inputs."""
    buffer: Buffer
    layout: TensorDescriptor
    check: CheckIndices | None


class JitPlan(Plan):
    """Serves every trace of one graph whose constants are those that it holds.

    Args:
        context: of the handler that runs it.
        trace: the first of those traces.
        varying: the positions of the trace's constants that are to be copied in at each call.
        hoists: whether it may hoist and fold what seldom changes.
    """

    def __init__(
        self,
        context: TensorContext,
        trace: Trace,
        varying: Set[int] = frozenset(),
        hoists: bool = True,
    ) -> None:
        self._context, handler = context, context.handler
        self._reference = weakref.ref[Plan](self)
        sources = self._sources = trace.inputs  # so that no other object takes an id in their keys
        self._varying = {at for at, x in enumerate(sources) if at in varying or x.key is None}
        constants = {at for at, x in enumerate(sources) if x.kind in CONSTANTS} - self._varying
        self._constant_keys = [(at, sources[at].key) for at in constants]
        results, assignments, positions = trace.graph.specialized(sources, self._varying, hoists)
        program = defaults.now.compiler(handler, list(positions), results, assignments)

        buffers, names = {}, []
        self._copied: list[_CopiedInput] = []
        for number, node in enumerate(x for x in program.inputs if x in positions):
            at, layout = positions[node], node.descriptor
            names.append(str(sources[at].name))
            if at in constants or sources[at].kind is SourceKind.VARIABLE:
                buffers[node] = self._buffer_of(sources[at], layout)
            else:
                buffers[node] = self._argument_buffer(layout)
                check = program.input_checks.get(number)
                self._copied.append(_CopiedInput(number, at, buffers[node], layout, check))
        self._hoisted: HoistedValues | None = None
        if program.hoisted or program.folds_are_valid is not None:
            self._hoisted = HoistedValues(context, program, buffers)
            buffers |= self._hoisted.buffers
            names += ["hoisted"] * len(program.hoisted)
        self._without_folds: JitPlan | None = None
        super().__init__(handler, program, list(buffers.values()), context.fault_flag, names)

        # A short plan on large data runs step by step on the caller's memory, to save the copies.
        copied_bytes = sum(x.buffer.nbytes for x in self._copied) + sum(program.memory.result_sizes)
        per_step = _BYTES_PER_GPU_STEP if handler.info.asynchronous else _BYTES_PER_CPU_STEP
        self._first_result = len(buffers) + 1
        self._avoids_copies = (
            copied_bytes > per_step * len(program.steps)
            and not (program.assigned or program.has_side_effects)
            and all(number >= self._first_result for number, _, _ in program.results)
        )

    def _changed(self, trace: Trace) -> set[int]:
        """The positions of the trace's constants that are not the ones that it holds."""
        return {at for at, key in self._constant_keys if trace.inputs[at].key != key}

    def _argument_buffer(self, layout: TensorDescriptor) -> Buffer:
        buffer = defaults.now.argument_allocator(self._context.handler, layout.nbytes)
        require_buffer(
            buffer, self._context.fault_flag._runtime, layout.nbytes, "the allocator's result"
        )
        buffer.fill(0)  # a profile may come before the first call
        return buffer

    def _buffer_of(self, source: Source, layout: TensorDescriptor) -> Buffer:
        """The memory of a variable or a constant."""
        handler, buffer = self._context.handler, None
        if source.kind is SourceKind.VARIABLE:
            buffer = source.value._memory
        elif source.kind is SourceKind.TENSOR:
            source.value._content.storage.stop_borrowing(handler)  # the plan keeps this address
            buffer = source.value._buffer()
        return handler.buffer(source.value, layout) if buffer is None else buffer

    def profile(self, runs: int = 5) -> list[Timing]:
        with self._context.lock:
            if self._hoisted:
                self._hoisted.refresh()
            return super().profile(runs)

    def _call(self, trace: Trace, arguments: Sequence[Any]) -> Any:
        """Does what the traced call did, on these flattened arguments."""
        context, hoisted = self._context, self._hoisted
        avoids_copies = self._avoids_copies and defaults.now.evaluator is Plan.replay
        given = self._buffers[: self._first_result] if avoids_copies else []
        with context.lock:  # the plan's memory serves one call at a time
            if hoisted:
                hoisted.refresh()
                if not hoisted.folds_are_valid:
                    hoisted.mark_current()
                    if self._without_folds is None:
                        self._without_folds = JitPlan(context, trace, self._varying, hoists=False)
                    return self._without_folds._call(trace, arguments)
            for number, at, buffer, layout, check in self._copied:
                kind, _, value, _ = trace.inputs[at]
                if kind is _ARGUMENT:
                    value = arguments[value]
                elif kind is SourceKind.GRADIENT:
                    value = value.tensor
                elif kind is SourceKind.NUMBER:
                    value = as_scalar(value, context, layout.dtype)
                if isinstance(value, np.ndarray):
                    if check is not None:
                        check.check_on_host(value)
                    buffer.write(value, layout)
                elif avoids_copies:
                    given[number] = value._buffer()
                else:
                    buffer.copy_from(value._buffer())
            for variable in trace.written:
                if variable._shared_storage is not None:
                    variable._before_write()
            results = self._run_on(given) if avoids_copies else self._replay()
            if hoisted:
                hoisted.mark_current()
            context.check_after(self.program)
        return trace.finish(results)

    def _replay(self) -> list[Tensor]:
        """Runs on the plan's own buffers, and copies the results out."""
        defaults.now.evaluator(self)
        results = []
        for buffer, layout in self._results:
            own = allocate(buffer._runtime, buffer.nbytes)
            own.copy_from(buffer)
            results.append(Tensor._make(self._context, layout, Stored(Storage(own))))
        return results

    def _run_on(self, given: list[Buffer]) -> list[Tensor]:
        """Runs step by step, from the arguments' own memory into that of the results."""
        storages = [Storage(buffer) for buffer in self.program.run(given)]
        return [
            Tensor._make(self._context, layout, Stored(storages[number - len(given)], offset))
            for number, offset, layout in self.program.results
        ]
