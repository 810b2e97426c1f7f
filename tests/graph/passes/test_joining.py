"""The gradient of a split becomes a concatenation."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.graph.ops.slicing import AxisSlice, replace_slice
from cudnnwrap.graph.passes.joining import join_slices
from tests.graph.graphs import an_input, laid_out, op_names
from tests.reference import sample


def joins(*columns, whole=None):
    whole = zeros((3, 6), cw.DataType.FLOAT32) if whole is None else whole
    slices = [(AxisSlice(0, 3), AxisSlice.of(taken, 6)) for taken in columns]
    first, *others = (replace_slice(whole, an_input(3, each[1].length), each) for each in slices)
    return "concatenate" in op_names(join_slices(laid_out(sum(others, first))))


def test_parts_that_cover_an_axis_once_are_joined_in_any_order():
    assert joins(np.s_[4:], np.s_[:1], np.s_[1:4])


@pytest.mark.parametrize(
    "columns",
    [np.s_[:2, 3:], np.s_[:4, 2:], np.s_[:2, 2:5], np.s_[::2, 3:], np.s_[2::-1, 3:], np.s_[:3, :3]],
)
def test_gaps_overlaps_and_steps_stay_a_sum(columns):
    assert not joins(*columns)


def test_parts_among_other_values_than_zeros_stay_a_sum():
    assert not joins(np.s_[:3], np.s_[3:], whole=an_input(3, 6))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_gradient_of_a_split(axis):
    def loss(x):
        a, b, c = cw.split(x, [1, 3], axis)
        return (c**3).sum() + a.sum() + (b * b).sum()

    x = sample((4, 5, 6), np.float32)
    a, b, c = np.split(x, [1, 3], axis)
    expected = np.concatenate([np.ones_like(a), 2 * b, 3 * c**2], axis)
    np.testing.assert_allclose(cw.jit(cw.grad(loss))(x).numpy(), expected, rtol=1e-6)


def test_half_parts_go_straight_to_the_order_in_which_they_were_split():
    def loss(x):
        q, k, v = cw.unstack(x.reshape(4, 3, 6).transpose(1, 0, 2))
        return (q * k * v).sum()

    x = np.arange(72, dtype=np.float16).reshape(4, 3, 6) % 5
    step = cw.jit(cw.grad(loss))
    expected = np.stack([x[:, 1] * x[:, 2], x[:, 0] * x[:, 2], x[:, 0] * x[:, 1]], 1)
    np.testing.assert_array_equal(step(x.reshape(4, 18)).numpy(), expected.reshape(4, 18))
    assert "where" not in str(step.plan) and "copy" not in str(step.plan)
