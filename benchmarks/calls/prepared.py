"""Prepared calls of level 1, on channels-last buffers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cudnnwrap as cw
from benchmarks.calls.case import Case, Job, Shape, random

_NHWC = cw.TensorFormat.NHWC
_POOL = cw.PoolingDescriptor(cw.PoolingMode.MAX, 3, 2, 1)


def _values(layout: cw.TensorDescriptor) -> Any:
    """Random floats, or zeros for an operand of integers, such as a mask."""
    return random(*layout.shape) if layout.dtype.is_float else np.zeros(layout.shape, np.float32)


def _case(prepare: Callable[[cw.Handler, Any], cw.Operation], peer: Callable[..., Any]) -> Case:
    def case(shape: Shape) -> tuple[Job, Job]:
        h = cw.current_handler()
        operation = prepare(h, cw.TensorDescriptor(shape, format=_NHWC))
        layouts = operation.operands.values()
        buffers = [h.buffer(_values(d), d) for d in layouts]
        tensors = [torch.from_dlpack(b.view(d)) for b, d in zip(buffers, layouts)]
        return partial(operation, *buffers), partial(peer, *tensors)

    return case


def _flat(x: cw.TensorDescriptor, *last: int) -> cw.TensorDescriptor:
    return cw.TensorDescriptor((x.size // math.prod(last), *last))


def _convolution(h: cw.Handler, x: cw.TensorDescriptor) -> cw.Operation:
    w = cw.FilterDescriptor((x.shape[1], x.shape[1], 3, 3), format=_NHWC)
    return h.cudnn.convolution_forward(cw.ConvolutionDescriptor(padding=1), x, w)


CASES = {
    "cudnn.convolution_forward": _case(
        _convolution, lambda x, w, _: functional.conv2d(x, w, padding=1)
    ),
    "cudnn.activation_forward": _case(
        lambda h, x: h.cudnn.activation_forward(cw.ActivationMode.RELU, x), lambda x, _: x.relu()
    ),
    "cudnn.pooling_forward": _case(
        lambda h, x: h.cudnn.pooling_forward(_POOL, x),
        lambda x, _: functional.max_pool2d(x, 3, 2, 1),
    ),
    "cudnn.softmax_forward": _case(
        lambda h, x: h.cudnn.softmax_forward(x), lambda x, _: x.softmax(1)
    ),
    "cudnn.batch_norm_forward": _case(
        lambda h, x: h.cudnn.batch_norm_forward(cw.BatchNormDescriptor(), x),
        lambda x, w, b, y, m, v, *_: functional.batch_norm(x, m, v, w, b, True),
    ),
    "cudnn.dropout_forward": _case(
        lambda h, x: h.cudnn.dropout_forward(cw.DropoutDescriptor(), x),
        lambda x, *_: functional.dropout(x),
    ),
    "cudnn.lrn_forward": _case(
        lambda h, x: h.cudnn.lrn_forward(cw.LRNDescriptor(), x),
        lambda x, _: functional.local_response_norm(x, 5),
    ),
    "cudnn.transform_tensor": _case(
        lambda h, x: h.cudnn.transform_tensor(x, cw.TensorDescriptor(x.shape)),
        lambda x, y: y.copy_(x),
    ),
    "cublas.matmul": _case(
        lambda h, x: h.cublas.matmul(_flat(x, x.shape[1]), cw.TensorDescriptor((x.shape[1], 96))),
        lambda a, b, _: a @ b,
    ),
    "cublas.axpy": _case(lambda h, x: h.cublas.axpy(_flat(x)), lambda x, y: y.add_(x)),
    "cublas.dot": _case(lambda h, x: h.cublas.dot(_flat(x)), lambda x, y, _: x @ y),
    "cublas.nrm2": _case(lambda h, x: h.cublas.nrm2(_flat(x)), lambda x, _: x.norm()),
    "curand.normal": _case(lambda h, x: h.curand.normal(_flat(x)), lambda x: x.normal_()),
}
