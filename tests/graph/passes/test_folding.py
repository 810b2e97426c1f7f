"""Folding a scale into the filters changes no more than rounding."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.reference import sample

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


@pytest.mark.parametrize("write", ["assign", "update", "jit", "buffer", "load"])
def test_folded_filters_follow_their_variables(h, write):
    net = layers.Sequential(layers.Conv2d(3, 8, 3), layers.BatchNorm2d(8), layers.ReLU()).eval()
    infer, x = cw.jit(cw.no_grad()(net)), cw.tensor(sample((2, 3, 6, 6), np.float32))
    for number, (name, variable) in enumerate(
        [
            ("0.weight", net[0].weight),
            ("0.bias", net[0].bias),
            ("1.running_var", net[1].running_var),
        ]
    ):
        for _ in range(2):
            np.testing.assert_allclose(infer(x).numpy(), net(x).numpy(), atol=1e-5)
        new = abs(sample(variable.shape, np.float32, number)) + 0.5
        if write == "buffer":
            variable._memory.write(new, variable.descriptor)
        elif write == "load":
            net.load_state_dict({name: new}, strict=False)
        elif write == "jit":
            cw.jit(lambda value, variable=variable: variable.assign(value))(new)
        else:
            variable.assign(new if write == "assign" else cw.tensor(new))
    np.testing.assert_allclose(infer(x).numpy(), net(x).numpy(), rtol=1e-5, atol=1e-5)
    assert not any("sqrt" in label for label in infer.plan.steps)


def test_filters_that_come_from_no_input_are_not_folded(cpu):
    def function(x):
        scale = (1 / cw.arange(2)).reshape(2, 1, 1)
        return cw.conv2d(x, cw.ones((2, 2, 1, 1))) * scale

    assert both_ways(function, F([2, -1]).reshape(1, 2, 1, 1)) == [np.inf, 1]
