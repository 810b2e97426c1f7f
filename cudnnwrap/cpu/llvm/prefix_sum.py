"""Running sums along the middle one of three axes, added in order as NumPy does."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.builder import Cell, positions
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts

_MIN_ELEMENTS_PER_PART = 1 << 15


def cumsum(x: TensorDescriptor) -> Callable[..., NativeJob]:
    """Compiles a routine of (x, y). A vector holds neighbours on the last axis."""
    outer, length, inner = x.shape
    element = arithmetic.KINDS[x.dtype]
    lanes = min(4 * tiles.lanes_of(element), inner)  # four registers hide an addition's latency
    counts = [outer, -(-inner // lanes)]
    code = Routine(count_parts(outer * counts[1], x.size, _MIN_ELEMENTS_PER_PART))
    with code.loop(*code.share(outer * counts[1])) as item:
        line, number = positions(item, counts)
        mask = None
        if inner % lanes:
            mask = tiles.below(code, (inner - number * lanes).at_most(lanes), lanes)
        source, target = (
            code.operand(n, element) + line * (length * inner) + number * lanes for n in (0, 1)
        )
        total = Cell(code.constant(-0.0, element, lanes))  # 0.0 would lose the sign of a first -0.0
        with code.loop(0, length * inner, inner) as at:
            total.set(total.get() + (source + at).load(lanes, mask))
            (target + at).store(total.get(), mask)
    return code.finish()
