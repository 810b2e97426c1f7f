"""The fake cuDNN's batch normalization."""

from ctypes import c_double

import numpy as np
import pytest

from tests.fake_gpu.numerics import BFLOAT16
from tests.fake_gpu.tests.legacy import Plain, gradient, refused

SPATIAL, EPSILON = 1, c_double(3)
X = np.array([1.0, 3.0]).reshape(2, 1, 1, 1)  # its mean is 2, and its variance 1


@pytest.fixture
def cudnn(raw):
    return Plain(raw)


def parameters(cudnn, *values, dtype=float):
    return [cudnn.tensor(np.array(value, dtype).reshape(1, -1, 1, 1)) for value in values]


def train(cudnn, x, scale, bias, running=(None, None), saved=(None, None)):
    y = cudnn.blank(x.shape, x.dtype)
    running, saved = ([each and each.pointer for each in pair] for pair in (running, saved))
    cudnn.call(
        "BatchNormalizationForwardTraining",
        *(SPATIAL, 1.0, 0.0, cudnn.tensor(x), y, scale, bias.pointer),
        *(c_double(0.25), *running, EPSILON, *saved),
    )
    return y.get()


@pytest.mark.parametrize("dtype", [float, np.float16, BFLOAT16])
def test_training(cudnn, dtype):
    wide = float if dtype is float else np.float32
    scale, bias, *results = parameters(cudnn, 4, 1, 6, 10, np.nan, np.nan, dtype=wide)
    y = train(cudnn, X.astype(dtype), scale, bias, results[:2], results[2:])
    assert y.ravel().tolist() == [-1, 3]
    assert [each.get().item() for each in results] == [5, 8, 2, 0.5]


def test_inference(cudnn):
    (scale, *rest), y = parameters(cudnn, 8, 1, 5, 13), cudnn.tensor(X)
    cudnn.call(
        "BatchNormalizationForwardInference",
        *(SPATIAL, 1.0, 10.0, cudnn.tensor(X), y, scale, *(each.pointer for each in rest), EPSILON),
    )
    assert y.get().ravel().tolist() == [3, 27]


@pytest.mark.parametrize("saves", [False, True])
def test_the_gradients(cudnn, saves):
    x, dy = np.random.default_rng(5).normal(size=(2, 2, 2, 1, 2))
    values = np.array([[2.0, -1.0], [0.5, 1.0]])

    def loss(x, values):
        return (train(cudnn, x, *parameters(cudnn, *values)) * dy).sum()

    scale, bias, *saved = parameters(cudnn, *values, *[[np.nan] * 2] * 2)
    train(cudnn, x, scale, bias, saved=saved)
    dx, sums = cudnn.blank(x.shape), parameters(cudnn, [1, 1], [1, 1])
    cudnn.call(
        "BatchNormalizationBackward",
        *(SPATIAL, 1.0, 0.0, 2.0, 1.0, cudnn.tensor(x), cudnn.tensor(dy), dx, scale),
        *(*(each.pointer for each in sums), EPSILON),
        *(each.pointer if saves else None for each in saved),
    )
    np.testing.assert_allclose(dx.get(), gradient(lambda x: loss(x, values), x), atol=1e-7)
    expected = 1 + 2 * gradient(lambda values: loss(x, values), values)
    np.testing.assert_allclose([each.get().ravel() for each in sums], expected, atol=1e-7)


def test_inference_takes_few_samples(raw, cudnn):
    x, (scale, *rest) = cudnn.tensor(np.ones((65536, 1, 1, 1))), parameters(cudnn, 8, 1, 5, 13)
    arguments = SPATIAL, 1.0, 0.0, x, x, scale, *(each.pointer for each in rest), EPSILON
    refused(raw, "65536 samples", cudnn.call, "BatchNormalizationForwardInference", *arguments)


def test_wrong_parameters(raw, cudnn):
    refused(raw, "not (1, 1, 1, 1)", train, cudnn, X, *parameters(cudnn, [1, 1], [0, 0]))
    halves = parameters(cudnn, 1, 0, dtype=np.float16)
    refused(raw, "are float32", train, cudnn, X.astype(np.float16), *halves)
    scale, bias, mean = parameters(cudnn, 1, 0, 0)
    refused(raw, "just one of", train, cudnn, X, scale, bias, (mean, None))
    refused(raw, "overlaps", train, cudnn, X, scale, bias, (mean, mean))
