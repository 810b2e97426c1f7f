"""Changing the size of pictures, with PyTorch's sampling positions."""

import math

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import floating, on_axis
from cudnnwrap.graph.composed.shaping import repeated
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.ir.expr.operand import apply, where, widened

_SMALL_PICTURE = 128
"""Up to this output height plus width, PyTorch uses another kernel, whose rounding we copy."""
_MOST_GATHERED = 10
"""If more outputs than this read one input, a scatter is quicker for the gradient than gathers."""
_LONGEST_GATHERED_AXIS = 1 << 22
"""On a longer output axis, float32 positions can be off by one, so gathers could miss an output."""


@composite
def interpolate(
    x: Node,
    *,
    size: Shape,
    scale_factor: tuple[float, ...] | None,
    mode: str,
    align_corners: bool,
) -> Node:
    """`size` is the result's. If it came from a `scale_factor`, that spaces the samples."""
    # A step is the distance between neighbouring outputs, in input elements.
    if align_corners:
        steps = [(n - 1) / max(m - 1, 1) for n, m in zip(x.shape[2:], size)]
    elif scale_factor is None:
        steps = [n / m for n, m in zip(x.shape[2:], size)]
    else:
        steps = [1 / factor for factor in scale_factor]
    if mode == "nearest":
        return _nearest(x, size, steps)
    x = floating(x)
    y = widened(x)
    for axis, (extent, step) in enumerate(zip(size, steps), 2):
        if extent != y.shape[axis]:  # PyTorch too leaves such an axis alone, whatever the factor
            y = _linear_along(y, axis, extent, step, centre=0.0 if align_corners else 0.5)
    return y.astype(x.dtype)


def _nearest(x: Node, sizes: Shape, steps: list[float]) -> Node:
    real = DataType.FLOAT64 if x.dtype is DataType.FLOAT64 else DataType.FLOAT32
    if x.ndim == 4 and sum(sizes) <= _SMALL_PICTURE:
        # That kernel works in float32, and ignores the factor where the size stays or doubles.
        real, axes = DataType.FLOAT32, zip(x.shape[2:], sizes, steps)
        steps = [n / m if m in (n, 2 * n) else step for n, m, step in axes]
    repeats = tuple(size // extent for extent, size in zip(x.shape[2:], sizes))
    if all(count and step == 1 / count for count, step in zip(repeats, steps)):
        return repeated(x, whole=(1,) * x.ndim, each=(1, 1, *repeats))
    for axis, (size, step) in enumerate(zip(sizes, steps), 2):
        source = (positions((size,), [0], real) * step).astype(DataType.FLOAT32)
        x = gather(x, axis, [apply("minimum", source.astype(DataType.INT64), x.shape[axis] - 1)])
    return x


def _linear_along(x: Node, axis: int, size: int, step: float, centre: float) -> Node:
    """Resizes one axis linearly. Element i stands for the coordinate `i + centre`."""
    extent, real = x.shape[axis], x.dtype.real

    def neighbours(outputs: Node) -> tuple[Node, Node, Node]:
        """For each output, the positions of the two inputs around it, and the second's weight."""
        source = apply("maximum", (outputs.astype(real) + centre) * step - centre, 0)
        below = source.astype(DataType.INT64)
        low, high = (apply("minimum", below + n, extent - 1) for n in (0, 1))
        return low, high, source - below

    def along(vector: Node) -> Node:
        return on_axis(vector, axis, x.ndim)

    low, high, weight = neighbours(positions((size,), [0], DataType.INT64))
    y: Node = gather(x, axis, [low]) * along(1 - weight) + gather(x, axis, [high]) * along(weight)
    # An input is read by the outputs within one element of it; 2 more allow for rounding.
    readers = min(math.ceil(2 / step) + 2, size) if step else size
    if readers > _MOST_GATHERED or size > _LONGEST_GATHERED_AXIS:
        return y

    def gradient(g: Node) -> list[Node]:
        """Each input gathers from the outputs near it, where the chain rule would scatter."""
        inputs, terms = positions((extent,), [0], DataType.INT64), []
        first = (inputs.astype(DataType.FLOAT64) + (centre - 1)) / (step or math.inf) - centre
        first = apply("minimum", apply("maximum", first, 0), size - readers).astype(DataType.INT64)
        for outputs in (first + n for n in range(readers)):
            low, high, weight = neighbours(outputs)
            is_low, is_high = apply("equal", low, inputs), apply("equal", high, inputs)
            share = where(is_low, 1 - weight, 0) + where(is_high, weight, 0)
            is_read = along(is_low | is_high)
            terms.append(where(is_read, gather(g, axis, [outputs]) * along(share), 0))
        return [sum(terms[1:], terms[0])]

    return with_derivative(y, [x], gradient)


@composite
def pixel_shuffle(x: Node, *, upscale_factor: int) -> Node:
    r = upscale_factor
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by {r} takes (..., C * {r * r}, H, W); got {x.shape}")
    leading, channels, (height, width) = x.shape[:-3], x.shape[-3] // (r * r), x.shape[-2:]
    blocks = reshape(x, (math.prod(leading), channels, r, r, height, width))
    interleaved = transpose(blocks, (0, 1, 4, 2, 5, 3))
    return reshape(interleaved, (*leading, channels, height * r, width * r))
