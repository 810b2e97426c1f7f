"""Sliding windows, and their adjoint, which adds overlapping windows up."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cudnnwrap.core.descriptors import Order, dense
from cudnnwrap.core.expr.operand import where
from cudnnwrap.core.expr.scalar import Expr
from cudnnwrap.core.formulas.pooling import Slide
from cudnnwrap.graph.node import Cotangents, Index, Loop, Node, Read


def _where_valid(validities: Iterable[Expr | None], value: Expr, otherwise: float) -> Any:
    conditions = [valid for valid in validities if valid is not None]
    if not conditions:
        return value
    return where(functools.reduce(operator.and_, conditions), value, otherwise)


@dataclass(frozen=True)
class Windows(Loop):
    slides: tuple[Slide, ...]
    fill: float
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        count = len(self.slides)
        windows, taps = index[-2 * count : -count], index[-count:]
        cells, validities = zip(*map(Slide.cell, self.slides, windows, taps))
        value = read(node.inputs[0], (*index[: -2 * count], *cells))
        result: Expr = _where_valid(validities, value, self.fill)
        return result

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [overlap_add(g, self.slides, node.inputs[0].descriptor.order)]


def windows(x: Node, slides: tuple[Slide, ...], fill: float) -> Node:
    """The last axes of x become the windows' positions, then their taps. Padding is `fill`."""
    shape = (*x.shape[: -len(slides)], *(s.count for s in slides), *(s.taps for s in slides))
    # Taps lie outside positions, so that a reduction over them works on long runs.
    order = list(x.descriptor.order)
    first = min(order.index(axis) for axis in range(x.ndim - len(slides), x.ndim))
    order[first:first] = range(x.ndim, len(shape))
    return Node(Windows(slides, fill), (x,), dense(shape, x.dtype, tuple(order)))


@dataclass(frozen=True)
class OverlapAdd(Loop):
    slides: tuple[Slide, ...]
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        leading, cells = index[: -len(self.slides)], index[-len(self.slides) :]
        terms = []
        for candidates in itertools.product(*map(Slide.covering, self.slides, cells)):
            positions, taps, validities = zip(*candidates)
            value = read(node.inputs[0], (*leading, *positions, *taps))
            terms.append(_where_valid(validities, value, 0))
        total: Expr = functools.reduce(operator.add, terms)
        return total

    def repeats(self) -> int:
        return math.prod(slide.overlap for slide in self.slides)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [windows(g, self.slides, 0)]


def overlap_add(x: Node, slides: tuple[Slide, ...], order: Order) -> Node:
    shape = (*x.shape[: -2 * len(slides)], *(slide.extent for slide in slides))
    return Node(OverlapAdd(slides), (x,), dense(shape, x.dtype, order))
