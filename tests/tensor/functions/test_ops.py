"""Each op against NumPy, and against finite differences in both modes and to second order."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import FLOATS, assert_close, sample
from tests.tensor.functions import op_table
from tests.tensor.functions.op_table import EXACT, OPS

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
    jitted = cw.jit(derivatives)
    for run in [jitted] if device == "fake_gpu" else [jitted, derivatives]:
        y, tangent, first, *seconds = run(function, xs, u, vs)
        np.testing.assert_allclose(y.numpy(), expected(*xs), atol=1e-12, strict=True)
        np.testing.assert_allclose(tangent.numpy(), slope(expected, xs, vs), **close)
        np.testing.assert_allclose(inner(first, ws), inner([slope(expected, xs, ws)], [u]), **close)
        for second in seconds:
            np.testing.assert_allclose(inner(second, ws), curvature, **close)


def check_vmap(name, in_axes):
    """Holds `vmap` and its derivative against a loop. `in_axes` are repeated as needed."""
    function, _, shapes = OPS[name]
    axes = tuple(axis for axis, _ in zip(itertools.cycle(in_axes), shapes))
    xs = [
        like(
            np.zeros((3,) * (axis is not None) + shape, complex if "complex" in name else float), n
        )
        for n, (shape, axis) in enumerate(zip(shapes, axes))
    ]

    def looped(*xs):
        samples = ([x if axis is None else x[n] for x, axis in zip(xs, axes)] for n in range(3))
        return cw.stack([function(*sample) for sample in samples])

    (y, pullback), (wanted, wanted_pullback) = (
        cw.vjp(f, *xs) for f in (cw.vmap(function, axes), looped)
    )
    u = like(wanted.numpy(), 9)
    for ours, theirs in zip((y, *pullback(u)), (wanted, *wanted_pullback(u)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-11, strict=True)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.long_on_fake_gpu
def test_vmap(h, name):
    check_vmap(name, [0])


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, row in OPS.items() if len(row[2]) > 1])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=str)
def test_vmap_with_shared_operands(h, name, in_axes):
    check_vmap(name, in_axes)


@pytest.mark.long
@pytest.mark.parametrize("name", EXACT)
def test_vmap_of_ops_without_a_derivative(h, name):
    function, arrays = EXACT[name]
    samples = [arrays, [np.flip(x) for x in arrays]]
    results = cw.vmap(lambda *xs: tuple(function(cw, *xs)))(*map(np.stack, zip(*samples)))
    for number, sample_ in enumerate(samples):
        for ours, wanted in zip(results, function(cw, *map(cw.tensor, sample_)), strict=True):
            np.testing.assert_array_equal(ours.numpy()[number], wanted.numpy(), strict=True)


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
    seed uniform update value_and_grad vjp vmap scan cond checkpoint
    dropout2d can_cast finfo iinfo isdtype result_type
    debug_print find_not_finite fusion_barrier named_scope require_finite watch"""
    text = "".join(path.read_text() for path in Path(op_table.__file__).parent.glob("*.py"))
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
