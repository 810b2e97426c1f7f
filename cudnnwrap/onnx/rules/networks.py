"""Products, convolutions, norms, activations, pooling and resizing, as ONNX's own ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.composed import activation
from cudnnwrap.graph.composed.basic import on_axis
from cudnnwrap.graph.composed.linear import matmul
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.convolution import Convolve
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.graph.ops.matmul import MatmulOp
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.library.calls.convolution import Direction
from cudnnwrap.onnx.translator import Operand, Result, Translator, rule

_ACTIVATIONS: dict[str, Callable[..., tuple[str, dict[str, Any]]]] = {
    "relu": lambda: ("Relu", {}),
    "hardswish": lambda: ("HardSwish", {}),
    "mish": lambda: ("Mish", {}),
    "elu": lambda alpha: ("Elu", {"alpha": float(alpha)}),
    "gelu": lambda approximate: ("Gelu", {"approximate": approximate}),
    "leaky_relu": lambda negative_slope: ("LeakyRelu", {"alpha": float(negative_slope)}),
    "hardsigmoid": lambda: ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "softmax": lambda dim: ("Softmax", {"axis": dim}),
    "log_softmax": lambda dim: ("LogSoftmax", {"axis": dim}),
}
"""For each op, from its settings to ONNX's op and its attributes."""
_CONVOLUTION_SETTINGS = "stride", "padding", "dilation", "groups"
_RESIZE_MODES = {"nearest": "nearest", "bicubic": "cubic"}
"""Any other is "linear"."""


def _register_activation(name: str) -> None:
    @rule(name)
    def translate(t: Translator, y: Node, x: Node, **settings: Any) -> Result | None:
        op_type, attributes = _ACTIVATIONS[name](**settings)
        if not (y.dtype.is_float and x.ndim):
            return None
        return t.op(op_type, x.astype(y.dtype), **attributes)


for _name in _ACTIVATIONS:
    _register_activation(_name)


@rule("relu6")
def _relu6(t: Translator, y: Node, x: Node) -> Result | None:
    if not x.dtype.is_float:
        return None
    return t.op("Clip", x, *(np.array(bound, x.dtype.dtype) for bound in (0, 6)))


@rule("activation")
def _activation(t: Translator, y: Node, x: Node, *, mode: ActivationMode) -> Result | None:
    if mode is ActivationMode.GELU_TANH:
        return activation.gelu(x, approximate="tanh")
    named = {ActivationMode.RELU: activation.relu, ActivationMode.CLIPPED_RELU: activation.relu6}
    return named[mode](x) if mode in named else None


@rule("prelu")
def _prelu(t: Translator, y: Node, x: Node, weight: Node) -> Result:
    slope = reshape(weight, ()) if weight.size == 1 else on_axis(weight, 1, x.ndim)
    return t.op("PRelu", x.astype(y.dtype), slope.astype(y.dtype))


@rule(MatmulOp, "matmul")
def _matmul(t: Translator, y: Node, a: Node, b: Node, **settings: Any) -> Result | None:
    if not (y.dtype.is_float and a.size and b.size):
        return None
    return t.op("MatMul", a.astype(y.dtype), b.astype(y.dtype))


@rule("linear")
def _linear(t: Translator, y: Node, *inputs: Node, **settings: Any) -> Result | None:
    x, weight, *bias = (each.astype(y.dtype) for each in inputs)
    if not (y.dtype.is_float and x.size):
        return None
    if x.ndim == 2:
        return t.op("Gemm", x, weight, *bias, transB=1)
    return sum(bias, matmul(x, transpose(weight), autocast=None))


def _on_batch(
    t: Translator, y: Node, spatial: int, op_type: str, x: Node, *others: Operand, **attributes: Any
) -> Node:
    """An ONNX op that needs (N, C, ...), where ours also takes a sample with no batch axis."""
    missing = (1,) * (spatial + 2 - x.ndim)
    x = reshape(x.astype(y.dtype), missing + x.shape)
    result = t.op(op_type, x, *others, **attributes)
    return reshape(t.node(result, missing + y.shape, y.dtype), y.shape)


