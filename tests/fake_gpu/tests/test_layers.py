"""The fake cuDNN's plain calls for sums, copies, activations, pooling, softmax and LRN."""

from ctypes import byref, c_double

import numpy as np
import pytest

from tests.fake_gpu.layers import ACCURATE, CLIPPED_RELU, ELU, LOG, RELU, SIGMOID, SWISH, TANH
from tests.fake_gpu.numerics import BFLOAT16
from tests.fake_gpu.tests.legacy import Plain, gradient, ints, refused

X = np.random.default_rng(3).normal(size=(1, 4, 2, 3))
NHWC = 0, 2, 3, 1
WITH_PADDING, WITHOUT_PADDING, MAX = 1, 2, 3


@pytest.fixture
def cudnn(raw):
    return Plain(raw)


class Layer:
    def __init__(self, cudnn, name, *settings):
        self.cudnn, self.name, self.settings = cudnn, name, settings

    def forward(self, x, shape=None):
        x, y = self.cudnn.tensor(x), self.cudnn.blank(shape or x.shape, x.dtype)
        self.cudnn.call(f"{self.name}Forward", *self.settings, 1.0, x, 0.0, y)
        return y.get()

    def backward(self, y, dy, x):
        given = [y, dy] if self.name == "Softmax" else [y, dy, x]
        dx = self.cudnn.blank(x.shape)
        arguments = *self.settings, 1.0, *map(self.cudnn.tensor, given), 0.0, dx
        self.cudnn.call(f"{self.name}Backward", *arguments)
        return dx.get()

    def check_gradient(self, x, shape=None):
        y = self.forward(x, shape)
        dy = np.random.default_rng(4).normal(size=y.shape)
        expected = gradient(lambda x: (self.forward(x, shape) * dy).sum(), x)
        np.testing.assert_allclose(self.backward(y, dy, x), expected, atol=1e-7)


def activation(cudnn, mode, keeps_nan=1):
    settings = cudnn.settings("Activation", mode, keeps_nan, 0.5)
    cudnn.raw.cudnnSetActivationDescriptorSwishBeta(settings, 2.0)
    return Layer(cudnn, "Activation", settings)


def pooling(cudnn, mode, window, padding, strides, keeps_nan=1):
    sizes = (ints(*each) for each in (window, padding, strides))
    return Layer(
        cudnn, "Pooling", cudnn.settings("PoolingNd", mode, keeps_nan, len(window), *sizes)
    )


def lrn(cudnn, size):
    return Layer(cudnn, "LRNCrossChannel", cudnn.settings("LRN", size, 2.0, 0.5, 4.0), 0)


def channels(*values):
    return np.array(values, float).reshape(1, -1, 1, 1)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (SIGMOID, [0.268941, 0.731059]),
        (RELU, [0, 1]),
        (TANH, [-0.761594, 0.761594]),
        (CLIPPED_RELU, [0, 0.5]),
        (ELU, [-0.316060, 1]),
        (SWISH, [-0.119203, 0.880797]),
    ],
)
def test_activations(cudnn, mode, expected):
    layer = activation(cudnn, mode)
    np.testing.assert_allclose(layer.forward(channels(-1, 1)).ravel(), expected, atol=1e-6)
    layer.check_gradient(channels(-1, 0.2, 1))


@pytest.mark.parametrize("keeps_nan", [0, 1])
def test_nan_is_kept_only_when_asked_for(cudnn, keeps_nan):
    x = np.array([[[[1, np.nan]]]])
    assert np.isnan(activation(cudnn, RELU, keeps_nan).forward(x)).any() == keeps_nan
    layer = pooling(cudnn, MAX, (1, 2), (0, 0), (1, 1), keeps_nan)
    assert np.isnan(layer.forward(x, (1, 1, 1, 1))).any() == keeps_nan


def test_a_sigmoids_gradient_comes_from_y(cudnn):
    assert activation(cudnn, SIGMOID).backward(channels(0.5), channels(4), channels(9)) == 1


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(MAX, [-1, -2]), (WITH_PADDING, [-0.5, -3]), (WITHOUT_PADDING, [-1, -3])],
)
def test_pooling(cudnn, mode, expected):
    y = pooling(cudnn, mode, (1, 2), (0, 1), (1, 2)).forward(
        -np.array([[[[1.0, 2, 4]]]]), (1, 1, 1, 2)
    )
    assert y.ravel().tolist() == expected
    layer = pooling(cudnn, mode, (2, 2, 2), (1, 0, 0), (2, 1, 1))
    layer.check_gradient(X.reshape(1, 1, 4, 2, 3), (1, 1, 3, 1, 2))


def test_the_first_of_equal_maxima_takes_the_gradient(cudnn):
    layer = pooling(cudnn, MAX, (2, 2), (0, 0), (1, 1))
    dx = layer.backward(channels(1), channels(5), np.ones((1, 1, 2, 2)))
    assert dx.ravel().tolist() == [5, 0, 0, 0]


