import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import FLOATS, assert_close, sample


def operand(h, shape, dtype, transposed, seed):
    descriptor = cw.TensorDescriptor(shape, dtype)
    if transposed:
        descriptor = cw.TensorDescriptor(descriptor.transpose().shape, dtype).transpose()
    array = sample(shape, dtype, seed)
    return array.astype(np.float64), descriptor, h.buffer(array, descriptor)


def check(h, a_shape, b_shape, dtype=cw.DataType.FLOAT32, transposed=(False, False), **scales):
    a, a_layout, a_buf = operand(h, a_shape, dtype, transposed[0], 1)
    b, b_layout, b_buf = operand(h, b_shape, dtype, transposed[1], 2)
    product = h.cublas.matmul(a_layout, b_layout)
    before = (
        sample(product.output.shape, dtype) if scales else np.full(product.output.shape, np.nan)
    )
    c_buf = h.buffer(before, product.output)
    product(a_buf, b_buf, c_buf, **scales)
    expected = scales["alpha"] * a @ b + scales["beta"] * before if scales else a @ b
    assert_close(c_buf.read(product.output), expected)


@pytest.mark.parametrize("transposed", [(a, b) for a in (False, True) for b in (False, True)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_types_and_transposes(h, dtype, transposed):
    check(h, (5, 7), (7, 3), dtype, transposed)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((1, 6), (6, 4)),
        ((4, 1), (1, 6)),
        ((3, 4, 5), (3, 5, 2)),
        ((3, 4, 5), (5, 2)),
        ((4, 5), (3, 5, 2)),
        ((301, 200), (200, 150)),
        ((101, 300), (300, 401)),
    ],
)
def test_shapes(h, a, b):
    check(h, a, b)
    check(h, a, b, transposed=(True, True))


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_alpha_and_beta(h, dtype):
    check(h, (5, 7), (7, 3), dtype, alpha=-1.5, beta=0.25)


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (cw.TensorDescriptor((4, 3)), "5 columns do not match 4 rows"),
        (cw.TensorDescriptor((5,)), "must be a matrix"),
        (cw.TensorDescriptor((5, 3), strides=(2, 1)), "do not overlap"),
        (cw.TensorDescriptor((5, 3), cw.DataType.INT32), "one floating-point type"),
    ],
)
def test_wrong_descriptors_are_refused(h, b, words):
    with pytest.raises(cw.Error, match=words):
        h.cublas.matmul(cw.TensorDescriptor((2, 5)), b)
