"""Running products, and the linear recurrence that is their derivative and its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Batch, Cotangents, Node
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.layout import batch_into_first_axis, packed, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import concatenate, slice_axis
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import apply, times_mask
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class LinearRecurrence(LibraryCall):
    """From (a, b) to `y[i] = a[i] * y[i - 1] + b[i]`, or from a alone to its running products.

    It runs along the middle one of three axes. It takes the factors in order, since in blocks a
    run in the middle could overflow where no product from the start does.
    """

    def vjp(self, node: Node, g: Node) -> Cotangents:
        a, has_b = node.inputs[0], len(node.inputs) == 2
        # Each result's whole cotangent is its own, and the next one's times that one's factor.
        factors = _delayed(_reversed(apply("conj", a)), 0)
        whole = _reversed(self(factors, _reversed(g)))
        before = apply("conj", _delayed(node, 0 if has_b else 1))
        of_a = whole * before if a.dtype.is_complex else times_mask(whole, before)
        return [of_a, whole] if has_b else [of_a]

    def batch(self, node: Node, batch: Batch) -> Node:
        return batch_into_first_axis(node, batch)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(x) for x in inputs]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return handler.kernels.recurrence(layouts[-1], has_b=len(layouts) == 3)


def _reversed(x: Node) -> Node:
    return slice_axis(x, 1, slice(None, None, -1))


def _delayed(x: Node, first: int) -> Node:
    """x one place later, after the value `first`."""
    start = broadcast_to(x.constant(first, x.dtype), (x.shape[0], 1, x.shape[2]))
    return concatenate(start, slice_axis(x, 1, slice(-1)), axis=1)


def cumprod(x: Node, axis: int) -> Node:
    if not x.size:
        return x
    lines = reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
    return reshape(LinearRecurrence()(lines), x.shape)
