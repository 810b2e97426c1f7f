"""The layers that PyTorch lacks, initialisers, models, and looking inside a network."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.layers.nn.test_layers import state_of
from tests.reference import assert_close, sample

X = sample((2, 3, 4, 4), np.float32)


def test_containers_and_own_activations(h):
    floor = layers.LearnedThreshold(3, init=0.25)
    net = layers.Sequential(
        layers.Concat(layers.Residual(floor), layers.ClippedReLU(0.5), layers.Identity()),
        layers.Reshape(-1, 16),
    )
    parts = X + np.maximum(X, 0.25), X.clip(0, 0.5), X
    for run in (net, cw.jit(net)):
        assert_close(run(X), np.concatenate(parts, 1).reshape(2, 9, 16))
    net(X).sum().backward()
    assert_close(floor.threshold.grad, (X <= 0.25).sum((0, 2, 3)))


def test_a_padding_row_stays_zero(h):
    table = layers.Embedding(4, 3, padding_idx=-1)
    table([0, 3, 0]).sum().backward()
    assert not table.weight.numpy()[3].any() and table.weight.numpy()[:3].all()
    assert table.weight.grad.numpy()[:, 0].tolist() == [2, 0, 0, 0]


@pytest.mark.parametrize(
    ("fill", "variance"),
    [
        (layers.init.kaiming_normal_, 2 / 90),
        (lambda w: layers.init.kaiming_uniform_(w, a=1, mode="fan_out"), 1 / 1800),
        (layers.init.xavier_normal_, 2 / 1890),
        (lambda w: layers.init.xavier_uniform_(w, gain=2), 8 / 1890),
    ],
)
def test_initialisers(cpu, fill, variance):
    weight = layers.Conv2d(10, 200, 3).weight
    assert fill(weight) is weight and (weight.numpy() ** 2).mean() == pytest.approx(variance, 0.05)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("wide_resnet", 36_479_194)],
)
def test_models_have_their_published_size(cpu, model, parameters):
    assert sum(x.size for x in getattr(layers.models, model)().parameters()) == parameters


def test_a_residual_network_takes_the_same_step_plain_and_jitted(h):
    def gradients(wrap):
        cw.seed(0)
        net = layers.models.wide_resnet(2, depth=10, width=1).astype(np.float64)
        wrap(lambda: cw.cross_entropy(net(X.astype(np.float64)), [0, 1]).backward())()
        return [x.grad.numpy() for x in net.parameters()]

    jitted = gradients(cw.jit)
    assert all(np.isfinite(g).all() and g.any() for g in jitted)
    if h.device == "cpu":
        for actual, expected in zip(jitted, gradients(lambda f: f), strict=True):
            assert_close(actual, expected)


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


@pytest.mark.parametrize("wrap", [lambda net: net, cw.jit], ids=["plain", "jitted"])
def test_a_shape_error_names_the_layer(cpu, wrap):
    inner = layers.Sequential(layers.Flatten(), layers.Linear(5, 2))
    with pytest.raises(cw.ShapeError, match=r"^in layer 1\.1, Linear\(5, 2\): linear.*48"):
        wrap(layers.Sequential(layers.ReLU(), inner))(X)
    with pytest.raises(cw.ShapeError, match=r"^in Residual\(\): .*shortcut="):
        wrap(layers.Residual(layers.AdaptiveAvgPool2d(1)))(X)
