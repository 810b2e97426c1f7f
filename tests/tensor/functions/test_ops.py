"""Each op against NumPy, and against finite differences in both modes and to second order."""

import inspect
import math
from pathlib import Path

import numpy as np
import pytest

import cudnnwrap as cw
from tests import reference
from tests.reference import FLOATS, assert_close, sample
from tests.tensor.functions import op_table
from tests.tensor.functions.op_table import EXACT, LABELS, OPS

STEP = 1e-6


def like(array, seed):
    shape = np.shape(array)
    return sample(shape, seed=seed) + (
        1j * sample(shape, seed=seed + 50) if np.iscomplexobj(array) else 0
    )


def slope(function, arrays, directions):
    ahead, behind = (
        function(*(x + sign * STEP * v for x, v in zip(arrays, directions))) for sign in (1, -1)
    )
    return (np.asarray(ahead) - np.asarray(behind)) / (2 * STEP)


def inner(left, right):
    return sum(np.vdot(np.asarray(a), np.asarray(b)).real for a, b in zip(left, right, strict=True))


def derivatives(function, xs, u, vs):
    def gradient(*xs):
        return cw.vjp(function, *xs)[1](u)

    y, tangent = cw.jvp(function, xs, vs)
    first, forward_over_reverse = cw.jvp(gradient, xs, vs)
    return y, tangent, first, forward_over_reverse, cw.vjp(gradient, *xs)[1](vs)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.long_on_fake_gpu
def test_value_and_derivatives(h, device, name):
    function, expected, shapes = OPS[name]
    xs = tuple(
        like(np.zeros(shape, complex if "complex" in name else float), n)
        for n, shape in enumerate(shapes)
    )
    u, vs, ws = (
        like(expected(*xs), 9),
        *(tuple(like(x, seed + n) for n, x in enumerate(xs)) for seed in (10, 20)),
    )
    with cw.Handler("cpu"):
        curvature = slope(lambda *xs: inner(cw.vjp(function, *xs)[1](u), ws), xs, vs)
    close = {"rtol": 1e-6, "atol": 1e-7}
    np.testing.assert_allclose(function(*map(cw.tensor, xs)).numpy(), expected(*xs), atol=1e-12)
    # The fake GPU would take minutes to build the plain calls' many small kernels.
    for run in [cw.jit(derivatives), *[derivatives] * (device != "fake_gpu")]:
        y, tangent, first, *seconds = run(function, xs, u, vs)
        np.testing.assert_allclose(y.numpy(), expected(*xs), atol=1e-12, strict=True)
        np.testing.assert_allclose(tangent.numpy(), slope(expected, xs, vs), **close)
        np.testing.assert_allclose(inner(first, ws), inner([slope(expected, xs, ws)], [u]), **close)
        for second in seconds:
            np.testing.assert_allclose(inner(second, ws), curvature, **close)


@pytest.mark.parametrize("name", EXACT)
def test_ops_without_a_derivative(h, name):
    function, arrays = EXACT[name]
    with np.errstate(all="ignore"):
        expected = function(np, *arrays)
    for run in (function, cw.jit(function)):
        for actual, wanted in zip(run(cw, *map(cw.tensor, arrays)), expected, strict=True):
            np.testing.assert_array_equal(actual.numpy(), wanted, strict=True)


def test_the_table_has_every_op():
    elsewhere = """autocast autocast_dtype compile custom_op defaults dropout evaluate from_dlpack
    grad gradients hessian jacobian jit jvp launch no_grad normal placeholder randint random_state
    seed uniform update value_and_grad vjp"""
    text = Path(op_table.__file__).read_text()
    for name in set(cw.__all__) - set(elsewhere.split()):
        value = getattr(cw, name)
        if inspect.isfunction(value) and value.__module__.startswith("cudnnwrap.tensor"):
            assert name in OPS or f".{name}(" in text or f".{name}," in text, name


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    "name",
    [
        "arithmetic",
        "linear",
        "conv2d",
        "pool, overlapping",
        "batch_norm",
        "gelu",
        "cumsum",
        "layer_norm",
        "bilinear",
    ],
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
        (whole**2, "uint8"),
        (whole**-1, "float32"),
        (half * 1j, "complex64"),
        (abs(cw.tensor([1j]) * np.ones(1)), "float64"),
        (cw.full(2, True), "bool"),
        (cw.arange(2.0), "float32"),
    ]:
        assert tensor.dtype.value == dtype == tensor.numpy().dtype.name
    assert (half * 70_000.0**-1 * 1000).numpy() == pytest.approx(1 / 70, rel=0.01)
    assert half.dtype == np.float16 and whole.sum().item() == 201