def test_an_averages_gradient_needs_neither_x_nor_y(cudnn):
    (settings,) = pooling(cudnn, WITH_PADDING, (2, 2), (0, 0), (1, 1)).settings
    dy, dx = cudnn.tensor(channels(8)), cudnn.blank((1, 1, 2, 2))
    cudnn.call("PoolingBackward", settings, 1.0, None, None, dy, None, None, 0.0, dx)
    assert (dx.get() == 2).all()


@pytest.mark.parametrize("algorithm", [ACCURATE, LOG])
@pytest.mark.parametrize(("mode", "expected"), [(0, [1, 2, 3, 2]), (1, [2, 4, 6, 4])])
def test_softmax(cudnn, algorithm, mode, expected):
    layer = Layer(cudnn, "Softmax", algorithm, mode)
    y = layer.forward(1000 + np.log([1, 2, 3, 2]).reshape(1, 2, 1, 2))
    np.testing.assert_allclose(8 * (np.exp(y) if algorithm == LOG else y).ravel(), expected)
    layer.check_gradient(X[:, :2, :1])


def test_an_even_lrn_window_reaches_ahead(cudnn):
    y = lrn(cudnn, 2).forward(channels(1, 2, 3))
    np.testing.assert_allclose(y.ravel(), [1 / 3, 2 / 17**0.5, 3 / 13**0.5])


@pytest.mark.parametrize("size", [2, 3])
def test_the_gradient_of_lrn(cudnn, size):
    lrn(cudnn, size).check_gradient(X[:, :, :1, :1])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, float])
def test_sums_broadcast_and_copies_change_the_layout(cudnn, dtype):
    x = np.arange(24, dtype=dtype).reshape(X.shape)
    bias, y = channels(1, 2, 3, 4).astype(dtype), cudnn.tensor(x * np.nan, NHWC)
    cudnn.call("TransformTensor", 2.0, cudnn.tensor(x), 0.0, y)
    cudnn.call("AddTensor", 3.0, cudnn.tensor(bias), 0.5, y)
    assert (y.get() == x + 3 * bias).all()


def test_work_waits_and_scales_freeze(raw, cudnn):
    x, y, alpha = cudnn.tensor(X), cudnn.blank(X.shape), c_double(2)
    cudnn.call("AddTensor", byref(alpha), x, 0.0, y)
    alpha.value = 100
    assert not raw.device.executed["add"]
    assert (y.get() == 2 * X).all()


def test_in_place_needs_leave_and_equal_strides(raw, cudnn):
    x, (relu,) = cudnn.tensor(X), activation(cudnn, RELU).settings
    cudnn.call("ActivationForward", relu, 1.0, x, 0.0, x)
    assert (x.get() == X.clip(0)).all()
    turned = cudnn.tensor(X, NHWC).descriptor, x.pointer
    refused(raw, "differ in strides", cudnn.call, "ActivationForward", relu, 1.0, x, 0.0, *turned)
    refused(raw, "y overlaps x", cudnn.call, "TransformTensor", 1.0, x, 0.0, x)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("bfloat16", lambda c: activation(c, RELU).forward(X.astype(BFLOAT16))),
        ("identity", lambda c: activation(c, 5).forward(X)),
        ("3 dimensions", lambda c: activation(c, RELU).forward(X[0])),
        ("differ in shape", lambda c: Layer(c, "Softmax", LOG, 1).forward(X, (1, 4, 3, 2))),
        ("does not pool", lambda c: pooling(c, MAX, (2,), (0,), (1,)).forward(X)),
        ("broadcast", lambda c: c.call("AddTensor", 1.0, c.tensor(X[:, :2]), 1.0, c.tensor(X))),
        ("dtype", lambda c: c.call("AddTensor", 1.0, c.tensor(X), 1.0, c.blank(X.shape, "f4"))),
        ("in device", lambda c: c.call("AddTensor", c.raw.empty(8), c.tensor(X), 1.0, c.tensor(X))),
        (
            "C is out of bounds",
            lambda c: c.call("AddTensor", 1.0, x := c.tensor(X), 1.0, x.descriptor, c.raw.empty(8)),
        ),
        (
            "never set",
            lambda c: Layer(c, "Pooling", c.raw.create("cudnnCreatePoolingDescriptor")).forward(X),
        ),
    ],
)
def test_faults(raw, cudnn, text, fault):
    refused(raw, text, fault, cudnn)


def test_a_gradient_is_laid_out_like_its_tensor(raw, cudnn):
    y, dy, dx = cudnn.tensor(X), cudnn.tensor(X, NHWC), cudnn.blank(X.shape)
    refused(raw, "differ in strides", cudnn.call, "SoftmaxBackward", LOG, 1, 1.0, y, dy, 0.0, dx)


@pytest.mark.parametrize("kind", ["Tensor", "Activation", "Pooling", "LRN", "Dropout"])
def test_descriptors_are_counted(raw, kind):
    before, address = raw.device.live(), raw.create(f"cudnnCreate{kind}Descriptor")
    assert raw.device.live() - before == {f"cudnn {kind.lower()} descriptor": 1}
    destroy = getattr(raw, f"cudnnDestroy{kind}Descriptor")
    destroy(address)
    refused(raw, "not a live", destroy, address)
