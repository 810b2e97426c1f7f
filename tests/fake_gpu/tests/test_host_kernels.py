"""Kernels run on the host from NVRTC's PTX, and their faults are caught."""

from ctypes import c_double, c_float, c_int, c_longlong, c_ubyte

import numpy as np
import pytest

from tests.fake_gpu.tests.raw import Failed, cubin
from tests.tools import need_compiler

SCALE = """
extern "C" __global__ void __launch_bounds__(64) k(
    const float* __restrict__ x, float* y, float factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = factor * expf(x[i]);
}"""

VECTORS = """
struct __align__(16) Four { float v[4]; };
extern "C" __global__ void k(const float* x, float* y) {
  Four four = ((const Four*)x)[threadIdx.x];
  y[threadIdx.x] = four.v[0] + four.v[1] + four.v[2] + four.v[3];
}"""

CENTRE = """
__device__ __forceinline__ float warp_sum(float v) {
  for (int flip = 16; flip; flip /= 2) v += __shfl_xor_sync(~0u, v, flip);
  return v;
}
extern "C" __global__ void k(float* x) {
  __shared__ float sums[4], mean;
  float* mine = x + blockIdx.x * 128 + threadIdx.x;
  float sum = warp_sum(*mine);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads(); // first
  if (threadIdx.x == 0) mean = (sums[0] + sums[1] + sums[2] + sums[3]) / 128;
  __syncthreads(); // second
  *mine -= mean;
}"""

FLOAT16 = """
__device__ float cw_from_float16(unsigned short h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ unsigned short cw_to_float16(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
extern "C" __global__ void k(const float* x, unsigned short* narrow, float* wide) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  wide[i] = cw_from_float16(narrow[i] = cw_to_float16(x[i]));
}"""

X = np.linspace(-1, 1, 256, dtype=np.float32)


@pytest.fixture(autouse=True)
def compiler():
    need_compiler()


def test_a_kernel_matches_numpy(raw):
    y = raw.empty(X.nbytes)
    raw.launch(raw.load(SCALE)[1], [4], [64], raw.upload(X), y, c_float(3), c_int(250))
    assert raw.device.executed["kernel"] == 0
    result = raw.download(y, 256)
    np.testing.assert_allclose(result[:250], 3 * np.exp(X[:250]), rtol=1e-6)
    assert np.isnan(result[250:]).all()
    assert raw.device.sources == [SCALE]


def test_three_dimensions_scalars_tables_and_atomics(raw):
    source = """
    __device__ const int table[3] = {1, 10, 100};
    extern "C" __global__ void k(unsigned char a, double* sums, long long b, double c) {
      int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
      atomicAdd(sums + block, table[threadIdx.z] * (a * threadIdx.x + b * threadIdx.y + c));
      __threadfence();
    }"""
    sums = raw.upload(np.zeros(24))
    arguments = c_ubyte(3), sums, c_longlong(1 << 33), c_double(0.5)
    raw.launch(raw.load(source)[1], (2, 3, 4), (5, 2, 3), *arguments)
    assert (raw.download(sums, 24, np.float64) == 111 * (3 * 20 + 5 * 2**33 + 5)).all()


