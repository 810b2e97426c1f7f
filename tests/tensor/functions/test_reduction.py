"""Reductions and running sums of many elements."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import assert_close, sample


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((600_000,), None),
        ((90_000, 6), 0),
        ((2, 270_001), 1),
        ((9000, 33), 1),
        ((63, 700, 8), 1),
        ((70, 3, 40, 40), (0, 2, 3)),
    ],
)
def test_large_reductions(h, shape, axis):
    x = sample(shape, np.float32)

    def statistics(x):
        centred = x - x.mean(axis, keepdims=True)
        return (centred * centred).sum(axis), x.max(axis), (x > 0).sum(axis), centred

    for actual, expected in zip(cw.jit(statistics)(x), statistics(x.astype(np.float64))):
        assert_close(actual, expected)


def test_long_running_sums_and_deterministic_scatter(make_handler):
    x, indices = sample((3, 2500, 2)), np.arange(900) % 7
    with make_handler(deterministic=True):
        assert_close(cw.cumsum(x, axis=1), x.cumsum(axis=1))
        gradient = cw.grad(lambda table: cw.embedding(indices, table).sum())(np.zeros((7, 3)))
        assert_close(gradient, np.bincount(indices)[:, None].repeat(3, axis=1))
