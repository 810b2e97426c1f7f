"""The product of two matrices, or of two batches of as many."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.node import Cotangents, Node, Product
from cudnnwrap.graph.ops.layout import copy, transpose
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.library.calls.matmul import blas_can_read, leading_dimension, product_shape
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Matmul(Product):
    @property
    def name(self) -> str:
        return self._named("matmul")

    def multiplications(self, node: Node) -> int:
        return node.size * node.inputs[0].shape[-1]

    def bias_axis(self, node: Node) -> int | None:
        return node.ndim - 1

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        return handler.cublas.epilogues

    def prepare(self, node: Node, handler: Handler) -> Operation:
        a, b, bias = [*(x.descriptor for x in node.inputs), None][:3]
        assert a and b
        return handler.cublas.matmul(a, b, bias, self.epilogue or ActivationMode.IDENTITY)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        a, b = node.inputs
        return [_product_like(a, g, swapped(b)), _product_like(b, swapped(a), g)]


def swapped(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _product_like(model: Node, a: Node, b: Node) -> Node:
    """a @ b, lying as `model` does, so that a gradient and its weight are read side by side."""
    if leading_dimension(model.descriptor):
        return matmul(a, b)
    return swapped(matmul(swapped(b), swapped(a)))


def matmul(a: Node, b: Node) -> Node:
    shape = product_shape(a.shape, b.shape)
    if not (a.size and b.size):
        return broadcast_to(a.constant(0, a.dtype), shape)
    operands = [x if blas_can_read(x.descriptor) else copy(x) for x in (a, b)]
    return Node(Matmul(), operands, dense(shape, a.dtype))
