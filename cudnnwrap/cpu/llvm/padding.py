"""A convolution's padding: a copy of its input with zeros around it, or a test of each read."""

from collections.abc import Sequence
from typing import NamedTuple

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cpu.llvm.axes import Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import unravel
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine, count_parts

_MIN_ZEROED_BYTES_PER_PART, _MIN_PADDED_BYTES_PER_PART = 1 << 18, 1 << 16
_BITS_IN_A_CODE = 62

Padding = Sequence[tuple[int, int]]


class Borders(NamedTuple):
    """Tells with one addition and one test whether a position is in the padding.

    A position's *code* is `origin` plus its coordinates times `steps`, so it is found like an
    address. It has two fields for each axis. One counts up and one down, and their top bits, which
    are `mask`, are set after the end and before the start.
    """

    origin: int
    mask: int
    steps: Sequence[int]

    @classmethod
    def of(cls, extents: Sequence[int], padding: Padding, longest_step: int) -> "Borders | None":
        """None if the fields are too narrow for the padded extents."""
        width, origin, mask, steps = _BITS_IN_A_CODE // (2 * len(extents)), 0, 0, []
        top = 1 << width - 1
        for axis, (extent, (before, after)) in enumerate(zip(extents, padding)):
            if max(before + extent + after, longest_step) >= top:
                return None
            down, up = (1 << (2 * axis + n) * width for n in (0, 1))
            origin += (top - 1 + before) * down + (top - extent - before) * up
            mask += top * (down + up)
            steps.append(up - down)
        return cls(origin, mask, steps)


def zeroing_routine(nbytes: int) -> CompiledRoutine:
    return _zeroing(count_parts(nbytes, nbytes, _MIN_ZEROED_BYTES_PER_PART), [nbytes], ())


@generic_routine
def _zeroing() -> Routine:
    """A routine that fills its one operand with zeros. It takes the number of bytes."""
    code = Routine(1)
    start, stop = code.item_range(*Arguments(code).numbers(1))
    (code.operand(0, "i8") + start).clear(stop - start)
    return code


def padding_routine(x: TensorDescriptor, padding: Padding) -> CompiledRoutine:
    pixel_bytes, lines = x.shape[1] * x.dtype.itemsize, x.shape[0]
    numbers = [n * pixel_bytes for n in (padding[-1][0], x.shape[-1], padding[-1][1])]
    for extent, (before, after) in zip(x.shape[2:-1], padding):
        numbers += before, extent, after
        lines *= before + extent + after
    parts = count_parts(lines, x.nbytes, _MIN_PADDED_BYTES_PER_PART)
    return _padding(parts, [lines, *numbers], (), x.ndim - 3)


@generic_routine
def _padding(outer_axes: int) -> Routine:
    """A routine of (x, padded), which copies the channels-last x line by line.

    It takes the number of padded lines, and then triples of (before, inside, after): first in bytes
    for a line, and then for each spatial axis outside it.
    """
    code = Routine(1)
    arguments = Arguments(code)
    lines, before, length, after = arguments.numbers(4)
    outer = [arguments.numbers(3) for _ in range(outer_axes)]
    with code.loop(*code.item_range(lines)) as line:
        target = code.operand(1, "i8") + line * (before + length + after)
        source, *along = unravel(line, [lines, *map(sum, outer)])
        inside = code.constant(1, "i1")
        for at, (margin, extent, _) in zip(along, outer):
            source = source * extent + at - margin
            inside = inside & (at >= margin) & (at < margin + extent)
        with code.when(inside):
            target.clear(before)
            (target + before).copy(code.operand(0, "i8") + source * length, length)
            (target + before + length).clear(after)
        with code.when(inside ^ 1):
            target.clear(before + length + after)
    return code
