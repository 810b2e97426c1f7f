"""Values that need no input: constants, and the positions of elements."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ValueType, node_operator
from cudnnwrap.graph.op_kinds import FusibleOp, Index, Read
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.promotion import Scalar, exactly
from cudnnwrap.ir.expr.scalar import Expr


@dataclass(frozen=True)
class Constant(FusibleOp):
    text: str
    """Compared in place of the value, since NaN differs from itself and 0.0 equals -0.0."""
    value: Scalar = field(compare=False)
    dtype: DataType
    shape: Shape = ()

    @property
    def name(self) -> str:
        return f"constant {self.text}"

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, self.dtype

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return scalar.constant(self.value, node.dtype)


@node_operator
def constant(value: Scalar, dtype: DataType, shape: Shape = ()) -> Node:
    value = exactly(value, dtype)
    return Constant(repr(value), value, dtype, shape)()


@dataclass(frozen=True)
class Position(FusibleOp):
    """Each element is its own position along `axis`."""

    axis: int
    shape: Shape
    dtype: DataType

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, self.dtype

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return index[self.axis].astype(node.dtype)


def positions(shape: Shape, axes: Sequence[int], dtype: DataType) -> Node:
    """Numbers the elements along `axes` in row-major order. The result broadcasts to `shape`."""
    result = None
    for axis in axes:
        line = tuple(extent if other == axis else 1 for other, extent in enumerate(shape))
        position = Position(axis, line, dtype)()
        result = position if result is None else result * shape[axis] + position
    return constant(0, dtype) if result is None else result
