"""Ops of the user's own: a derivative for any function, and operations of level 1 on tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.errors import ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.ops import operation as operations
from cudnnwrap.library.operation import Operation
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.impl import Deferred
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, filled, run
from cudnnwrap.tensor.versions import versions_of


def launch(operation: Operation, *inputs: Any) -> Tensor:
    """The one output of a prepared operation, such as your own kernel; also under `jit`.

    The inputs are laid out as it wants them. It has no derivative until `custom_op` gives it one.
    """
    if not isinstance(operation, Operation):
        raise ArgumentTypeError(f"launch takes a prepared operation first; got {operation!r}")
    tensors = [as_tensor(x, context_of(inputs)) for x in inputs]
    result = run(operations.launch, *(x.detach() for x in tensors), operation=operation)

    def refuse(*arguments: object) -> Any:
        raise StateError(f"{operation.name} has no derivative; give it one with cw.custom_op")

    return _with_history(result, functools.partial(launch, operation), tensors, refuse)


def custom_op(forward: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., Tensor]:
    """`forward(*inputs)`, which gives one tensor, with `derivative` in place of the chain rule.

    `derivative(cotangent, result, *inputs)` gives each input's cotangent, or None for zero. It is
    written with tensors, so forward mode and higher orders follow from it.
    """

    def attach(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        def pull(inputs: Sequence[Tensor], cotangents: Any, wanted: tuple[bool, ...]) -> Any:
            found = derivative(cotangents[0], attach(result, inputs), *inputs)
            found = found if isinstance(found, (tuple, list)) else [found]
            if len(found) != len(inputs):
                raise ArgumentTypeError(
                    f"the derivative of {op.__name__} gave {len(found)} cotangents "
                    f"for {len(inputs)} inputs"
                )
            return [_cotangent_of(x, g) for x, g, want in zip(inputs, found, wanted) if want]

        return _with_history(result, op, inputs, pull)

    @functools.wraps(forward, updated=())
    def op(*inputs: Any) -> Tensor:
        tensors = [as_tensor(x, context_of(inputs)) for x in inputs]
        result = forward(*(x.detach() for x in tensors))
        if not isinstance(result, Tensor):
            raise ArgumentTypeError(
                f"{op.__name__} must return one tensor; got {type(result).__name__}"
            )
        if result._current()._grad_edge:
            raise StateError(
                f"{op.__name__} uses a variable that is not among its inputs, which would get no "
                "gradient; pass it in, or use its detach()"
            )
        return attach(result.detach(), tensors)

    return op


def _cotangent_of(x: Tensor, given: Any) -> Tensor:
    if given is None:
        return filled(x._context, x.shape, 0, x.dtype)
    g = as_tensor(given, x._context, x.dtype).astype(x.dtype)
    if g.shape != x.shape:
        raise ShapeError(f"a derivative gave a cotangent of shape {g.shape} for an input {x.shape}")
    return g


def _with_history(value: Tensor, op: Any, inputs: Sequence[Tensor], pull: Any) -> Tensor:
    """`value` is `op(*inputs)`. It came from detached inputs, which a plan would not follow."""
    result = value.detach()
    result._versions = versions_of(inputs)
    if result.is_symbolic:
        result._content = Deferred((op, inputs, None, 0))
    if modes.gradients and result.dtype.is_inexact and any(x._grad_edge for x in inputs):
        result._grad_edge = tape.TapeEntry(inputs, 1, pull, (op, None)), 0
    return result
