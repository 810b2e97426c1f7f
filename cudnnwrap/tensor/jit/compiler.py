"""Compiles traces: exactly for a function's first shape, and from templates after that."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.sizes import computed
from cudnnwrap.graph.compile import link, lower
from cudnnwrap.graph.defaults import Compiler, defaults
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.template import (
    ShapeFamily,
    Signature,
    layout_from,
    options_from,
    with_generic_kernels,
)
from cudnnwrap.handler import Handler
from cudnnwrap.ir.generic import GenericKernel
from cudnnwrap.tensor.jit.graph import TracedGraph, TracedOps, TraceEntry, all_nodes
from cudnnwrap.tensor.jit.hoisted import HoistedGroup, hoisted_groups
from cudnnwrap.tensor.jit.sources import InputRole, Source, SourceKind

_MOST_STEPS = 10_000
"""A function starts afresh once it has made templates of this many steps, about 120 MB."""
_FIXED_LAYOUTS = SourceKind.VARIABLE, SourceKind.GRADIENT
_INT_OFFSET = 1 << 64
"""Added to an integer operand, since only what is above 1 can become a symbol."""


class CompiledTrace(NamedTuple):
    """What a plan is made from."""

    program: Program
    positions: dict[Node, int]
    """For each input that the compiler was given, its position among the trace's inputs."""
    used: Sequence[int]
    """The positions of all inputs that the results depend on, those of numbers too."""
    hoisted: Sequence[HoistedGroup]


def compile_exactly(
    handler: Handler,
    ops: TracedOps,
    sources: Sequence[Source],
    roles: Sequence[InputRole],
) -> CompiledTrace:
    graph = ops.made_graph()
    results, assignments, positions = graph.specialized(roles, [x.value for x in sources])
    program = defaults.current.compiler(handler, list(positions), results, assignments)
    groups = hoisted_groups(handler, program.graph)
    return CompiledTrace(program, positions, list(graph.inputs.values()), groups)


class TraceTemplates:
    """The templates of one jitted function, for traces that differ only in sizes and numbers."""

    def __init__(self) -> None:
        self._families = Cache[ShapeFamily[tuple[dict[Node, int], list[int]]]](limit=256)
        self._kernels = Cache[GenericKernel](limit=1024)
        self._steps = 0

    def compile(
        self,
        handler: Handler,
        ops: TracedOps,
        sources: Sequence[Source],
        roles: tuple[InputRole, ...],
    ) -> CompiledTrace | None:
        """The result of a template. None for the first shape, or if no template can be made."""
        compiler = defaults.current.compiler
        if type(compiler) is not Compiler:
            return None
        if self._steps > _MOST_STEPS:
            self._families.clear()
            self._steps = 0
        signature = Signature()
        entries = tuple([_pattern_of(entry, signature) for entry in ops.entries])
        numbers = tuple(
            [
                _number_pattern(source, signature) if role.changes is None else None
                for source, role in zip(sources, roles)
            ]
        )
        key = compiler, entries, numbers, roles, ops.results, *ops.roots
        family = self._families.get(key, lambda: ShapeFamily(signature.sizes))
        family.observe(signature.sizes)
        if family.shapes == 1:
            return None

        def on_symbols(sizes: Iterator[Any]) -> tuple[tuple[dict[Node, int], list[int]], Any]:
            graph = TracedGraph(
                ops, all_nodes([_entry_from(x, sizes) for x in entries], ops.scopes)
            )
            values = [_number_from(pattern, sizes) for pattern in numbers]
            results, assignments, positions = graph.specialized(roles, values)
            lowered = lower(
                handler, list(positions), results, assignments, fused=compiler.fuse, for_plan=True
            )
            self._steps += len(lowered.steps)
            fixed = positions, list(graph.inputs.values())
            generic = with_generic_kernels(lowered, self._kernels)
            return fixed, (generic, hoisted_groups(handler, lowered))

        if (found := family.filled(signature.sizes, on_symbols)) is None:
            return None
        (positions, used), (lowered, groups) = found
        return CompiledTrace(link(handler, lowered, compiler.timed), positions, used, groups)


def _pattern_of(entry: TraceEntry, signature: Signature) -> TraceEntry:
    function, options, operands = entry
    if function is not None:
        return function, signature.options(options), operands
    # Which variable an input is makes no difference to the steps.
    return None, None, operands if options[0] in _FIXED_LAYOUTS else signature.layout(operands)


def _entry_from(pattern: TraceEntry, sizes: Iterator[Any]) -> TraceEntry:
    function, options, operands = pattern
    if function is not None:
        return function, options_from(options, sizes), operands
    return (
        pattern
        if isinstance(operands, TensorDescriptor)
        else (None, None, layout_from(operands, sizes))
    )


def _number_pattern(source: Source, signature: Signature) -> Any:
    """Takes a number out as if it were a size, since it may follow one, as in `x / length`."""
    value = source.value
    if type(value) is float:
        signature.sizes += struct.unpack("Q", struct.pack("d", value))
    elif type(value) is complex:
        signature.sizes += struct.unpack("QQ", struct.pack("dd", value.real, value.imag))
    elif type(value) is int:
        signature.sizes.append(value + _INT_OFFSET)
    else:
        return source.key, value
    return type(value)


def _number_from(pattern: Any, sizes: Iterator[Any]) -> Any:
    if pattern is float:
        return computed(_float_from_bits, next(sizes))
    if pattern is complex:
        return computed(complex, *(_number_from(float, sizes) for _ in range(2)))
    if pattern is int:
        return next(sizes) - _INT_OFFSET
    return pattern and pattern[1]


def _float_from_bits(bits: int) -> float:
    value: float = struct.unpack("d", struct.pack("Q", bits))[0]
    return value
