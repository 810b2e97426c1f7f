"""Combines rows of values into the rows of an output that indices name, in order as NumPy does."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.ir.expr.table import REDUCTIONS

_MIN_ELEMENTS_PER_PART = 1 << 15


def scatter(kind: str, values: TensorDescriptor, rows: int) -> Callable[..., NativeJob]:
    """Compiles a routine of (indices, values, out).

    Each part owns some rows of the output. It reads all indices and takes those in its rows.
    """
    count, columns = values.shape
    element_type = arithmetic.LLVM_TYPES[values.dtype]
    code = Routine(count_parts(min(rows, threads.count()), values.size, _MIN_ELEMENTS_PER_PART))
    indices = code.operand(0, "i64")
    source, out = code.operand(1, element_type), code.operand(2, element_type)
    first, end = code.item_range(rows)
    lanes = min(tiles.lanes_of(element_type), columns)
    (out + first * columns).clear((end - first) * (columns * values.dtype.itemsize))
    with code.loop(0, count) as n:
        row = (indices + n).load()
        with code.when((row >= first) & (row < end)), code.loop(0, columns, lanes) as column:
            mask = None
            if columns % lanes:
                mask = tiles.first_lanes(code, (columns - column).at_most(lanes), lanes)
            target = out + row * columns + column
            value = (source + n * columns + column).load(lanes, mask)
            total = arithmetic.apply(
                REDUCTIONS[kind], [target.load(lanes, mask), value], element_type
            )
            target.store(total, mask)
    return code.finish()
