"""Running sums along the middle one of three axes, added in order as NumPy does."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine, count_parts

_MIN_ELEMENTS_PER_PART = 1 << 15
_REGISTERS = 4
"""Adding this many at once hides the latency of an addition."""


def cumsum(dtype: DataType, outer: int, length: int, inner: int) -> CompiledRoutine:
    """Compiles a routine of (x, y), from the Sizes of a `Template`.

    A vector holds neighbours on the last axis.
    """
    element_type = arithmetic.LLVM_TYPES[dtype]
    lanes = tiles.lanes_of(element_type)
    if inner == 1:
        inner = lanes = 1
    elif inner > lanes:
        lanes *= _REGISTERS
    vectors = -(-inner // lanes)
    code = Routine(count_parts(outer * vectors, outer * length * inner, _MIN_ELEMENTS_PER_PART))
    source, target = code.operand(0, element_type), code.operand(1, element_type)

    def add_up(start: IRValue, mask: IRValue | None) -> None:
        # Starting from 0.0 would lose the sign of a first -0.0.
        total = LocalVariable(code.constant(-0.0, element_type, lanes))
        with code.loop(start, start + length * inner, inner) as at:
            total.set(total.get() + (source + at).load(lanes, mask))
            (target + at).store(total.get(), mask)

    with code.loop(*code.item_range(outer * vectors)) as item:
        column = item % vectors * lanes
        start, remaining = item // vectors * (length * inner) + column, inner - column
        with code.when(remaining >= lanes):
            add_up(start, None)
        with code.when(remaining < lanes):
            add_up(start, tiles.first_lanes(code, remaining, lanes))
    return code.finish()