def test_constants_and_casts_are_the_same_everywhere(h):
    assert cw.jit(lambda: cw.full(1, 2_000_000_000, cw.DataType.INT64) * -2)().item() == -4 * 10**9
    assert cw.tensor([-1.5, 257.0]).astype(np.uint8).numpy().tolist() == [0, 255]


def test_empty_tensors(h):
    w = cw.Variable(np.ones((2, 3), np.float32))
    y = cw.linear(np.ones((0, 3), np.float32), w)
    (y * 2).sum().backward()
    assert y.numpy().shape == (0, 2) and not w.grad.numpy().any()
    empty = cw.zeros((0, 3))
    for actual, expected in [
        (empty.prod(axis=0), np.ones(3)),
        (empty.logsumexp(axis=0), np.full(3, -np.inf)),
        (empty.T @ empty, np.zeros((3, 3))),
        (cw.concatenate([empty, w, empty[[]]]), np.ones((2, 3))),
        (cw.pad(empty, ((1, 0), (0, 0))), np.zeros((1, 3))),
        (cw.softmax(empty.cumsum(0), 0), np.zeros((0, 3))),
        (cw.conv1d(empty[:, None], w[:, None]), np.zeros((0, 2, 1))),
        (cw.grad(lambda x: x[[]].sum())(w), np.zeros((2, 3))),
    ]:
        np.testing.assert_array_equal(actual.numpy(), expected.astype(np.float32), strict=True)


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


def test_long_running_sums_and_deterministic_scatter(make_handler):
    x, indices = sample((3, 2500, 2)), np.arange(900) % 7
    with make_handler(deterministic=True):
        assert_close(cw.cumsum(x, axis=1), x.cumsum(axis=1))
        gradient = cw.grad(lambda table: cw.embedding(indices, table).sum())(np.zeros((7, 3)))
        assert_close(gradient, np.bincount(indices)[:, None].repeat(3, axis=1))


def test_edges_of_the_range(h):
    x = np.concatenate([np.linspace(-7, 7, 3001), [1e-20, np.inf, -np.inf, np.nan]])
    for dtype, tolerance in ((np.float64, 1e-14), (np.float32, 5e-7)):
        expected = [math.erf(value) for value in x.astype(dtype)]
        np.testing.assert_allclose(cw.erf(x.astype(dtype)).numpy(), expected, rtol=tolerance)
    large = cw.tensor([-1e4, 0, 1e4])
    assert cw.grad(lambda x: cw.softplus(x).sum() + cw.elu(x).sum())(large).numpy().tolist() == [
        0,
        1.5,
        2,
    ]
    assert cw.grad(lambda x: x.prod())(cw.tensor([2.0, 0, 3])).numpy().tolist() == [0, 6, 0]
    assert cw.logsumexp([[-np.inf] * 2, [1e4, -np.inf]], axis=1).numpy().tolist() == [-np.inf, 1e4]
    assert cw.var(np.float32([99999, 100001])).item() == 1


def test_comparisons_with_numbers(h):
    half, small = cw.tensor(np.float16([0.1, 0.2])), cw.tensor(np.uint8([0, 255]))

    def compare(half, small):
        return half == 0.1, half.astype("bfloat16") <= 0.1, half >= 0.1, small < 256, small == -1

    for function in (compare, cw.jit(compare)):
        assert [x.numpy().sum() for x in function(half, small)] == [1, 1, 2, 2, 0]
    assert 255 in small[None] and 1 not in small


