"""The compiled routines of the `cpu` extra, against the NumPy backend in float64."""

import dataclasses
import itertools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from cudnnwrap.ir.expr.table import TABLE, Typing
from cudnnwrap.ir.expr.terms import Builtin, Libm, X
from tests.reference import sample

pytestmark = pytest.mark.skipif(not machine.available(), reason="needs the cpu extra")


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["AVX-512", "AVX2", "NEON"])
def any_processor(request, monkeypatch):
    """Tiles and vectors as other processors get them. The instructions are still this one's."""
    if request.param[0] > machine.machine().vector_bytes:
        pytest.skip("its vectors are wider than this processor's")
    for name, value in zip(("vector_bytes", "registers"), request.param):
        monkeypatch.setattr(machine.machine(), name, value)


def on_numpy(function, *arrays):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNNWRAP_NUMPY_ONLY", "1")
        with cw.Handler("cpu", seed=1):
            return [y.numpy() for y in function(*map(cw.tensor, arrays))]


def compiled(function, *arrays, method="compiled"):
    with cw.Handler("cpu", seed=1):
        f = cw.jit(function)
        results = [y.numpy() for y in f(*arrays)]
        assert method in {x.method for x in f.plan.program.operations}
        return results


def check(function, *arrays, tolerance=2e-6, method="compiled"):
    exact = on_numpy(function, *(x.astype(np.float64) for x in arrays))
    for ours, wanted in zip(compiled(function, *arrays, method=method), exact):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(ours, wanted, rtol=0, atol=tolerance * largest + 1e-30)


def all_directions(convolve, **options):
    def function(x, w):
        y, pull = cw.vjp(lambda x, w: convolve(x, w, **options), x, w)
        return y, *pull(cw.tensor(sample(y.shape, np.float32, 7).astype(x.dtype)))

    return function


@settings(max_examples=10)
@given(st.data())
def test_any_convolution(any_processor, data):
    def draw(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(dimensions)]

    dimensions, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2, 19]))
    channels, filters = (
        data.draw(st.sampled_from([1, 1, 3, 16, 35, 70][: 3 if groups > 2 else 6])) for _ in "ab"
    )
    taps, stride, dilation, padding = draw(1, 3), draw(1, 3), draw(1, 2), draw(0, 3)
    extents = [(n - 1) * gap + more for n, gap, more in zip(taps, dilation, draw(1, 6))]
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    x = sample((data.draw(st.integers(1, 3)), channels * groups, *extents), dtype)
    w = sample((filters * groups, channels, *taps), dtype, 1)
    convolve = getattr(cw, f"conv{dimensions}d")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    check(
        all_directions(convolve, **options), x, w, tolerance=2e-6 if dtype is np.float32 else 1e-13
    )


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((9, 3, 40, 37), (20, 3, 5, 5), {"stride": 2}),
        ((5, 40, 33, 31), (24, 40, 1, 1), {}),
        ((2, 200, 9, 9), (130, 200, 3, 3), {"padding": 1}),
        ((4, 40, 30, 30), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
    ],
)
def test_convolutions_in_many_parts(x, w, options):
    check(all_directions(cw.conv2d, **options), sample(x, np.float32), sample(w, np.float32, 1))


@pytest.mark.parametrize(
    ("x", "filters", "padding"),
    [
        ((3, 64, 21, 18), 48, 1),
        ((2, 96, 15, 30), 128, 0),
        ((40, 128, 2, 2), 128, 1),
        ((9, 32, 14, 14), 64, 2),
        ((1, 96, 13, 14), 256, 1),
        ((30, 32, 20, 20), 96, 1),
    ],
)
@pytest.mark.parametrize("odd", [None, np.nan, np.inf])
def test_winograd_is_within_1e_5_and_keeps_nan_and_infinity_in_their_place(
    x, filters, padding, odd
):
    x, w = sample(x, np.float32), sample((filters, x[1], 3, 3), np.float32, 1)
    x[0, 5, 1, 1] = odd or 0
    check(
        all_directions(cw.conv2d, padding=padding), x, w, tolerance=1e-5, method="compiled Winograd"
    )


@settings(max_examples=10)
@given(st.data())
def test_any_matrix_product(any_processor, data):
    m, k, n = (data.draw(st.sampled_from([4, 7, 16, 33, 100, 1300])) for _ in "mkn")
    batch = data.draw(st.sampled_from([(), (3,)])) if m * k * n < 1e6 else ()
    turn_a, turn_b = data.draw(st.booleans()), data.draw(st.booleans())
    a = sample((*batch, *(m, k)[:: -1 if turn_a else 1]), np.float32)
    b = sample((*batch, *(k, n)[:: -1 if turn_b else 1]), np.float32, 1)
    check(
        lambda a, b: [
            (a.swapaxes(-1, -2) if turn_a else a) @ (b.swapaxes(-1, -2) if turn_b else b)
        ],
        a,
        b,
    )