def _convolution(
    t: Translator, y: Node, op_type: str, inputs: Sequence[Node], settings: dict[str, Any]
) -> Node:
    x, weight, *bias = (each.astype(y.dtype) for each in inputs)
    taps, padding = weight.shape[2:], settings["padding"]
    if padding == "same":
        totals = [(n - 1) * gap for n, gap in zip(taps, settings["dilation"])]
        padding = [(total // 2, total - total // 2) for total in totals]
    attributes = {
        "kernel_shape": taps,
        "strides": settings["stride"],
        "pads": tuple(sides[end] for end in (0, 1) for sides in padding),
        "dilations": settings["dilation"],
        "group": settings["groups"],
    }
    if "output_padding" in settings:
        attributes["output_padding"] = settings["output_padding"]
    return _on_batch(t, y, len(taps), op_type, x, weight, *bias, **attributes)


@rule("conv")
def _conv(t: Translator, y: Node, *inputs: Node, **settings: Any) -> Result:
    return _convolution(t, y, "Conv", inputs, settings)


@rule("conv_transpose")
def _conv_transpose(t: Translator, y: Node, *inputs: Node, **settings: Any) -> Result | None:
    if any(extra >= step for extra, step in zip(settings["output_padding"], settings["stride"])):
        return None  # ONNX Runtime refuses that, and the expansion pads the input instead
    return _convolution(t, y, "ConvTranspose", inputs, settings)


@rule(Convolve)
def _convolve(
    t: Translator, y: Node, x: Node, weight: Node, *, direction: Direction, **others: Any
) -> Result | None:
    """The primitive, which `vmap` and derivatives use."""
    settings = {name: getattr(others["settings"], name) for name in _CONVOLUTION_SETTINGS}
    if direction is Direction.FORWARD:
        return _convolution(t, y, "Conv", (x, weight), settings)
    if direction is not Direction.BACKWARD_DATA:
        return None
    axes = zip(y.shape[2:], weight.shape[2:], *(settings[x] for x in _CONVOLUTION_SETTINGS[:3]))
    settings["output_padding"] = tuple(
        (extent + sum(sides) - (taps - 1) * gap - 1) % step
        for extent, taps, step, sides, gap in axes
    )
    return _convolution(t, y, "ConvTranspose", (x, weight), settings)


def _norm(
    t: Translator, y: Node, op_type: str, inputs: Sequence[Node], shape: Shape, **attributes: Any
) -> Node:
    """A norm whose parameters have `shape`. Half types are computed in float32, as ours are."""
    x, *parameters = (each.astype(y.dtype.widened) for each in inputs)
    parameters = [broadcast_to(each, shape) for each in parameters]
    attributes["epsilon"] = float(attributes["epsilon"])
    return t.computed_in(x.dtype, y, t.op(op_type, x, *parameters, **attributes))


@rule("batch_norm")
def _batch_norm(t: Translator, y: Node, *inputs: Node, eps: float) -> Result:
    return _norm(t, y, "BatchNormalization", inputs, y.shape[1:2], epsilon=eps)


@rule("instance_norm")
def _instance_norm(t: Translator, y: Node, *inputs: Node, eps: float) -> Result:
    return _norm(t, y, "InstanceNormalization", inputs, y.shape[1:2], epsilon=eps)


@rule("group_norm")
def _group_norm(t: Translator, y: Node, *inputs: Node, num_groups: int, eps: float) -> Result:
    attributes = {"num_groups": num_groups, "epsilon": eps}
    return _norm(t, y, "GroupNormalization", inputs, y.shape[1:2], **attributes)


@rule("layer_norm", "rms_norm")
def _layer_norm(
    t: Translator, y: Node, *inputs: Node, normalized_shape: Shape, eps: float | None
) -> Result | None:
    if not normalized_shape:
        return None
    op_type = "LayerNormalization" if len(inputs) == 3 else "RMSNormalization"
    epsilon = np.finfo(y.dtype.widened.dtype).eps if eps is None else eps
    axis = -len(normalized_shape)
    return _norm(t, y, op_type, inputs, normalized_shape, axis=axis, epsilon=epsilon)


def _window_attributes(
    y: Node, x: Node, taps: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> dict[str, Any] | None:
    """The attributes of a pooling, or None if runtimes would not take its padding.

    Opsets differ in what `ceil_mode` does with the last window, so that becomes more padding.
    """
    spatial = len(taps)
    axes = zip(x.shape[-spatial:], y.shape[-spatial:], taps, stride, padding, dilation)
    after = tuple(
        max((count - 1) * step + (width - 1) * gap + 1 - extent - before, before)
        for extent, count, width, step, before, gap in axes
    )
    if not y.dtype.is_float or any(n >= width for n, width in zip(after, taps)):
        return None
    return {"kernel_shape": taps, "strides": stride, "pads": (*padding, *after)}


@rule("max_pool")
def _max_pool(
    t: Translator, y: Node, x: Node, *, kernel_size: Shape, dilation: Shape, **settings: Any
) -> Result | None:
    window = _window_attributes(
        y, x, kernel_size, settings["stride"], settings["padding"], dilation
    )
    if window is None:
        return None
    return _on_batch(t, y, len(kernel_size), "MaxPool", x, dilations=dilation, **window)


@rule("avg_pool")
def _avg_pool(
    t: Translator, y: Node, x: Node, *, kernel_size: Shape, padding: Shape, **settings: Any
) -> Result | None:
    spatial = len(kernel_size)
    window = _window_attributes(y, x, kernel_size, settings["stride"], padding, (1,) * spatial)
    counts_padding = settings["count_include_pad"] and any(padding)
    if window is None or settings["divisor_override"] is not None:
        return None
    if counts_padding and window["pads"] != padding * 2:  # that of `ceil_mode` must not count
        return None
    return _on_batch(t, y, spatial, "AveragePool", x, count_include_pad=counts_padding, **window)


def _adaptive_pool(t: Translator, y: Node, x: Node, op_type: str, spatial: int) -> Node | None:
    extents, sizes = x.shape[-spatial:], y.shape[-spatial:]
    if not y.dtype.is_float or any(extent % size for extent, size in zip(extents, sizes)):
        return None
    if set(sizes) == {1}:
        return _on_batch(t, y, spatial, f"Global{op_type}", x)
    taps = tuple(extent // size for extent, size in zip(extents, sizes))
    return _on_batch(t, y, spatial, op_type, x, kernel_shape=taps, strides=taps)


@rule("adaptive_avg_pool")
def _adaptive_avg_pool(t: Translator, y: Node, x: Node, *, output_size: Shape) -> Result | None:
    return _adaptive_pool(t, y, x, "AveragePool", len(output_size))


@rule("adaptive_max_pool")
def _adaptive_max_pool(
    t: Translator, y: Node, x: Node, *, output_size: Shape, return_indices: bool
) -> Result | None:
    return _adaptive_pool(t, y, x, "MaxPool", len(output_size))


@rule("interpolate")
def _interpolate(
    t: Translator, y: Node, x: Node, *, size: Shape, mode: str, **settings: Any
) -> Result | None:
    """Where `Resize` samples just the same positions. The rest is left to gathers."""
    extents, factors = x.shape[2:], settings["scale_factor"]
    if settings["antialias"] or not x.dtype.is_float:
        return None
    if factors and any(n * factor != m for n, factor, m in zip(extents, factors, size)):
        return None
    if mode == "nearest":
        if any(m % n for n, m in zip(extents, size)):
            return None
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        aligned = "align_corners" if settings["align_corners"] else "half_pixel"
        attributes = {"coordinate_transformation_mode": aligned}
    x, mode = widened(x), _RESIZE_MODES.get(mode, "linear")
    resized = t.op("Resize", x, None, None, y.shape, mode=mode, **attributes)
    return t.computed_in(x.dtype, y, resized)


@rule("pixel_shuffle")
def _pixel_shuffle(t: Translator, y: Node, x: Node, *, upscale_factor: int) -> Result | None:
    if x.ndim != 4 or not x.dtype.is_float:
        return None
    return t.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")
