"""Changing the size of pictures."""

import math
from typing import Any

from cudnnwrap.base.arguments import integer, integers, number, per_axis
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed.basic import floating
from cudnnwrap.graph.composed.shaping import repeated
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, run

_LINEAR = {"linear": 3, "bilinear": 4, "trilinear": 5}
"""The dimensions of the input that each mode takes."""

_MOST_GATHERED = 10
_MOST_PLACED = 1 << 22
"""Of more new cells, float32 may put one a whole cell from where the gradient looks for it."""


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resizes (N, C, ...) by "nearest", "linear", "bilinear" or "trilinear", as PyTorch does."""
    x = as_tensor(input, context_of([input]))
    if mode not in ("nearest", *_LINEAR) or (mode == "nearest" and align_corners):
        raise ArgumentError(
            f"mode is nearest, with no align_corners, or one of {', '.join(_LINEAR)}; got {mode!r}"
        )
    if x.ndim < 3 or x.ndim != _LINEAR.get(mode, x.ndim) or not all(x.shape[2:]):
        raise ShapeError(f"interpolate: mode {mode!r} does not fit shape {x.shape}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor")
    if size is None:
        given = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor]
        factors = per_axis(
            tuple(number(f, "scale_factor", 1e-9, 1e9) for f in given), x.ndim - 2, "scale_factor"
        )
        size = [math.floor(extent * factor) for extent, factor in zip(x.shape[2:], factors)]
    sizes = per_axis(integers(size, "size", least=1), x.ndim - 2, "size")
    if align_corners:
        steps = tuple((n - 1) / max(m - 1, 1) for n, m in zip(x.shape[2:], sizes))
    else:
        steps = (
            tuple(n / m for n, m in zip(x.shape[2:], sizes))
            if scale_factor is None
            else tuple(1 / f for f in factors)
        )
    if mode == "nearest":
        return run(_nearest, x, sizes=sizes, steps=steps)
    return run(_linear, x, sizes=sizes, steps=steps, centred=not align_corners)


def _nearest(x: Node, *, sizes: Shape, steps: tuple[float, ...]) -> Node:
    whole = tuple(size // extent for extent, size in zip(x.shape[2:], sizes))
    real = DataType.FLOAT64 if x.dtype is DataType.FLOAT64 else DataType.FLOAT32
    # For small pictures PyTorch has another kernel, which ignores the factor at 1x and 2x.
    if x.ndim == 4 and sum(sizes) <= 128:
        real, axes = DataType.FLOAT32, zip(x.shape[2:], sizes, steps)
        steps = tuple(n / m if m in (n, 2 * n) else step for n, m, step in axes)
    if all(count and step == 1 / count for count, step in zip(whole, steps)):
        return repeated(x, outside=(1,) * x.ndim, inside=(1, 1, *whole))
    for axis, (size, step) in enumerate(zip(sizes, steps), 2):
        source = (positions((size,), [0], real) * step).astype(DataType.FLOAT32)
        x = gather(x, axis, [apply("minimum", source.astype(DataType.INT64), x.shape[axis] - 1)])
    return x


def _linear(x: Node, *, sizes: Shape, steps: tuple[float, ...], centred: bool) -> Any:
    y = widened(x := floating(x))
    for axis, (size, step) in enumerate(zip(sizes, steps), 2):
        if size != y.shape[axis]:  # as in PyTorch, whatever the factor
            y = _blended(y, axis, size, step, 0.5 * centred)
    return y.astype(x.dtype)


def _blended(x: Node, axis: int, size: int, step: float, half: float) -> Node:
    """Along one axis, each new cell from the two old ones beside it."""
    extent, real = x.shape[axis], x.dtype.real

    def sources(cells: Node) -> tuple[Node, Node, Any]:
        source = apply("maximum", (cells.astype(real) + half) * step - half, 0)
        below = source.astype(DataType.INT64)
        low, high = (apply("minimum", below + n, extent - 1) for n in (0, 1))
        return low, high, source - below

    def along(vector: Node) -> Node:
        return reshape(vector, (vector.size, *[1] * (x.ndim - axis - 1)))

    low, high, weight = sources(positions((size,), [0], DataType.INT64))
    y: Node = gather(x, axis, [low]) * along(1 - weight) + gather(x, axis, [high]) * along(weight)
    reach = min(math.ceil(2 / step) + 2, size) if step else size
    if reach > _MOST_GATHERED or size > _MOST_PLACED:
        return y

    def gradient(g: Node) -> list[Node]:
        """Each old cell gathers from the new ones near it, which is quicker than scattering."""
        old, terms = positions((extent,), [0], DataType.INT64), []
        first = (old.astype(DataType.FLOAT64) + (half - 1)) / (step or math.inf) - half
        first = apply("minimum", apply("maximum", first, 0), size - reach).astype(DataType.INT64)
        for new in (first + n for n in range(reach)):
            low, high, weight = sources(new)
            is_low, is_high = apply("equal", low, old), apply("equal", high, old)
            share = where(is_low, 1 - weight, 0) + where(is_high, weight, 0)
            terms.append(where(along(is_low | is_high), gather(g, axis, [new]) * along(share), 0))
        return [sum(terms[1:], terms[0])]

    return with_derivative(y, [x], gradient)


def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    x, r = as_tensor(input, context_of([input])), integer(upscale_factor, "upscale_factor", least=1)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by {r} takes (..., C * {r * r}, H, W); got {x.shape}")
    *leading, channels, height, width = x.shape
    blocks = x.reshape(math.prod(leading), channels // (r * r), r, r, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(
        *leading, channels // (r * r), height * r, width * r
    )
