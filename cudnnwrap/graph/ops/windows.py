"""Sliding windows, and their adjoint, which adds overlapping windows up."""

import math
from dataclasses import dataclass
from functools import partial

from cudnnwrap.base.descriptors import Order, dense
from cudnnwrap.graph.node import Cotangents, FusibleOp, Index, Node, Read
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.formulas.pooling import Slide, overlap_sum, window_value, windows_layout


@dataclass(frozen=True)
class Windows(FusibleOp):
    slides: tuple[Slide, ...]
    fill: float
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        result: Expr = window_value(self.slides, index, partial(read, node.inputs[0]), self.fill)
        return result

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [overlap_add(g, self.slides, node.inputs[0].descriptor.order)]


def windows(x: Node, slides: tuple[Slide, ...], fill: float) -> Node:
    """The last axes of x become the windows' positions, then their taps. Padding is `fill`."""
    return Node(Windows(slides, fill), (x,), windows_layout(x.descriptor, slides))


@dataclass(frozen=True)
class OverlapAdd(FusibleOp):
    slides: tuple[Slide, ...]
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        total: Expr = overlap_sum(self.slides, index, partial(read, node.inputs[0]))
        return total

    def repeats(self) -> int:
        return math.prod(slide.overlap for slide in self.slides)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [windows(g, self.slides, 0)]


def overlap_add(x: Node, slides: tuple[Slide, ...], order: Order) -> Node:
    shape = (*x.shape[: -2 * len(slides)], *(slide.extent for slide in slides))
    return Node(OverlapAdd(slides), (x,), dense(shape, x.dtype, order))
