"""Norms and squares that would overflow or vanish, though the result fits."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.layers.trainers.test_trainers import both_ways

BFLOAT16 = cw.DataType.BFLOAT16.dtype


def clipped(run, dtype, gradient, limit):
    """The update of four weights of 0, which are two parameters."""
    weights = [cw.Variable(np.zeros(size, dtype)) for size in (3, 1)]
    for weight in weights:
        weight.grad = np.full(weight.shape, gradient, dtype)
    run(layers.SGD(weights, lr=1, clip_norm=limit).step)()
    return np.concatenate([weight.numpy() for weight in weights]).astype(np.float64)


@both_ways
@pytest.mark.parametrize(("dtype", "gradient"), [(np.float32, 1e19), (np.float64, 1e308)])
def test_huge_gradients(h, run, dtype, gradient):
    np.testing.assert_allclose(clipped(run, dtype, gradient, 1), -0.5, rtol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "gradient", "limit", "expected"),
    [
        (np.float32, 3e38, 2e-20, 1e-20),
        (np.float32, 1e-25, 2e-30, 1e-30),
        (np.float32, 1e-9, 1e-8, 1e-9),
        (np.float32, 0, 1, 0),
        (np.float64, 1e-200, 2e-210, 1e-210),
        (np.float64, 1e-200, 1e30, 1e-200),
        (np.float64, 0, 1, 0),
        (np.float16, 60000, 1, 0.5),
        (BFLOAT16, 1e38, 1, 0.5),
    ],
)
def test_the_ends_of_each_type(cpu, dtype, gradient, limit, expected):
    np.testing.assert_allclose(clipped(cw.jit, dtype, gradient, limit), -expected, rtol=2e-6)


@pytest.mark.parametrize(("dtype", "huge"), [(np.float32, 1e30), (np.float64, 1e300)])
def test_max_norm_of_huge_and_tiny_rows(cpu, dtype, huge):
    weight = cw.tensor(np.array([[3 * huge, 4 * huge], [3 / huge, 4 / huge]], dtype))
    for limit, expected in [(1, [[1], [5 / huge]]), (1 / huge, [[1 / huge]] * 2)]:
        result = layers.MaxNorm(limit)(weight).numpy()
        np.testing.assert_allclose(result, np.multiply(expected, [0.6, 0.8]), rtol=1e-6)


def test_penalties_and_moments_of_huge_values(cpu):
    weight = cw.Variable(np.float32([1e20]))
    assert layers.SGD([weight], weight_decay=2e-5).penalties().l2.item() == pytest.approx(1e35)
    weight.assign(0).grad = [1e20]
    layers.Adam([weight], lr=0.5).step()
    assert weight.item() == pytest.approx(-0.5)
