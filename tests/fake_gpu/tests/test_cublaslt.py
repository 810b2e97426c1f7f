"""The fake cuBLASLt."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_uint64

import numpy as np
import pytest

from tests.fake_gpu.cublaslt import Heuristic
from tests.fake_gpu.tests.raw import Failed

R_32F, R_16F, COMPUTE_32F, FAST_TF32 = 0, 2, 68, 77
TRANSA, EPILOGUE, BIAS_POINTER = 3, 7, 8
BATCH_COUNT, BATCH_OFFSET, MAX_WORKSPACE = 5, 6, 1

_random = np.random.default_rng(2)
A, B, C = (_random.normal(size=(2, *s)).astype(np.float32) for s in [(3, 5), (5, 4), (3, 4)])
PRODUCT = A.astype(float) @ B


class Product:
    """D = 2 A B + beta D, for a batch of two. A is row-major, so it is given transposed."""

    def __init__(self, raw, compute=COMPUTE_32F, a_leading=5, a_type=R_32F):
        self.raw, self.handle = raw, raw.create("cublasLtCreate")
        self.operation = raw.create("cublasLtMatmulDescCreate", compute, R_32F)
        self.set("MatmulDesc", self.operation, TRANSA, c_int(1))
        self.a, self.b, self.d = raw.upload(A), raw.upload(B.mT), raw.upload(C.mT)
        self.alpha, self.beta = c_float(2), c_float(0)
        shapes = (a_type, 5, 3, a_leading), (R_32F, 5, 4, 5), (R_32F, 3, 4, 3)
        self.layouts = [self._layout(*shape) for shape in shapes]

    def set(self, kind, descriptor, attribute, value):
        set_attribute = getattr(self.raw, f"cublasLt{kind}SetAttribute")
        set_attribute(descriptor, attribute, byref(value), ctypes.sizeof(value))

    def _layout(self, data, rows, columns, leading):
        layout = self.raw.create("cublasLtMatrixLayoutCreate", data, rows, columns, leading)
        self.set("MatrixLayout", layout, BATCH_COUNT, c_int(2))
        self.set("MatrixLayout", layout, BATCH_OFFSET, c_int64(rows * columns))
        return layout

    def enqueue(self, shortfall=0):
        raw, (a, b, d), best = self.raw, self.layouts, Heuristic()
        preference = raw.create("cublasLtMatmulPreferenceCreate")
        self.set("MatmulPreference", preference, MAX_WORKSPACE, c_uint64(1 << 20))
        problem = self.handle, self.operation
        raw.cublasLtMatmulAlgoGetHeuristic(*problem, a, b, d, d, preference, 1, best, c_int())
        size = best.workspace - shortfall
        raw.cublasLtMatmul(
            *(*problem, byref(self.alpha), self.a, a, self.b, b),
            *(byref(self.beta), self.d, d, self.d, d),
            *(best.algorithm, raw.empty(size), size, int(raw.stream)),
        )

    def result(self):
        return self.raw.download(self.d, (2, 4, 3)).mT


def test_scalars_freeze_at_capture(raw):
    product = Product(raw)
    product.beta.value = 1
    raw.capture("RELAXED")
    product.enqueue()
    graph = raw.instantiate()
    product.alpha.value = product.beta.value = 100
    for _ in range(2):
        raw.cuGraphLaunch(graph, raw.stream)
    np.testing.assert_allclose(product.result(), 4 * PRODUCT + C, atol=1e-5)


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (2, lambda d, bias: d.clip(0)),
        (4, lambda d, bias: d + bias),
        (6, lambda d, bias: (d + bias).clip(0)),
        (32, lambda d, bias: d / (1 + np.exp(-1.5957691 * d - 0.0713548 * d**3))),
    ],
)
def test_epilogues(raw, epilogue, expected):
    product, bias = Product(raw), np.float32([[1], [-2], [3]])
    product.set("MatmulDesc", product.operation, EPILOGUE, c_int(epilogue))
    product.set("MatmulDesc", product.operation, BIAS_POINTER, c_uint64(raw.upload(bias)))
    product.enqueue()
    np.testing.assert_allclose(product.result(), expected(2 * PRODUCT, bias), atol=1e-5)


def test_tf32_shows(raw):
    product = Product(raw, FAST_TF32)
    product.enqueue()
    assert 1e-4 < abs(product.result() - 2 * PRODUCT).max() < 1e-1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"a_leading": 4}, "the leading dimension of A is 4"),
        ({"a_leading": 6}, "A is out of bounds"),
        ({"a_type": R_16F}, "no product has the types"),
    ],
)
def test_wrong_layouts(raw, options, text):
    with pytest.raises(Failed):
        Product(raw, **options).enqueue()
    raw.caught(text)


def test_a_workspace_that_is_too_small(raw):
    with pytest.raises(Failed):
        Product(raw).enqueue(shortfall=1)
    raw.caught("are needed")


def test_less_alignment_than_the_preference_promised(raw):
    product = Product(raw)
    product.a = raw.empty(1024) + 16
    with pytest.raises(Failed):
        product.enqueue()
    raw.caught("A is misaligned")
