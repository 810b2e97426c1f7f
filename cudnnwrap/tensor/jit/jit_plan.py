"""The plan of a jitted function, with the buffers that its arguments are copied into."""

import os
import weakref
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph import direct_runs
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.direct_runs import DirectRuns
from cudnnwrap.graph.fitting import fit_workspaces, program_bytes
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.plan import Binding, Plan
from cudnnwrap.graph.profile import Profile
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.shared_buffers import SharedBuffer, SharedBuffers
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import Buffer, allocate
from cudnnwrap.runtime.memory import MemoryBlock
from cudnnwrap.runtime.pool import size_class
from cudnnwrap.tensor.context import Storage, TensorContext
from cudnnwrap.tensor.impl import Stored
from cudnnwrap.tensor.jit.compiler import CompiledTrace, compile_exactly
from cudnnwrap.tensor.jit.hoisted import HoistedValues, StoredGroups
from cudnnwrap.tensor.jit.result_buffers import ResultBuffers
from cudnnwrap.tensor.jit.sources import CONSTANTS, Source, SourceKind, input_roles
from cudnnwrap.tensor.jit.trace import Trace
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
    layout: TensorDescriptor
    check: CheckIndices | None


@dataclass
class _Constant:
    """An array or a tensor that plans hold. Its source keeps an id in its key from being reused."""

    source: Source
    buffer: Buffer


class SharedMemory:
    """What the plans of one function have in common. Each part lives as long as a plan uses it."""

    def __init__(self, handler: Handler) -> None:
        self.buffers = SharedBuffers(handler)
        self.hoisted = StoredGroups()
        self._handler = handler
        self._constants = weakref.WeakValueDictionary[Hashable, _Constant]()

    def constant(self, source: Source, layout: TensorDescriptor) -> _Constant:
        if (found := self._constants.get((source.key, layout))) is None:
            if source.kind is SourceKind.TENSOR:
                # The plan keeps this address.
                source.value._content.storage.stop_borrowing(self._handler)
                buffer = source.value._buffer()
            else:
                with self._handler._runtime.outside_capture():
                    buffer = self._handler.buffer(source.value, layout)
            found = self._constants[source.key, layout] = _Constant(source, buffer)
        return found


