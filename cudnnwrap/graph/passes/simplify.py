"""Removes dead and repeated work, arithmetic on numbers, and the marks of derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.derivatives import Derivative
from cudnnwrap.graph.node import Input, Node, Op, ancestry
from cudnnwrap.graph.ops.elementwise import Cast, Constant, Elementwise, constant
from cudnnwrap.graph.ops.layout import Transpose
from cudnnwrap.ir.expr import routines


def simplify(roots: Sequence[Node]) -> list[Node]:
    """The same values, from a graph in which no two nodes do the same. Inputs are kept."""
    new: dict[Node, Node] = {}
    known: dict[object, Node] = {}

    def once(*key: Any) -> Node:
        if key not in known:
            known[key] = Node(*key)
        return known[key]

    for node in ancestry(roots):
        inputs = tuple(new[x] for x in node.inputs)
        if isinstance(node.op, Input):
            new[node] = node
        elif isinstance(node.op, Derivative):
            new[node] = inputs[0]
        elif _undoes_widening(node, inputs):
            new[node] = inputs[0].inputs[0]
        elif isinstance(node.op, Cast) and (inner := _cast_before_transposing(node, *inputs)):
            new[node] = once(
                inputs[0].op, (once(node.op, inputs[0].inputs, inner),), node.descriptor
            )
        else:
            new[node] = once(*_folded(node, inputs), node.descriptor)
    return [new[root] for root in roots]


def _folded(node: Node, inputs: tuple[Node, ...]) -> tuple[Op, tuple[Node, ...]]:
    """A constant in place of arithmetic on constants."""
    if not isinstance(node.op, (Elementwise, Cast)):
        return node.op, inputs
    values = []
    for x in inputs:
        if not isinstance(x.base.op, Constant) or x.base.dtype is not x.dtype:
            return node.op, inputs
        values.append(np.array(x.base.op.value, x.dtype.dtype))
    out = np.empty((), node.dtype.dtype)
    with np.errstate(all="ignore"):
        if isinstance(node.op, Cast):
            routines.cast(values[0], out)
        else:
            node.op.row.numpy(*values, out=out)
    return constant(float(out) if node.dtype.is_half else out.item(), node.dtype).op, ()


def _cast_before_transposing(cast: Node, x: Node) -> TensorDescriptor | None:
    """The layout for that, if x is a transposed input. Such a copy can be written beside it."""
    if not (isinstance(x.op, Transpose) and isinstance(x.inputs[0].op, Input)):
        return None
    layout = dense(x.inputs[0].shape, cast.dtype, x.inputs[0].descriptor.order)
    return layout if layout.transpose(*x.op.axes) == cast.descriptor else None


def _undoes_widening(node: Node, inputs: Sequence[Node]) -> bool:
    if not (isinstance(node.op, Cast) and isinstance(inputs[0].op, Cast)):
        return False
    exact = node.dtype.is_half and inputs[0].dtype is DataType.FLOAT32
    return exact and inputs[0].inputs[0].descriptor == node.descriptor
