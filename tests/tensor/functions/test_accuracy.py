"""No intermediate overflows or cancels where the result fits, and masked entries stay out."""

import math

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import assert_close, run

F = np.float32


@pytest.fixture(params=["plain", "jit"])
def call(request, h):
    """Calls a function on float32 arrays, and gives its results as arrays."""

    def call(function, *arrays):
        function = cw.jit(function) if request.param == "jit" else function
        results = function(*(cw.tensor(np.asarray(x, F)) for x in arrays))
        return [x.numpy() for x in results] if isinstance(results, list) else results.numpy()

    return call


def gradient(function):
    return cw.grad(lambda *xs: function(*xs).sum())


def assert_accurate(actual, expected, rtol=1e-5):
    """Each element by itself, however small."""
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-44)


@pytest.mark.long_on_fake_gpu
def test_products(call):
    rows = np.ones((6, 100))
    rows[0], rows[1, :10], rows[2, :50], rows[2, 50:] = range(100), range(1, 11), 1e30, 1e-30
    rows[3, :4], rows[4, :2], rows[5, :3] = (1e-30, 1e-30, 1e30, -1e-10), 1e30, (1e-42, 1e38, 3)
    value, slope = call(lambda x: [x.prod(1), gradient(lambda x: x.prod(1))(x)], rows)
    assert value[:2].tolist() == [0, math.factorial(10)]
    assert_accurate(value[2:], [1, -1e-40, np.inf, float(F(1e-42)) * 3e38], 1e-4)
    assert slope[0].tolist() == [np.inf] + [0] * 99
    assert_accurate(slope[2], 1 / rows[2], 1e-4)
    assert_accurate(slope[4, :3], [1e30, 1e30, np.inf])


@pytest.mark.parametrize("count", [2, 3])
def test_a_complex_product_whose_terms_overflow(h, count):
    factors = np.array([0.8e19 + 1.9e19j] * 2 + [1], np.complex64)[:count]
    for prod in cw.prod, cw.jit(cw.prod):
        assert_accurate(prod(cw.tensor(factors)).numpy(), factors.astype(complex).prod())


def test_a_long_float64_product(cpu):
    x = np.concatenate([np.full(3000, 1.4), np.full(3000, 1 / 1.4)])
    assert cw.tensor(x).prod().item() == pytest.approx(1)
    assert cw.tensor(np.arange(1000.0)).prod().item() == 0


def test_deviations(call):
    x = F([[1, -2, 3, 0.5]]) * F([[1e30], [1e-30], [1e38], [6e18], [0]]) + F([[0]] * 4 + [[3e38]])
    wide = x.astype(float)
    std, var, slope = call(lambda x: [x.std(1), x.var(1), gradient(lambda x: x.std(1))(x)], x)
    assert_accurate(std, wide.std(1))
    assert_accurate(var, [np.inf, 0, np.inf, wide[3].var(), 0])
    centred = wide[:4] - wide[:4].mean(1, keepdims=True)
    assert_accurate(slope[:4], centred / 4 / wide[:4].std(1, keepdims=True))
    assert not slope[4].any()


