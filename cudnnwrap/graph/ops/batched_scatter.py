"""A batch of scatters. Threads share out the batch, and each writes to a part that stays cached."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Batch, Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import batch_into_first_axis, packed, part
from cudnnwrap.graph.ops.reduction import broadcast_to, zeros
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class BatchedScatter(LibraryCall):
    """From indices (n, count) and values (n, count, columns) to sums (n, rows, columns).

    They start from a third input, if there is one, and otherwise from zeros.
    """

    rows: int

    @property
    def name(self) -> str:
        return "scatter"

    def infer(self, *inputs: Node) -> ValueType:
        values = inputs[1]
        return (values.shape[0], self.rows, values.shape[2]), values.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        indices = node.inputs[0]
        matrices = broadcast_to(positions(indices.shape, [0], DataType.INT64), indices.shape)
        return [None, gather(g, 0, [matrices, indices]), g][: len(node.inputs)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return batch_into_first_axis(node, batch)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(x) for x in inputs]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        values = dense(layouts[1].shape, layouts[1].dtype)
        return handler.kernels.scatter(
            "sum", values, self.rows, layouts[0].dtype, len(layouts) == 4
        )


def batched_scatter(indices: Node, values: Node, *initial: Node, rows: int) -> Node:
    """The indices are int32 or int64, and in range."""
    if values.dtype.is_complex:  # a GPU cannot add those atomically
        real, imag = (
            batched_scatter(indices, *(part(x, imaginary) for x in (values, *initial)), rows=rows)
            for imaginary in (False, True)
        )
        result: Node = real + imag * 1j
        return result
    op = BatchedScatter(rows)
    if not values.size:
        return initial[0] if initial else zeros(*op.infer(indices, values))
    return op(indices, values, *initial)
