"""`h.kernels.scatter` and `cumsum`, in every type."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap import DataType
from tests.reference import run


def exact_values(shape, dtype):
    """Small whole numbers, whose sums have no rounding; integers are large enough to overflow."""
    values = np.random.default_rng(0).integers(-3, 4, shape)
    if dtype.is_integer:
        return values.astype(dtype) * (np.iinfo(dtype.dtype).max // 3)
    return (values + 1j * values[::-1] if dtype.is_complex else values).astype(dtype)


@pytest.mark.parametrize("dtype", DataType)
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_scatter(h, kind, dtype):
    layout, indices = cw.TensorDescriptor((9, 5), dtype), [2, 0, 2, -1, 2, 4, 3, 0, 1 << 40]
    if dtype.is_complex and kind == "max":
        with pytest.raises(cw.ArgumentError, match="of real numbers"):
            h.kernels.scatter(kind, layout, 4)
        return
    values, expected = exact_values(layout.shape, dtype), np.zeros((4, 5), dtype)
    if dtype.is_float:
        values[0, :2], values[2, 2:4] = (np.nan, -np.nan), (np.inf, -np.inf)
    for index, row in zip(indices, values):
        if 0 <= index < 4:
            with np.errstate(invalid="ignore"):
                expected[index] = {"sum": np.add, "max": np.maximum}[kind](expected[index], row)
    scatter, wide = h.kernels.scatter(kind, layout, 4), dtype.widened
    for operation in {scatter, h.fastest(scatter)}:
        actual = run(h, operation, indices, values)
        np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), strict=True)


@pytest.mark.parametrize("dtype", DataType)
def test_cumsum(h, dtype):
    layout = cw.TensorDescriptor((2, 7, 3), dtype)
    values = exact_values(layout.shape, dtype)
    expected = np.cumsum(values, 1, dtype.dtype)
    np.testing.assert_array_equal(run(h, h.kernels.cumsum(layout), values), expected, strict=True)


def test_mistakes_are_named(h):
    matrix = cw.TensorDescriptor((3, 2))
    for action, words in [
        (lambda: h.kernels.scatter("min", matrix, 2), '"sum" or'),
        (lambda: h.kernels.scatter("sum", matrix.transpose(), 2), "2 row-major axes"),
        (lambda: h.kernels.scatter("sum", matrix, -1), "rows must be at least 1"),
        (lambda: h.kernels.cumsum(matrix), "3 row-major axes"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()