NORMS = {
    "layer": lambda x: cw.layer_norm(x, 49),
    "group": lambda x: cw.group_norm(x[:, None], 1)[:, 0],
    "batch": lambda x: cw.batch_norm(x.T, None, None, training=True).T,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_means_rounding_is_not_amplified(call, name):
    x = np.full((3, 49), 12345.678, F)
    x[1, ::3], x[2] = np.nextafter(x[0, 0], F(np.inf)), np.arange(49) * 1e30
    y, wide = call(NORMS[name], x), x[1].astype(float)
    assert not y[0].any()
    assert_accurate(y[1], (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5))
    assert np.isnan(y[2]).all()  # and not zeros, which would pass for a result


def test_equal_values_give_zero_at_level_1_and_in_std(cpu):
    x = cw.TensorDescriptor((49, 1))
    forward, values = (
        cpu.cudnn.batch_norm_forward(cw.BatchNormDescriptor(), x),
        np.full((49, 1), 12345.678, F),
    )
    assert not run(cpu, forward, values, [1], [0])[0].any()
    assert cw.tensor(values).std().item() == 0


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


SLOPES = [
    (cw.elu, -20, math.exp),
    (cw.expm1, -30, math.exp),
    (cw.sigmoid, 20, lambda x: sigmoid(x) * sigmoid(-x)),
    (cw.tanh, -12, lambda x: math.cosh(x) ** -2),
    (cw.silu, -20, lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    (cw.softplus, -20, sigmoid),
    (cw.gelu, -6, lambda x: math.erfc(-x / 2**0.5) / 2 + x * math.exp(-x * x / 2) / math.tau**0.5),
    (lambda x: cw.gelu(x, "tanh"), 1e15, lambda x: 1),
    (cw.arcsin, 0.9999, lambda x: (1 - x * x) ** -0.5),
    (cw.arccos, -0.9999, lambda x: -((1 - x * x) ** -0.5)),
    (cw.arctanh, 0.9999, lambda x: 1 / (1 - x * x)),
    (cw.arccosh, 1.0001, lambda x: (x * x - 1) ** -0.5),
    (cw.arccosh, 1e30, lambda x: 1 / x),
    (lambda x: cw.arctan(x) * 1e30, 1e25, lambda x: 1e30 / x**2),
    (lambda x: cw.arctan2(x, 1e30), 1e30, lambda x: 0.5 / x),
    (lambda x: cw.arctan2(x, 1e-30), 1e-30, lambda x: 0.5 / x),
    (lambda x: cw.hypot(x, x) * 1e30, 1e30, lambda x: 2**0.5 * 1e30),
    (lambda x: cw.angle(x * 1j + 1e30), 1e30, lambda x: 0.5 / x),
    (lambda x: abs(x * 1j) * 1e30, 1e30, lambda x: 1e30),
    (lambda x: 1e30 / x * 1e20, 1e10, lambda x: -1e50 / x**2),
    (lambda x: 1e-30 / x * 1e30, 1e-10, lambda x: -1 / x**2),
    (lambda x: cw.log10(x) * 1e30, 3e38, lambda x: 1e30 / x / math.log(10)),
]


@pytest.mark.long_on_fake_gpu
def test_derivatives_neither_cancel_nor_overflow(call):
    def slopes(x):
        return [cw.grad(function)(x[n]) for n, (function, _, _) in enumerate(SLOPES)]

    at = F([x for _, x, _ in SLOPES])
    assert_accurate(call(slopes, at), [each[2](float(x)) for each, x in zip(SLOPES, at)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_keeps_its_tail(cpu, dtype):
    x = np.linspace(-12 if dtype is np.float32 else -37, 8, 999).astype(dtype)
    expected = [float(v) / 2 * math.erfc(float(v * dtype(-(0.5**0.5)))) for v in x]
    assert_accurate(cw.gelu(x).numpy(), expected, 8 * np.finfo(dtype).eps)


def test_a_confident_class_keeps_its_gradient(call):
    logits, small = [[20, 0, 0], [20, 20, 0]], math.exp(-20)
    loss = gradient(lambda x: cw.cross_entropy(x, np.zeros(2, int), reduction="sum"))
    assert_accurate(call(loss, logits), [[-2 * small, small, small], [-0.5, 0.5, small / 2]])
    first = call(gradient(lambda x: cw.softmax(x)[0, 0]), logits)[0]
    assert_accurate(first, [2 * small, -small, -small])


@pytest.mark.long_on_fake_gpu
def test_masked_entries_get_no_gradient(call):
    logits = [[1, 2, -np.inf], [-np.inf] * 3]
    p, valid = sigmoid(1), np.array([True, False])
    losses = [
        lambda x: cw.cross_entropy(x, np.array([0, -100])),
        lambda x: cw.cross_entropy(x, np.array([0, 2]), F([1, 1, 0])),
        lambda x: cw.cross_entropy(x, F([[1, 0, 0], [0, 0, 0]]), reduction="sum"),
        lambda x: cw.nll_loss(cw.log_softmax(x), np.array([0, -100])),
        lambda x: cw.where(valid, x.logsumexp(1) - x[:, 0], 0).sum(),
        lambda x: -cw.log(cw.softmax(x)[0, 0]),
    ]
    for loss in losses:
        value, slope = call(lambda x, loss=loss: list(cw.value_and_grad(loss)(x)), logits)
        assert_accurate(value, math.log(1 + math.e))
        assert_accurate(slope, [[-p, p, 0], [0, 0, 0]])


def test_where_and_a_weight_of_zero_mask_the_gradient(call):
    def masked(x):
        return cw.where(x > 0, x * cw.log(x) + cw.sqrt(x) + 1 / x, 0)

    assert call(gradient(masked), [1, 0, -1]).tolist() == [0.5, 0, 0]

    def binary(x):
        return cw.binary_cross_entropy_with_logits(x, F([0, 1, 1, 1]), F([1, 1, 0, 1]))

    value, slope = call(lambda x: list(cw.value_and_grad(binary)(x)), [-np.inf, np.inf, np.nan, 0])
    assert_accurate(value, math.log(2) / 4)
    assert slope.tolist() == [0, 0, 0, -0.125]


def test_an_entry_that_counts_still_shows_its_nan(call):
    slope = call(gradient(lambda x: cw.sqrt(x) * F([1, 1, 0])), [0, -1, -1])
    np.testing.assert_array_equal(slope, [np.inf, np.nan, 0])


def test_the_root_of_minus_infinity_is_as_in_c(call):
    np.testing.assert_array_equal(call(lambda x: x**0.5, [-np.inf, -1, 4]), [np.inf, np.nan, 2])


def test_very_large_and_very_small_values(h):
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


def test_second_derivatives_of_a_power_of_zero(cpu):
    curvature = cw.hessian(lambda v: v[0] ** v[1])(np.array([2.0, 0]))
    assert_close(curvature, np.array([[0, 0.5], [0.5, np.log(2) ** 2]]))
    assert not cw.grad(lambda x: (x**0).sum())(np.float32([np.inf, 0, 1e-40, np.nan])).numpy().any()