@settings(max_examples=10)
@given(st.data())
def test_any_reduction(any_processor, data):
    shape = data.draw(
        st.lists(st.sampled_from([2, 5, 64, 70, 1100, 70_001]), min_size=1, max_size=3).filter(
            lambda x: np.prod(x) < 1e6
        )
    )
    order = data.draw(st.permutations(range(len(shape))))
    axes = tuple(data.draw(st.sets(st.sampled_from(order), min_size=1)))

    def function(x):
        x = x.transpose(*order)
        return (x * x).sum(axes), x.max(axes), x.var(axes), x - x.min(axes, keepdims=True)

    check(function, sample(shape, np.float32), tolerance=1e-5)


def uses_builtin(row):
    return any(isinstance(term, Builtin) for term in row.term.walk())


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_every_row_on_special_values(dtype):
    dtype = cw.DataType.of(dtype)
    special = [0, 1, 2, 7, 100, 255, -1, -0.0, 0.5, -2.5, 1e-40, 3e4, np.inf, -np.inf, np.nan]
    values = np.array(special[: 15 if dtype.is_float else 6]).astype(dtype.dtype)
    a, b = np.array(list(itertools.product(values, values))).T.astype(dtype.dtype)
    refused = {
        Typing.BITS: dtype.is_float,
        Typing.NUMBER: dtype is cw.DataType.BOOL,
        Typing.PART: True,
    }
    names = [
        n
        for n, row in TABLE.items()
        if not (refused.get(row.typing) or uses_builtin(row) or n == "conj" or n.startswith("_"))
    ]

    def function(a, b):
        rows = [a._apply(name, *[a, b, a][: TABLE[name].arity]) for name in names]
        return rows + [
            (a / 3).astype(kind) for kind in ("bool", "int32", "int64", "float16", "bfloat16")
        ]

    for name, ours, wanted in zip(
        [*names, *"12345"], compiled(function, a, b), on_numpy(function, a, b)
    ):
        tolerance = 1e-2 if ours.itemsize == 2 else 1e-6 if ours.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            ours.astype(float), wanted.astype(float), tolerance, 1e-37, err_msg=name
        )


def test_winograd_on_other_processors(any_processor):
    for shape in (9, 32, 20, 20), (1, 256, 14, 14):
        x, w = sample(shape, np.float32), sample((shape[1], shape[1], 3, 3), np.float32, 1)
        check(
            all_directions(cw.conv2d, padding=1), x, w, tolerance=1e-5, method="compiled Winograd"
        )


def test_scatter_and_running_sums(any_processor):
    rows = np.arange(3000) * 7 % 50

    def function(table):
        y, pull = cw.vjp(lambda table: cw.embedding(rows, table), table)
        return *pull(y), y.cumsum(0), y.cumsum(1)

    check(function, sample((60, 70), np.float32), tolerance=1e-5)


def test_large_arguments_are_used_where_they_lie_and_results_stay_the_callers(cpu):
    f = cw.jit(lambda x, y: [(x + y)[1:], (x * y).T])
    tensors = [cw.tensor(sample((600, 600), np.float32, n)) for n in range(4)]
    results = [f(x, x.numpy()) for x in tensors]
    for x, (twice, square) in zip(tensors, results):
        np.testing.assert_array_equal(twice.numpy(), 2 * x.numpy()[1:])
        np.testing.assert_array_equal(square.numpy(), x.numpy().T ** 2)
    assert f.plan._saves_copies


def test_random_words_are_numpys():
    def function(x):
        return [cw.dropout(x, 0.3), x * cw.uniform(x.shape)]

    x = np.ones((37, 41), np.float32)
    np.testing.assert_array_equal(compiled(function, x), on_numpy(function, x))


def test_callers_on_many_threads_share_the_team():
    a, results = sample((300, 300), np.float32), []

    def work():
        with cw.Handler("cpu"):
            f = cw.jit(lambda a: cw.relu(a @ a).sum(0))
            results.extend(f(a).numpy() for _ in range(100))

    workers = [threading.Thread(target=work) for _ in range(4)]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()
    assert len(results) == 400 and all(np.array_equal(x, results[0]) for x in results)
    np.testing.assert_allclose(results[0], np.maximum(a @ a, 0).sum(0), rtol=1e-5)


@pytest.mark.parametrize("term", [Libm("unheard_of", X), Builtin("unheard_of", X)])
def test_a_row_that_llvm_cannot_render_stays_on_numpy(cpu, monkeypatch, term):
    monkeypatch.setitem(TABLE, "new", dataclasses.replace(TABLE["sin"], term=term))
    x = sample((1 << 16,), np.float32)
    np.testing.assert_array_equal(cw.jit(lambda x: x._apply("new", x))(x).numpy(), np.sin(x))
