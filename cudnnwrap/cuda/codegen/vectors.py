"""How many neighbours on the innermost axis a thread loads and stores at once."""

import math
from typing import NamedTuple

from cudnnwrap.base.sizes import Size, computed, maximum
from cudnnwrap.cuda.codegen.hardware import (
    WARP,
)
from cudnnwrap.cuda.codegen.numbers import constant_factor, is_at_most
from cudnnwrap.cuda.codegen.ragged import WIDE_ENOUGH_BYTES, RaggedRows, column_overlap
from cudnnwrap.cuda.codegen.traits import is_exact, reduces_rows
from cudnnwrap.ir.kernel import Kernel

_CACHED_BYTES = 1 << 20
"""An operand up to this size is mostly found in L1, of which a block reads only a part."""
_MAX_VECTOR_ACCESSES = 32
"""More would fill the registers, as where one kernel updates many small weights."""


class Vectors(NamedTuple):
    """How a row is cut into vectors; by default, into single elements.

    `Geometry` explains the first four fields.
    """

    width: int = 1
    widths: tuple[int, ...] = (1,)
    ragged: RaggedRows | None = None
    overlap: int = 0
    itemsize: int = 4
    """Of the operand for which the width was chosen."""

    @classmethod
    def of(cls, kernel: Kernel) -> "Vectors":
        if not kernel.shape:
            return cls()
        extent = kernel.merged[len(kernel.shape) - 1]
        widths, itemsize = _widths(kernel, extent)
        if not itemsize:
            return cls()
        width = widths[0] if len(widths) == 1 else computed(_first_divisor, extent, *widths)
        ragged, overlap = _odd_rows(kernel, widths[-1], itemsize)
        if ragged or not is_at_most(overlap, 0):  # odd rows get the full width too
            is_odd = ragged.edges if ragged else overlap
            width = computed(_if_else, is_odd, full_width(itemsize), width)
            widths = tuple(dict.fromkeys((full_width(itemsize), *widths)))
        return cls(width, widths if type(width) is Size else (width,), ragged, overlap, itemsize)

    @property
    def nbytes(self) -> int:
        return self.width * self.itemsize

    def count(self, extent: int) -> int:
        """The vectors in a row of this length."""
        covered = extent - self.ragged.edges if self.ragged else extent + self.overlap
        return covered // self.width


def full_width(itemsize: int) -> int:
    """How many neighbours make one access of 16 bytes, up to the most that a thread takes."""
    return min(16 // itemsize, 8)


def _widths(kernel: Kernel, extent: int | Size) -> tuple[tuple[int, ...], int]:
    """The widths for 16-byte accesses to the largest contiguous operand, and its item size.

    That is 0 if the kernel can have no vectors.
    """
    contiguous = [kernel.operands[a.slot] for a in kernel.accesses if a.strides[-1] == 1]
    if not contiguous or len(contiguous) > _MAX_VECTOR_ACCESSES:
        return (1,), 0
    if not kernel.reduced and is_exact(kernel) and extent >= WARP and _gathers_runs(kernel):
        return (1,), 0
    largest: dict[int, int] = {}  # by item size, so that operands of one type are not compared
    for operand in sorted(contiguous, key=lambda operand: operand.dtype.itemsize):
        itemsize, nbytes = operand.dtype.itemsize, operand.nbytes
        largest[itemsize] = maximum(largest[itemsize], nbytes) if itemsize in largest else nbytes
    itemsize = max([max(largest, key=largest.__getitem__), *_streamed_itemsizes(kernel)])
    most = full_width(itemsize)
    least = math.gcd(most, constant_factor(extent))
    if type(extent) is not Size or least == most:
        return (least,), itemsize
    if not kernel.reduced:  # its bits do not depend on the width, so two are enough
        return (most, least), itemsize
    return tuple(width for width in (8, 4, 2, 1) if least <= width <= most), itemsize


def _streamed_itemsizes(kernel: Kernel) -> list[int]:
    """Of the contiguous loads that do not stay in registers or in L1, even if they are broadcast.

    A vector of more than 16 bytes would be two loads, each of half of every sector. A reduction's
    width decides its order of adding, so there the answer must not depend on any size: it
    counts what each iteration loads anew, and integers, which are a label for each point.
    """
    loads = [x for x in kernel.expressions if x.op == "load" and x.detail.strides[-1] == 1]
    if kernel.reduced:
        outer = kernel.reduced & kernel.all_axes >> 1
        streamed = [x for x in loads if x.axes & outer or x.dtype.is_integer]
        if len(kernel.shape) - kernel.reduced.bit_count() > 1:  # as in an argmax for each pixel
            stored = [x.value for x in kernel.stores if x.access.strides[-1] == 1]
            streamed += [x for x in stored if x.dtype.is_integer]
        return [x.dtype.itemsize for x in streamed]
    operands = [kernel.operands[x.detail.slot] for x in loads if is_exact(kernel)]
    return [x.dtype.itemsize for x in operands if x.nbytes > _CACHED_BYTES]


def _gathers_runs(kernel: Kernel) -> bool:
    """Whether a large operand's index is computed from the innermost position, as in padding.

    Its loads are single elements, which fill their sectors only if the threads are neighbours.
    """
    inner, points = len(kernel.shape) - 1, kernel.count(kernel.all_axes)
    return any(
        stride == 1
        and index.axes == 1 << inner
        and kernel.operands[x.detail.slot].size > points // 2
        for x in kernel.expressions
        if x.op == "load"
        for index, stride in zip(x.args, x.detail.gathered)
    )


def _odd_rows(kernel: Kernel, divisor: int, itemsize: int) -> tuple[RaggedRows | None, int]:
    """`ragged` and `overlap`, where `divisor` is known to divide a row's length."""
    if divisor == full_width(itemsize) or divisor * itemsize >= WIDE_ENOUGH_BYTES:
        return None, 0
    if kernel.reduced and not reduces_rows(kernel):
        return None, column_overlap(kernel, full_width(itemsize), itemsize)
    if not kernel.reduced and not is_exact(kernel):  # it needs no third form to get the same bits
        return None, 0
    return RaggedRows.of(kernel, full_width(itemsize), itemsize), 0


def _first_divisor(extent: int, *widths: int) -> int:
    return next(width for width in widths if extent % width == 0)


def _if_else(condition: int, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false
