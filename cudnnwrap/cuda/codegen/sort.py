"""The CUDA C of a stable merge sort of rows, which gives their indices.

Each element becomes an unsigned key with the wanted order. No block reads what another block of its
launch writes, so the order in which blocks run does not matter.
"""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.library.calls.kernels import infinity_bits

TILE = 2048
"""One block sorts this many elements in shared memory: short rows, or part of a long one."""

_UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}

_KEY = """typedef {bits} Bits;
typedef {key} Key;
constexpr int TILE = {tile}, THREADS = {threads};
constexpr Key SIGN = (Key)1 << (8 * sizeof(Bits) - 1);
__device__ __forceinline__ Key key_of(Key bits, bool descending, bool nan_first) {{
  {ascending}
  return descending ? ~key : key;
}}
"""
# Between launches, indices have 32 bits if those are enough.
_INDICES = """\
__device__ __forceinline__ void put(unsigned char* to, long long at, long long index, bool wide) {
  if (wide) ((long long*)to)[at] = index; else ((unsigned*)to)[at] = index;
}
"""
_FLOAT_KEY = """const Key magnitude = bits & (SIGN - 1);
  if (magnitude > {infinity}ULL) return nan_first ? (Key)0 : ~(Key)0;
  const Key key = bits & SIGN ? SIGN - magnitude : SIGN + magnitude;"""

# The rows are padded to a multiple of `width`, a power of two that divides TILE, and laid end to
# end. A bitonic network sorts each `width` slots. Ties go by the slot in which an element began,
# which makes the sort stable, and leaves the padding where it was.
_TILES = """extern "C" __global__ void sort_tiles(
    const unsigned char* x_bytes, unsigned char* key_bytes, unsigned char* index_bytes,
    long long rows, long long length, long long padded_length, long long width,
    long long descending, long long nan_first, long long wide) {
  __shared__ Key keys[TILE];
  __shared__ int origins[TILE];
  const long long first = (long long)blockIdx.x * TILE;
  for (int slot = threadIdx.x; slot < TILE; slot += THREADS) {
    const long long row = (first + slot) / padded_length, column = (first + slot) % padded_length;
    keys[slot] = row < rows && column < length
        ? key_of(((const Bits*)x_bytes)[row * length + column], descending, nan_first) : ~(Key)0;
    origins[slot] = slot;
  }
  __syncthreads();
  for (int size = 2; size <= width; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      // The first step compares mirror images, so that every comparison is an ascending one.
      const int partner = stride == size / 2 ? size - 1 : stride;
      for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (stride - 1)), high = low ^ partner;
        const Key a = keys[low], b = keys[high];
        const int i = origins[low], j = origins[high];
        if (a > b || (a == b && i > j)) {
          keys[low] = b; keys[high] = a;
          origins[low] = j; origins[high] = i;
        }
      }
      __syncthreads();
    }
  }
  for (int slot = threadIdx.x; slot < TILE; slot += THREADS) {
    const long long row = (first + slot) / padded_length, column = (first + slot) % padded_length;
    if (row >= rows || column >= length) continue;
    put(index_bytes, row * length + column, column - slot + origins[slot], wide);
    if (length > TILE) ((Key*)key_bytes)[row * length + column] = keys[slot];
  }
}"""

