"""Where `interpolate` follows PyTorch's special cases."""

import numpy as np

import cudnnwrap as cw


def test_nearest_interpolation_of_small_pictures_is_pytorchs(h):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 3, 2)
    y = cw.interpolate(x, scale_factor=(1.3, 2.3))
    assert y.tolist() == [[[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]]
    assert cw.interpolate(x[0], scale_factor=2.3)[0, 0].tolist() == [0, 0, 0, 1]


def test_linear_interpolation_leaves_an_axis_that_keeps_its_size(cpu):
    x = np.float32([[[1, 2, np.inf]]])
    np.testing.assert_array_equal(cw.interpolate(x, scale_factor=1.2, mode="linear").numpy(), x)
