"""Helpers for the operands of the public functions."""

from typing import Any

from cudnnwrap.tensor.context import current_context
from cudnnwrap.tensor.tensor import Tensor, as_tensor


def to_tensor(x: Any) -> Tensor:
    """A tensor's present value, or a copy of anything else on the current handler."""
    return x._current() if isinstance(x, Tensor) else as_tensor(x, current_context())


def if_given(operand: Any) -> tuple[Any, ...]:
    """An optional last operand, as none or one to unpack into a call."""
    return () if operand is None else (operand,)
