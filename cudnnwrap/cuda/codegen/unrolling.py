"""When a thread handles several points, so that their loads are shared or overlap in time."""

import math

from cudnnwrap.cuda.codegen.hardware import (
    BYTES_IN_FLIGHT,
    LINE_BYTES,
    SECTOR_BYTES,
    threads_to_fill,
)
from cudnnwrap.cuda.codegen.traits import reduces_rows
from cudnnwrap.cuda.codegen.vectors import Vectors
from cudnnwrap.ir.kernel import Kernel

_ROWS, _MOST_UNROLLED = 2, 6
"""The usual and the largest number of neighbours in `Geometry.unrolled`."""
_MOST_REPEATS = 8
_MOST_LOADS, _MOST_EXPRESSIONS = 64, 4096
"""What the copies of a formula in one thread may come to, for the registers and the compiler."""


def unrolled_and_repeats(
    kernel: Kernel, steps: dict[int, int], vectors: Vectors, multiprocessors: int
) -> tuple[dict[int, int], int]:
    """Those two of `Geometry`, for an exact kernel without reductions. `steps` are by axis."""
    spare = math.prod(steps.values()) // threads_to_fill(multiprocessors)
    most = min(spare, _MOST_EXPRESSIONS // (len(kernel.expressions) * vectors.width))
    if most < 2:
        return {}, 1
    coalesced = _coalesced_axes(kernel, steps, vectors.nbytes)
    periods, unrolled = _taps(kernel) | _periods(kernel), dict[int, int]()
    for axis in coalesced:
        count = periods.get(axis, 1)
        fits = count * math.prod(unrolled.values()) <= min(most, _MOST_UNROLLED)
        if count > 1 and fits and steps[axis] % count == 0:
            unrolled[axis] = count
    if unrolled:
        return unrolled, 1

    *outer, inner = steps
    loads = [x for x in kernel.expressions if x.op == "load"]
    lanes = max(sum(vectors.width if x.axes >> inner else 1 for x in loads), 1)
    repeats = min(BYTES_IN_FLIGHT // vectors.nbytes, _MOST_REPEATS, _MOST_LOADS // lanes, most)
    if vectors.nbytes < 16 and repeats > 1:
        return {}, repeats
    has_rows = outer and outer[-1] in coalesced and steps[outer[-1]] % _ROWS == 0
    return {outer[-1]: _ROWS} if has_rows else {}, 1


def _coalesced_axes(kernel: Kernel, steps: dict[int, int], nbytes: int) -> list[int]:
    """The outer axes that can be unrolled while a warp's accesses still fill their sectors."""
    *outer, inner = steps
    run, taps, found = steps[inner] * nbytes, _taps(kernel), []
    for axis in reversed(outer):
        if run >= LINE_BYTES // 2 or (run == SECTOR_BYTES and axis in taps):
            found.append(axis)
        run *= steps[axis]
    return found


def overlapping_windows(kernel: Kernel) -> dict[int, int]:
    """`Geometry.unrolled` for a sum over the gradient of windows that overlap, with a stride of 2.

    It changes the order of adding, so it must not depend on any size. Only the stride of windows
    that do not overlap can be one, and those read each operand once.
    """
    slots = [x.detail.slot for x in kernel.expressions if x.op == "load" and x.args]
    if len(slots) == len(set(slots)) or reduces_rows(kernel):
        return {}
    axes = [
        a for a, n in _divisors(kernel, "_quotient").items() if n == 2 and kernel.reduced >> a & 1
    ]
    return dict.fromkeys(sorted(axes)[-2:], 2)


def _periods(kernel: Kernel) -> dict[int, int]:
    """By axis, how many neighbours read the same elements of an operand that is not small.

    That is all of them where it is broadcast. It is the divisor where an index is a quotient, as
    in the gradient of pooling.
    """
    extents, periods = kernel.merged, {}
    for x in kernel.expressions:
        if x.op == "load":
            missing = [axis for axis in extents if not x.axes >> axis & 1]
            if len(missing) == 1:
                periods[missing[0]] = extents[missing[0]]
    return periods | _divisors(kernel, "_quotient", "floor_divide")


def _taps(kernel: Kernel) -> dict[int, int]:
    """For a copy of windows, how many taps a thread takes along each axis that shares an index.

    That is all of them, except along the first such axis, where it is two.

    A warp whose threads take all taps reads longer runs, and two rows of windows share most loads.
    """
    indices = [i for x in kernel.expressions if x.op == "load" for i in x.args]
    shared = [i.axes for i in indices if i.axes.bit_count() == 2]
    axes = [axis for axis in kernel.merged if any(mask >> axis & 1 for mask in shared)]
    return {axis: kernel.merged[axis] for axis in axes} | dict.fromkeys(axes[:1], _ROWS)


def _divisors(kernel: Kernel, *rows: str) -> dict[int, int]:
    """By axis, a constant above 1 by which one of these rows divides a function of the position."""
    return {
        x.axes.bit_length() - 1: x.args[1].detail
        for x in kernel.expressions
        if x.op == "apply" and x.detail.name in rows and x.axes.bit_count() == 1
        if x.args[1].op == "constant" and type(x.args[1].detail) is int and x.args[1].detail > 1
    }
