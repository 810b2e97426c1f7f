"""Running sums in tiles and in segments, on the fake GPU."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.base.descriptors import dense
from tests.cuda.codegen.test_generic_kernels import results


@pytest.fixture
def h(fake_gpu):
    with cw.Handler("cuda") as handler:
        yield handler


def scanned(h, x):
    operation = h.kernels.cumsum(dense(x.shape, cw.DataType.of(x.dtype)))
    return results(h, operation, [x])[0], operation.launches


@pytest.mark.parametrize(
    ("shape", "launches"),
    [
        ((300, 1, 1), 1),
        ((70, 13, 1), 1),
        ((5, 513, 1), 1),
        ((2, 4097, 1), 1),
        ((2, 16_385, 1), 3),
        ((9, 20, 3), 1),
        ((2, 1100, 13), 3),
        ((3, 37, 17), 1),
        ((2, 301, 33), 3),
        ((1, 9000, 17), 5),
    ],
    ids=str,
)
def test_sums_of_whole_numbers_are_exact(h, shape, launches):
    x = np.random.default_rng(0).integers(-99, 100, shape).astype(np.float32)
    y, counted = scanned(h, x)
    np.testing.assert_array_equal(y, x.cumsum(1))
    assert counted == launches


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["int8", "int64", "float64", "complex64"])
def test_random_shapes(h, dtype):
    random = np.random.default_rng(list(dtype.encode()))
    for _ in range(10):
        outer, inner = (int(2 ** random.uniform(0, bits)) for bits in (4, 6))
        length = int(random.integers(1, 60_000 // (outer * inner)))
        x = random.integers(-99, 100, (outer, length, inner)).astype(dtype)
        np.testing.assert_array_equal(scanned(h, x)[0], x.cumsum(1, dtype))


def test_equal_rows_get_equal_bits(h):
    row = np.random.default_rng(0).normal(size=(1, 77, 1)).astype(np.float32)
    y, _ = scanned(h, row.repeat(40, 0))
    assert (y == y[0]).all()


def test_nothing_flows_backwards_or_into_another_row_and_zeros_keep_their_sign(h):
    x = np.full((3, 300, 1), -0.0, np.float32)
    x[0, 41], x[1, 299] = np.inf, np.nan
    y, _ = scanned(h, x)
    np.testing.assert_array_equal(y, x.cumsum(1))
    assert np.signbit(y[2]).all()