class JitPlan(Plan):
    """Serves every trace of one graph whose constants are those that it holds.

    Args:
        context: of the handler that runs it.
        trace: the first of those traces.
        shared: the memory of the function's other plans, if it has any.
        varying: the positions of the trace's constants that are to be copied in at each call.
        hoists: whether it may hoist and fold what seldom changes.
        compiled: what a template has given. Without it, the trace is compiled exactly.
    """

    def __init__(
        self,
        context: TensorContext,
        trace: Trace,
        shared: SharedMemory | None = None,
        varying: Set[int] = frozenset(),
        hoists: bool = True,
        compiled: CompiledTrace | None = None,
    ) -> None:
        shared = shared or SharedMemory(context.handler)
        self._context, self._shared, self._varying = context, shared, varying
        self._reference = weakref.ref[Plan](self)
        self._without_folds: JitPlan | None = None
        if compiled is None:
            roles = input_roles(trace.inputs, varying, hoists)
            compiled = compile_exactly(context.handler, trace.ops, trace.inputs, roles)
        program = compiled.program

        graph, sources = program.graph, list(trace.inputs)
        checks = dict(graph.input_checks)
        memory: dict[Node, Buffer | tuple[SharedBuffer, int]] = {}
        fixed: dict[Node, Buffer] = {}
        copied: list[_CopiedInput] = []
        constants, names = [], []
        self._counter_number: int | None = None
        """Among the program's buffers, that of the counter of random draws."""
        for number, node in enumerate(x for x in program.inputs if x in compiled.positions):
            at, layout = compiled.positions[node], graph.layouts[number]
            source = sources[at]
            names.append(str(source.name))
            if source.kind is SourceKind.VARIABLE:
                memory[node] = fixed[node] = source.value._memory
                if source.value is context.random_state.get("counter"):
                    self._counter_number = number
            elif source.kind in CONSTANTS and at not in varying:
                constants.append(constant := shared.constant(source, layout))
                memory[node] = fixed[node] = constant.buffer
                sources[at] = constant.source  # so that the plans hold an array's bytes only once
            else:
                role, allocator = (len(copied), layout.dtype), defaults.current.argument_allocator
                memory[node] = shared.buffers.get(role, allocator), layout.nbytes
                copied.append(_CopiedInput(number, at, layout, checks.get(number)))
        hoisted = None
        if compiled.hoisted:
            written = {graph.inputs[number] for number in graph.assigned}
            hoisted = HoistedValues(context, compiled.hoisted, fixed, written, shared.hoisted)
            memory |= hoisted.buffers
            names += ["hoisted"] * len(graph.hoisted)

        self._first_result = len(memory) + 1
        self._choose_how_to_run(program, copied)
        self._copied, self._hoisted, self._constants = copied, hoisted, constants
        self._constant_sources = [
            (at, sources[at])
            for at in compiled.used
            if sources[at].kind in CONSTANTS and at not in varying
        ]
        inputs = [memory[node] for node in program.inputs]
        super().__init__(
            context.handler, program, inputs, context.fault_flag, names, shared.buffers
        )
        self._tensor_bytes = trace.tensor_bytes
        self._binding_key = 0, False
        """The lane that it is set up for, and whether it has that lane's copy of the counter."""
        self._other_bindings: dict[tuple[int, bool], Binding | None] = {}
        self._fit()

    def _choose_how_to_run(self, program: Program, copied: list[_CopiedInput]) -> None:
        """Decides whether calls may skip copying their arguments in and their results out."""
        graph = program.graph
        # A short plan on large data runs step by step on the caller's memory, to save the copies.
        copied_bytes = sum(x.layout.nbytes for x in copied) + sum(graph.result_sizes)
        is_gpu = self._context.handler.info.asynchronous
        per_step = _BYTES_PER_GPU_STEP if is_gpu else _BYTES_PER_CPU_STEP
        self._avoids_copies = (
            copied_bytes > per_step * len(program.steps)
            and not (graph.assigned or program.has_side_effects)
            and all(number >= self._first_result for number, _, _ in program.results)
        )
        result_bytes = [layout.nbytes for _, _, layout in program.results]
        self._has_whole_results = graph.has_plain_results and graph.result_sizes == result_bytes
        self._may_run_directly = (
            0 < copied_bytes <= direct_runs.MOST_BYTES
            and self._has_whole_results
            and defaults.current.argument_allocator is Handler.allocate
        )

    def _fixed_blocks(self) -> set[MemoryBlock]:
        # All variables count, since a trainer also holds some that its step does not use.
        blocks = {x._memory._allocation.block for x in list(self._context.variables)}
        blocks |= super()._fixed_blocks()
        return blocks | self._hoisted.blocks() if self._hoisted else blocks

    def _bytes_of_calls(self) -> int:
        return sum(map(size_class, self._tensor_bytes)) + self._bytes_of_runs()

    def _bytes_of_runs(self) -> int:
        """The results of one call, and the most that the next one allocates."""
        program = self.program
        if self._avoids_copies:
            results = sum(map(size_class, program.graph.result_sizes))
            running = program_bytes(program)
        else:
            running = results = sum(size_class(layout.nbytes) for _, _, layout in program.results)
        hoisting = self._hoisted.arena_size() if self._hoisted else 0
        return results + max(running, hoisting and size_class(hoisting))

    def _fit(self) -> None:
        """Takes algorithms with less workspace, if the handler's `memory_limit` calls for them."""

        def needed() -> int:
            new = [n for shared, n in self._shared_needs() if not shared.on(self._lane).holds(n)]
            return sum(map(size_class, new)) + self._bytes_of_runs()

        if fit_workspaces(self.program, needed, getattr(defaults.current.compiler, "timed", False)):
            self._unbind()

    def _unbind(self) -> None:
        super()._unbind()
        self._other_bindings.clear()

    def _follow_stream(self, trace: Trace) -> None:
        """Switches to the current stream's memory, fault flag and numbers of draws."""
        context, number = self._context, self._counter_number
        counter = context.draw_counter if number is not None else None
        on_host = counter if trace.draws and counter and counter.is_on_host else None
        key = context.runtime.stream._lane, on_host is not None
        if key != self._binding_key:
            memory = self._memory.copy()
            memory[self._first_result - 1] = flag = context.fault_flags.of_current_stream()
            if counter and number is not None:
                own = counter.variable._memory
                memory[number] = on_host.copy_of_current_stream() if on_host else own
            self._other_bindings[self._binding_key] = self._binding
            self._binding = self._other_bindings.pop(key, None)
            self._memory, self._flag, self._binding_key, self._lane = memory, flag, key, key[0]

    def _join_streams(self, trace: Trace, binding: Binding, arguments: list[Buffer]) -> None:
        """Just before a run, brings in what it needs from other streams."""
        context = self._context
        if self.program.graph.assigned:
            context.fault_flags.take_over([*arguments, *binding.buffers[: self._first_result]])
        if self._binding_key[1]:
            assert context.draw_counter and trace.draws
            context.draw_counter.numbered(context.draw_counter.copy_of_current_stream())
            context.draw_counter.advance(trace.draws)

    def _changed(self, trace: Trace) -> set[int]:
        """The positions of the trace's constants that are not the ones that it holds."""
        return {at for at, held in self._constant_sources if trace.inputs[at].key != held.key}

    def _held(self) -> dict[int, int]:
        """The bytes that it keeps alive, by their owner's id. Other plans may hold them too."""
        buffers = [x for x in self._memory if isinstance(x, Buffer)]
        held = {id(x._held): x._held.block.nbytes for x in buffers if x._held}
        for _, source in self._constant_sources:
            if isinstance(source.key, bytes):
                held[id(source.key)] = len(source.key)
        return held

    def profile(self, runs: int = 5, trace: str | os.PathLike[str] | None = None) -> Profile:
        with self._context.lock:
            if self._hoisted:
                self._hoisted.refresh()
            return super().profile(runs, trace)

    def _call(
        self, trace: Trace, arguments: Sequence[Any], out: ResultBuffers | None = None
    ) -> Any:
        """Does what the traced call did, on these flattened arguments.

        With `out`, the results go there, and none is returned.
        """
        context = self._context
        with context.lock:  # the memory of a function's plans serves one call at a time
            if hoisted := self._hoisted:
                hoisted.refresh()
                if not hoisted.folds_are_valid:
                    if self._without_folds is None:
                        self._without_folds = JitPlan(
                            context, trace, self._shared, self._varying, hoists=False
                        )
                    return self._without_folds._call(trace, arguments, out)
            if has_streams := context.runtime._tracking_start:
                self._follow_stream(trace)
            binding = self._binding or self._bind()
            given: list[Tensor | Buffer] = []
            for number, at, layout, check in self._copied:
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
                    binding.buffers[number].write(value, layout)
                    value = binding.buffers[number]
                given.append(value)
            for variable in trace.written:
                if variable._shared_storage is not None:
                    variable._before_write()  # an argument that shared its memory now has its own
            buffers = [x if isinstance(x, Buffer) else x._buffer() for x in given]
            if has_streams:
                self._join_streams(trace, binding, buffers)
            if out is not None:
                self._run_into(binding, buffers, out)
            elif self._avoids_copies and defaults.current.evaluator is Plan.replay:
                results = self._run_on(binding, buffers)
            else:
                results = self._replay(binding, buffers)
            if hoisted:
                hoisted.mark_current()
            context.check_after(self.program)
        return trace.finish(results) if out is None else None

    def _bind(self) -> Binding:
        self._fit()
        binding, program = super()._bind(), self.program
        if self._may_run_directly and not program.needs_checks(binding.buffers):
            numbers = [x.number for x in self._copied]
            numbers += range(self._first_result, len(binding.buffers))
            binding.direct = DirectRuns(program, binding.buffers, binding.arena, numbers)
        return binding

    def _replay(self, binding: Binding, arguments: list[Buffer]) -> list[Tensor]:
        """Runs as one graph. Unless that is a direct run, it copies the arguments and results."""
        runtime, evaluator = self._flag._runtime, defaults.current.evaluator
        outputs = [allocate(runtime, buffer.nbytes) for buffer, _ in binding.results]
        direct = binding.direct if evaluator is Plan.replay else None
        if not (direct and direct.run(arguments + outputs)):
            self._run_copies(binding, arguments)
            for output, (own, _) in zip(outputs, binding.results):
                output.copy_from(own)
        return [
            Tensor._make(self._context, layout, Stored(Storage(output)))
            for output, (_, layout) in zip(outputs, binding.results)
        ]

    def _run_copies(self, binding: Binding, arguments: list[Buffer]) -> None:
        """Runs on the plan's own buffers."""
        for copied, argument in zip(self._copied, arguments):
            if (own := binding.buffers[copied.number]) is not argument:
                own.copy_from(argument)
        defaults.current.evaluator(self)

    def _inputs_with(self, binding: Binding, arguments: list[Buffer]) -> list[Buffer]:
        """The program's inputs and the fault flag, with the arguments in their own memory."""
        given = binding.buffers[: self._first_result]
        for copied, argument in zip(self._copied, arguments):
            given[copied.number] = argument
        return given

    def _run_into(self, binding: Binding, arguments: list[Buffer], out: ResultBuffers) -> None:
        """Fills the caller's buffers: by the steps themselves, if copies would cost more."""
        given = self._inputs_with(binding, arguments)
        is_direct = self._avoids_copies and defaults.current.evaluator is Plan.replay
        if is_direct and self._has_whole_results and (targets := out.as_results(given)):
            for work in self.program.bind([*given, *targets], binding.arena):
                work()
        else:
            self._run_copies(binding, arguments)
            out.copy_from(binding.results)

    def _run_on(self, binding: Binding, arguments: list[Buffer]) -> list[Tensor]:
        """Runs step by step, from the arguments' own memory into that of the results."""
        given = self._inputs_with(binding, arguments)
        storages = [Storage(buffer) for buffer in self.program.run(given)]
        return [
            Tensor._make(self._context, layout, Stored(storages[number - len(given)], offset))
            for number, offset, layout in self.program.results
        ]
