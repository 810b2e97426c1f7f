"""How a kernel's loop is mapped to the threads of a GPU."""

import math
from dataclasses import dataclass

from cudnnwrap.base.sizes import Size, computed, maximum
from cudnnwrap.cuda.codegen.numbers import constant_factor
from cudnnwrap.cuda.codegen.ragged import WIDE_ENOUGH_BYTES, RaggedRows, column_overlap
from cudnnwrap.ir.expr.scalar import walk
from cudnnwrap.ir.kernel import Kernel

THREADS = 256
"""In each block."""
WARP = 32
SECTOR_BYTES = 32
_LINE_BYTES = 128
"""Neighbouring threads should read a whole cache line together."""
_CACHED_BYTES = 1 << 20
"""An operand up to this size is mostly found in L1, of which a block reads only a part."""
_MAX_SERIAL_ITERATIONS, _MAX_SERIAL_WINDOW = 4, 32
"""One thread does a reduction that is no longer than this. Over a window it may be longer, since
unrolling folds the arithmetic on indices."""
_ITERATIONS_PER_THREAD = 4
"""Once the GPU is full, a reduction gets a thread for each this many iterations."""
_MIN_ITERATIONS_PER_CHUNK = 8
"""A reduction is split between blocks only while each thread keeps this many iterations."""
_MAX_VECTOR_ACCESSES = 32
"""More would fill the registers, as where one kernel updates many small weights."""
_BLOCKS_PER_MULTIPROCESSOR = 2
"""Enough to use the memory's whole bandwidth. More would only leave more partial results."""
_ROWS, _MOST_UNROLLED = 2, 6
"""The usual and the largest number of neighbours in `Geometry.unrolled`."""
_BYTES_IN_FLIGHT, _MOST_REPEATS = 32, 8
"""A thread whose accesses are narrow makes more of them, up to this much of an operand."""
_ONLINE_WAVES = 8
"""An online softmax gets only as many threads as fill the GPU this many times."""
_MOST_HELD = 48
"""With no more values than this to keep through a loop, half of the registers are enough."""
_MOST_LOADS, _MOST_EXPRESSIONS = 64, 4096
"""What the copies of a formula in one thread may come to, for the registers and the compiler."""


