"""`op_tensor`, `reduce_tensor`, the bias gradient, and the calls of `h.cudnn` that run in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType, NanPropagation, OpTensorOp, ReduceTensorOp, TensorFormat
from layers.selftest.case import FLOATS, Case, Trial
from layers.state import Array

UNARY = OpTensorOp.SQRT, OpTensorOp.NOT
EXTREMES = ReduceTensorOp.MIN, ReduceTensorOp.MAX, ReduceTensorOp.AMAX
PRODUCTS = ReduceTensorOp.MUL, ReduceTensorOp.MUL_NO_ZEROS
_SHAPE = 8, 20, 15, 14  # large enough for the CPU to compile
_SPECIAL = [0.0, 1.0, -2.0, np.inf, -np.inf, np.nan]
_NHWC = TensorFormat.NHWC


def op_tensor(t: Trial, op: OpTensorOp, format: TensorFormat = _NHWC) -> None:
    cudnn, a, shapes = t.h.cudnn, t.sample(_SHAPE), [_SHAPE, (1, 20, 1, 1), (8, 1, 15, 1)]
    if op in UNARY:
        settings = cw.OpTensorDescriptor(op, 2 if op is OpTensorOp.SQRT else 1)
        a = t.rounded(abs(a) + 0.5)
    else:
        settings = cw.OpTensorDescriptor(op, 2, -0.5)
    for shape in shapes[:1] if op in UNARY else shapes:
        arrays = [a] if op in UNARY else [a, t.sample(shape)]
        layouts = [t.layout(each.shape, format) for each in arrays]
        t.call(forward := cudnn.op_tensor(settings, *layouts), *arrays, label=f"b {shape}")
    t.call(forward, *arrays, t.sample(_SHAPE), label="beta", beta=0.5)
    t.call(forward, *arrays, t.sample(_SHAPE), label="alpha", alpha=-2, beta=1)
    t.call(cudnn.op_tensor_backward(settings, *layouts), *arrays, t.sample(_SHAPE))


def op_tensor_edges(t: Trial) -> None:
    """Each pair of zeros, infinities and NaN."""
    layout = t.layout((1000, 6, 6))
    a, b = (np.broadcast_to(each, layout.shape) for each in np.meshgrid(_SPECIAL, _SPECIAL))
    for op in OpTensorOp:
        arrays = [a] if op in UNARY else [a, b]
        t.call(t.h.cudnn.op_tensor(op, *[layout] * len(arrays)), *arrays, label=op.name)
    for op in OpTensorOp.MIN, OpTensorOp.MAX:
        skipping = cw.OpTensorDescriptor(op, nan=NanPropagation.NOT_PROPAGATE)
        t.call(t.h.cudnn.op_tensor(skipping, layout, layout), a, b, label=f"{op.name} without NaN")


def reduce_tensor(
    t: Trial,
    op: ReduceTensorOp,
    format: TensorFormat = _NHWC,
    all_axes: Sequence[Any] = ((1, 3),),
) -> None:
    layout, x, cudnn = t.layout(_SHAPE, format), t.sample(_SHAPE, mean=0.25), t.h.cudnn
    if op in PRODUCTS:
        x = t.sample(_SHAPE, std=0.02, mean=1)
        x.flat[::1001] = 0
    for axes in all_axes:
        settings = cw.ReduceTensorDescriptor(op, axes, indices=op in EXTREMES)
        y, *_ = t.call(forward := cudnn.reduce_tensor(settings, layout), x, label=f"axes {axes}")
    t.call(forward, x, t.sample(y.shape), label="beta", beta=4)
    t.call(cudnn.reduce_tensor_backward(settings, layout), x, t.sample(y.shape))


def reduce_tensor_edges(t: Trial) -> None:
    """Ties, infinities and NaN, in rows that hold each pair of them."""
    x = np.tile(np.stack(np.meshgrid(_SPECIAL, _SPECIAL), -1).reshape(36, 2), 500)
    layout, cudnn = t.layout(x.shape), t.h.cudnn
    for op in ReduceTensorOp.ADD, ReduceTensorOp.AVG, ReduceTensorOp.NORM1, ReduceTensorOp.NORM2:
        t.call(cudnn.reduce_tensor(cw.ReduceTensorDescriptor(op, 1), layout), x, label=op.name)
    for op, nan in zip(EXTREMES, [*NanPropagation, NanPropagation.PROPAGATE]):
        settings = cw.ReduceTensorDescriptor(op, 1, True, nan)
        t.call(cudnn.reduce_tensor(settings, layout), x, label=op.name, tolerance=0)


def bias_gradient(t: Trial, format: TensorFormat) -> None:
    for shape in (70, 20), (3, 20, 4, 5, 6), _SHAPE:
        backward, dy = t.h.cudnn.convolution_backward_bias(t.layout(shape, format)), t.sample(shape)
        t.call(backward, dy, label=f"dy {shape}")
    t.call(backward, dy, t.sample((20,), std=50), label="scaled", alpha=-0.5, beta=2)


def _overwriting(t: Trial, operation: cw.Operation, operand: str, *arrays: Array) -> Array:
    """Run an operation with an input's buffer for its output, and check that."""
    buffers = dict(zip(operation.operands, map(t.h.buffer, arrays, operation.inputs)))
    t.use(operation)(*buffers.values(), buffers[operand])
    result = buffers[operand].read(operation.output)
    t.check(f"{len(t.results)}: {operation.name} over {operand}", result)
    return result