def test_float16_conversions_match_numpy(raw):
    exact = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = np.sort(exact[np.isfinite(exact)].astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    edges = np.float32([65519.9, 65520, -1e30, np.inf, np.nan, 1e-30])
    x = np.resize(np.concatenate([edges, exact, ties, np.nextafter(ties, 0)]), 768 * 256)
    narrow, wide = raw.empty(2 * x.size), raw.empty(4 * x.size)
    raw.launch(raw.load(FLOAT16)[1], [768], [256], raw.upload(x), narrow, wide)
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    np.testing.assert_array_equal(raw.download(narrow, x.size, np.float16), expected)
    np.testing.assert_array_equal(raw.download(wide, x.size), expected)


def centred(raw, source):
    x = raw.upload(X)
    raw.launch(raw.load(source)[1], [2], [128], x)
    rows = X.reshape(2, 128)
    return np.allclose(raw.download(x, (2, 128)), rows - rows.mean(1, keepdims=True), atol=1e-6)


def test_barriers_and_shuffles(raw):
    assert centred(raw, CENTRE)


def test_a_removed_barrier_gives_a_wrong_answer(raw):
    assert not centred(raw, CENTRE.replace("__syncthreads(); // first", ""))
    raw.caught("a barrier is missing")


def test_a_race_is_caught_even_where_the_answer_is_right(raw):
    centred(raw, CENTRE.replace("__syncthreads(); // second", ""))
    raw.caught("a barrier is missing")


def test_shuffling_down_past_the_warp_keeps_the_value(raw):
    source = """extern "C" __global__ void k(double* y) {
      y[threadIdx.x] = __shfl_down_sync(~0u, (double)threadIdx.x, 3);
    }"""
    y = raw.empty(64 * 8)
    raw.launch(raw.load(source)[1], [1], [64], y)
    expected = [lane + 3 if lane % 32 < 29 else lane for lane in range(64)]
    assert raw.download(y, 64, np.float64).tolist() == expected


@pytest.mark.parametrize(
    ("x_size", "y_size", "text"),
    [(255, 256, "reads out of bounds"), (256, 255, "writes out of bounds")],
)
def test_one_element_too_far(raw, x_size, y_size, text):
    x, y = raw.empty(4 * x_size), raw.empty(4 * y_size)
    raw.launch(raw.load(SCALE)[1], [4], [64], x, y, c_float(1), c_int(256))
    for _ in range(2):  # the error is sticky
        with pytest.raises(Failed, match="ILLEGAL_ADDRESS"):
            raw.cuStreamSynchronize(raw.stream)
    raw.caught(f"thread 63 of block 3 of k {text}: 4 bytes at offset 1020 of 1020")


def test_use_after_free(raw):
    x, y = raw.upload(X), raw.empty(X.nbytes)
    raw.cuMemFree(x)
    raw.launch(raw.load(SCALE)[1], [4], [64], x, y, c_float(1), c_int(256))
    with pytest.raises(Failed, match="ILLEGAL_ADDRESS"):
        raw.cuCtxSynchronize()
    raw.caught("freed device memory")


def test_a_misaligned_vector(raw):
    function, x, y = raw.load(VECTORS)[1], raw.upload(X), raw.empty(32)
    raw.launch(function, [1], [8], x + 16, y)
    np.testing.assert_allclose(raw.download(y, 8), X[4:36].reshape(8, 4).sum(1), rtol=1e-6)
    raw.launch(function, [1], [8], x + 8, y)
    with pytest.raises(Failed, match="MISALIGNED_ADDRESS"):
        raw.cuCtxSynchronize()
    raw.caught("misaligned access: 16 bytes at offset 8")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("y[0] = 7 / y[1];", "divides an integer by zero"),
        ("__shared__ int s[8]; s[y[0] + 64] = 1; y[1] = s[y[1]];", "writes out of bounds"),
        ("if (threadIdx.x) __syncthreads(); else *y = __shfl_xor_sync(3, 1, 1);", "never comes"),
    ],
)
def test_other_faults_do_not_crash(raw, body, text):
    function = raw.load(f'extern "C" __global__ void k(int* y) {{ {body} }}')[1]
    raw.launch(function, [1], [2], raw.upload(np.zeros(2, np.int32)))
    with pytest.raises(Failed):
        raw.cuCtxSynchronize()
    raw.caught(text)


@pytest.mark.parametrize(
    ("grid", "block"), [([0], [1]), ([1], [0]), ([1], [65]), ([1], [8, 9]), ([1, 65536], [1])]
)
def test_launch_limits(raw, grid, block):
    with pytest.raises(Failed, match="INVALID_VALUE"):
        raw.launch(raw.load(SCALE)[1], grid, block, 0, 0, c_float(1), c_int(0))
    raw.caught("the limit is")


def test_parameters_freeze_at_capture_and_memory_does_not(raw):
    function, x, y, factor = raw.load(SCALE)[1], raw.upload(X), raw.empty(4), c_float(2)
    raw.capture()
    raw.launch(function, [1], [1], x, y, factor, c_int(1))
    graph = raw.instantiate()
    factor.value = 5
    raw.cuMemsetD32Async(x, 0, 1, raw.stream)
    raw.cuGraphLaunch(graph, raw.stream)
    assert raw.download(y, 1) == 2


def test_unloading_a_module_with_work_pending(raw):
    module, function = raw.load(SCALE)
    raw.launch(function, [1], [1], 0, 0, c_float(1), c_int(0))
    raw.cuModuleUnload(module)
    raw.cuCtxSynchronize()
    raw.caught("its module was unloaded")


def test_a_cubin_for_another_card(raw):
    with pytest.raises(Failed, match="NO_BINARY_FOR_GPU"):
        raw.cuModuleLoadData(cubin(SCALE, 80))
    raw.caught("sm_80")
