"""Max pooling of equal values, and of windows that overlap the padding."""

import numpy as np

import cudnnwrap as cw
from tests.both_ways import both_ways, with_gradient


@both_ways
def test_the_first_of_equal_values_gets_the_gradient(h, run):
    _, gradient = with_gradient(run, lambda x: cw.max_pool2d(x, 2), np.ones((1, 1, 2, 2)))
    assert gradient.ravel().tolist() == [1, 0, 0, 0]


@both_ways
def test_ceil_mode_adds_no_window_of_padding_alone(h, run):
    x = -np.arange(25).reshape(1, 1, 5, 5)
    y, _ = with_gradient(run, lambda x: cw.max_pool2d(x, 2, 2, 1, ceil_mode=True), x)
    assert (-y[0, 0]).tolist() == [[0, 1, 3], [5, 6, 8], [15, 16, 18]]
