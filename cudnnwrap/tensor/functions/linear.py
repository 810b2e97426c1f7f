"""Linear maps with weights: dense and convolutional."""

from typing import Any

from cudnnwrap.core.arguments import Ints
from cudnnwrap.core.calls.convolution import ConvolutionDescriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ShapeError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.convolution import convolution
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.tensor.methods import for_product, matmul
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, run


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out_features, in_features)."""
    return run(_linear, input, weight, *_if_given(bias), autocast=modes.autocast)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, H, W) images with (K, C / groups, height, width) filters."""
    settings = ConvolutionDescriptor(padding, stride, dilation, groups)
    return run(_conv2d, input, weight, *_if_given(bias), settings=settings, autocast=modes.autocast)


def _if_given(bias: Any) -> tuple[Any, ...]:
    return () if bias is None else (bias,)


def _linear(x: Node, weight: Node, *bias: Node, autocast: DataType | None) -> Node:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}, "
            "which is (out_features, in_features)"
        )
    y = matmul(x, transpose(weight), autocast=autocast)
    return _with_bias("linear", y, bias, y.ndim - 1)


def _conv2d(
    x: Node, weight: Node, *bias: Node, settings: ConvolutionDescriptor, autocast: DataType | None
) -> Node:
    if x.ndim != 4:
        raise ShapeError(f"conv2d takes a batch of shape (N, C, H, W); got {x.shape}")
    x, weight = for_product((x, weight), autocast)
    return _with_bias("conv2d", convolution(x, weight, settings), bias, 1)


def _with_bias(name: str, y: Node, given: tuple[Node, ...], axis: int) -> Node:
    if not given:
        return y
    (bias,) = given
    if bias.shape != (y.shape[axis],):
        raise ShapeError(f"{name}: the bias must have shape ({y.shape[axis]},); got {bias.shape}")
    result: Node = (y + reshape(bias, (bias.size, *[1] * (y.ndim - axis - 1)))).astype(y.dtype)
    return result
