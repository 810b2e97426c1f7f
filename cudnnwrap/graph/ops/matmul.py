"""The product of two matrices, or of two batches of as many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.choice import Chooser
from cudnnwrap.graph.node import Batch, Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import Product
from cudnnwrap.graph.ops.layout import (
    Copy,
    MatchesLayout,
    WithLayoutOf,
    copy,
    move_axes,
    reshape,
    transpose,
)
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.handler import Handler
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.matmul import Matmul, blas_can_read, leading_dimension, product_shape
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.request import AlgorithmRequest


@dataclass(frozen=True)
class MatmulOp(Product, MatchesLayout):
    @property
    def name(self) -> str:
        return self._with_epilogue("matmul")

    def infer(self, *inputs: Node) -> ValueType:
        a, b = inputs[:2]
        return product_shape(a.shape, b.shape), a.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        a, b = node.inputs
        op = self
        if isinstance(self.wanted, str):  # the gradients have other shapes, and other algorithms
            op = replace(self, choice=replace(self.choice, matmul=None))
        return [WithLayoutOf(op)(g, _transposed(b), a), WithLayoutOf(op)(_transposed(a), g, b)]

    def batch(self, node: Node, batch: Batch) -> Node:
        a, b = batch.given
        if not batch.has_axis[1]:
            return _with_shared_factor(self, a, b)
        if not batch.has_axis[0]:
            return _transposed(_with_shared_factor(self, _transposed(b), _transposed(a)))
        count = batch.size * math.prod(node.shape[:-2])
        a, b = (reshape(x, (count, *x.shape[-2:])) for x in (a, b))
        return reshape(self(a, b), (batch.size, *node.shape))

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        matrices = [x if blas_can_read(x.descriptor) else copy(x) for x in inputs[:2]]
        return [*matrices, *inputs[2:]]

    def in_layout(self, layout: TensorDescriptor, *inputs: Node) -> Node:
        a, b = inputs
        if leading_dimension(layout):
            return self(a, b)
        if blas_can_read(layout):  # column-major, which (b.T @ a.T).T is at no cost
            return _transposed(self(_transposed(b), _transposed(a)))
        return Copy().in_layout(layout, self(a, b))

    @property
    def wanted(self) -> str | Chooser | None:
        return self.choice.matmul

    @property
    def channel_axis(self) -> int:
        return -1

    def call(self, layouts: Sequence[TensorDescriptor]) -> Matmul:
        a, b = layouts[:2]
        if self.epilogue is None:
            return Matmul.checked(a, b)
        return Matmul.checked(a, b, layouts[2], ActivationDescriptor(self.epilogue))

    def requested(
        self, layouts: Sequence[TensorDescriptor], handler: Handler, request: AlgorithmRequest
    ) -> Operation:
        return handler.cublas.product(self.call(layouts), request)

    def multiplications(self, layouts: Sequence[TensorDescriptor]) -> int:
        return layouts[-1].size * layouts[0].shape[-1]

    def bias_axis(self, node: Node) -> int | None:
        return node.ndim - 1

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        return handler.cublas.epilogues


def _transposed(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _with_shared_factor(op: MatmulOp, a: Node, b: Node) -> Node:
    """Each of `a`'s first axis times the one `b`, as a single product with more rows."""
    size, *leading, rows, depth = a.shape
    stacked = reshape(move_axes(a, 0, 1, len(leading)), (*leading, size * rows, depth))
    product = reshape(matmul(stacked, b, op), (*leading, size, rows, b.shape[-1]))
    return move_axes(product, len(leading), 1, 0)


def matmul(a: Node, b: Node, op: MatmulOp | None = None) -> Node:
    op = op or MatmulOp()
    return op(a, b) if a.size and b.size else zeros(*op.infer(a, b))
