"""A plan together with the memory that its inputs are copied into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.core.buffer import Buffer, allocate, require_buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.passes.folding import fold_scales
from cudnnwrap.graph.passes.hoisting import Hoisted, hoist
from cudnnwrap.graph.plan import Plan, Timing
from cudnnwrap.graph.program import for_libraries
from cudnnwrap.handler import Handler
from cudnnwrap.tensor.jit.kept import Kept
from cudnnwrap.tensor.jit.recording import Kind, Source
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.session import Session, Storage
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.value import Stored

_LAUNCH_BYTES, _CALL_BYTES = 1 << 24, 1 << 18
"""Copying as many takes about as long as starting a step outside a graph: on a GPU, on the CPU."""


class Executable(Plan):
    """Serves every trace with the fingerprint of the one that it was made from."""

    def __init__(self, session: Session, trace: Trace) -> None:
        self._session, handler = session, session.handler
        self._sources = list(trace.sources.values())  # keeps the ids in the fingerprint taken
        memories = {x: self._memory(source, x.descriptor) for x, source in trace.sources.items()}
        results, assignments, values = _hoisted(trace, handler)
        self._kept = Kept(session, values, memories) if values else None
        memories |= self._kept.memories if self._kept else {}
        program = defaults.now.compiler(handler, list(memories), results, assignments)
        names = [source.name for source in self._sources]
        names += ["kept between calls"] * (len(memories) - len(names))
        super().__init__(handler, program, list(memories.values()), session.flag, names)
        checks = dict(program.checks)
        self._copied = [
            (number, memories[node], node.descriptor, checks.get(number))
            for number, (node, source) in enumerate(trace.sources.items())
            if source.kind in (Kind.ARGUMENT, Kind.GRADIENT, Kind.LIVE_ARRAY)
        ]
        copies = sum(each[1].nbytes for each in self._copied) + sum(program.fresh)
        step = _LAUNCH_BYTES if handler.info.asynchronous else _CALL_BYTES
        self._inputs = len(memories)
        self._saves_copies = (
            copies > step * len(program.steps)
            and not (program.assigned or program.ordered)
            and all(number > self._inputs for number, _, _ in program.results)
        )

    def _memory(self, source: Source, descriptor: TensorDescriptor) -> Buffer:
        handler, buffer = self._session.handler, source.thing
        if source.kind is Kind.VARIABLE:
            buffer = source.thing.memory
        elif source.kind is Kind.TENSOR:
            source.thing.data.storage.stop_borrowing(handler)  # the plan keeps this address
            buffer = source.thing.buffer()
        elif source.kind is Kind.ARRAY:
            buffer = handler.buffer(source.thing, descriptor)
        else:
            buffer = defaults.now.argument_allocator(handler, descriptor.nbytes)
            require_buffer(
                buffer, self._session.flag.runtime, descriptor.nbytes, "the allocator's result"
            )
            buffer.fill(0)  # a profile may come before the first call
        assert isinstance(buffer, Buffer)
        return buffer

    def profile(self, runs: int = 5) -> list[Timing]:
        with self._session.lock:
            if self._kept:
                self._kept.refresh()
            return super().profile(runs)

    def call(self, trace: Trace, arguments: Sequence[Any]) -> Any:
        session = self._session
        in_place = self._saves_copies and defaults.now.evaluator is Plan.replay
        given = self._memories[: self._inputs] if in_place else []
        with session.lock:  # the plan's memory serves one call at a time
            for number, memory, descriptor, check in self._copied:
                kind, _, value, _ = trace.inputs[number]
                if kind is not Kind.LIVE_ARRAY:
                    value = arguments[value] if kind is Kind.ARGUMENT else value.tensor
                if isinstance(value, np.ndarray):
                    if check is not None:
                        check.check_on_host(value)
                    memory.write(value, descriptor)
                elif in_place:
                    given[number] = value.buffer()
                else:
                    memory.copy_from(value.buffer())
            for variable in trace.written:
                if variable.lent is not None:
                    variable.reclaim()
            if self._kept:
                self._kept.refresh()
            results = self._run_on(given) if in_place else self._replay()
            if self._kept:
                self._kept.settle()
            session.ran(self.program)
        return trace.finish(results)

    def _replay(self) -> list[Tensor]:
        defaults.now.evaluator(self)
        results = []
        for memory, descriptor in self._results:
            own = allocate(memory.runtime, memory.nbytes)
            own.copy_from(memory)
            results.append(Tensor.make(self._session, descriptor, Stored(Storage(own))))
        return results

    def _run_on(self, given: list[Buffer]) -> list[Tensor]:
        """Step by step, from the arguments' own memory into that of the results."""
        fresh = [Storage(buffer) for buffer in self.program.run([*given, self._session.flag])]
        return [
            Tensor.make(self._session, descriptor, Stored(fresh[number - self._inputs - 1], offset))
            for number, offset, descriptor in self.program.results
        ]


def _hoisted(trace: Trace, handler: Handler) -> Hoisted:
    kinds = {node: source.kind for node, source in trace.sources.items()}
    constants = {node for node, kind in kinds.items() if kind in (Kind.TENSOR, Kind.ARRAY)}
    # A single number, such as a rate, may well change between any two calls.
    weights = {node for node, kind in kinds.items() if kind is Kind.VARIABLE and node.ndim}
    written, count = dict(trace.assignments), len(trace.results)
    roots = [*trace.results, *written.values()]
    if getattr(defaults.now.compiler, "fuse", True):
        roots = fold_scales(roots, constants | (weights - written.keys()))
        roots = for_libraries(roots, handler)
    return hoist(roots[:count], list(zip(written, roots[count:])), constants, weights)
