"""The CUDA C for running sums along the middle one of three axes, and the shapes of its launches.

Where there are too few lines to fill the GPU, each is cut into segments. One launch adds up every
segment, those totals are scanned, and a last launch starts each segment from the total before it.
No block waits for another, so the order of adding is fixed.
"""

from typing import NamedTuple

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.arithmetic import literal
from cudnnwrap.cuda.codegen.combine import with_functions
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.numbers import power_of_two
from cudnnwrap.ir.expr.table import TABLE

_ITEMS = 8
"""The neighbours in a tile that one thread adds up."""
_MOST_TILE_COLUMNS = 16
"""With more, threads that each walk down a column are neighbours for long enough."""
_MOST_SERIAL_STEPS = 1024
"""Of adding to one running total. More would lose digits."""
_FEWEST_TILES, _FEWEST_ROWS = 8, 32
"""A line of fewer tiles is not worth two more launches; and the shortest segment of a column."""
_BLOCKS_PER_MULTIPROCESSOR = 2, 8
"""Lines are cut if they give fewer blocks than the first number, to give about the second."""

_HEAD = """extern "C" __global__ void __launch_bounds__(THREADS) scan(
    const unsigned char* __restrict__ x_bytes, const unsigned char* __restrict__ total_bytes,
    unsigned char* __restrict__ y_bytes, long long only_totals, long long outer, long long length,
    long long inner, long long segments, long long segment_length, long long team_bits,
    long long column_bits) {
  const T *x = (const T*)x_bytes, *totals = (const T*)total_bytes;
  T* y = (T*)y_bytes;
  // The last launch runs backwards, since the L2 cache holds what was read last.
  const unsigned block = only_totals || segments == 1 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
"""

# A block takes several short matrices, or a segment of one in tiles. A team of threads shares each
# column. They take in the sums of ever farther lanes below them (Hillis and Steele's scan).
_TILES = """\
  __shared__ T cells[THREADS * ITEMS / 32 * 33], warp_totals[THREADS / 32];
  const auto cell = [&](unsigned n) -> T& { return cells[n + n / 32]; };  // spread over the banks
  const int thread = threadIdx.x, team = 1 << team_bits, bits = team_bits + column_bits;
  const int rank = thread & (team - 1), matrix = thread >> bits, columns = inner;
  const int column = (thread & ((1 << bits) - 1)) >> team_bits, lane = rank % 32;
  const long long segment = block % (unsigned)segments;
  const long long first = (long long)(block / (unsigned)segments) * (THREADS >> bits);
  const int matrices = min((long long)(THREADS >> bits), outer - first);
  const bool live = column < columns && matrix < matrices;
  const long long own_total = (first * segments + segment) * inner + column;
  T carry = live && segment && !only_totals ? totals[own_total - inner] : NOTHING;
  const long long end = min(length, (segment + 1) * segment_length);
  for (long long start = segment * segment_length; start < end; start += team * ITEMS) {
    const int rows = min((long long)(team * ITEMS), end - start);
    const int left = matrices * rows * columns - thread;
    const long long at = (first * length + start) * inner + thread;
    T sums[ITEMS];
    #pragma unroll
    for (int n = 0; n < ITEMS; ++n) sums[n] = n * THREADS < left ? x[at + n * THREADS] : NOTHING;
    #pragma unroll
    for (int n = 0; n < ITEMS; ++n) cell(n * THREADS + thread) = sums[n];
    __syncthreads();
    const int own = (matrix * rows + rank * ITEMS) * columns + column;
    const int count = live ? rows - rank * ITEMS : 0;
    #pragma unroll
    for (int n = 0; n < ITEMS; ++n) {
      sums[n] = n < count ? cell(own + n * columns) : NOTHING;
      if (n) sums[n] = plus(sums[n - 1], sums[n]);
    }
    T total = sums[ITEMS - 1];
    #pragma unroll
    for (int far = 1; far < 32; far *= 2) {
      const T below = (T)__shfl_up_sync(0xffffffff, total, far);
      if (lane >= far) total = plus(below, total);
    }
    const T below = (T)__shfl_up_sync(0xffffffff, total, 1);
    T before = carry;
    if (team > 32) {
      if (lane == 31) warp_totals[thread / 32] = total;
      __syncthreads();
      total = NOTHING;
      for (int other = thread - rank; other < thread - rank + team; other += 32) {
        if (other == thread - lane) before = plus(carry, total);
        total = plus(total, warp_totals[other / 32]);
      }
    } else {
      total = (T)__shfl_sync(0xffffffff, total, (thread | (team - 1)) % 32);
    }
    carry = plus(carry, total);
    if (lane) before = plus(before, below);
    if (!only_totals) {
      #pragma unroll
      for (int n = 0; n < ITEMS; ++n)
        if (n < count) cell(own + n * columns) = plus(before, sums[n]);
    }
    __syncthreads();
    if (!only_totals) {
      #pragma unroll
      for (int n = 0; n < ITEMS; ++n)
        if (n * THREADS < left) y[at + n * THREADS] = cell(n * THREADS + thread);
    }
  }
  if (only_totals && live && !rank) y[own_total] = carry;
}"""

