"""Linear maps with weights: dense layers and embeddings."""

from typing import Any

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import matmul
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import CheckIndices, checked
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, host_array, run


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out_features, in_features)."""
    return run(_linear, input, weight, *if_given(bias), autocast=modes.autocast)


def if_given(operand: Any) -> tuple[Any, ...]:
    return () if operand is None else (operand,)


def _linear(x: Node, weight: Node, *bias: Node, autocast: DataType | None) -> Node:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}, "
            "which is (out_features, in_features)"
        )
    y = matmul(x, transpose(weight), autocast=autocast)
    return with_bias("linear", y, bias, y.ndim - 1)


def with_bias(name: str, y: Node, given: tuple[Node, ...], axis: int) -> Node:
    if not given:
        return y
    (bias,) = given
    if bias.shape != (y.shape[axis],):
        raise ShapeError(f"{name}: the bias must have shape ({y.shape[axis]},); got {bias.shape}")
    total: Node = y + reshape(bias, (bias.size, *[1] * (y.ndim - axis - 1)))
    return total.astype(y.dtype) if y.dtype.is_half and total.dtype.is_float else total


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    table = as_tensor(weight, context_of([input, weight]))
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight must be (rows, features); got {table.shape}")
    rows = table.shape[0]
    if not isinstance(input, Tensor):
        CheckIndices(rows).check_on_host(host_array(input))
    padding = (
        None if padding_idx is None else integer(padding_idx, "padding_idx", -rows, rows) % rows
    )
    return run(_embedding, input, table, padding=padding)


def _embedding(indices: Node, table: Node, *, padding: int | None) -> Any:
    indices = checked(indices, CheckIndices(table.shape[0]))
    rows = gather(table, 0, [indices])
    if padding is None:
        return rows
    return where(
        apply("equal", reshape(indices, (*indices.shape, 1)), padding), rows.detach(), rows
    )
