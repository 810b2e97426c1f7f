"""The calls beside convolution, against float64 formulas and their finite differences."""

from functools import partial

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap import ActivationMode, BatchNormMode, DataType, PoolingMode, TensorFormat
from layers.selftest.cases.cudnn import LAYOUTS, LRN_SIZES, POOLINGS
from tests import reference
from tests.reference import FLOATS, assert_close, run, sample

SHAPE = (2, 6, 5, 4)
NHWC = cw.TensorDescriptor(SHAPE, DataType.FLOAT32, TensorFormat.NHWC)

every_layout = pytest.mark.parametrize(
    "x",
    [cw.TensorDescriptor(SHAPE, dtype, format) for dtype, format in LAYOUTS],
    ids=lambda x: f"{x.dtype}-{x.format.name}",
)


def values(layout, seed=0):
    return sample(layout.shape, layout.dtype, seed).astype(np.float64)


def distinct(layout):
    """No two alike and none at a kink, also in bfloat16."""
    return (np.random.default_rng(0).permutation(layout.size).reshape(layout.shape) - 119.5) / 32


def loosest(dtype):
    return DataType.FLOAT32 if dtype is DataType.FLOAT64 else dtype  # as finite differences are


def check_both_ways(h, family, settings, layout, expected, takes=slice(None)):
    forward, backward = (
        getattr(h.cudnn, f"{family}_{way}")(*settings) for way in ("forward", "backward")
    )
    x, dy = distinct(layout), values(forward.output, 1)
    y = run(h, forward, x)
    assert forward.output.format == layout.format
    assert_close(y, expected(x))
    dx = run(h, backward, *(x, y, dy)[takes])
    assert_close(dx, reference.gradient(expected, x, dy), loosest(layout.dtype))
    before = values(forward.output, 2)
    assert_close(run(h, forward, x, before, alpha=2, beta=-1), 2 * expected(x) - before)


@every_layout
@pytest.mark.parametrize("family", ["activation", "pooling", "softmax", "lrn"])
def test_types_and_formats(h, family, x):
    check = partial(check_both_ways, h, family)
    if family == "activation":
        check((ActivationMode.TANH, x), x, np.tanh)
    elif family == "pooling":
        pool = cw.PoolingDescriptor(PoolingMode.MAX, 3, stride=2, padding=1)
        check((pool, x), x, partial(reference.max_pool, window=(3, 3), stride=2, padding=1))
    elif family == "softmax":
        check((x,), x, lambda x: np.exp(reference.log_softmax(x, 1)), takes=slice(1, None))
    else:
        check((cw.LRNDescriptor(3, 0.5), x), x, lambda x: reference.lrn(x, 3, 0.5, 0.75, 2))


@pytest.mark.parametrize("mode", ActivationMode)
def test_activations(h, mode):
    coefficient = cw.ActivationDescriptor(mode).coefficient and 1.5
    expected = partial(reference.ACTIVATIONS[mode.name], c=coefficient)
    check_both_ways(
        h, "activation", (cw.ActivationDescriptor(mode, coefficient), NHWC), NHWC, expected
    )
    buffer = h.buffer(values(NHWC), NHWC)
    h.cudnn.activation_forward(cw.ActivationDescriptor(mode, coefficient), NHWC)(buffer, buffer)
    assert_close(buffer.read(NHWC), expected(values(NHWC)))


@pytest.mark.parametrize("mode", PoolingMode)
@pytest.mark.parametrize(("size", "window", "geometry"), POOLINGS.values(), ids=POOLINGS)
def test_pooling(h, mode, size, window, geometry):
    x = cw.TensorDescriptor((2, 3, *size), format=TensorFormat.NHWC)
    average = partial(reference.average_pool, count_padding="INCLUDE" in mode.name)
    expected = partial(
        reference.max_pool if mode is PoolingMode.MAX else average, window=window, **geometry
    )
    check_both_ways(h, "pooling", (cw.PoolingDescriptor(mode, window, **geometry), x), x, expected)


@pytest.mark.parametrize("nan", cw.NanPropagation)
def test_nan_propagation(h, nan):
    layout, x = cw.TensorDescriptor((1, 1, 1, 2)), [[[[np.nan, -3]]]]
    relu = h.cudnn.activation_forward(cw.ActivationDescriptor(ActivationMode.RELU, nan=nan), layout)
    pool = h.cudnn.pooling_forward(cw.PoolingDescriptor(PoolingMode.MAX, (1, 2), nan=nan), layout)
    expected = [np.nan] * 2 if nan is cw.NanPropagation.PROPAGATE else [0, -3]
    np.testing.assert_array_equal([run(h, call, x).flat[0] for call in (relu, pool)], expected)


