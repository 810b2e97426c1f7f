"""Padding and repeating."""

import math

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import replace_slice
from cudnnwrap.ir.expr.operand import apply

Widths = tuple[tuple[int, int], ...]
PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def pad_with(x: Node, value: Node, *, widths: Widths) -> Node:
    shape = tuple(extent + sum(sides) for extent, sides in zip(x.shape, widths))
    inside = tuple(range(before, before + n) for n, (before, _) in zip(x.shape, widths))
    return replace_slice(broadcast_to(value.astype(x.dtype), shape), x, inside)


def pad_from_itself(x: Node, *, widths: Widths, mode: str) -> Node:
    for axis, (extent, sides) in enumerate(zip(x.shape, widths)):
        if not any(sides):
            continue
        if not extent:
            raise ShapeError(f"pad: an empty axis has nothing to pad with in mode {mode!r}")
        at = positions((extent + sum(sides),), [0], DataType.INT64) - sides[0]
        if mode == "wrap":
            at = at % extent
        elif mode == "edge" or extent == 1:
            at = apply("minimum", apply("maximum", at, 0), extent - 1)
        else:
            repeats_edge = mode == "symmetric"
            period = 2 * (extent - 1 + repeats_edge)
            at = apply("minimum", at % period, period - repeats_edge - at % period)
        x = gather(x, axis, [at])
    return x


def repeated(x: Node, *, outside: Shape, inside: Shape) -> Node:
    """Along each axis, each element `inside` times, and all of that `outside` times."""
    spread = reshape(x, tuple(n for extent in x.shape for n in (1, extent, 1)))
    triples = list(zip(outside, x.shape, inside))
    return reshape(broadcast_to(spread, sum(triples, ())), tuple(map(math.prod, triples)))
