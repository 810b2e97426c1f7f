"""Tensor's views, and its methods as Python and NumPy call them."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import FLOATS, assert_close, sample


def test_views_share_memory(h):
    z = cw.tensor(np.ones((2, 1, 4), np.complex64))
    z * z
    before = h.memory_stats().in_use
    views = [
        z[::-1, :, 1::2],
        z.reshape(4, 2),
        z.T,
        z.squeeze(),
        z.expand_dims((0, -1)),
        z.flip(),
        z.real,
        z.imag,
        z.broadcast_to((3, 2, 5, 4)),
        *cw.split(z, 2),
        z.detach(),
    ]
    assert h.memory_stats().in_use == before and all(view.size for view in views)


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


def test_printing(cpu):
    assert repr(cw.tensor([1, 2], name="x")) == "Tensor([1, 2], int64, cpu, name='x')"
    assert (
        repr(cw.Variable(np.zeros((0, 2), np.float16)))
        == "Variable([], shape (0, 2), float16, cpu)"
    )
    assert "..." in repr(cw.zeros(5000)) and f"{cw.tensor(0.126):.2f}" == "0.13"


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


def test_a_reduction_as_a_function_takes_no_dtype_either(cpu):
    with pytest.raises(cw.ArgumentTypeError, match="astype"):
        cw.sum([1, 2], dtype=np.float64)
