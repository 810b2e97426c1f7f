"""Clipping and max-norm, also where squares would overflow or vanish though the result fits."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways
from tests.layers.trainers.common import variable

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


@both_ways
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_value": 3.5}, [3, -3.5]),
        ({"clip_norm": 1}, [0.6, -0.8]),
        ({"clip_norm": 9}, [3, -4]),
    ],
)
def test_clipping(cpu, run, options, expected):
    a, b = variable(0), variable(0)
    a.grad, b.grad = [-3], [4]
    run(layers.SGD([{"params": a}, {"params": b}], lr=1, **options).step)()
    assert [a.item(), b.item()] == pytest.approx(expected)


@both_ways
def test_max_norm(cpu, run):
    w, bias = variable([3, 4], [0.3, 0.4], [0, 0]), variable(7)
    w.grad, bias.grad = np.zeros((3, 2)), [0]
    run(layers.SGD([w, bias], project=layers.MaxNorm(1)).step)()
    np.testing.assert_allclose(w.numpy(), [[0.6, 0.8], [0.3, 0.4], [0, 0]], rtol=1e-6)
    assert bias.item() == 7