@dataclass(frozen=True)
class Geometry:
    """A launch's shape. A point is a position on the kept axes, which are those not reduced.

    For a generic kernel any number here may be a `Size`. It is then the very number that the
    exact kernel has, so both add in the same order, and one source serves all sizes.
    """

    kept: tuple[tuple[int, int], ...]
    reduced: tuple[tuple[int, int], ...]
    """Both are (axis, number of steps), outermost first. Axes that are left out stay at 0."""
    width: int
    """How many neighbours on the innermost axis each thread handles at once."""
    widths: tuple[int, ...]
    """All that the width can be, the largest first. Each needs code of its own, and so do odd
    rows, which have the first."""
    threads_per_reduction: int
    """How many threads of a block work on one point."""
    chunks: int
    """How many blocks share a reduction. If several, a second kernel joins their results."""
    along_rows: bool
    """Whether the innermost axis is reduced, so that a reduction's threads are neighbours."""
    ragged: RaggedRows | None = None
    """If set, the steps along the innermost axis are its vectors."""
    overlap: int = 0
    """For a reduction down odd columns, how many the last two vectors share."""
    unrolled: tuple[tuple[int, int], ...] = ()
    """Outer axes, and how many neighbours along each a thread handles. Those share the loads of
    what is broadcast, and the arithmetic on indices."""
    repeats: int = 1
    """How many points each thread handles, `THREADS` apart. Only an exact kernel without
    reductions has several, since that does not change its bits."""
    occupancy: int = 1
    """How many blocks must fit on a multiprocessor, which limits their registers. With 1, the
    assembler does not spill to fit in more."""

    @classmethod
    def of(
        cls, kernel: Kernel, multiprocessors: int, *, vectorized: bool = True, copied: bool = True
    ) -> "Geometry":
        """Unless the formula may be `copied`, a thread without a reduction has one vector."""
        extents = dict(kernel.merged)
        inner = len(kernel.shape) - 1
        widths, itemsize = _widths(kernel, extents[inner]) if extents and vectorized else ((1,), 0)
        width = widths[0] if len(widths) == 1 else computed(_first_divisor, extents[inner], *widths)
        ragged, overlap = _odd_rows(kernel, widths[-1], itemsize)
        if ragged:
            width = computed(_if_else, ragged.edges, ragged.width, width)
            extents[inner] -= ragged.edges
        elif not is_at_most(overlap, 0):
            width = computed(_if_else, overlap, full_width(itemsize), width)
            extents[inner] += overlap
        if extents:
            extents[inner] //= width
        if type(width) is not Size:
            widths = (width,)
        elif ragged or not is_at_most(overlap, 0):
            widths = tuple(dict.fromkeys((full_width(itemsize), *widths)))
        itemsize, unrolled, repeats = itemsize or 4, dict[int, int](), 1
        if copied and not kernel.reduced and not ragged and extents and is_exact(kernel):
            spare = math.prod(extents.values()) // _threads_to_fill(multiprocessors)
            most = min(spare, _MOST_EXPRESSIONS // (len(kernel.expressions) * width))
            unrolled, repeats = _copies(kernel, extents, width, itemsize, most)
            extents |= {axis: extents[axis] // count for axis, count in unrolled.items()}
        elif kernel.reduced and not ragged:
            unrolled = _overlapping_windows(kernel)
            extents |= {axis: -(-extents[axis] // count) for axis, count in unrolled.items()}
        kept = tuple(item for item in extents.items() if not kernel.reduced >> item[0] & 1)
        reduced = tuple(item for item in extents.items() if kernel.reduced >> item[0] & 1)
        points, iterations = (math.prod(steps for _, steps in axes) for axes in (kept, reduced))
        along_rows = _along_rows(kernel)
        gathers = any(
            x.op == "load" and x.args and x.axes & kernel.reduced for x in kernel.expressions
        )
        most_serial = _MAX_SERIAL_WINDOW if gathers else _MAX_SERIAL_ITERATIONS
        threads = chunks = 1
        is_busy = bool(kernel.reduced and (unrolled or calls_functions(kernel)))
        if not is_at_most(iterations, most_serial):
            is_online = not kernel.staged and any(
                x.detail[0] == "exp_rest" for x in kernel.reductions
            )
            sizes = points, iterations, most_serial, width * itemsize, along_rows, is_online
            threads = computed(_threads_per_reduction, *sizes, multiprocessors)
        if may_be_split(kernel):
            lengths = kernel.count(kernel.reduced), _shortest_split(kernel)
            chunks = computed(_chunks, points, iterations, threads, *lengths, multiprocessors)
        return cls(
            kept,
            reduced,
            width,
            widths,
            threads,
            chunks,
            along_rows,
            ragged,
            overlap,
            tuple(unrolled.items()),
            repeats,
            _occupancy(kernel, width) if is_busy else 1,
        )

    @property
    def points(self) -> int:
        return math.prod(steps for _, steps in self.kept)

    @property
    def iterations(self) -> int:
        """The steps of one reduction, over all its threads."""
        return math.prod(steps for _, steps in self.reduced)

    @property
    def points_per_block(self) -> int:
        return THREADS * self.repeats // self.threads_per_reduction

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.points // self.points_per_block), self.chunks, 1


def is_at_most(value: int | Size, limit: int) -> bool:
    """Whether a number is a constant, and no larger than `limit`. Nothing is noted of a Size."""
    return type(value) is not Size and value <= limit


def is_exact(kernel: Kernel) -> bool:
    """Whether all of its extents, strides and sizes of operands are constants."""
    numbers = [*kernel.shape, *(operand.nbytes for operand in kernel.operands)]
    numbers += [stride for x in kernel.accesses for stride in x.strides + x.gathered]
    return Size not in map(type, numbers)


def may_be_split(kernel: Kernel) -> bool:
    """Whether a reduction may be long enough for two chunks."""
    length = kernel.count(kernel.reduced)
    return not (kernel.staged or is_at_most(length, _shortest_split(kernel) - 1))


def _shortest_split(kernel: Kernel) -> int:
    """The length of two chunks, each with all available threads."""
    threads = THREADS if _along_rows(kernel) else THREADS // WARP
    return 2 * threads * _MIN_ITERATIONS_PER_CHUNK


def calls_functions(kernel: Kernel) -> int:
    """How many functions such as `exp` a reduction's loop calls."""
    return sum(
        x.detail[0] == "exp_rest"
        if x.op == "reduce"
        else x.op == "apply" and x.detail.calls_function and bool(x.axes & kernel.reduced)
        for x in kernel.expressions
    )


def _occupancy(kernel: Kernel, width: int | Size) -> int:
    """For a loop with much arithmetic, in which other warps must work while one waits for memory.

    A thread's registers hold its totals, and the loads that are the same in every turn.
    """
    if not is_exact(kernel) or any(
        x.dtype.itemsize > 4 and x.dtype.is_inexact for x in kernel.expressions
    ):
        return 1
    inner = len(kernel.shape) - 1
    in_loops = [x.args[0] for x in kernel.reductions]
    in_loops += [store.value for store in kernel.stores if not store.reduced]
    held = sum(
        width if x.axes >> inner else 1
        for x in dict.fromkeys([*kernel.reductions, *walk(in_loops)])
        if x.op in ("load", "reduce") and not x.axes & kernel.reduced
    )
    is_online = _along_rows(kernel) and any(x.detail[0] == "exp_rest" for x in kernel.reductions)
    if is_online and is_at_most(held, _MOST_HELD // 3):
        return 4
    return 2 if is_at_most(held, _MOST_HELD) else 1


def full_width(itemsize: int) -> int:
    """How many neighbours make one access of 16 bytes, up to the most that a thread takes."""
    return min(16 // itemsize, 8)


def _along_rows(kernel: Kernel) -> bool:
    return bool(kernel.reduced and kernel.reduced >> len(kernel.shape) - 1)


def _threads_per_reduction(
    points: int,
    iterations: int,
    most_serial: int,
    nbytes: int,
    along_rows: bool,
    is_online: bool,
    multiprocessors: int,
) -> int:
    """`nbytes` is the size of one thread's access."""
    if iterations <= most_serial:
        return 1
    waves = -(-points * iterations // (THREADS * multiprocessors))
    most = max(_ITERATIONS_PER_THREAD, _BYTES_IN_FLIGHT // nbytes if along_rows else 0)
    per_thread = min(max(waves, 1), most)
    threads = min(power_of_two(-(-iterations // per_thread)), THREADS)
    if is_online and along_rows:  # joining costs a function for each lane of each thread
        enough = power_of_two(-(-_ONLINE_WAVES * _threads_to_fill(multiprocessors) // points))
        return min(threads, max(enough, WARP))
    if waves <= 1 or along_rows:  # in one wave latency counts, and not bandwidth
        return threads
    neighbours = min(power_of_two(points), _LINE_BYTES // nbytes, WARP)
    to_fill_the_gpu = -(-_threads_to_fill(multiprocessors) // points)
    return min(threads, THREADS // neighbours, power_of_two(to_fill_the_gpu))


def _threads_to_fill(multiprocessors: int) -> int:
    return THREADS * _BLOCKS_PER_MULTIPROCESSOR * multiprocessors


def _odd_rows(kernel: Kernel, divisor: int, itemsize: int) -> tuple[RaggedRows | None, int]:
    """`Geometry.ragged` and `overlap`, where `divisor` is known to divide a row's length."""
    if not itemsize or divisor == full_width(itemsize) or divisor * itemsize >= WIDE_ENOUGH_BYTES:
        return None, 0
    if kernel.reduced and not _along_rows(kernel):
        return None, column_overlap(kernel, full_width(itemsize), itemsize)
    if not kernel.reduced and not is_exact(kernel):  # it needs no third form to get the same bits
        return None, 0
    return RaggedRows.of(kernel, full_width(itemsize), itemsize), 0


def _if_else(condition: int, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false


def _copies(
    kernel: Kernel, steps: dict[int, int], width: int, itemsize: int, most: int
) -> tuple[dict[int, int], int]:
    """`Geometry.unrolled` and `repeats`, for up to `most` copies. `steps` are by merged axis."""
    if most < 2:
        return {}, 1
    *outer, inner = steps
    nbytes, unrolled = width * itemsize, dict[int, int]()
    run = steps[inner] * nbytes
    # A warp's threads must still be neighbours for long enough to fill their sectors.
    coalesced, taps = [], _taps(kernel)
    for axis in reversed(outer):
        if run >= _LINE_BYTES // 2 or (run == SECTOR_BYTES and axis in taps):
            coalesced.append(axis)
        run *= steps[axis]
    periods = taps | _periods(kernel)
    for axis in coalesced:
        count = periods.get(axis, 1)
        fits = count * math.prod(unrolled.values()) <= min(most, _MOST_UNROLLED)
        if count > 1 and fits and steps[axis] % count == 0:
            unrolled[axis] = count
    if unrolled:
        return unrolled, 1
    loads = [x for x in kernel.expressions if x.op == "load"]
    lanes = sum(width if x.axes >> inner else 1 for x in loads)
    repeats = min(_BYTES_IN_FLIGHT // nbytes, _MOST_REPEATS, _MOST_LOADS // max(lanes, 1), most)
    if nbytes < 16 and repeats > 1:
        return {}, repeats
    has_rows = outer and outer[-1] in coalesced and steps[outer[-1]] % _ROWS == 0
    return {outer[-1]: _ROWS} if has_rows else {}, 1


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


def _overlapping_windows(kernel: Kernel) -> dict[int, int]:
    """`Geometry.unrolled` for a sum over the gradient of windows that overlap, with a stride of 2.

    It changes the order of adding, so it must not depend on any size. Only the stride of windows
    that do not overlap can be one, and those read each operand once.
    """
    slots = [x.detail.slot for x in kernel.expressions if x.op == "load" and x.args]
    if len(slots) == len(set(slots)) or _along_rows(kernel):
        return {}
    axes = [
        a for a, n in _divisors(kernel, "_quotient").items() if n == 2 and kernel.reduced >> a & 1
    ]
    return dict.fromkeys(sorted(axes)[-2:], 2)


def _chunks(
    points: int, iterations: int, threads: int, length: int, shortest: int, multiprocessors: int
) -> int:
    if threads == 1 or length < shortest:  # `may_be_split` cannot tell that of a symbolic length
        return 1
    blocks = -(-points // (THREADS // threads))
    to_fill_the_gpu = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks
    return max(min(to_fill_the_gpu, iterations // (threads * _MIN_ITERATIONS_PER_CHUNK)), 1)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _first_divisor(extent: int, *widths: int) -> int:
    return next(width for width in widths if extent % width == 0)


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


def _streamed_itemsizes(kernel: Kernel) -> list[int]:
    """Of the contiguous loads that do not stay in registers or in L1, even if they are broadcast.

    A vector of more than 16 bytes would be two loads, each of half of every sector. A reduction's
    width decides its order of adding, so there the answer must not depend on any size: it
    counts what each turn loads anew, and integers, which are a label for each point.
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
