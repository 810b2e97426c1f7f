"""The calls of `h.cudnn` other than convolution and dropout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import ActivationMode, BatchNormMode, DataType, PoolingMode, TensorFormat
from layers.selftest.case import FLOATS, Case, Trial
from layers.state import Array

LAYOUTS = [(dtype, format) for dtype in FLOATS for format in TensorFormat]
POOLINGS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "1-D": ((9,), (4,), {"stride": 2, "padding": 2}),
    "2-D": ((5, 4), (2, 3), {"stride": (2, 1), "padding": (0, 1)}),
    "3-D": ((4, 5, 3), (2, 2, 3), {"stride": 2, "padding": 1}),
}
"""The size of a channel, the window, and the other arguments of the PoolingDescriptor."""
LRN_SIZES = 1, 4, 16

_SHAPE = 8, 20, 15, 14  # large enough for the CPU to compile
_NHWC = TensorFormat.NHWC


def _distinct(t: Trial, shape: Sequence[int]) -> Array:
    """Values that differ within a channel and avoid kinks, where gradients are ambiguous."""
    size = math.prod(shape[2:])
    assert size <= 256, "bfloat16 would round these"
    ranks = np.random.default_rng(0).random((*shape[:2], size)).argsort().reshape(shape)
    return t.rounded((ranks - size // 2 + 0.5) / 32)


def _forward_and_backward(
    t: Trial, forward: cw.Operation, backward: cw.Operation, x: Array
) -> None:
    """Check the forward call, its gradient, and the forward call with `alpha` and `beta`."""
    (y,) = t.call(forward, x)
    given = {"x": x, "y": y, "dy": t.sample(y.shape)}
    t.call(backward, *(given[role] for role in backward.operands if role != "dx"))
    t.call(forward, x, t.sample(y.shape), label="scaled", alpha=2, beta=-1)


def activation(t: Trial, mode: ActivationMode, format: TensorFormat = _NHWC) -> None:
    # Only the modes that have a coefficient get one, and not their default.
    coefficient = cw.ActivationDescriptor(mode).coefficient and 1.5
    problem = cw.ActivationDescriptor(mode, coefficient), t.layout(_SHAPE, format)
    cudnn = t.h.cudnn
    forward, backward = cudnn.activation_forward(*problem), cudnn.activation_backward(*problem)
    _forward_and_backward(t, forward, backward, _distinct(t, _SHAPE))


def pooling(
    t: Trial,
    pool: cw.PoolingDescriptor,
    shape: Sequence[int] = _SHAPE,
    format: TensorFormat = _NHWC,
) -> None:
    x, cudnn = t.layout(shape, format), t.h.cudnn
    forward, backward = cudnn.pooling_forward(pool, x), cudnn.pooling_backward(pool, x)
    _forward_and_backward(t, forward, backward, _distinct(t, shape))


def softmax(
    t: Trial,
    mode: cw.SoftmaxMode = cw.SoftmaxMode.CHANNEL,
    algorithm: cw.SoftmaxAlgorithm = cw.SoftmaxAlgorithm.ACCURATE,
    format: TensorFormat = _NHWC,
) -> None:
    problem, cudnn = (t.layout(_SHAPE, format), mode, algorithm), t.h.cudnn
    forward, backward = cudnn.softmax_forward(*problem), cudnn.softmax_backward(*problem)
    _forward_and_backward(t, forward, backward, t.sample(_SHAPE))


def lrn(t: Trial, size: int = 5, format: TensorFormat = _NHWC) -> None:
    problem, cudnn = (cw.LRNDescriptor(size, alpha=size / 8), t.layout(_SHAPE, format)), t.h.cudnn
    _forward_and_backward(
        t, cudnn.lrn_forward(*problem), cudnn.lrn_backward(*problem), t.sample(_SHAPE)
    )


def batch_norm(
    t: Trial, mode: BatchNormMode = BatchNormMode.SPATIAL, format: TensorFormat = _NHWC
) -> None:
    norm, layout = cw.BatchNormDescriptor(mode, eps=0.25, momentum=0.25), t.layout(_SHAPE, format)
    x, dy, cudnn = t.sample(_SHAPE, mean=0.5), t.sample(_SHAPE), t.h.cudnn
    weight, bias, mean, root = (t.sample(norm.parameters(layout).shape) for _ in range(4))
    running = mean, np.abs(root)
    *_, saved_mean, saved_inverse = t.call(
        cudnn.batch_norm_forward(norm, layout), x, weight, bias, np.full(_SHAPE, np.nan), *running
    )
    t.call(cudnn.batch_norm_inference(norm, layout), x, weight, bias, *running)
    t.call(cudnn.batch_norm_backward(norm, layout), x, dy, weight, saved_mean, saved_inverse)


def add_and_transform(t: Trial, format: TensorFormat) -> None:
    x, bias, cudnn = t.layout(_SHAPE, format), t.layout((1, _SHAPE[1], 1, 1)), t.h.cudnn
    a, b = t.sample(_SHAPE), t.sample(_SHAPE)
    t.call(cudnn.add_tensor(bias, x), t.sample(bias.shape), b, label="bias")
    t.call(cudnn.add_tensor(x, x), a, b, alpha=3, beta=0.5)
    (other,) = set(TensorFormat) - {format}
    t.call(cudnn.transform_tensor(x, t.layout(_SHAPE, other)), a, tolerance=0)


def keeps_nan(t: Trial) -> None:
    layout, x, cudnn = t.layout(_SHAPE, _NHWC), t.sample(_SHAPE), t.h.cudnn
    x.flat[::7] = np.nan
    t.call(cudnn.activation_forward(ActivationMode.RELU, layout), x, tolerance=0)
    t.call(cudnn.pooling_forward(_MAX_POOL, layout), x, tolerance=0)


_MAX_POOL = cw.PoolingDescriptor(PoolingMode.MAX, 3, stride=2, padding=1)
_FAMILIES: list[tuple[str, Any, dict[str, Any]]] = [
    ("activation TANH", activation, {"mode": ActivationMode.TANH}),
    ("pooling MAX", pooling, {"pool": _MAX_POOL}),
    ("softmax", softmax, {}),
    ("lrn", lrn, {}),
    ("batch_norm", batch_norm, {}),
    ("add_tensor transform_tensor", add_and_transform, {}),
]
CASES = [
    *(
        Case(f"{name} {format.name}", function, dtype, format=format, **arguments)
        for name, function, arguments in _FAMILIES
        for dtype, format in LAYOUTS
        if dtype is not DataType.BFLOAT16 or format is _NHWC  # it compiles kernels, which is slow
    ),
    *(Case(f"activation {mode.name}", activation, mode=mode) for mode in ActivationMode),
    Case("activation pooling keep NaN", keeps_nan),
    *(
        Case(
            f"pooling {name} {mode.name}",
            pooling,
            pool=cw.PoolingDescriptor(mode, window, **settings),
            shape=(64, 64, *size),
        )
        for name, (size, window, settings) in POOLINGS.items()
        for mode in PoolingMode
    ),
    *(
        Case(f"softmax LOG {mode.name}", softmax, mode=mode, algorithm=cw.SoftmaxAlgorithm.LOG)
        for mode in cw.SoftmaxMode
    ),
    *(Case(f"lrn size {size}", lrn, size=size) for size in LRN_SIZES),
    Case("batch_norm PER_ACTIVATION", batch_norm, mode=BatchNormMode.PER_ACTIVATION),
]
