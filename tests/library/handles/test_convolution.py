import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap import DataType, TensorFormat
from layers.selftest.cases.convolution import EPILOGUES, GEOMETRIES, SMALL
from layers.selftest.cases.cudnn import LAYOUTS
from tests import reference
from tests.reference import assert_close, sample


def check(h, x_shape, w_shape, dtype=DataType.FLOAT32, format=TensorFormat.NHWC, **rest):
    conv = cw.ConvolutionDescriptor(**rest)
    flip = rest.pop("mode", None) is cw.ConvolutionMode.CONVOLUTION
    x, w = cw.TensorDescriptor(x_shape, dtype, format), cw.FilterDescriptor(w_shape, dtype, format)
    forward = h.cudnn.convolution_forward(conv, x, w)
    arrays = [sample(d.shape, dtype, seed) for seed, d in enumerate((x, w, forward.output))]
    x_buf, w_buf, dy_buf = map(h.buffer, arrays, (x, w, forward.output))
    calls = (
        (forward, x_buf, w_buf),
        (h.cudnn.convolution_backward_data(conv, x, w), dy_buf, w_buf),
        (h.cudnn.convolution_backward_filter(conv, x, w), x_buf, dy_buf),
    )
    for (call, *inputs), expected in zip(calls, reference.convolution(*arrays, flip=flip, **rest)):
        out = h.buffer(np.full(call.output.shape, np.nan), call.output)
        call(*inputs, out)
        assert_close(out.read(call.output), expected)


@pytest.mark.parametrize(("dtype", "format"), LAYOUTS)
def test_types_and_formats(h, dtype, format):
    x, w, settings = SMALL
    check(h, x, w, dtype, format, **settings)


@pytest.mark.parametrize(("x", "w", "settings"), GEOMETRIES.values(), ids=GEOMETRIES)
def test_geometry(h, x, w, settings):
    check(h, x, w, **settings)


@settings(max_examples=60)
@given(data=st.data(), dimensions=st.integers(1, 3), groups=st.integers(1, 3))
def test_any_geometry_on_numpy(cpu, data, dimensions, groups):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dimensions))

    window, dilation, n, c, k = (
        each(1, 3),
        each(1, 2),
        *(data.draw(st.integers(1, 3)) for _ in "nck"),
    )
    extents = [(taps - 1) * gap + more for taps, gap, more in zip(window, dilation, each(1, 6))]
    check(
        *(cpu, (n, c * groups, *extents), (k * groups, c, *window)),
        *(DataType.FLOAT64, data.draw(st.sampled_from(TensorFormat))),
        mode=data.draw(st.sampled_from(cw.ConvolutionMode)),
        padding=tuple(zip(each(0, 2), each(0, 2))),
        stride=each(1, 3),
        dilation=dilation,
        groups=groups,
    )


@pytest.fixture
def call(h):
    x, w = cw.TensorDescriptor((2, 4, 6, 6)), cw.FilterDescriptor((4, 4, 3, 3))
    forward = h.cudnn.convolution_forward(cw.ConvolutionDescriptor(padding=1), x, w)
    return forward, *(h.buffer(sample(d.shape), d) for d in (x, w, forward.output))


def test_alpha_beta_and_a_workspace(h, call):
    forward, x, w, y = call
    forward(x, w, y, alpha=2, beta=-0.5, workspace=h.allocate(forward.workspace_size + (1 << 20)))
    plain = reference.convolution(sample((2, 4, 6, 6)), sample((4, 4, 3, 3)), padding=1)
    assert_close(y.read(forward.output), 2 * plain - 0.5 * sample(plain.shape))


def test_wrong_buffers_are_refused(h, make_handler, call):
    forward, x, w, y = call
    closed = h.allocate(y.nbytes)
    closed.close()
    for buffers, error, words in [
        ((x, w), TypeError, r"takes 3 buffers \(x, w, y\)"),
        ((x, w, np.zeros(999)), TypeError, "must be a Buffer"),
        ((x, w, h.allocate(16)), ValueError, "for y is too small: it has 16 bytes of 1152"),
        ((x, w, closed), RuntimeError, "for y is closed"),
        ((x, w, make_handler().allocate(y.nbytes)), ValueError, "another handler"),
        ((x, w, x), ValueError, "y is written, and overlaps x"),
        ((x, w, h.allocate(9999).slice(2)), ValueError, "does not start at a multiple"),
    ]:
        with pytest.raises(error, match=words) as caught:
            forward(*buffers)
        assert isinstance(caught.value, cw.Error)


