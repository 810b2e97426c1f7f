"""Scatter and running sums as routines. Both add in order, as NumPy's do."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.builder import Cell, positions
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.ir.expr.table import REDUCTIONS

_WORTH_A_PART = 1 << 15
"""In elements."""


def scatter(kind: str, values: TensorDescriptor, rows: int) -> Callable[..., NativeJob]:
    """(indices, values, out). Each part reads all indices, and takes those of its own rows."""
    (count, columns), element = values.shape, arithmetic.KINDS[values.dtype]
    code = Routine(count_parts(min(rows, threads.count()), values.size, _WORTH_A_PART))
    indices, source, out = (
        code.operand(0, "i64"),
        code.operand(1, element),
        code.operand(2, element),
    )
    (first, end), lanes = code.share(rows), min(tiles.lanes_of(element), columns)
    (out + first * columns).clear((end - first) * (columns * values.dtype.itemsize))
    with code.loop(0, count) as n:
        row = (indices + n).load()
        with code.when((row >= first) & (row < end)), code.loop(0, columns, lanes) as column:
            mask = (
                tiles.below(code, (columns - column).at_most(lanes), lanes)
                if columns % lanes
                else None
            )
            place, value = (
                out + row * columns + column,
                (source + n * columns + column).load(lanes, mask),
            )
            place.store(
                arithmetic.apply(REDUCTIONS[kind], [place.load(lanes, mask), value], element), mask
            )
    return code.finish()


def cumsum(x: TensorDescriptor) -> Callable[..., NativeJob]:
    """(x, y), along the middle one of three axes."""
    (outer, length, inner), element = x.shape, arithmetic.KINDS[x.dtype]
    lanes = min(4 * tiles.lanes_of(element), inner)
    counts = [outer, -(-inner // lanes)]
    code = Routine(count_parts(outer * counts[1], x.size, _WORTH_A_PART))
    with code.loop(*code.share(outer * counts[1])) as item:
        line, number = positions(item, counts)
        mask = (
            tiles.below(code, (inner - number * lanes).at_most(lanes), lanes)
            if inner % lanes
            else None
        )
        source, target = (
            code.operand(n, element) + line * (length * inner) + number * lanes for n in (0, 1)
        )
        total = Cell(code.constant(-0.0, element, lanes))
        with code.loop(0, length * inner, inner) as at:
            total.set(total.get() + (source + at).load(lanes, mask))
            (target + at).store(total.get(), mask)
    return code.finish()
