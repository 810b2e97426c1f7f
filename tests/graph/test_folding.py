"""Folding a scale into the filters changes no more than rounding."""

import numpy as np
import pytest

import cudnnwrap as cw

F = np.float32


def both_ways(function, *arrays):
    tensors = [cw.tensor(x) for x in arrays]
    jitted = cw.jit(function)
    plain, compiled = function(*tensors).numpy(), jitted(*tensors).numpy()
    np.testing.assert_array_equal(compiled.astype(float), plain.astype(float))
    return compiled.ravel().tolist()


def channels(*values):
    return cw.Variable(F(values).reshape(-1, 1, 1), requires_grad=False)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(np.float16, [1024, np.inf]), ("bfloat16", [1024, 35072]), (np.float64, [1024.5, 35000])],
)
def test_a_cast_in_between_is_kept(h, dtype, expected):
    w, gain = cw.ones((2, 1, 1, 1)), channels(0.5, 0.5)

    def rounded(x):
        return cw.conv2d(x, w).astype(dtype).astype(F) * gain

    assert both_ways(rounded, F([[[[2049, 70000]]]])) == 2 * expected


def test_so_is_a_rounding_in_the_convolutions_own_type(h):
    w, gain, shift = cw.ones((2, 1, 1, 1), "bfloat16"), channels(257, 1), channels(256, 0)

    def rounded(x):
        return ((cw.conv2d(x, w) * gain).astype("bfloat16") - shift).astype("bfloat16")

    assert both_ways(rounded, np.ones((1, 1, 1, 2), "bfloat16")) == [0, 0, 1, 1]


def test_scales_that_do_not_fit_the_filters_are_applied_afterwards(h):
    w, gain = cw.tensor(F([[2, -1], [2**100, 0]]).reshape(2, 2, 1, 1)), channels(2, 1)
    x = cw.full((1, 2, 3, 3), 2.0**-100)
    scaled = cw.jit(lambda x: cw.conv2d(x, w) * gain)
    for values, expected in [
        ((2, 1), [2**-99, 1]),
        ((np.inf, 1), [np.inf, 1]),
        ((1, 2**100), [2**-100, 2**100]),
        ((4, 3), [2**-98, 3]),
    ]:
        gain.assign(F(values).reshape(2, 1, 1))
        for _ in range(2):
            assert scaled(x)[0, :, 1, 1].tolist() == expected
    assert "multiply" not in str(scaled.plan.steps)
