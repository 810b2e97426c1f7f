"""NaN and infinity: where they win, and where the gradient then goes."""

import numpy as np
import pytest

import cudnnwrap as cw


def gradient(function, array):
    return cw.grad(lambda x: function(x).sum())(np.float32(array)).tolist()


def test_nan_is_never_lost(h):
    x = np.array([[1, np.nan], [-np.inf, 2]], np.float32)
    for actual, expected in [
        (cw.relu(x), [[1, np.nan], [0, 2]]),
        (cw.maximum(0, x), [[1, np.nan], [0, 2]]),
        (cw.tensor(x).min(axis=1), [np.nan, -np.inf]),
        (cw.max_pool2d(x[None], 2), [[[np.nan]]]),
        (cw.tensor(x).astype(cw.DataType.BFLOAT16).astype(np.float16), x),
        (cw.tensor(x).argmax(axis=0), [0, 0]),
    ]:
        np.testing.assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize("extreme", [cw.max, cw.min])
def test_nan_gets_the_gradient_of_a_reduction(h, extreme):
    x = [[1, np.nan, 3], [np.nan, 0, np.nan], [2, 2, 2]]
    expected = np.array([[0, 1, 0], [0.5, 0, 0.5], [1 / 3] * 3])
    assert gradient(lambda x: extreme(x, axis=1), x) == pytest.approx(expected)


@pytest.mark.parametrize("extreme", [cw.maximum, cw.minimum])
def test_nan_gets_the_gradient_of_a_choice(h, extreme):
    x = [[np.nan, 1, 2], [1, np.nan, 2]]
    assert gradient(lambda x: extreme(x[0], x[1]), x) == [[1, 0, 0.5], [0, 1, 0.5]]


def test_infinities_of_complex_numbers(cpu):
    z = np.complex64([complex(np.inf, np.nan), 3e38 + 3e38j, complex(0, np.nan)])
    for name in ("isinf", "isfinite"):
        np.testing.assert_array_equal(getattr(cw, name)(z).numpy(), getattr(np, name)(z))
