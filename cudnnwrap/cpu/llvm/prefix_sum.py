"""Running sums along the middle one of three axes, added in order as NumPy does."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.builder import LocalVariable, unravel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts

_MIN_ELEMENTS_PER_PART = 1 << 15


def cumsum(x: TensorDescriptor) -> Callable[..., NativeJob]:
    """Compiles a routine of (x, y). A vector holds neighbours on the last axis."""
    outer, length, inner = x.shape
    element_type = arithmetic.LLVM_TYPES[x.dtype]
    # Four registers at once hide the latency of an addition.
    lanes = min(4 * tiles.lanes_of(element_type), inner)
    counts = [outer, -(-inner // lanes)]
    code = Routine(count_parts(outer * counts[1], x.size, _MIN_ELEMENTS_PER_PART))
    with code.loop(*code.item_range(outer * counts[1])) as item:
        line, number = unravel(item, counts)
        mask = None
        if inner % lanes:
            mask = tiles.first_lanes(code, (inner - number * lanes).at_most(lanes), lanes)
        source, target = (
            code.operand(n, element_type) + line * (length * inner) + number * lanes for n in (0, 1)
        )
        # Starting from 0.0 would lose the sign of a first -0.0.
        total = LocalVariable(code.constant(-0.0, element_type, lanes))
        with code.loop(0, length * inner, inner) as at:
            total.set(total.get() + (source + at).load(lanes, mask))
            (target + at).store(total.get(), mask)
    return code.finish()
