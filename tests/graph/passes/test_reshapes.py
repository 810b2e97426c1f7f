"""Elementwise ops before a reshape fuse with what follows it."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.composed.shaping import repeated
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.passes import reshapes
from tests.graph.graphs import an_input, labels, laid_out
from tests.reference import sample


@pytest.fixture(autouse=True)
def small_tensors_too(monkeypatch):
    monkeypatch.setattr(reshapes, "LAUNCH_BOUND_SIZE", 0)


def test_a_bias_fuses_with_a_reduction_after_a_reshape():
    y = reshape(an_input(4, 6, 10) * 2 + an_input(10), (24, 10))
    assert labels(cw.current_handler(), [y.reduce("max", (1,))]) == [
        "kernel [24, 10]: multiply add max"
    ]


def test_a_value_with_another_user_is_computed_once():
    x = an_input(4, 6, 10) * 2
    steps = labels(cw.current_handler(), [reshape(x, (24, 10)).reduce("max", (1,)), x + 1])
    assert sum("multiply" in step for step in steps) == 1


def test_two_reshapes_that_undo_each_other_store_nothing():
    x = an_input(24, 10)
    y = reshape(reshape(x - x.reduce("max", (1,)), (4, 6, 10)), (24, 10)) * 2
    assert len(labels(cw.current_handler(), [y])) == 1


def test_the_values_with_operands_that_broadcast_or_are_transposed():
    x, row, column, other = (sample(s, np.float32) for s in ((4, 6, 10), (10,), (4, 1, 1), (10, 6)))

    def function(x, row, column, other):
        splits = (x * row + column + other.T + 1).reshape(4, 2, 3, 5, 2).sum((1, 4))
        return splits, (x - row).reshape(24, 10).sum(0), (x - column).reshape(24, 10).sum(1)

    for found, expected in zip(
        cw.jit(function)(x, row, column, other), function(x, row, column, other)
    ):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)


def test_upsampled_pictures_stay_channels_last():
    x = sample((2, 4, 5, 3), np.float32)
    y = cw.interpolate(cw.tensor(x).transpose(0, 3, 1, 2), scale_factor=2)
    pictures = an_input(2, 3, 4, 5, order=(0, 2, 3, 1))
    (node,) = laid_out(repeated(pictures, whole=(1, 1, 1, 1), each=(1, 1, 2, 2)))
    assert node.descriptor.order == (0, 2, 3, 1)
    np.testing.assert_array_equal(y.numpy(), x.repeat(2, 1).repeat(2, 2).transpose(0, 3, 1, 2))
