"""Convolutions and their transposes. Each setting has one value for each spatial axis."""

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.composed.linear import add_bias, cast_for_product
from cudnnwrap.graph.composed.shaping import Widths, padded_with
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.convolution import convolution, transposed_convolution
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.library.calls.convolution import ConvolutionDescriptor


@composite
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Shape,
    padding: Widths | str,
    dilation: Shape,
    groups: int,
    autocast: DataType | None,
) -> Node:
    """`padding` is a (before, after) pair for each spatial axis, or "same"."""
    name = f"conv{len(stride)}d"
    batch, weight = _operands(name, x, weight, len(stride), autocast)
    if isinstance(padding, str):
        totals = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilation)]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    y = convolution(batch, weight, ConvolutionDescriptor(padding, stride, dilation, groups))
    return reshape(add_bias(name, y, bias, 1), y.shape[-x.ndim :])


@composite
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    stride: Shape,
    padding: Widths,
    output_padding: Shape,
    dilation: Shape,
    groups: int,
    autocast: DataType | None,
) -> Node:
    name = f"conv_transpose{len(stride)}d"
    batch, weight = _operands(name, x, weight, len(stride), autocast)
    axes = zip(batch.shape[2:], weight.shape[2:], stride, dilation, padding, output_padding)
    extents = [
        (n - 1) * step + (taps - 1) * gap + 1 - sum(sides) + extra
        for n, taps, step, gap, sides, extra in axes
    ]
    if batch.shape[1] != weight.shape[0] or min(extents) < 1:
        raise ShapeError(
            f"{name}: an input of shape {x.shape} does not fit filters of shape {weight.shape}, "
            "which is (in_channels, out_channels / groups, ...), or the padding leaves nothing"
        )
    shape = (batch.shape[0], weight.shape[1] * groups, *extents)
    settings = ConvolutionDescriptor(padding, stride, dilation, groups)
    # With an output_padding of a stride or more, the convolution of `shape` has more windows than
    # the input has elements. Those windows get zeros.
    needed = settings.output_shape(shape, weight.shape)
    widths = tuple((0, m - n) for m, n in zip(needed, batch.shape))
    batch = padded_with(batch, batch.constant(0, batch.dtype), widths)
    y = transposed_convolution(batch, weight, settings, shape)
    return reshape(add_bias(name, y, bias, 1), y.shape[-x.ndim :])


def _operands(
    name: str, x: Node, weight: Node, spatial: int, autocast: DataType | None
) -> tuple[Node, Node]:
    """The input with a batch axis, and the filters, in the type in which the convolution runs."""
    if x.ndim - spatial not in (1, 2) or weight.ndim != spatial + 2:
        axes = ", ".join("DHW"[-spatial:])
        raise ShapeError(
            f"{name} takes shape (N, C, {axes}) or (C, {axes}), and filters of {spatial + 2} "
            f"dimensions; got {x.shape} and {weight.shape}"
        )
    x, weight = (real_floating(each, name) for each in cast_for_product((x, weight), autocast))
    return (x if x.ndim == weight.ndim else reshape(x, (1, *x.shape))), weight
