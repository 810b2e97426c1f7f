"""Combines rows of values into the rows of an output that indices name, in order as NumPy does."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import minimum
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.builder import Pointer
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine, count_parts
from cudnnwrap.ir.expr.table import REDUCTIONS

_MIN_ELEMENTS_PER_PART = 1 << 15


def scatter(kind: str, dtype: DataType, count: int, columns: int, rows: int) -> CompiledRoutine:
    """Compiles a routine of (indices, values, out), from the Sizes of a `Template`.

    Each part owns some rows of the output. It reads all indices and takes those in its rows.
    """
    element_type = arithmetic.LLVM_TYPES[dtype]
    width = tiles.lanes_of(element_type)
    if columns == 1:  # it is common, and much faster without the loops along a row
        columns = width = 1

    def combine(target: Pointer, source: Pointer, lanes: int) -> None:
        operands = [target.load(lanes), source.load(lanes)]
        target.store(arithmetic.apply(REDUCTIONS[kind], operands, element_type))

    most_parts = minimum(rows, threads.count())
    code = Routine(count_parts(most_parts, count * columns, _MIN_ELEMENTS_PER_PART))
    indices = code.operand(0, "i64")
    values, out = code.operand(1, element_type), code.operand(2, element_type)
    first, end = code.item_range(rows)
    length = code.constant(columns, "i64")
    (out + first * length).clear((end - first) * length * dtype.itemsize)
    with code.loop(0, count) as n:
        row = (indices + n).load()
        with code.when((row >= first) & (row < end)):
            target, source = out + row * length, values + n * length
            with code.loop(0, length & -width, width) as column:
                combine(target + column, source + column, width)
            # The rest goes in halves, since a masked store would stall the next load of the row.
            lanes = width
            with code.when((length % width).differs(0)):
                while lanes := lanes // 2:
                    with code.when((length & lanes).differs(0)):
                        column = length & -2 * lanes
                        combine(target + column, source + column, lanes)
    return code.finish()
