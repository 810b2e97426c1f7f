"""Each op against NumPy, and its derivative against finite differences."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests import reference
from tests.reference import FLOATS, assert_close, sample

LABELS = np.array([2, 0, 4, 1])
IMAGES = (2, 3, 7, 6)


def same(function, *shapes):
    """An op that is spelled the same for arrays and tensors."""
    return function, function, shapes


def named(name, *shapes, of=lambda x: x):
    return (
        (lambda *x: getattr(cw, name)(*map(of, x))),
        (lambda *x: getattr(np, name)(*map(of, x))),
        shapes,
    )


def pool(window, **geometry):
    return (
        lambda x: cw.max_pool2d(x, window, **geometry),
        lambda x: reference.max_pool(x, window, **{"stride": window, **geometry}),
        [IMAGES],
    )


OPS = {
    "arithmetic": same(lambda a, b: -(a + b) * (a - b) / (2 + b * b), (3, 1, 4), (5, 1)),
    "scalars": same(lambda a: (1 - a) * 3 + 2 / (a**2 + 1), (6,)),
    "power": same(lambda a, b: abs(a) ** b + 2.0**a + a**3, (4,), (4,)),
    "no dimensions": same(lambda a, b: a * b + a, (), ()),
    **{name: named(name, (5,)) for name in ("exp", "sin", "cos", "tanh")},
    **{name: named(name, (5,), of=abs) for name in ("log", "sqrt")},
    **{name: named(name, (3, 4), (4,)) for name in ("maximum", "minimum")},
    "sigmoid": (cw.sigmoid, lambda x: 1 / (1 + np.exp(-x)), [(5,)]),
    "relu": (cw.relu, lambda x: np.maximum(x, 0), [(40, 30)]),
    "where": (
        lambda a, b: cw.where((a > b) & ~(a >= 1) | (b == b.max()), a, b),
        lambda a, b: np.where((a > b) & ~(a >= 1) | (b == b.max()), a, b),
        [(40, 30), (30,)],
    ),
    "sum": same(lambda x: x.sum(axis=(0, 2)), (3, 4, 5)),
    "mean": same(lambda x: x.mean(axis=-1, keepdims=True) * x, (3, 4, 5)),
    "max and min": same(lambda x: x.max(axis=1) - x.min(), (3, 4, 5)),
    "reshape": same(lambda x: x.transpose(1, 2, 0).reshape(-1, 6) * 2, (3, 4, 5)),
    "slices": same(
        lambda x: x[1:, ::-2, None, 3] * x[0, :2, None, -1] + x[..., 1:3][2, 0, 0], (3, 4, 5)
    ),
    "matmul": same(lambda a, b: a @ b.T, (2, 3, 4), (5, 4)),
    "matmul of views": same(lambda a, b: a[::2, 1:] @ b[::-1], (5, 5), (4,)),
    "linear": (cw.linear, lambda x, w, b: x @ w.T + b, [(4, 6), (3, 6), (3,)]),
    "conv2d": (
        lambda x, w, b: cw.conv2d(x, w, b, stride=(2, 1), padding=1),
        lambda x, w, b: reference.convolution(x, w, stride=(2, 1), padding=1) + b[:, None, None],
        [IMAGES, (4, 3, 3, 2), (4,)],
    ),
    "pool, tiled": pool((1, 2)),
    "pool, with a rest": pool((2, 4)),
    "pool, overlapping": pool((3, 3), stride=2, padding=1),
    "pool, with gaps": pool((2, 2), stride=(3, 1), dilation=2),
    "pool, whole": pool((7, 6)),
    "batch_norm": (
        lambda x, w, b: cw.batch_norm(x, None, None, w, b, training=True),
        reference.batch_norm,
        [IMAGES, (3,), (3,)],
    ),
    "batch_norm, given moments": (
        lambda x, m, v: cw.batch_norm(x, m, v * v),
        lambda x, m, v: (x - m) / np.sqrt(v * v + 1e-5),
        [(4, 3), (3,), (3,)],
    ),
    "softmax": (
        lambda x: cw.softmax(x, 0),
        lambda x: np.exp(reference.log_softmax(x, 0)),
        [(4, 5)],
    ),
    "cross_entropy": (
        lambda x: cw.cross_entropy(x, LABELS),
        lambda x: -reference.log_softmax(x, 1)[range(4), LABELS].mean(),
        [(4, 5)],
    ),
    "cross_entropy of maps": (
        lambda x: cw.cross_entropy(x, LABELS.reshape(2, 2), reduction="none"),
        lambda x: (
            -np.take_along_axis(reference.log_softmax(x, 1), LABELS.reshape(2, 1, 2), 1)[:, 0]
        ),
        [(2, 5, 2)],
    ),
    "mse_loss": (cw.mse_loss, lambda a, b: ((a - b) ** 2).mean(), [(3, 2), (3, 2)]),
}


@pytest.mark.parametrize("name", OPS)
def test_value_and_gradient(h, name):
    function, expected, shapes = OPS[name]
    arrays = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    weights = sample(np.shape(expected(*arrays)), seed=9)
    variables = [cw.Variable(array) for array in arrays]

    def evaluate():
        y = function(*variables)
        y.backward(weights)
        return y, [variable.take_grad() for variable in variables]

    for y, gradients in (evaluate(), cw.jit(evaluate)()):
        assert_close(y, expected(*arrays))
        for position, gradient in enumerate(gradients):
            step = 1e-6 * sample(shapes[position], seed=7)
            ahead, behind = (
                expected(*(x + sign * step if n == position else x for n, x in enumerate(arrays)))
                for sign in (1, -1)
            )
            slope = ((ahead - behind) * weights).sum() / 2
            assert (gradient.numpy() * step).sum() == pytest.approx(slope, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    "name", ["arithmetic", "linear", "conv2d", "pool, overlapping", "batch_norm"]
)
def test_narrow_types_stay_narrow(h, name, dtype):
    function, expected, shapes = OPS[name]
    arrays = [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    y = cw.jit(function)(*arrays)
    assert y.dtype is dtype
    assert_close(y, expected(*(array.astype(np.float64) for array in arrays)))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((600_000,), None),
        ((90_000, 6), 0),
        ((2, 270_001), 1),
        ((9000, 33), 1),
        ((63, 700, 8), 1),
        ((70, 3, 40, 40), (0, 2, 3)),
    ],
)
def test_large_reductions(h, shape, axis):
    x = sample(shape, np.float32)

    def statistics(x):
        centred = x - x.mean(axis, keepdims=True)
        return (centred * centred).sum(axis), x.max(axis), (x > 0).sum(axis), centred

    for actual, expected in zip(cw.jit(statistics)(x), statistics(x.astype(np.float64))):
        assert_close(actual, expected)


def test_large_pooling_with_its_gradient(h):
    x = sample((1, 24, 130, 129), np.float32)
    variable = cw.Variable(x)
    y = cw.max_pool2d(variable, 3, 2, 1)
    y.backward(y.detach())
    expected = reference.max_pool(x, (3, 3), stride=2, padding=1)
    assert_close(y, expected)
    assert (variable.grad.numpy() * x).sum() == pytest.approx((expected**2).sum(), rel=1e-5)


def test_nan_is_never_lost(h):
    x = np.array([[1, np.nan], [-np.inf, 2]], np.float32)
    for actual, expected in [
        (cw.relu(x), [[1, np.nan], [0, 2]]),
        (cw.maximum(0, x), [[1, np.nan], [0, 2]]),
        (cw.tensor(x).min(axis=1), [np.nan, -np.inf]),
        (cw.max_pool2d(x[None], 2), [[[np.nan]]]),
        (cw.tensor(x).astype(cw.DataType.BFLOAT16).astype(np.float16), x),
        (cw.tensor(x).argmax(axis=0), [0, 0]),
    ]:
        np.testing.assert_array_equal(actual.numpy(), expected)


def test_types(h):
    half, whole = cw.tensor(np.ones(2, np.float16)), cw.tensor(np.array([1, 200], np.uint8))
    for tensor, dtype in [
        (cw.tensor(1.5), "float32"),
        (cw.tensor([[1, 2]]), "int64"),
        (cw.tensor(np.ones(1)), "float64"),
        (half * 1e5 / np.float64(1e5), "float16"),
        (half * whole, "float16"),
        (half + half.astype("bfloat16"), "float32"),
        (whole + 1, "uint8"),
        (whole / 2, "float32"),
        (whole > 7, "bool"),
        (whole.sum(), "int64"),
    ]:
        assert tensor.dtype.value == dtype == tensor.numpy().dtype.name
    assert (half * 70_000.0**-1 * 1000).numpy() == pytest.approx(1 / 70, rel=0.01)
    assert half.dtype == np.float16 and whole.sum().item() == 201


def test_constants_and_casts_are_the_same_everywhere(h):
    assert cw.jit(lambda: cw.full(1, 2_000_000_000, cw.DataType.INT64) * -2)().item() == -4 * 10**9
    assert cw.tensor([-1.5, 257.0]).astype(np.uint8).numpy().tolist() == [255, 1]


def test_empty_tensors(h):
    w = cw.Variable(np.ones((2, 3), np.float32))
    y = cw.linear(np.ones((0, 3), np.float32), w)
    (y * 2).sum().backward()
    assert y.numpy().shape == (0, 2) and not w.grad.numpy().any()


def test_autocast_narrows_products_and_keeps_the_rest(h):
    w = cw.Variable(sample((5, 8), np.float32))
    with cw.autocast(cw.DataType.BFLOAT16):
        y = cw.linear(sample((4, 8), np.float32), w)
        loss = cw.cross_entropy(y, LABELS)
    loss.backward()
    assert [x.dtype.value for x in (y, loss, w.grad)] == ["bfloat16", "float32", "float32"]
    assert_close(y, sample((4, 8)) @ sample((5, 8)).T)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda x: x + cw.ones(4), r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda x: x @ x, r"matmul of shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x.reshape(4, -1), r"\(2, 3\) cannot become"),
        (lambda x: x.sum(axis=2), "axis 2 is out of range"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[[0, 1]], "integers, slices"),
        (lambda x: x.item(), "not one number"),
        (lambda x: x & x, "not defined for float32"),
        (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
        (lambda x: cw.linear(x, x, cw.ones(3)), r"bias must have shape \(2,\)"),
        (lambda x: cw.conv2d(x, x), r"\(N, C, H, W\)"),
        (lambda x: cw.max_pool2d(x[None], 3), "exceeds the input"),
        (lambda x: cw.batch_norm(x, cw.ones(2), cw.ones(3)), r"running_mean has shape \(2,\)"),
        (lambda x: cw.cross_entropy(x, cw.ones(2)), "integer labels"),
        (lambda x: cw.cross_entropy(x, [0, 1, 2]), "take N labels"),
        (lambda x: cw.dropout(x, 1.5), "p must be from 0 to 1"),
        (lambda x: cw.tensor(["a"]), "data type"),
        (lambda x: cw.tensor([[1], [1, 2]]), "cannot become a tensor"),
    ],
)
def test_mistakes_are_named(cpu, action, words):
    with pytest.raises(cw.Error, match=words):
        action(cw.ones((2, 3)))
