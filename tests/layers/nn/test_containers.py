"""Containers, filled with the layers that PyTorch lacks. tests/parity has the others."""

import numpy as np

import cudnnwrap as cw
import layers
from tests.reference import assert_close, sample

X = sample((2, 3, 4, 4), np.float32)


def test_nested_containers_and_learned_thresholds(h):
    lower_bound = layers.LearnedThreshold(3, init=0.25)
    net = layers.Sequential(
        layers.Concat(layers.Residual(lower_bound), layers.ClippedReLU(0.5), layers.Identity()),
        layers.Reshape(-1, 16),
    )
    parts = X + np.maximum(X, 0.25), X.clip(0, 0.5), X
    for run in (net, cw.jit(net)):
        assert_close(run(X), np.concatenate(parts, 1).reshape(2, 9, 16))
    net(X).sum().backward()
    assert_close(lower_bound.threshold.grad, (X <= 0.25).sum((0, 2, 3)))