# A thread walks down one segment of a column, with several loads under way.
_COLUMNS = """\
  const long long line = (long long)block * THREADS + threadIdx.x;
  if (line >= outer * segments * inner) return;
  const long long piece = line / inner, matrix = piece / segments;
  const long long start = (piece - matrix * segments) * segment_length;
  long long at = (matrix * length + start - piece) * inner + line;
  T total = start && !only_totals ? totals[line - inner] : NOTHING;
  int left = min(segment_length, length - start);
  for (; left >= 2 * ITEMS; left -= 2 * ITEMS) {
    T values[2 * ITEMS];
    #pragma unroll
    for (int n = 0; n < 2 * ITEMS; ++n) values[n] = x[at + n * inner];
    #pragma unroll
    for (int n = 0; n < 2 * ITEMS; ++n, at += inner) {
      total = plus(total, values[n]);
      if (!only_totals) y[at] = total;
    }
  }
  #pragma unroll 4
  for (; left > 0; --left, at += inner) {
    total = plus(total, x[at]);
    if (!only_totals) y[at] = total;
  }
  if (only_totals) y[line] = total;
}"""


class ScanLaunch(NamedTuple):
    """A launch of the function `scan`, on x, the scanned totals of the segments, and y."""

    source: str
    threads: int
    segments: int
    numbers: tuple[int, ...]
    """Those after `only_totals`. If that is set, y gets the total of each segment."""


def scan_of(shape: Shape, dtype: DataType, multiprocessors: int) -> ScanLaunch:
    outer, length, inner = shape
    if inner > _MOST_TILE_COLUMNS or dtype.is_complex:
        lines = outer * inner
        most = length // _FEWEST_ROWS if length >= _FEWEST_TILES * _FEWEST_ROWS else 1
        steps = _segment_steps(length, most, lines / THREADS, multiprocessors)
        segments = -(-length // steps)
        numbers = *shape, segments, steps, 0, 0
        return ScanLaunch(_source(dtype, _COLUMNS), lines * segments, segments, numbers)
    columns = power_of_two(inner)
    team = min(power_of_two(-(-length // _ITEMS)), THREADS // columns)
    blocks, tiles = -(-outer * team * columns // THREADS), -(-length // (team * _ITEMS))
    steps = _segment_steps(tiles, tiles if tiles >= _FEWEST_TILES else 1, blocks, multiprocessors)
    segments, bits = -(-tiles // steps), (team.bit_length() - 1, columns.bit_length() - 1)
    numbers = *shape, segments, steps * team * _ITEMS, *bits
    return ScanLaunch(_source(dtype, _TILES), blocks * segments * THREADS, segments, numbers)


def _segment_steps(steps: int, most_segments: int, blocks: float, multiprocessors: int) -> int:
    """The length of a segment, for lines of so many steps that take so many blocks uncut."""
    fewest, wanted = (n * multiprocessors for n in _BLOCKS_PER_MULTIPROCESSOR)
    segments = min(int(wanted / blocks), most_segments) if blocks < fewest else 1
    return min(-(-steps // segments), _MOST_SERIAL_STEPS)


def _source(dtype: DataType, body: str) -> str:
    # Adding -0.0 changes no number, while adding 0.0 would change -0.0.
    zero = complex(-0.0, -0.0) if dtype.is_complex else -0.0
    nothing = "((T)0x8000)" if dtype.is_half else literal(zero, dtype)
    constants = f"constexpr int THREADS = {THREADS}, ITEMS = {_ITEMS};\n#define NOTHING {nothing}\n"
    return with_functions(dtype, constants + _HEAD + body, plus=TABLE["add"])