def test_integers_neither_wrap_nor_round_the_wrong_way(h):
    bases = cw.tensor(np.int32([2**31 - 1, -1, 2]))
    assert (bases ** np.int32([-1] * 3)).numpy().tolist() == [0, -1, 0]
    assert (bases[2] ** np.int64(-1)).item() == 0.5
    assert cw.gelu(np.uint8(8), "tanh").item() == 8
    assert cw.linspace(-1, 2, 5, dtype="int32").numpy().tolist() == [-1, -1, 0, 1, 2]


def test_infinities_of_complex_numbers(cpu):
    z = np.complex64([complex(np.inf, np.nan), 3e38 + 3e38j, complex(0, np.nan)])
    for name in ("isinf", "isfinite"):
        np.testing.assert_array_equal(getattr(cw, name)(z).numpy(), getattr(np, name)(z))


def test_second_derivatives_of_a_power_of_zero(cpu):
    curvature = cw.hessian(lambda v: v[0] ** v[1])(np.array([2.0, 0]))
    assert_close(curvature, np.array([[0, 0.5], [0.5, np.log(2) ** 2]]))
    assert not cw.grad(lambda x: (x**0).sum())(np.float32([np.inf, 0, 1e-40, np.nan])).numpy().any()


def test_linear_interpolation_leaves_an_axis_that_keeps_its_size(cpu):
    x = np.float32([[[1, 2, np.inf]]])
    np.testing.assert_array_equal(cw.interpolate(x, scale_factor=1.2, mode="linear").numpy(), x)


def test_printing(cpu):
    assert repr(cw.tensor([1, 2], name="x")) == "Tensor([1, 2], int64, cpu, name='x')"
    assert (
        repr(cw.Variable(np.zeros((0, 2), np.float16)))
        == "Variable([], shape (0, 2), float16, cpu)"
    )
    assert "..." in repr(cw.zeros(5000)) and f"{cw.tensor(0.126):.2f}" == "0.13"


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
        (lambda x: x["a"], "integers, slices"),
        (lambda x: x[[0, 2]], "index 2 is out of range for an axis of 2"),
        (lambda x: x[:, cw.tensor([-4])], "index -4 is out of range for an axis of 3"),
        (lambda x: x[[0, 1], [0, 1, 2]], "do not broadcast"),
        (lambda x: x[np.ones(3, bool)], "mask of 3"),
        (lambda x: x[x], "integer indices"),
        (lambda x: cw.embedding([-1], x), "index -1 is out of range"),
        (lambda x: cw.concatenate([x, x.T]), "differ off axis 0"),
        (lambda x: cw.stack([x, x.T]), "one shape"),
        (lambda x: cw.tensor([x, x]), "cw.stack"),
        (lambda x: x * [[x[0, 0]] * 3], "cw.stack"),
        (lambda x: x.sum(0, np.float64), "keepdims is True or False"),
        (lambda x: cw.take(x, [True] * 6), "integer indices"),
        (lambda x: cw.softmax(x * 1j), "softmax is not defined for complex64"),
        (lambda x: cw.layer_norm(x * 1j, 3), "not defined for complex64"),
        (lambda x: cw.max_pool1d(x * 1j, 2), "not defined for complex64"),
        (lambda x: cw.cross_entropy(x * 1j, [0, 1]), "not defined for complex64"),
        (lambda x: cw.split(x, 2, axis=1), "2 equal parts"),
        (lambda x: cw.pad(x, 1, "mirror"), "reflect"),
        (lambda x: x.squeeze(0), "not one element"),
        (lambda x: (x * 1j).max(), "no order"),
        (lambda x: x * 1j < 0, "not defined for complex64"),
        (lambda x: cw.exp(x, x), "takes 1 operand"),
        (lambda x: cw.conv1d(x, x[None], stride=2, padding="same"), "at stride 1"),
        (lambda x: cw.conv_transpose1d(x, x[None]), "in_channels"),
        (lambda x: cw.layer_norm(x, 2), "does not end in"),
        (lambda x: cw.group_norm(x, 2), "2 groups"),
        (lambda x: cw.interpolate(x[None], 4, mode="bilinear"), "does not fit"),
        (lambda x: cw.l1_loss(x, x[0]), "broadcasting"),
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
