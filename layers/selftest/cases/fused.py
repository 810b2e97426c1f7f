"""Graphs from `h.cudnn.graph()`. Each case's function takes inputs from a `_Graph`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType, TensorFormat
from layers.selftest.case import DETERMINISTIC, TF32, Case, Trial
from layers.state import Array

_IMAGE, _FILTERS, _CHANNELS = (4, 32, 17, 16), (32, 32, 3, 3), (1, 32, 1, 1)
_ROWS, _INNER, _COLUMNS = 200, 64, 176  # large enough for the CPU to compile
_CONV = cw.ConvolutionDescriptor(padding=1)
_FAST_RELU = cw.ActivationDescriptor(cw.ActivationMode.RELU, nan=cw.NanPropagation.NOT_PROPAGATE)
_FLOAT8 = {
    cw.Float8Format.E4M3: ml_dtypes.float8_e4m3fn,
    cw.Float8Format.E5M2: ml_dtypes.float8_e5m2,
}


class _Graph:
    """A graph, with a sample for each of its inputs."""

    def __init__(self, t: Trial) -> None:
        self.t, self.g = t, t.h.cudnn.graph()
        self.arrays: list[Array] = []

    def input(self, layout: cw.TensorDescriptor, std: float = 1.0) -> Any:
        self.arrays.append(self.t.sample(layout.shape, std))
        return self.g.input(layout)

    def image(self, shape: Sequence[int] = _IMAGE, std: float = 1.0) -> Any:
        return self.input(self.t.layout(shape, TensorFormat.NHWC), std)

    def matrix(self, *shape: int) -> Any:
        return self.input(self.t.layout(shape))

    def convolution(self, x: Any = None) -> Any:
        x = self.image() if x is None else x
        return self.g.convolution(_CONV, x, self.image(_FILTERS, std=0.06))

    def product(self) -> Any:
        a, b = self.matrix(_ROWS, _INNER), self.t.layout((_COLUMNS, _INNER)).transpose()
        return self.g.matmul(a, self.input(b, std=0.125))


def _bias_relu(s: _Graph) -> Any:
    return cw.relu(s.convolution() + s.image(_CHANNELS))


def _keeps_nan(s: _Graph) -> Any:
    y = _bias_relu(s)
    s.arrays[-1].flat[:3] = np.nan, np.inf, -np.inf
    return y


def _residual(s: _Graph) -> Any:
    return cw.silu(s.image(_CHANNELS) * s.convolution() + s.image())


def _statistics(s: _Graph) -> Any:
    x = s.g.activation(_FAST_RELU, s.image() * s.image(_CHANNELS) + s.image(_CHANNELS))
    y = s.convolution(x)
    return y, y.mean((0, 2, 3)), (y * y).sum((0, 2, 3))


def _one_dimension(s: _Graph) -> Any:
    y = s.g.convolution(_CONV, s.image((8, 32, 130)), s.image((32, 32, 3), std=0.1))
    return s.g.activation(_FAST_RELU, y + s.image((1, 32, 1)))


def _data_gradient(s: _Graph) -> Any:
    dx: Any = s.g.convolution_backward_data(_CONV, s.image(), s.image(_FILTERS), _IMAGE)
    return cw.where(s.image() > 0, dx, 0)


def _filter_gradient(s: _Graph) -> Any:
    return s.g.convolution_backward_filter(_CONV, s.image(), s.image(), _FILTERS) * 0.5


def _gelu(s: _Graph) -> Any:
    y = s.product() + s.matrix(_COLUMNS)
    return y, cw.gelu(y)


def _gated(s: _Graph) -> Any:
    x = s.matrix(2, _ROWS, _INNER)
    gate, value = (s.g.matmul(x, s.input(s.t.layout((_INNER, 96)), 0.125)) for _ in range(2))
    return s.g.activation(cw.ActivationMode.SWISH, gate) * value


def _small_operand_first(s: _Graph) -> Any:
    y, row, column = s.product(), s.matrix(_COLUMNS), s.matrix(_ROWS, 1)
    other = s.matrix(_ROWS, _COLUMNS)
    chosen = cw.where((row < other) & ~(other > 1), 2, column - y)
    return chosen + 1 / (abs(y) + 1) + (other < 0)


def _softmax(s: _Graph) -> Any:
    y = s.product()
    weights = cw.exp(y - y.max(1))
    return weights / weights.sum(1)


def _elementwise(s: _Graph) -> Any:
    x = s.matrix(_ROWS, _COLUMNS)
    return cw.tanh(x) * cw.sigmoid(-x) + cw.log(cw.sqrt(x * x + 1)) * cw.floor(x)


def _norm(s: _Graph) -> Any:
    x, affine = s.matrix(2, _ROWS, 96), (s.matrix(96), s.matrix(96))
    y, *saved = s.g.norm_forward(cw.NormDescriptor(), x, *affine)
    return s.g.activation(_FAST_RELU, y), *saved


def _residual_norm(s: _Graph) -> Any:
    x = s.matrix(2, _ROWS, 96) + s.matrix(2, _ROWS, 96)
    return x, s.g.norm(cw.NormDescriptor(cw.NormMode.RMS), x, s.matrix(96))


def fused(t: Trial, make: Callable[[_Graph], Any]) -> None:
    s = _Graph(t)
    outputs = make(s)
    t.call(s.g.build(*outputs if isinstance(outputs, tuple) else [outputs]), *s.arrays)


def both_ways(t: Trial) -> None:
    """The first two algorithms, which on a GPU are one engine and the pieces."""
    s = _Graph(t)
    y = _bias_relu(s)
    for n, name in zip(range(2), itertools.cycle(s.g.build(y).algorithms())):
        t.call(s.g.build(y, algorithm=name), *s.arrays, label=f"algorithm {n}")


def float8(t: Trial, format: cw.Float8Format) -> None:
    g, formats = t.h.cudnn.graph(), (format, cw.Float8Format.E4M3)
    a = cw.TensorDescriptor((_ROWS, _INNER), DataType.UINT8)
    b = cw.TensorDescriptor((_COLUMNS, _INNER), DataType.UINT8).transpose()
    arrays = [t.sample(x.shape).astype(_FLOAT8[each]) for x, each in zip((a, b), formats)]
    product = g.matmul(*map(g.input, (a, b), formats))
    operation = g.build((product * g.input(cw.TensorDescriptor(()))).astype(t.dtype))
    (y,) = t.run(operation, *(x.view(np.uint8) for x in arrays), 0.25)
    t.check("product", y, 0.25 * np.matmul(*(x.astype(np.float64) for x in arrays)))


_GRAPHS = {
    "convolution bias relu": _bias_relu,
    "relu keeps NaN": _keeps_nan,
    "convolution residual silu": _residual,
    "convolution statistics": _statistics,
    "convolution 1-D": _one_dimension,
    "data gradient": _data_gradient,
    "filter gradient": _filter_gradient,
    "matmul gelu": _gelu,
    "matmul gated": _gated,
    "matmul broadcasts": _small_operand_first,
    "matmul softmax": _softmax,
    "elementwise": _elementwise,
    "norm relu": _norm,
    "residual norm": _residual_norm,
}
CASES = [
    Case("fused_graph convolution bias relu", fused, DataType.BFLOAT16, make=_bias_relu),
    *(
        Case(f"fused_graph {name}", fused, DataType.FLOAT16, make=make)
        for name, make in _GRAPHS.items()
    ),
    Case("fused_graph convolution bias relu", fused, make=_bias_relu),
    Case("fused_graph norm relu", fused, make=_norm),
    Case("fused_graph matmul gelu", fused, DataType.FLOAT64, make=_gelu),
    Case("fused_graph matmul gelu TF32", fused, handler=TF32, make=_gelu),
    Case(
        "fused_graph deterministic sums", fused, DataType.FLOAT16, DETERMINISTIC, make=_statistics
    ),
    Case("fused_graph by name", both_ways, DataType.FLOAT16),
    *(
        Case(f"fused_graph float8 {x.name}", float8, DataType.BFLOAT16, format=x)
        for x in cw.Float8Format
    ),
]