def test_a_small_workspace_is_refused(cpu):
    x, w = cw.TensorDescriptor((2, 4, 6, 6)), cw.FilterDescriptor((4, 4, 3, 3))
    forward = cpu.cudnn.convolution_forward(cw.ConvolutionDescriptor(), x, w)
    with pytest.raises(ValueError, match="the workspace is too small"):
        forward(*(cpu.allocate(9999) for _ in "xwy"), workspace=cpu.allocate(8))


@pytest.mark.parametrize(
    ("w", "words"),
    [
        (cw.FilterDescriptor((4, 3, 3, 3)), "has 4 channels, but the filters expect 3"),
        (cw.FilterDescriptor((4, 4, 7, 3)), "exceeds the padded input"),
        (cw.FilterDescriptor((4, 4, 3)), "the same 3 to 5 dimensions"),
        (cw.FilterDescriptor((4, 4, 3, 3), DataType.FLOAT16), "x is float32, w is float16"),
        (
            cw.FilterDescriptor((4, 4, 3, 3), strides=(99, 9, 3, 1)),
            "must be laid out as NCHW or NHWC",
        ),
    ],
)
def test_wrong_descriptors_are_refused(h, w, words):
    with pytest.raises(cw.Error, match=words):
        h.cudnn.convolution_forward(
            cw.ConvolutionDescriptor(), cw.TensorDescriptor((2, 4, 6, 6)), w
        )


CONV = cw.ConvolutionDescriptor(padding=1)


def layouts(dtype=DataType.FLOAT32, format=TensorFormat.NHWC):
    return cw.TensorDescriptor((2, 8, 6, 6), dtype, format), cw.FilterDescriptor(
        (16, 8, 3, 3), dtype, format
    )


@pytest.mark.parametrize(("dtype", "format"), LAYOUTS)
@pytest.mark.parametrize("name", EPILOGUES)
def test_with_bias_and_activation(h, name, dtype, format):
    activation = EPILOGUES[name]
    mode = activation.mode.name
    fused = h.cudnn.convolution_bias_activation(CONV, *layouts(dtype, format), activation)
    x, w, bias = (sample(d.shape, dtype).astype(np.float64) for d in fused.inputs)
    if "NaN" not in name:
        bias[3] = np.nan
    expected = reference.ACTIVATIONS[mode](
        reference.convolution(x, w, padding=1) + bias[:, None, None], 1
    )
    assert_close(reference.run(h, fused, x, w, bias), expected)


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_filter"])
def test_each_listed_algorithm_is_honoured(h, direction):
    prepare = partial(getattr(h.cudnn, f"convolution_{direction}"), CONV, *layouts())
    listed, arrays = prepare().algorithms(timed=True), [sample(d.shape) for d in prepare().inputs]
    assert (
        listed[0] == prepare().algorithm and len({each.name for each in listed}) == len(listed) > 1
    )
    assert all(0 <= each.seconds < 10 for each in listed)
    expected = reference.run(h, prepare(), *arrays)
    for algorithm in (listed[-1], pickle.loads(pickle.dumps(listed[1]))):
        assert (
            prepare(algorithm=algorithm).algorithm
            == prepare(algorithm=algorithm.name).algorithm
            == algorithm
        )
        assert_close(
            reference.run(h, prepare(algorithm=algorithm), *arrays), expected, DataType.FLOAT16
        )
    least = min(each.workspace_size for each in listed)
    assert {each.workspace_size for each in prepare(workspace_limit=least).algorithms()} == {least}
    largest = max(listed, key=lambda each: each.workspace_size)
    with pytest.raises(ValueError, match=r"no algorithm .* within .* bytes"):
        prepare(algorithm=largest, workspace_limit=largest.workspace_size - 1)
    with pytest.raises(ValueError, match="no algorithm 'engine 9999'"):
        prepare(algorithm="engine 9999")
    with pytest.raises(TypeError, match="from algorithms"):
        prepare(algorithm=0)
