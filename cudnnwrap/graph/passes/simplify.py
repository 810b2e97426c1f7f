"""Removes dead and repeated work, arithmetic on constants, and ops that undo each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import computed
from cudnnwrap.graph.derivatives import CustomDerivative
from cudnnwrap.graph.node import Input, Node, Op, ancestry
from cudnnwrap.graph.ops.constants import Constant, constant
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import ReshapeOp, Transpose
from cudnnwrap.ir.expr import numpy_functions


class _UniqueNodes:
    """Makes each node only once, which is common subexpression elimination."""

    def __init__(self) -> None:
        self._nodes: dict[object, Node] = {}

    def get(self, model: Node, op: Op, inputs: tuple[Node, ...]) -> Node:
        """The node of `op` on `inputs`, with the type and layout of `model`."""
        key = op, inputs, model.has_layout and model.descriptor
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = model.remade(inputs, op)
        return node


def deduplicate(roots: Sequence[Node]) -> list[Node]:
    """The same values, with no two nodes alike, and no custom derivatives. It needs no layouts."""
    new: dict[Node, Node] = {}
    unique = _UniqueNodes()
    for node in ancestry(roots):
        inputs = tuple([new[x] for x in node.inputs])
        if isinstance(node.op, Input):
            new[node] = node
        elif isinstance(node.op, CustomDerivative):
            new[node] = inputs[0]
        else:
            new[node] = unique.get(node, node.op, inputs)
    return [new[root] for root in roots]


def simplify(roots: Sequence[Node]) -> list[Node]:
    """The same values in the same layouts, from fewer nodes. The inputs stay the same nodes."""
    new: dict[Node, Node] = {}
    unique = _UniqueNodes()
    for node in ancestry(roots):
        op, inputs = node.op, tuple([new[x] for x in node.inputs])
        if isinstance(op, Input):
            new[node] = node
        elif isinstance(op, Cast) and _undoes_widening(node, inputs[0]):
            new[node] = inputs[0].inputs[0]
        elif isinstance(op, Cast) and (early := _cast_before_transpose(node, *inputs)) is not None:
            new[node] = unique.get(node, inputs[0].op, (unique.get(early, op, early.inputs),))
        elif isinstance(op, ReshapeOp) and isinstance(inputs[0].op, ReshapeOp):
            (x,) = inputs[0].inputs
            new[node] = x if x.descriptor == node.descriptor else unique.get(node, op, (x,))
        elif isinstance(op, (Cast, Elementwise)) and all(map(_is_constant, inputs)):
            new[node] = unique.get(node, _evaluated(node, inputs), ())
        else:
            new[node] = unique.get(node, op, inputs)
    return [new[root] for root in roots]


def _is_constant(x: Node) -> bool:
    """Whether x is a constant or a view of one, other than its real or imaginary part."""
    return isinstance(x.base.op, Constant) and x.base.dtype is x.dtype


def _evaluated(node: Node, inputs: Sequence[Node]) -> Op:
    """The constant that a cast or an elementwise op gives on constants."""
    ops = [x.base.op for x in inputs]
    evaluate = _Evaluate(node.op, tuple(x.dtype for x in inputs), node.dtype)
    value = computed(evaluate, *(op.value for op in ops if isinstance(op, Constant)))
    return constant(value, node.dtype, node.shape).op


@dataclass(frozen=True)
class _Evaluate:
    """A cast or an elementwise op, as a function of Python numbers of these types."""

    op: Op
    input_types: tuple[DataType, ...]
    dtype: DataType

    def __call__(self, *numbers: Any) -> Any:
        values = [np.array(x, dtype.dtype) for x, dtype in zip(numbers, self.input_types)]
        out = np.empty((), self.dtype.dtype)
        with np.errstate(all="ignore"):
            if isinstance(self.op, Elementwise):
                self.op.row.numpy(*values, out=out)
            else:
                numpy_functions.cast(values[0], out)
        return float(out) if self.dtype.is_half else out.item()


def _cast_before_transpose(cast: Node, x: Node) -> Node | None:
    """If x is a transposed input, the cast of that input, to be transposed instead.

    A cast weight in the weight's own layout can be written by the kernel that updates the weight.
    """
    if not (isinstance(x.op, Transpose) and isinstance(x.inputs[0].op, Input)):
        return None
    early = cast.op(*x.inputs)
    early.set_layout(dense(early.shape, early.dtype, x.inputs[0].descriptor.order))
    return early if early.descriptor.transpose(*x.op.axes) == cast.descriptor else None


def _undoes_widening(cast: Node, x: Node) -> bool:
    """Whether `cast` takes x back to the half-precision value that it was widened from."""
    exact = isinstance(x.op, Cast) and cast.dtype.is_half and x.dtype is DataType.FLOAT32
    return exact and x.inputs[0].descriptor == cast.descriptor
