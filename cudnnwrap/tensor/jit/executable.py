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
        with session.lock:  # the plan's memory serves one call at a time
            for number, memory, descriptor, check in self._copied:
                kind, _, value, _ = trace.inputs[number]
                if kind is not Kind.LIVE_ARRAY:
                    value = arguments[value] if kind is Kind.ARGUMENT else value.tensor
                if not isinstance(value, np.ndarray):
                    memory.copy_from(value.buffer())
                    continue
                if check is not None:
                    check.check_on_host(value)
                memory.write(value, descriptor)
            for variable in trace.written:
                if variable.lent is not None:
                    variable.reclaim()
            if self._kept:
                self._kept.refresh()
            defaults.now.evaluator(self)
            if self._kept:
                self._kept.settle()
            results = []
            for memory, descriptor in self._results:
                own = allocate(memory.runtime, memory.nbytes)
                own.copy_from(memory)
                results.append(Tensor.make(session, descriptor, Stored(Storage(own))))
            session.ran(self.program)
        return trace.finish(results)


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
