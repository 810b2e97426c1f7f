"""The model's walk, on kernels whose behaviour is known. They are compiled, and never run."""

import functools

import numpy as np
import pytest

from benchmarks.gpu_model import cubin, h100, kernel, sass
from benchmarks.gpu_model.launch import Launch, Region, region_address
from benchmarks.gpu_model.memory import bank_cycles
from benchmarks.gpu_model.steps import broken_limits, slowdown
from benchmarks.gpu_model.walk import Walk
from tests.tools import need_nvdisasm

SIDE = 4096
COUNT = SIDE * SIDE
SOURCE = r"""
#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, int n, long long m)
#define AT (blockIdx.x * blockDim.x + threadIdx.x)
KERNEL(copy) { ((float4*)y)[AT] = ((const float4*)x)[AT]; }
KERNEL(strided) { y[AT] = x[AT * n]; }
KERNEL(half_of_the_threads) { if (threadIdx.x < n) y[AT] = x[AT]; }
KERNEL(naive) { y[AT % n * n + AT / n] = x[AT]; }
template <int padding> __device__ void transpose(const float* x, float* y, int n) {
  __shared__ float tile[32][32 + padding];
  const int row = blockIdx.y * 32, column = blockIdx.x * 32, lane = threadIdx.x;
  #pragma unroll
  for (int k = 0; k < 32; k += 8)
    tile[threadIdx.y + k][lane] = x[(row + threadIdx.y + k) * n + column + lane];
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < 32; k += 8)
    y[(column + threadIdx.y + k) * n + row + lane] = tile[lane][threadIdx.y + k];
}
KERNEL(tiled) { transpose<1>(x, y, n); }
KERNEL(tiled_with_conflicts) { transpose<0>(x, y, n); }
KERNEL(polynomial) {
  float v = x[AT], sum = v;
  #pragma unroll 32
  for (int k = 0; k < n; ++k) sum = fmaf(sum, v, 2.0f);
  y[AT] = sum;
}
KERNEL(serial) {
  float sum = 0;
  #pragma unroll 1
  for (int k = 0; k < n; ++k) sum += x[k * 256 + threadIdx.x];
  y[AT] = sum;
}
KERNEL(read_twice) {
  const volatile float* row = x + (long long)blockIdx.x * n + threadIdx.x;
  float sum = 0;
  for (int pass = 0; pass < 2; ++pass) for (int k = 0; k < n; k += 256) sum += row[k];
  if (!threadIdx.x) y[blockIdx.x] = sum;
}
KERNEL(two_in_one) {
  if (blockIdx.x < 1) for (int k = 0; k < n; ++k) y[k * 256 + threadIdx.x] = 1;
  else y[AT] = 2;
}
KERNEL(gather) { y[AT] = y[((const int*)x)[AT]]; }
KERNEL(branch_on_data) { if (x[AT] > 0) y[AT] = 1; }
KERNEL(sine) { y[AT] = sin((double)x[AT]); }
KERNEL(unknown_address) { y[__match_any_sync(~0u, threadIdx.x)] = 1; }

// Each of these stores at the index that it has computed.
KERNEL(divide) { y[(int)(AT * 7919) / n + AT % (unsigned)n] = 1; }
KERNEL(divide_wide) { y[(AT * 123456789012LL + m / 3) / m + (AT * m + 5) % n] = 1; }
KERNEL(bits) {
  y[__popc(AT) + __clz(AT + n) + (__brev(AT) >> 20) + min(AT ^ n, 300) + (AT >> 2 & n)] = 1;
}
KERNEL(dot) { y[__dp2a_lo(AT, n + 256u, __dp4a(AT, 0x0302u, 1u))] = 1; }
KERNEL(shuffles) {
  const int a = __shfl_xor_sync(~0u, AT, 5), b = __shfl_up_sync(~0u, a, 1, 8);
  y[__shfl_down_sync(~0u, b, 3) + __shfl_sync(~0u, a, n) + __popc(__ballot_sync(~0u, a % 3))] = 1;
}
KERNEL(through_shared) {
  __shared__ int other[256];
  int steps = 0;
  for (int v = threadIdx.x + 1; v != 1; v = v % 2 ? 3 * v + 1 : v / 2) ++steps;
  other[threadIdx.x] = steps;
  __syncthreads();
  y[other[255 - threadIdx.x]] = 1;
}
"""


