"""Values at the edges: NaN, infinity, the largest integers, and Python's and NumPy's protocols."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import FLOATS, assert_close, sample


def gradient(function, array):
    return cw.grad(lambda x: function(x).sum())(np.float32(array)).tolist()


@pytest.mark.parametrize("extreme", [cw.max, cw.min])
def test_nan_gets_the_gradient_of_a_reduction(h, extreme):
    x = [[1, np.nan, 3], [np.nan, 0, np.nan], [2, 2, 2]]
    expected = np.array([[0, 1, 0], [0.5, 0, 0.5], [1 / 3] * 3])
    assert gradient(lambda x: extreme(x, axis=1), x) == pytest.approx(expected)


@pytest.mark.parametrize("extreme", [cw.maximum, cw.minimum])
def test_nan_gets_the_gradient_of_a_choice(h, extreme):
    x = [[np.nan, 1, 2], [1, np.nan, 2]]
    assert gradient(lambda x: extreme(x[0], x[1]), x) == [[1, 0, 0.5], [0, 1, 0.5]]


MASKED = np.full((1, 1, 3, 3), -np.inf, np.float32)
FIRST_CELLS = [[[[1, 1, 0], [1, 1, 0], [0, 0, 0]]]]


def test_padding_never_takes_the_gradient_of_a_window(h):
    assert gradient(lambda x: cw.max_pool2d(x, 3, 2, 1), MASKED) == FIRST_CELLS
    assert gradient(lambda x: cw.max_pool1d(x, 2, 1, 1, 2), MASKED[0, :, 0]) == [[1, 2, 0]]


def test_nor_at_level_1(h):
    x, pool = cw.TensorDescriptor(MASKED.shape), cw.PoolingDescriptor(cw.PoolingMode.MAX, 3, 2, 1)
    backward, dx = h.cudnn.pooling_backward(pool, x), h.allocate(x.nbytes)
    y, dy = (h.buffer(np.full((1, 1, 2, 2), n), backward.inputs[1]) for n in (-np.inf, 1))
    backward(h.buffer(MASKED, x), y, dy, dx)
    assert dx.read(x).tolist() == FIRST_CELLS


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(np.int64, -(2**63), 2**63 - 2), (np.int32, -(2**31), 7), (bool, False, True)],
)
def test_pooled_integers_stay_exact(h, dtype, low, high):
    y = cw.max_pool1d(np.array([[low, high - 1, high, low]], dtype), 2, padding=1)
    assert y.tolist() == [[low, high, low]] and y.numpy().dtype == dtype


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_stays_below_high(h, dtype):
    for low, high in [(1, 2), (-3, -1), (0, 0.3), (-60000, 60000), (1, 1 + 2**-7)]:
        values = cw.uniform(20_000, low, high, dtype).numpy().astype(np.float64)
        assert low <= values.min() and values.max() < high
    assert cw.uniform(20_000, 1, 2, dtype).astype(np.float32).mean().item() == pytest.approx(
        1.5, abs=0.01
    )
    assert cw.uniform(2, 3, 3, dtype).tolist() == [3, 3]


def test_nearest_interpolation_of_small_pictures_is_pytorchs(h):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 3, 2)
    y = cw.interpolate(x, scale_factor=(1.3, 2.3))
    assert y.tolist() == [[[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]]
    assert cw.interpolate(x[0], scale_factor=2.3)[0, 0].tolist() == [0, 0, 0, 1]


def test_tolist(cpu):
    for dtype in (*FLOATS, np.int64, np.complex64, bool):
        values = cw.tensor([[1, 0]]).astype(dtype).T.tolist()
        assert values == [[1], [0]] and type(values[0][0]) in (float, int, complex, bool)
    assert cw.Variable(2.5).tolist() == 2.5 and cw.zeros((2, 0)).tolist() == [[], []]


def test_divmod(cpu):
    x = np.array([7, -7, 2])
    for ours, theirs in [
        (divmod(cw.tensor(x), 3), divmod(x, 3)),
        (divmod(-9.5, cw.tensor(x)), divmod(-9.5, x)),
        (divmod(x[::-1], cw.tensor(x)), divmod(x[::-1], x)),
    ]:
        assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]


@pytest.mark.parametrize(
    "reduce", [np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all]
)
def test_numpy_reduces_a_tensor_to_a_tensor(cpu, reduce):
    x = sample((2, 3), np.float32)
    for options in ({}, {"axis": 1, "keepdims": True}):
        assert_close(reduce(cw.tensor(x), **options).numpy(), reduce(x, **options))
    with pytest.raises(cw.ArgumentTypeError, match="takes no out"):
        reduce(cw.tensor(x), out=np.empty(()))


def test_numpys_reductions_keep_the_history_and_take_no_dtype(cpu):
    assert cw.jit(cw.grad(np.mean))(cw.ones(4)).tolist() == [0.25] * 4
    with pytest.raises(cw.ArgumentTypeError, match="astype"):
        np.sum(cw.ones(4), dtype=np.float64)
