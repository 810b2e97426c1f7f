"""For tests that run once as plain calls and once under jit."""

import numpy as np
import pytest

import cudnnwrap as cw


def plain(function):
    return function


both_ways = pytest.mark.parametrize("run", [plain, cw.jit], ids=["plain", "jitted"])
"""Gives a test `run`, which wraps a function."""


def with_gradient(run, function, array):
    """The function's value, and the gradient of its elements weighted by 1, 2, 3, ..."""
    x = cw.Variable(np.asarray(array, np.float32))

    def both():
        y = function(x)
        (y * np.arange(1, y.size + 1, dtype=np.float32).reshape(y.shape)).sum().backward()
        return y

    return run(both)().numpy(), x.grad.numpy()
