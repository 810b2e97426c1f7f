"""Elementwise ops: the table's rows, casts, constants, positions and checked indices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, dense, preferred_order
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, BadIndexError, ShapeError
from cudnnwrap.graph.node import Cotangents, FusibleOp, Index, Node, Op, Read, primitive
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.ir.expr import scalar, table
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.promotion import Scalar, exactly
from cudnnwrap.ir.expr.scalar import Expr

_PASSING_ON = {"add", "subtract", "negative", "where", "maximum", "minimum", "conj"}
_PASSING_ON |= {"_at_least", "_keep_zero"}
"""The rows whose derivative multiplies the cotangent by nothing that can be infinite."""


def _pointwise(op: Op, inputs: Sequence[Node], dtype: DataType) -> Node:
    order = preferred_order(x.descriptor for x in inputs)
    return Node(op, inputs, dense(inputs[0].shape, dtype, order))


@dataclass(frozen=True)
class Elementwise(FusibleOp):
    row: table.ElementwiseRow

    @property
    def name(self) -> str:
        return self.row.name.lstrip("_")

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        operands = tuple(read(x, index) for x in node.inputs)
        return scalar.make("apply", node.dtype, operands, self.row)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        rule = self.row.derivative
        if rule is None:
            return super().vjp(node, g)
        if not node.dtype.is_complex or self.row.name in ("add", "conj", "where"):
            cotangents = rule(g, node, *node.inputs)
            if self.row.name in _PASSING_ON:
                return cotangents
            # A masked element gets no gradient, even where its derivative is infinite or NaN.
            return [x if x.dtype.is_complex else apply("_keep_zero", g, x) for x in cotangents]
        # Of a holomorphic function, the cotangent is multiplied by the derivative's conjugate.
        return [apply("conj", each) for each in rule(apply("conj", g), node, *node.inputs)]


@primitive
def elementwise(row: table.ElementwiseRow, operands: Sequence[Node], dtype: DataType) -> Node:
    shapes = [x.shape for x in operands]
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"{row.name}: shapes {listed} do not broadcast") from None
    return _pointwise(Elementwise(row), [broadcast_to(x, shape) for x in operands], dtype)


@dataclass(frozen=True)
class Cast(FusibleOp):
    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return read(node.inputs[0], index).astype(node.dtype)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [g.astype(node.inputs[0].dtype)]


@primitive
def cast(x: Node, dtype: DataType) -> Node:
    return _pointwise(Cast(), [x], dtype)


@dataclass(frozen=True)
class Constant(FusibleOp):
    text: str
    """Compared in place of the value, since NaN differs from itself and 0.0 equals -0.0."""
    value: Scalar = field(compare=False)

    @property
    def name(self) -> str:
        return f"constant {self.text}"

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return scalar.constant(self.value, node.dtype)


@primitive
def constant(value: Scalar, dtype: DataType) -> Node:
    value = exactly(value, dtype)
    return Node(Constant(repr(value), value), (), dense((), dtype))


@dataclass(frozen=True)
class Position(FusibleOp):
    axis: int

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return index[self.axis].astype(node.dtype)


def positions(shape: Shape, axes: Sequence[int], dtype: DataType) -> Node:
    """Numbers the elements along `axes` in row-major order; broadcasts to `shape`."""
    result = None
    for axis in axes:
        line = tuple(extent if other == axis else 1 for other, extent in enumerate(shape))
        position = Node(Position(axis), (), dense(line, dtype))
        result = position if result is None else result * shape[axis] + position
    return constant(0, dtype) if result is None else result


@dataclass(frozen=True)
class CheckIndices(Op):
    """Indices as int64. One that is not from 0 to below `limit` sets the fault flag."""

    limit: int
    are_labels: bool = False
    wraps: bool = False
    """Negative ones count from the end."""
    ignored: int | None = None
    """This one passes, as 0."""

    @property
    def code(self) -> int:
        """For the fault flag, where 0 means no fault."""
        return (self.limit + 1) * (1 if self.are_labels else -1)

    def lenient(self, index: Any) -> Any:
        if self.wraps:
            index = where((index < 0) & (index >= -self.limit), index + self.limit, index)
        return (
            index if self.ignored is None else where(apply("equal", index, self.ignored), 0, index)
        )

    def check_on_host(self, indices: Array) -> None:
        bad = (indices < -self.limit * self.wraps) | (indices >= self.limit)
        if (found := indices[bad & (indices != self.ignored)]).size:
            raise bad_index(self.code, found[0])


def bad_index(code: int, index: int, consequence: str = "") -> BadIndexError:
    if code < 0:
        return BadIndexError(
            f"index {index} is out of range for an axis of {-code - 1}{consequence}"
        )
    return BadIndexError(f"label {index} is out of range for {code - 1} classes{consequence}")


def checked(indices: Node, check: CheckIndices) -> Node:
    if indices.dtype.is_inexact or indices.dtype is DataType.BOOL:
        raise ArgumentTypeError(
            f"expected integer {'labels' if check.are_labels else 'indices'}; got {indices.dtype}"
        )
    if indices.size and not check.limit:
        raise BadIndexError("no index is in range for an empty axis")
    return _pointwise(check, [indices.astype(DataType.INT64)], DataType.INT64)
