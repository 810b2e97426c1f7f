"""NumPy never cuts a gradient off without a word."""

import numpy as np
import pytest

import cudnnwrap as cw

CONVERSIONS = [
    lambda w: np.roll(w, 1),
    lambda w: np.concatenate([w, w]),
    lambda w: np.array([w[0], w[1]]),
    lambda w: np.einsum("i,i", w, w),
    lambda w: np.linalg.norm(w * 2),
    lambda w: np.ones(3).dot(w),
    np.asarray,
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_a_tensor_that_needs_a_gradient_is_refused(h, convert):
    w = cw.Variable(np.ones(3, np.float32))
    for action in (lambda: convert(w), lambda: cw.grad(lambda x: x.sum() * convert(x))(w.numpy())):
        with pytest.raises(cw.ArgumentTypeError, match=r"cw's function.*numpy\(\)"):
            action()
    expected = convert(w.numpy())
    np.testing.assert_array_equal(convert(w.detach()), expected)
    with cw.no_grad():
        np.testing.assert_array_equal(convert(w), expected)


def test_explicit_copies_need_no_detach(cpu):
    w = cw.Variable(np.ones((2, 2), np.float32))
    assert cw.Variable(w * 2).tolist() == cw.tensor(w * 2).tolist() == [[2, 2]] * 2
    assert cw.to_image(w).size == cw.to_image(w.numpy()).size
    layout = cw.TensorDescriptor(w.shape)
    assert cpu.buffer(w, layout).read(layout).sum() == 4
    with cw.LinearContext() as context:
        assert context.linear(w, w).sum() == 8
    assert float(np.sum(w)) == 4 and np.sum(w).requires_grad and np.shape(w) == (2, 2)