# Each row is made of sorted runs of `run` elements, a multiple of TILE. A block makes one tile of a
# merged pair. It finds how many elements before either end of that come from the left run, which
# wins ties (Green, McColl and Bader's merge path). Its threads then do the same within the tile.
_MERGE = """extern "C" __global__ void __launch_bounds__(THREADS) merge_runs(
    const unsigned char* __restrict__ key_bytes, const unsigned char* __restrict__ index_bytes,
    unsigned char* __restrict__ merged_key_bytes, unsigned char* __restrict__ merged_index_bytes,
    long long length, long long run, long long wide, long long is_last) {
  constexpr int ITEMS = TILE / THREADS;
  __shared__ Key keys[TILE];
  __shared__ __align__(16) unsigned short origins[TILE];
  __shared__ long long splits[2];
  const int thread = threadIdx.x;
  const unsigned tiles = (length + TILE - 1) / TILE;
  const long long column = (long long)(blockIdx.x % tiles) * TILE, pair = column & -2 * run;
  const long long first = blockIdx.x / tiles * length + pair, before = column - pair;
  const long long lefts = min(run, length - pair), rights = min(run, length - pair - lefts);
  const int count = min((long long)TILE, length - column);
  const Key* const left = (const Key*)key_bytes + first;
  if (thread < 64) {  // a warp for each end, whose lanes try 32 places at once
    const long long taken = before + thread / 32 * count;
    long long low = max(0LL, taken - rights), high = min(taken, lefts);
    while (low < high) {
      const long long step = (high - low + 31) >> 5, at = low + (thread % 32 + 1) * step - 1;
      const bool precedes = at < high && left[at] <= left[lefts + taken - 1 - at];
      low += __popc(__ballot_sync(0xffffffff, precedes)) * step;
      high = min(high, low + step - 1);
    }
    if (thread % 32 == 0) splits[thread / 32] = low;
  }
  __syncthreads();
  const int middle = splits[1] - splits[0];
  const long long from_left = splits[0], from_right = lefts + before - splits[0] - middle;
  const auto source = [&](int slot) { return slot + (slot < middle ? from_left : from_right); };
  #pragma unroll
  for (int n = 0, slot = thread; n < ITEMS; ++n, slot += THREADS)
    keys[slot] = left[source(min(slot, count - 1))];
  __syncthreads();
  const int taken = min(thread * ITEMS, count);
  int a = max(0, taken - (count - middle));
  for (int high = min(taken, middle); a < high;) {
    const int at = (a + high) >> 1;
    if (keys[at] <= keys[middle + taken - 1 - at]) a = at + 1; else high = at;
  }
  #pragma unroll
  for (int n = 0, b = middle + taken - a; n < ITEMS; ++n) {
    const bool is_left = a < middle && (b >= count || keys[a] <= keys[b]);
    origins[thread * ITEMS + n] = is_left ? a++ : b++;
  }
  __syncthreads();
  long long indices[ITEMS];
  #pragma unroll
  for (int n = 0; n < ITEMS; ++n) {
    const long long at = first + source(origins[min(n * THREADS + thread, count - 1)]);
    indices[n] = wide ? ((const long long*)index_bytes)[at] : ((const unsigned*)index_bytes)[at];
  }
  #pragma unroll
  for (int n = 0, slot = thread; n < ITEMS; ++n, slot += THREADS) {
    if (slot >= count) break;
    put(merged_index_bytes, first + before + slot, indices[n], wide || is_last);
    if (!is_last) ((Key*)merged_key_bytes)[first + before + slot] = keys[origins[slot]];
  }
}"""


def key_size(dtype: DataType) -> int:
    """In bytes."""
    return max(dtype.itemsize, 4)


def tiles(dtype: DataType) -> str:
    """The source of the function `sort_tiles`, which takes a block for each tile."""
    if dtype.is_float:
        ascending = _FLOAT_KEY.format(infinity=infinity_bits(dtype))
    else:
        ascending = f"const Key key = {'bits ^ SIGN' if dtype.dtype.kind == 'i' else 'bits'};"
    bits, key = _UNSIGNED[dtype.itemsize], _UNSIGNED[key_size(dtype)]
    head = _KEY.format(bits=bits, key=key, tile=TILE, threads=THREADS, ascending=ascending)
    return head + _INDICES + _TILES


def merge(dtype: DataType) -> str:
    """The source of the function `merge_runs`, which takes a block for each tile."""
    constants = f"constexpr int TILE = {TILE}, THREADS = {THREADS};"
    return f"typedef {_UNSIGNED[key_size(dtype)]} Key;\n{constants}\n{_INDICES}{_MERGE}"
