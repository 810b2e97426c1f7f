"""The fake cuBLAS's vectors, and the epilogues of cuBLASLt."""

from ctypes import byref, c_double, c_float, c_int, c_uint64, c_void_p

import numpy as np
import pytest

from tests.fake_gpu.cublaslt import Heuristic
from tests.fake_gpu.matmul import DTYPES
from tests.fake_gpu.tests.legacy import refused
from tests.fake_gpu.tests.raw import Failed
from tests.fake_gpu.tests.test_cublaslt import BIAS_POINTER, EPILOGUE, Product

R_32F, R_64F, R_16F, R_16BF = DTYPES
DEVICE, WORKSPACE = 1, 16 << 10
RELU, BIAS = 2, 4


@pytest.fixture
def blas(raw):
    """Calls a function of cuBLAS, with a handle on the stream of `raw`."""
    (library, _), handle = raw.device.open_library("cublas"), c_void_p()
    assert not library["cublasCreate_v2"](handle)

    def call(name, *arguments):
        if status := library[f"cublas{name}"](handle, *arguments):
            raise Failed(status)

    call("SetStream_v2", int(raw.stream))
    return call


@pytest.mark.parametrize("data", DTYPES)
def test_scalars_on_the_host(raw, blas, data):
    dtype, (wide, scale) = DTYPES[data], (R_64F, c_double) if data == R_64F else (R_32F, c_float)
    x, y = raw.upload(np.array([1, 9, 2], dtype)), raw.upload(np.array([2, 6], dtype))
    alpha, result = scale(2), np.zeros(1, dtype)
    blas("AxpyEx", 2, byref(alpha), wide, x, data, -2, y, data, 1, wide)
    alpha.value = 0.5
    blas("ScalEx", 2, byref(alpha), wide, y, data, 1, wide)
    assert not raw.device.executed
    blas("Nrm2Ex", 2, y, data, 1, result.ctypes.data, data, wide)
    assert result[0] == 5
    blas("DotEx", 2, x, data, 2, y, data, 1, result.ctypes.data, data, wide)
    assert result[0] == 11


def test_scalars_on_the_device_are_read_at_each_replay(raw, blas):
    x, norm = raw.upload(np.float32([3, 4])), raw.empty(4)
    blas("SetPointerMode_v2", DEVICE)
    blas("SetWorkspace_v2", raw.empty(WORKSPACE), WORKSPACE)
    raw.capture()
    blas("Nrm2Ex", 2, x, R_32F, 1, norm, R_32F, R_32F)
    blas("ScalEx", 2, norm, R_32F, x, R_32F, 1, R_32F)
    graph = raw.instantiate()
    for _ in range(2):
        raw.cuGraphLaunch(graph, raw.stream)
    assert raw.download(x, 2).tolist() == [375, 500]


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (2, 5e200)])
def test_a_norm_may_be_empty_and_does_not_overflow(raw, blas, count, expected):
    result = c_double(1)
    blas("Nrm2Ex", count, raw.upload([3e200, 4e200]), R_64F, 1, byref(result), R_64F, R_64F)
    assert result.value == pytest.approx(expected)


@pytest.mark.parametrize("text", ["on the host", "without a user workspace"])
def test_what_a_capture_refuses(raw, blas, text):
    x, result = raw.empty(4), byref(c_float())
    blas("SetWorkspace_v2", raw.empty(WORKSPACE), WORKSPACE)
    if "workspace" in text:
        result = raw.empty(4)
        blas("SetPointerMode_v2", DEVICE)
        blas("SetStream_v2", int(raw.stream))
    raw.capture()
    refused(raw, text, blas, "Nrm2Ex", 1, x, R_32F, 1, result, R_32F, R_32F)


def test_faults(raw, blas):
    x, one = raw.empty(1024), byref(c_float(1))
    refused(raw, "misaligned", blas, "SetWorkspace_v2", x + 128, 128)
    refused(raw, "no call stores", blas, "Nrm2Ex", 1, x, R_16F, 1, one, R_32F, R_32F)
    refused(raw, "no call stores", blas, "ScalEx", 1, one, R_16F, x, R_16F, 1, R_32F)
    refused(raw, "out of bounds", blas, "ScalEx", 257, one, R_32F, x, R_32F, 1, R_32F)
    refused(raw, "mode is HOST", blas, "ScalEx", 1, x, R_32F, x, R_32F, 1, R_32F)
    refused(raw, "overlaps", blas, "AxpyEx", 2, one, R_32F, x, R_32F, 1, x + 4, R_32F, 1, R_32F)
    blas("SetPointerMode_v2", DEVICE)
    refused(raw, "alpha is out of bounds", blas, "ScalEx", 1, one, R_32F, x, R_32F, 1, R_32F)


def test_the_bias_is_read_at_each_call_and_held_to_what_the_heuristic_saw(raw):
    product, biases, best = Product(raw), raw.upload(np.arange(128, dtype="f4")), Heuristic()
    (a, b, d), problem = product.layouts, (product.handle, product.operation)

    def multiply(offset):
        product.set("MatmulDesc", product.operation, BIAS_POINTER, c_uint64(biases + offset))
        raw.cublasLtMatmul(
            *(*problem, byref(c_float(0)), product.a, a, product.b, b),
            *(byref(c_float(1 if offset == 32 else 0)), product.d, d, product.d, d),
            *(best.algorithm, None, 0, int(raw.stream)),
        )

    product.set("MatmulDesc", product.operation, EPILOGUE, c_int(BIAS))
    product.set("MatmulDesc", product.operation, BIAS_POINTER, c_uint64(16))
    preference = raw.create("cublasLtMatmulPreferenceCreate")
    raw.cublasLtMatmulAlgoGetHeuristic(*problem, a, b, d, d, preference, 1, best, c_int())
    multiply(16)
    multiply(32)  # adds to the first
    assert product.result()[0, :, 0].tolist() == [4 + 8, 5 + 9, 6 + 10]
    refused(raw, "the bias is misaligned", multiply, 8)


def test_the_relu_epilogue_loses_nan(raw):
    product = Product(raw)
    product.alpha.value = np.nan
    product.set("MatmulDesc", product.operation, EPILOGUE, c_int(RELU))
    product.enqueue()
    assert not product.result().any()