@pytest.fixture(autouse=True)
def _tools():
    need_nvdisasm()


def launch(name, grid, n=0, m=0, block=(256, 1, 1), count=COUNT, dtype="float32"):
    regions = Region(dtype, 4 * count, 4 * count), Region("float32", 4 * count, 4 * count)
    arguments = region_address(0), region_address(1), n, m
    return Launch(
        SOURCE, name, (*np.atleast_1d(grid).tolist(), 1, 1)[:3], block, 0, arguments, regions
    )


@functools.cache
def compiled():
    binaries = cubin.kernels_of(SOURCE)
    return binaries, sass.disassemble([x.code for x in binaries.values()])


def estimate(name, *arguments, **options):
    binaries, codes = compiled()
    binary = binaries[name]
    return kernel.estimate(binary, codes[binary.code], launch(name, *arguments, **options))


def test_a_copy_takes_the_time_of_its_bytes():
    copy = estimate("copy", COUNT // 1024)
    assert (copy.nbytes, copy.sector_use, copy.bound) == (8 * COUNT, 1, "dram")
    assert copy.seconds == pytest.approx(8 * COUNT / 3e12 + 1.5e-6)
    assert not copy.assumptions and not broken_limits(copy, finishes_reduction=False)


@pytest.mark.parametrize("stride", [2, 4])
def test_a_strided_copy_pays_for_whole_sectors(stride):
    strided = estimate("strided", COUNT // stride // 256, stride)
    assert strided.nbytes == 8 * COUNT // stride
    assert strided.sector_use == pytest.approx(2 / (1 + stride))
    assert strided.bounds["dram"] == pytest.approx(4 * (COUNT + COUNT // stride) / 3e12)
    assert "of each sector" in broken_limits(strided, False)[0]


def test_threads_that_are_turned_off_move_nothing():
    assert estimate("half_of_the_threads", COUNT // 256, 128).nbytes == 4 * COUNT


def test_a_naive_transpose_breaks_both_limits_and_a_tiled_one_neither():
    naive = estimate("naive", COUNT // 256, SIDE)
    assert (naive.nbytes, naive.sector_use) == (8 * COUNT, pytest.approx(2 / 9))
    assert len(broken_limits(naive, False)) == 2
    tiled = estimate("tiled", (SIDE // 32,) * 2, SIDE, block=(32, 8, 1))
    assert (tiled.nbytes, tiled.sector_use, tiled.bank_conflicts) == (8 * COUNT, 1, 0)
    assert slowdown(tiled) == pytest.approx(1) and not tiled.assumptions


def test_reading_a_column_of_a_tile_without_padding_takes_32_cycles():
    tiled = estimate("tiled_with_conflicts", (SIDE // 32,) * 2, SIDE, block=(32, 8, 1))
    assert tiled.bank_conflicts == 31 * COUNT // 32 and tiled.bound == "l1"


@pytest.mark.parametrize(
    ("size", "stride", "cycles"),
    [(4, 0, 1), (4, 4, 1), (2, 2, 1), (4, 8, 2), (4, 132, 1), (8, 8, 2), (16, 16, 4), (16, 32, 8)],
)
def test_the_cycles_of_a_warp_in_shared_memory(size, stride, cycles):
    assert bank_cycles(np.arange(32), stride * np.arange(32), size)[0] == cycles


def test_a_long_polynomial_runs_at_the_peak_rate_of_float32():
    polynomial = estimate("polynomial", COUNT // 256, 2048)
    at_peak = COUNT * 2048 / (132 * 128 * h100.CLOCK)
    assert polynomial.bound == "issue" and 1 < polynomial.bounds["issue"] / at_peak < 1.15


def test_one_block_waits_for_each_load_in_turn():
    serial = estimate("serial", 1, 100)
    assert serial.bound == "latency"
    assert 1 < serial.bounds["latency"] * h100.CLOCK / (100 * h100.DRAM_LATENCY) < 1.1
    assert "to finish a reduction" in broken_limits(serial, finishes_reduction=True)[0]
    assert not broken_limits(serial, finishes_reduction=False)


@pytest.mark.parametrize(("length", "least", "most"), [(1 << 10, 1, 1.01), (1 << 17, 1.8, 2)])
def test_a_row_is_fetched_again_only_if_the_caches_cannot_hold_it(length, least, most):
    rows = 1 << 14
    twice = estimate("read_twice", rows, length, count=rows * length)
    assert least <= twice.bounds["dram"] * 3e12 / twice.nbytes <= most


def test_one_block_with_a_path_of_its_own_is_not_missed():
    assert estimate("two_in_one", 10_000, 500).nbytes == (500 + 9_999) * 1024


def test_what_depends_on_data_is_said():
    gather = estimate("gather", COUNT // 256, dtype="int32")
    assert gather.assumptions == ["addresses depend on data: each index names another row"]
    assert gather.bounds["l2"] * h100.L2_RATE == pytest.approx(COUNT * (4 + 32 + 4), rel=0.01)
    branch = estimate("branch_on_data", COUNT // 256)
    assert branch.assumptions == ["branches depend on data: floats are 1, and integers 0"]
    assert branch.nbytes == 8 * COUNT
    assert any("no operand" in text for text in estimate("sine", 1).assumptions)
    unknown = estimate("unknown_address", 1).assumptions
    assert "addresses depend" in unknown[0] and "no rule for MATCH" in unknown[1]


def test_a_kernel_that_cannot_be_walked_does_not_pass():
    (broken,) = broken_limits(estimate("strided", COUNT // 256, 4), False)
    assert broken == "it cannot be walked: LDG is out of the bounds of operand 0"


def _shuffled(at):
    lane, a = at % 32, at ^ 5
    b = np.where(lane % 8, np.roll(a, 1), a)
    votes = (a % 3 > 0).reshape(-1, 32).sum(1).repeat(32)
    return np.where(lane < 29, np.roll(b, -3), b) + a[7::32].repeat(32) + votes


def _bits(at):
    def one(x):
        reversed_bits = int(f"{x:032b}"[::-1], 2)
        counts = x.bit_count() + 32 - (x + 7).bit_length()
        return counts + (reversed_bits >> 20) + min(x ^ 7, 300) + (x >> 2 & 7)

    return list(map(one, at.tolist()))


def _collatz(v):
    return v != 1 and 1 + _collatz(3 * v + 1 if v % 2 else v // 2)


WIDE = 98765432109
INDICES = {
    "divide": lambda at: at * 7919 // 7 + at % 7,
    "divide_wide": lambda at: (at * 123456789012 + WIDE // 3) // WIDE + (at * WIDE + 5) % 7,
    "bits": _bits,
    "dot": lambda at: 7 * at + 2 * (at % 256) + 3 * (at // 256) + 1,
    "shuffles": _shuffled,
    "through_shared": lambda at: [_collatz(256 - x % 256) for x in at.tolist()],
}


@pytest.mark.parametrize("name", INDICES)
def test_integers_are_exact(name):
    binaries, codes = compiled()
    binary, blocks = binaries[name], [0, 1, 2]
    walk = Walk(binary, codes[binary.code], launch(name, 3, 7, WIDE), blocks, range(3))
    walk.run()
    (store,) = walk.memory.accesses
    assert (store.offsets // 4).tolist() == list(INDICES[name](np.arange(768)))
    assert not walk.assumptions
