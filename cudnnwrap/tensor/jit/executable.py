"""A plan together with the memory that its inputs are copied into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.graph.plan import Plan
from cudnnwrap.graph.program import Program
from cudnnwrap.tensor.jit.recording import Kind, Source
from cudnnwrap.tensor.jit.trace import Trace
from cudnnwrap.tensor.session import Session, Storage, check_labels
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.value import Stored


class Executable:
    """Serves every trace with the fingerprint of the one that it was made from."""

    def __init__(self, session: Session, trace: Trace) -> None:
        self._session, handler = session, session.handler
        self._sources = list(trace.sources.values())  # keeps the ids in the fingerprint taken
        program = Program(handler, list(trace.sources), trace.results, trace.assignments)
        memories = [self._memory(source, x.descriptor) for x, source in trace.sources.items()]
        self.plan = Plan(handler, program, memories, session.flag)
        limits = dict(program.index_limits)
        self._copied = [
            (number, memories[number], node.descriptor, limits.get(number))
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
            buffer = handler.allocate(descriptor.nbytes)
        assert isinstance(buffer, Buffer)
        return buffer

    def run(self, trace: Trace, arguments: Sequence[Any]) -> Any:
        session = self._session
        with session.flag.runtime.lock:  # the plan's memory serves one call at a time
            for number, memory, descriptor, limit in self._copied:
                kind, _, value = trace.inputs[number]
                if kind is not Kind.LIVE_ARRAY:
                    value = arguments[value] if kind is Kind.ARGUMENT else value.tensor
                if not isinstance(value, np.ndarray):
                    memory.copy_from(value.buffer())
                    continue
                if limit is not None:
                    check_labels(value, limit)
                memory.write(value, descriptor)
            for variable in trace.written:
                if variable.lent is not None:
                    variable.reclaim()
            self.plan.run()
            results = []
            for memory, descriptor in self.plan.results:
                own = session.handler.allocate(memory.nbytes)
                own.copy_from(memory)
                results.append(Tensor.make(session, descriptor, Stored(Storage(own))))
            session.ran(self.plan.program)
        return trace.finish(results)
