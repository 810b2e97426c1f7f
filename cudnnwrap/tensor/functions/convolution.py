"""Convolutions and their transposes, over one to three spatial dimensions."""

from collections.abc import Callable
from typing import Any

from cudnnwrap.base.arguments import Ints, integers, per_axis
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed.basic import for_product, real_floating
from cudnnwrap.graph.composed.shaping import pad_with
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.convolution import convolution, transposed_convolution
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.library.calls.convolution import ConvolutionDescriptor
from cudnnwrap.tensor.functions.linear import if_given, with_bias
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, run


def _forward(count: int) -> Callable[..., Tensor]:
    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """Cross-correlates (N, C, ...) or (C, ...) with (K, C / groups, ...) filters.

        `padding` may also be "valid" for none, or "same" to keep the size.
        """
        named = isinstance(padding, str)
        settings = ConvolutionDescriptor(
            0 if isinstance(padding, str) else padding, stride, dilation, groups
        )
        if named and (
            padding not in ("same", "valid") or (padding == "same" and set(settings.stride) != {1})
        ):
            raise ArgumentError(
                f'padding is sizes, "valid" or, at stride 1, "same"; got {padding!r}'
            )
        return run(
            _convolve,
            input,
            weight,
            *if_given(bias),
            count=count,
            settings=settings,
            same=padding == "same",
            autocast=modes.autocast,
        )

    conv.__name__ = conv.__qualname__ = f"conv{count}d"
    return conv


def _transposed(count: int) -> Callable[..., Tensor]:
    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """The adjoint of a convolution, with filters of shape (C, K / groups, ...)."""
        settings = ConvolutionDescriptor(padding, stride, dilation, groups).per_axis(count)
        extra = per_axis(
            integers(output_padding, "output_padding", least=0), count, "output_padding"
        )
        if any(n >= max(pair) for n, *pair in zip(extra, settings.stride, settings.dilation)):
            raise ArgumentError(
                f"output_padding {output_padding} must be below the stride or the dilation"
            )
        return run(
            _convolve_back,
            input,
            weight,
            *if_given(bias),
            settings=settings,
            extra=extra,
            autocast=modes.autocast,
        )

    conv.__name__ = conv.__qualname__ = f"conv_transpose{count}d"
    return conv


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def _batch(name: str, x: Node, weight: Node, count: int, autocast: DataType | None) -> list[Node]:
    if x.ndim - count not in (1, 2) or weight.ndim != count + 2:
        axes = ", ".join("DHW"[-count:])
        raise ShapeError(
            f"{name} takes shape (N, C, {axes}) or (C, {axes}), and filters of {count + 2} "
            f"dimensions; got {x.shape} and {weight.shape}"
        )
    x, weight = (real_floating(each, name) for each in for_product((x, weight), autocast))
    return [reshape(x, (1,) * (count + 2 - x.ndim) + x.shape), weight]


def _convolve(
    x: Node,
    weight: Node,
    *bias: Node,
    count: int,
    settings: ConvolutionDescriptor,
    same: bool,
    autocast: DataType | None,
) -> Node:
    batch, weight = _batch(f"conv{count}d", x, weight, count, autocast)
    if same:
        gaps = settings.per_axis(count).dilation
        reaches = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], gaps)]
        settings = ConvolutionDescriptor(
            [(n // 2, n - n // 2) for n in reaches], 1, gaps, settings.groups
        )
    y = with_bias(f"conv{count}d", convolution(batch, weight, settings), bias, 1)
    return reshape(y, y.shape[-x.ndim :])


def _convolve_back(
    x: Node,
    weight: Node,
    *bias: Node,
    settings: ConvolutionDescriptor,
    extra: Shape,
    autocast: DataType | None,
) -> Node:
    name = f"conv_transpose{len(extra)}d"
    batch, weight = _batch(name, x, weight, len(extra), autocast)
    sizes = zip(
        batch.shape[2:],
        weight.shape[2:],
        settings.stride,
        settings.dilation,
        settings.padding,
        extra,
    )
    extents = [
        (n - 1) * step + (taps - 1) * gap + 1 - sum(sides) + more
        for n, taps, step, gap, sides, more in sizes
    ]
    if batch.shape[1] != weight.shape[0] or min(extents) < 1:
        raise ShapeError(
            f"{name}: an input of shape {x.shape} does not fit filters of shape {weight.shape}, "
            "which is (in_channels, out_channels / groups, ...), or the padding leaves nothing"
        )
    shape = (batch.shape[0], weight.shape[1] * settings.groups, *extents)
    # An output_padding of a stride or more makes room for windows that get no input.
    widths = tuple(
        (0, m - n) for m, n in zip(settings.output_shape(shape, weight.shape), batch.shape)
    )
    batch = pad_with(batch, batch.constant(0, batch.dtype), widths=widths)
    y = with_bias(name, transposed_convolution(batch, weight, settings, shape), bias, 1)
    return reshape(y, y.shape[-x.ndim :])
