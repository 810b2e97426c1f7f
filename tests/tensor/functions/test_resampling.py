"""Where `interpolate` follows PyTorch's special cases."""

import numpy as np
import pytest

import cudnnwrap as cw


def test_nearest_interpolation_of_small_pictures_is_pytorchs(h):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 3, 2)
    y = cw.interpolate(x, scale_factor=(1.3, 2.3))
    assert y.tolist() == [[[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]]
    assert cw.interpolate(x[0], scale_factor=2.3)[0, 0].tolist() == [0, 0, 0, 1]


def test_linear_interpolation_leaves_an_axis_that_keeps_its_size(cpu):
    x = np.float32([[[1, 2, np.inf]]])
    np.testing.assert_array_equal(cw.interpolate(x, scale_factor=1.2, mode="linear").numpy(), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_the_gradient_of_nearest_goes_to_the_elements_that_were_read(cpu, dtype):
    for extent, size in np.random.default_rng(0).integers(1, 90, (12, 2)).tolist():
        x = np.arange(extent, dtype=dtype).reshape(1, 1, extent)
        y, backward = cw.vjp(lambda x, size=size: cw.interpolate(x, size), x)
        weights = np.arange(size) % 3 + 1.0
        (gradient,) = backward(weights.astype(dtype).reshape(y.shape))
        wanted = np.bincount(y.numpy().ravel().astype(int), weights, extent)
        np.testing.assert_array_equal(gradient.numpy().ravel(), wanted)
