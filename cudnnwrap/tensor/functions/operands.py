"""Helpers for the operands and settings of the public functions."""

from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.arguments import Ints, integer, integers, per_axis
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.ir.expr.promotion import Symbol
from cudnnwrap.tensor.context import current_context
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, run


def to_tensor(x: Any) -> Tensor:
    """A tensor's present value, or a copy of anything else on the current handler."""
    return x._current() if isinstance(x, Tensor) else as_tensor(x, current_context())


def to_tensors(operands: Sequence[Any]) -> list[Tensor]:
    """The operands as tensors, on the handler of the first that already is one."""
    context = context_of(operands)
    return [as_tensor(x, context) for x in operands]


def with_axis(data: Any, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and the checked axis; with no axis, the flattened tensor and 0."""
    x = to_tensor(data)
    return (x.ravel(), 0) if axis is None else (x, resolve_axis(axis, x.ndim))


def run_formula(formula: Callable[..., Any], x: Any, **options: Any) -> Tensor:
    """Runs an elementwise formula on a tensor, or applies it to a symbol within another."""
    return formula(x, **options) if isinstance(x, Symbol) else run(formula, x, **options)


def if_given(operand: Any) -> tuple[Any, ...]:
    """An optional last operand, as none or one to unpack into a call."""
    return () if operand is None else (operand,)


def spatial_setting(value: Ints, spatial: int, name: str, least: int = 1) -> Shape:
    """A checked setting such as a stride, with one integer for each of the `spatial` axes."""
    if type(value) is int and value >= least:  # the usual case, which every plain call pays for
        return (value,) * spatial
    return per_axis(integers(value, name, least), spatial, name)


def output_sizes(value: Any, spatial: int) -> tuple[int | None, ...]:
    """The checked `output_size` of adaptive pooling, with a length or None for each axis."""
    given = value if isinstance(value, (tuple, list)) else (value,)
    sizes = tuple(None if n is None else integer(n, "output_size", least=1) for n in given)
    return per_axis(sizes, spatial, "output_size")