@pytest.mark.parametrize("shape", [SHAPE, (7, 5)])
@pytest.mark.parametrize("mode", cw.SoftmaxMode)
def test_log_softmax(h, mode, shape):
    def expected(x):
        rows = x.reshape(len(x), -1) if mode is cw.SoftmaxMode.INSTANCE else x
        return reference.log_softmax(rows, 1).reshape(x.shape)

    x = cw.TensorDescriptor(shape, format=TensorFormat.NHWC)
    check_both_ways(h, "softmax", (x, mode, cw.SoftmaxAlgorithm.LOG), x, expected, slice(1, None))


@pytest.mark.parametrize("size", LRN_SIZES)
def test_lrn_windows(h, size):
    expected = partial(reference.lrn, size=size, alpha=0.3, beta=0.5, k=1)
    check_both_ways(h, "lrn", (cw.LRNDescriptor(size, 0.3, 0.5, 1), NHWC), NHWC, expected)


@every_layout
@pytest.mark.parametrize("mode", BatchNormMode)
def test_batch_norm(h, mode, x):
    norm = cw.BatchNormDescriptor(mode, eps=0.25, momentum=0.3)
    layout, axes = norm.parameters(x), (0, 2, 3) if mode is BatchNormMode.SPATIAL else (0,)
    data, dy, (weight, bias, mean) = values(x), values(x, 1), (values(layout, n) for n in (2, 3, 4))
    broadcast = np.shape(data.mean(axes, keepdims=True))

    def normalized(x, weight=weight, bias=bias, moments=None):
        mean, variance = (np.reshape(m, broadcast) for m in moments or (x.mean(axes), x.var(axes)))
        return (x - mean) / np.sqrt(variance + 0.25) * weight.reshape(broadcast) + bias.reshape(
            broadcast
        )

    y, *statistics = run(
        h, h.cudnn.batch_norm_forward(norm, x), data, weight, bias, dy, mean, mean**2
    )
    assert_close(y, normalized(data))
    running = 0.7 * mean + 0.3 * data.mean(axes), 0.7 * mean**2 + 0.3 * data.var(axes, ddof=1)
    for actual, expected in zip(
        statistics, (*running, data.mean(axes), (data.var(axes) + 0.25) ** -0.5)
    ):
        assert_close(actual, expected)
    y = run(h, h.cudnn.batch_norm_inference(norm, x), data, weight, bias, *running)
    assert_close(y, normalized(data, moments=running))
    gradients = run(
        h, h.cudnn.batch_norm_backward(norm, x), data, dy, weight, *statistics[2:], alpha=2
    )
    functions = normalized, lambda w: normalized(data, weight=w), lambda b: normalized(data, bias=b)
    for actual, function, at in zip(gradients, functions, (data, weight, bias)):
        assert_close(actual, 2 * reference.gradient(function, at, dy), loosest(x.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dropout(h, dtype):
    x, drop = (
        cw.TensorDescriptor((4, 8, 16, 16), dtype, TensorFormat.NHWC),
        cw.DropoutDescriptor(0.75),
    )
    forward, backward = h.cudnn.dropout_forward(drop, x), h.cudnn.dropout_backward(drop, x)
    ones, y, dx = (h.buffer(np.ones(x.shape), x) for _ in range(3))
    mask, seen = h.allocate(forward.outputs[1].nbytes), []
    with h.capture() as graph:
        forward(ones, y, mask)
        backward(ones, mask, dx)
    for reseed in (False, False, True):
        if reseed:
            cw.seed(h.seed)
        graph.replay()
        seen.append(y.read(x).astype(np.float64))
        np.testing.assert_array_equal(dx.read(x), y.read(x))
    assert set(np.unique(seen)) == {0, 4} and np.mean(seen[0]) == pytest.approx(1, abs=0.08)
    assert np.array_equal(seen[0], seen[2]) and not np.array_equal(seen[0], seen[1])


@every_layout
def test_add_and_transform(h, x):
    bias, a, b = cw.TensorDescriptor((1, 6, 1, 1), x.dtype), values(x), values(x, 1)
    assert_close(run(h, h.cudnn.add_tensor(bias, x), values(bias), b), values(bias) + b)
    assert_close(run(h, h.cudnn.add_tensor(x, x), a, b, alpha=3, beta=0.5), 3 * a + b / 2)
    for target in (
        cw.TensorDescriptor(SHAPE, x.dtype, TensorFormat.NHWC),
        cw.TensorDescriptor(SHAPE, DataType.FLOAT64),
    ):
        np.testing.assert_array_equal(run(h, h.cudnn.transform_tensor(x, target), a), a)


def test_transform_takes_any_strides(h):
    whole, packed = (
        cw.TensorDescriptor((4, 6), DataType.INT32),
        cw.TensorDescriptor((2, 3), DataType.INT32),
    )
    sparse = cw.TensorDescriptor((2, 3), DataType.INT32, strides=(-12, 2))
    source, target = h.buffer(np.arange(24).reshape(4, 6), whole), h.allocate(packed.nbytes)
    h.cudnn.transform_tensor(sparse, packed)(source, target)
    assert target.read(packed).tolist() == [[12, 14, 16], [0, 2, 4]]


def test_one_element_pooled_to_several_keeps_its_format(h):
    x = cw.TensorDescriptor((3, 4, 1, 1), format=TensorFormat.NHWC)
    forward = h.cudnn.pooling_forward(cw.PoolingDescriptor(PoolingMode.MAX, 2, 1, padding=1), x)
    assert_close(run(h, forward, values(x)), np.broadcast_to(values(x), (3, 4, 2, 2)))


def test_more_samples_than_cudnn_takes(h):
    x = cw.TensorDescriptor((65536, 2))
    given, ones = values(x), np.ones(2)
    inference = h.cudnn.batch_norm_inference(cw.BatchNormDescriptor(eps=0), x)
    assert_close(run(h, inference, given, ones, ones, ones, 4 * ones), (given + 1) / 2)
    lrn = h.cudnn.lrn_forward(cw.LRNDescriptor(5, alpha=5, beta=1, k=1), x)
    assert_close(run(h, lrn, given), given / (1 + (given**2).sum(1, keepdims=True)))


def test_the_library_does_the_work_where_it_can(fake_gpu):
    with cw.Handler("cuda") as h:
        methods = [
            h.cudnn.softmax_forward(cw.TensorDescriptor(SHAPE, dtype)).algorithm.name
            for dtype in (DataType.FLOAT16, DataType.BFLOAT16)
        ]
    assert methods == ["cudnnSoftmaxForward", "generated loops"]


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda c: c.activation_forward(1, NHWC), "ActivationMode.RELU"),
        (
            lambda c: c.activation_forward(cw.ActivationDescriptor(ActivationMode.RELU, 2), NHWC),
            "no coefficient",
        ),
        (lambda c: c.activation_forward(ActivationMode.RELU, SHAPE), "must be a TensorDescriptor"),
        (lambda c: c.pooling_forward(PoolingMode.MAX, NHWC), "PoolingDescriptor first"),
        (lambda c: c.pooling_forward(cw.PoolingDescriptor(PoolingMode.MAX, 9), NHWC), "exceeds"),
        (
            lambda c: c.pooling_forward(cw.PoolingDescriptor(PoolingMode.MAX, (2, 2, 2)), NHWC),
            "2 spatial",
        ),
        (
            lambda c: c.pooling_forward(cw.PoolingDescriptor(PoolingMode.MAX, 2, padding=2), NHWC),
            "over half",
        ),
        (lambda c: c.softmax_forward(NHWC, PoolingMode.MAX), "SoftmaxMode.CHANNEL"),
        (lambda c: c.softmax_forward(cw.TensorDescriptor((3,))), "2 to 5 dimensions"),
        (
            lambda c: c.softmax_forward(cw.TensorDescriptor((3, 3), DataType.INT32)),
            "floating-point",
        ),
        (
            lambda c: c.batch_norm_forward(
                cw.BatchNormDescriptor(), cw.TensorDescriptor((1, 3, 1, 1))
            ),
            "more than one value",
        ),
        (lambda c: c.dropout_forward(cw.DropoutDescriptor(2), NHWC), "p must be"),
        (lambda c: c.lrn_forward(cw.LRNDescriptor(17), NHWC), "below 17"),
        (lambda c: c.add_tensor(cw.TensorDescriptor((6,)), NHWC), r"\(1, C, 1, 1\)"),
        (
            lambda c: c.transform_tensor(NHWC, cw.TensorDescriptor(SHAPE, strides=(1, 1, 1, 1))),
            "overlap",
        ),
    ],
)
def test_mistakes_are_named(h, prepare, words):
    with pytest.raises(cw.Error, match=words):
        prepare(h.cudnn)


def test_a_short_parameter_buffer_is_refused(h):
    inference = h.cudnn.batch_norm_inference(cw.BatchNormDescriptor(), NHWC)
    buffers = [
        h.allocate(d.nbytes - 4 * (name == "bias")) for name, d in inference.operands.items()
    ]
    with pytest.raises(ValueError, match="for bias is too small"):
        inference(*buffers)
