"""How many threads, and how many blocks, share one reduction."""

from cudnnwrap.base.sizes import computed
from cudnnwrap.cuda.codegen.hardware import (
    BLOCKS_PER_MULTIPROCESSOR,
    BYTES_IN_FLIGHT,
    LINE_BYTES,
    THREADS,
    WARP,
    threads_to_fill,
)
from cudnnwrap.cuda.codegen.numbers import is_at_most, power_of_two
from cudnnwrap.cuda.codegen.traits import reduces_rows
from cudnnwrap.ir.kernel import Kernel

_MAX_SERIAL_ITERATIONS, _MAX_SERIAL_WINDOW = 4, 32
"""One thread does a reduction that is no longer than this. Over a window it may be longer, since
unrolling folds the arithmetic on indices."""
_ITERATIONS_PER_THREAD = 4
"""Once the GPU is full, a reduction gets a thread for each this many iterations."""
_MIN_ITERATIONS_PER_CHUNK = 8
"""A reduction is split between blocks only while each thread keeps this many iterations."""
_ONLINE_WAVES = 8
"""An online softmax gets only as many threads as fill the GPU this many times."""


def threads_and_chunks(
    kernel: Kernel, points: int, iterations: int, nbytes: int, multiprocessors: int
) -> tuple[int, int]:
    """`Geometry.threads_per_reduction` and `chunks`. `nbytes` is the size of a thread's access."""
    gathers = any(x.op == "load" and x.args and x.axes & kernel.reduced for x in kernel.expressions)
    most_serial = _MAX_SERIAL_WINDOW if gathers else _MAX_SERIAL_ITERATIONS
    threads = chunks = 1
    if not is_at_most(iterations, most_serial):
        is_online = not kernel.staged and any(x.detail[0] == "exp_rest" for x in kernel.reductions)
        sizes = points, iterations, most_serial, nbytes, reduces_rows(kernel), is_online
        threads = computed(_threads_per_reduction, *sizes, multiprocessors)
    if may_be_split(kernel):
        lengths = kernel.count(kernel.reduced), _shortest_split(kernel)
        chunks = computed(_chunks, points, iterations, threads, *lengths, multiprocessors)
    return threads, chunks


def may_be_split(kernel: Kernel) -> bool:
    """Whether a reduction may be long enough for two chunks."""
    length = kernel.count(kernel.reduced)
    return not (kernel.staged or is_at_most(length, _shortest_split(kernel) - 1))


def _shortest_split(kernel: Kernel) -> int:
    """The length of two chunks, each with all available threads."""
    threads = THREADS if reduces_rows(kernel) else THREADS // WARP
    return 2 * threads * _MIN_ITERATIONS_PER_CHUNK


def _threads_per_reduction(
    points: int,
    iterations: int,
    most_serial: int,
    nbytes: int,
    along_rows: bool,
    is_online: bool,
    multiprocessors: int,
) -> int:
    if iterations <= most_serial:
        return 1
    waves = -(-points * iterations // (THREADS * multiprocessors))
    most = max(_ITERATIONS_PER_THREAD, BYTES_IN_FLIGHT // nbytes if along_rows else 0)
    per_thread = min(max(waves, 1), most)
    threads = min(power_of_two(-(-iterations // per_thread)), THREADS)
    if is_online and along_rows:  # joining costs a function for each lane of each thread
        enough = power_of_two(-(-_ONLINE_WAVES * threads_to_fill(multiprocessors) // points))
        return min(threads, max(enough, WARP))
    if waves <= 1 or along_rows:  # in one wave latency counts, and not bandwidth
        return threads
    neighbours = min(power_of_two(points), LINE_BYTES // nbytes, WARP)
    to_fill_the_gpu = -(-threads_to_fill(multiprocessors) // points)
    return min(threads, THREADS // neighbours, power_of_two(to_fill_the_gpu))


def _chunks(
    points: int, iterations: int, threads: int, length: int, shortest: int, multiprocessors: int
) -> int:
    if threads == 1 or length < shortest:  # `may_be_split` cannot tell that of a symbolic length
        return 1
    blocks = -(-points // (THREADS // threads))
    to_fill_the_gpu = BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks
    return max(min(to_fill_the_gpu, iterations // (threads * _MIN_ITERATIONS_PER_CHUNK)), 1)