def in_place(t: Trial, format: TensorFormat) -> None:
    layout, cudnn = t.layout(_SHAPE, format), t.h.cudnn
    x, dy, tanh = t.sample(_SHAPE), t.sample(_SHAPE), cw.ActivationMode.TANH
    y = _overwriting(t, cudnn.activation_forward(tanh, layout), "x", x)
    _overwriting(t, cudnn.activation_backward(tanh, layout), "dy", x, y, dy)
    for settings in zip(cw.SoftmaxMode, cw.SoftmaxAlgorithm):
        y = _overwriting(t, cudnn.softmax_forward(layout, *settings), "x", x)
        _overwriting(t, cudnn.softmax_backward(layout, *settings), "dy", y, dy)
    subtract = cudnn.op_tensor(cw.OpTensorDescriptor(OpTensorOp.ADD, 2, -1), layout, layout)
    for operand in "ab":
        _overwriting(t, subtract, operand, x, dy)

    forward = cudnn.dropout_forward(drop := cw.DropoutDescriptor(0.5), layout)
    values, gradient = (t.h.buffer(np.full(_SHAPE, each), layout) for each in (1, 3))
    forward(values, values, mask := t.h.allocate(forward.outputs[1].nbytes))
    cudnn.dropout_backward(drop, layout)(gradient, mask, gradient)
    t.check("dropout's values", np.unique(values.read(layout)), [0.0, 2.0])
    t.check("dropout's gradient", gradient.read(layout), values.read(layout) * 3)


_OTHER_LAYOUTS = [
    (DataType.FLOAT16, TensorFormat.NCHW),
    (DataType.FLOAT16, _NHWC),
    (DataType.BFLOAT16, _NHWC),
    (DataType.FLOAT32, TensorFormat.NCHW),
    (DataType.FLOAT64, TensorFormat.NCHW),
]
_MANY_AXES = None, 0, 1, (0, 2, 3), (2, 3)
CASES = [
    *(Case(f"op_tensor {op.name}", op_tensor, op=op) for op in OpTensorOp),
    *(
        Case(f"op_tensor MUL {format.name}", op_tensor, dtype, op=OpTensorOp.MUL, format=format)
        for dtype, format in _OTHER_LAYOUTS
    ),
    Case("op_tensor edges", op_tensor_edges),
    *(Case(f"reduce_tensor {op.name}", reduce_tensor, op=op) for op in ReduceTensorOp),
    *(
        Case(
            f"reduce_tensor {op.name} {format.name} axes",
            reduce_tensor,
            dtype,
            op=op,
            format=format,
            all_axes=_MANY_AXES,
        )
        for dtype, format in _OTHER_LAYOUTS
        for op in (ReduceTensorOp.AVG, ReduceTensorOp.MAX)
        if op is ReduceTensorOp.AVG or format is _NHWC
    ),
    Case("reduce_tensor edges", reduce_tensor_edges),
    *(
        Case(f"{name} {format.name}", function, dtype, format=format)
        for name, function in (
            ("convolution_backward_bias", bias_gradient),
            ("activation softmax dropout op_tensor in place", in_place),
        )
        for dtype in (DataType.FLOAT32, *FLOATS[:2], DataType.FLOAT64)
        for format in TensorFormat
        if dtype is not DataType.BFLOAT16 or format is _NHWC
    ),
]
