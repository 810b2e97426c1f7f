"""Looking inside a network."""

import numpy as np

import cudnnwrap as cw
import layers
from tests.layers.nn.test_layers import state_of
from tests.reference import assert_close, sample

X = sample((2, 3, 4, 4), np.float32)


class Noisy(layers.Layer):
    def __init__(self):
        self.body = layers.Sequential(layers.Conv2d(3, 2, 1), layers.BatchNorm2d(2))
        self.act = layers.ReLU()
        self.register_buffer("calls", 0)

    def forward(self, x):
        self.calls += 1
        return self.act(self.body(self.act(x)) + cw.normal())


def test_activations_and_summary_change_nothing(cpu):
    net = Noisy()
    net.body[0].freeze().eval()
    before, counter = state_of(net), cw.random_state()["counter"].item()
    outputs = layers.activations(net, X)
    assert list(outputs) == ["act", "body.0", "body.1", "body", "act#2"]
    assert_close(outputs["body.0"], net.body[0](np.maximum(X, 0)).numpy())
    assert len(cw.to_images(outputs["body"])[0]) == 2 and not outputs["body"].requires_grad
    lines = layers.summary(net, X.shape).splitlines()
    assert lines[2].split() == ["body.0", "Conv2d", "(2,", "2,", "4,", "4)", "8"]
    assert lines[-1] == "12 parameters, 4 trained"
    np.testing.assert_equal(state_of(net), before)
    assert cw.random_state()["counter"].item() == counter
    assert net.training and not net.body[0].training
