import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap import DataType, TrainMode
from tests.reference import FLOATS, assert_close, run, sample


def adam(step, g, mean, square):
    mean, square = 0.8 * mean + 0.2 * g, 0.999 * square + 0.001 * g * g
    return mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8), mean, square


def adamw(step, g, mean, square):
    return adam(step, g, mean, square)


def sgd(step, g, velocity):
    velocity = 0.5 * velocity + (g if step == 1 else 0.75 * g)
    return velocity, velocity


def adagrad(step, g, square):
    return g / (np.sqrt(square + g * g) + 1e-10), square + g * g


def adadelta(step, g, square, delta_square):
    square = 0.9 * square + 0.1 * g * g
    delta = g * np.sqrt(delta_square + 0.01) / np.sqrt(square + 0.01)
    return delta, square, 0.9 * delta_square + 0.1 * delta**2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (sgd, {"momentum": 0.5, "dampening": 0.25}),
        (adam, {"beta1": 0.8}),
        (adamw, {"beta1": 0.8, "weight_decay": 0.5}),
        (adagrad, {}),
        (adadelta, {"eps": 0.01}),
    ],
)
def test_a_replayed_update_follows_its_step_and_rate(h, rule, settings, dtype):
    layout = cw.FilterDescriptor((4, 3, 2, 2), dtype, cw.TensorFormat.NHWC)
    update = h.kernels.update(TrainMode[rule.__name__.upper()], layout, **settings)
    buffers = {name: h.buffer(np.zeros(d.shape), d) for name, d in update.operands.items()}
    with h.capture() as graph:
        update(*buffers.values())
    weight, state = 0, [0] * (rule.__code__.co_argcount - 2)
    for step, lr in enumerate((0.5, 0.25, 1.0), 1):
        gradient = sample(layout.shape, dtype, step).astype(np.float64)
        buffers["gradient"].write(gradient, layout)
        buffers["lr"].write(lr, update.operands["lr"])
        graph.replay()
        move, *state = rule(step, gradient, *state)
        weight = weight - lr * (move + settings.get("weight_decay", 0) * weight)
    assert_close(buffers["weight"].read(layout), weight)


@pytest.mark.parametrize("size", [7, 300_001])
def test_decay(h, size):
    weight, gradient = sample((size,)).round(1), sample((size,), seed=1)
    decay = h.kernels.decay(cw.TensorDescriptor((size,)), l1=0.25, l2=0.5)
    expected = (
        gradient + np.sign(weight) / 4 + weight / 2,
        abs(weight).sum() / 4,
        (weight**2).sum() / 4,
    )
    for actual, wanted in zip(run(h, decay, weight, gradient), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_users_elementwise_kernel(h, dtype):
    def gate(x, threshold):
        return cw.where(x > threshold, cw.exp(-x), cw.relu(x) * np.float32(2)), x > threshold

    x, threshold = (
        cw.TensorDescriptor((2, 3, 4, 8), dtype, cw.TensorFormat.NHWC),
        cw.TensorDescriptor((3, 1, 1), dtype),
    )
    a, b = (sample(d.shape, dtype).astype(np.float64) for d in (x, threshold))
    kernel = h.kernels.elementwise(gate, x, threshold)
    y, above = run(h, kernel, a, b)
    assert kernel.output == x and above.dtype == bool and np.array_equal(above, a > b)
    assert_close(y, np.where(a > b, np.exp(-a), 2 * np.maximum(a, 0)))


def test_an_elementwise_kernel_is_what_its_function_is_now(h):
    x, scale = cw.TensorDescriptor((1000,), DataType.INT32), 2
    buffer = h.buffer(np.ones(1000), x)

    def scaled(value):
        return value * scale + value

    h.kernels.elementwise(scaled, x)(buffer, buffer)
    scale = 4
    h.kernels.elementwise(scaled, x)(buffer, buffer)
    assert set(buffer.read(x)) == {15}


def test_mistakes_are_named(h):
    x = cw.TensorDescriptor((4,))
    for action, words in [
        (lambda: h.kernels.elementwise(lambda a: a if a > 0 else -a, x), "cannot branch"),
        (lambda: h.kernels.elementwise(lambda a: 1.0, x), "computes from its arguments"),
        (lambda: h.kernels.elementwise(lambda a: a + np.ones(4), x), "numbers"),
        (lambda: h.kernels.elementwise(lambda a: cw.where(a == 0, 1, a), x), "equal"),
        (lambda: h.kernels.elementwise(max, x, cw.TensorDescriptor((3,))), "do not broadcast"),
        (lambda: h.kernels.update(0, x), "TrainMode.ADAGRAD"),
        (lambda: h.kernels.update(TrainMode.ADAGRAD, x, rho=0.5), "takes eps; got rho"),
        (lambda: h.kernels.update(TrainMode.SGD, x, nesterov=True), "needs a momentum"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()


SOURCE = """
extern "C" __global__ void ramp(float* y, const long long* x, float slope, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = slope * x[i];
}
"""
PARAMETERS = [
    cw.TensorDescriptor((5,)),
    cw.TensorDescriptor((5,), DataType.INT64),
    DataType.FLOAT32,
    DataType.INT32,
]


def test_raw_cuda_c(h):
    if not h.info.cuda_c:
        with pytest.raises(cw.DeviceError, match="elementwise runs everywhere"):
            h.kernels.raw(SOURCE, "ramp", PARAMETERS)
        return
    ramp = h.kernels.raw(SOURCE, "ramp", PARAMETERS)
    y, x = h.allocate(20), h.buffer(np.arange(5), PARAMETERS[1])
    ramp(y, x, -0.5, 5, grid=2, block=4)
    assert y.read(PARAMETERS[0]).tolist() == [0, -0.5, -1, -1.5, -2]
    launch = {"grid": 1, "block": 8}
    for action, words in [
        (lambda: ramp(y, x, 1, **launch), "takes 4 arguments"),
        (lambda: ramp(y, y, 1, 5, **launch), "argument 1 is too small"),
        (lambda: ramp(y, 3, 1, 5, **launch), "argument 1 must be a Buffer"),
        (lambda: ramp(y, x, x, 5, **launch), "argument 2 must be one float32"),
        (lambda: ramp(y, x, 1, 5.5, **launch), "argument 3 must be one int32"),
        (lambda: ramp(y, x, 1, 2**31, **launch), "argument 3 must be one int32"),
        (lambda: ramp(y, x, 1, 5, grid=1, block=(64, 64)), "at most 1024 threads"),
        (lambda: ramp(y, x, 1, 5, grid=0, block=1), "grid"),
        (lambda: h.kernels.raw(SOURCE, "ramp", PARAMETERS[:3]), "3 parameters"),
        (
            lambda: h.kernels.raw(SOURCE, "ramp", [*PARAMETERS[:3], DataType.INT64]),
            "long long as parameter 3",
        ),
        (
            lambda: h.kernels.raw(SOURCE.replace("slope *", "slop *"), "ramp", PARAMETERS),
            '"slop" is undefined',
        ),
        (lambda: h.kernels.raw(SOURCE, "ramp; int x", PARAMETERS), "a kernel's name"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()
