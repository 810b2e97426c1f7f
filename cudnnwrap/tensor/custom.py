"""Ops of the user's own: a derivative for any function, and operations of level 1 on tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cudnnwrap.base.errors import ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.ops.launch import launch as launch_on_nodes
from cudnnwrap.library.operation import Operation
from cudnnwrap.tensor.autograd.tape import TapeEntry
from cudnnwrap.tensor.impl import Deferred, as_tuple
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, filled, run_all
from cudnnwrap.tensor.versions import versions_of

Result = TypeVar("Result", bound=Tensor | Sequence[Tensor])


def launch(operation: Operation, *inputs: Any) -> Any:
    """Runs a prepared operation of level 1, such as your own kernel, on tensors.

    It works under `jit` too, as one step of the plan. It has no derivative until `custom_op` gives
    it one.

    Args:
        operation: one whose outputs are dense and depend on its inputs alone.
        *inputs: a tensor or an array for each of `operation.inputs`, of that shape and type. One in
            another layout is copied first.

    Returns:
        A new tensor, or a tuple of them if the operation has several outputs.

    Example:
        >>> kernels = cw.current_handler().kernels
        >>> both = kernels.elementwise(lambda v: (v + 1, v * v), cw.TensorDescriptor((2,)))
        >>> [y.tolist() for y in cw.launch(both, cw.tensor([2.0, 3.0]))]
        [[3.0, 4.0], [4.0, 9.0]]
    """
    if not isinstance(operation, Operation):
        raise ArgumentTypeError(f"launch takes a prepared operation first; got {operation!r}")
    results = run_all(launch_on_nodes, *inputs, operation=operation)
    return results[0] if len(results) == 1 else tuple(results)


def custom_op(
    forward: Callable[..., Result], derivative: Callable[..., Any]
) -> Callable[..., Result]:
    """Gives a function of tensors its own derivative, in place of the chain rule.

    The backward pass never calls `forward` again. To save a value for it, return that as a further
    result.

    Args:
        forward: from the inputs to one tensor or a tuple of tensors.
        derivative: from `(cotangent, result, *inputs)` to a cotangent for each input, where None
            stands for zeros. If `forward` returns a tuple, `cotangent` and `result` are tuples, and
            a result that went unused has a cotangent of zeros. It is written with tensors, so
            forward mode and higher orders follow from it.

    Returns:
        A function that takes and returns what `forward` does.

    Example:
        >>> straight_through = cw.custom_op(cw.round, lambda cotangent, y, x: cotangent)
        >>> cw.grad(lambda x: 3 * straight_through(x))(0.4).item()
        3.0
    """

    @functools.wraps(forward, updated=())
    def op(*inputs: Any) -> Any:
        tensors = [as_tensor(x, context_of(inputs)) for x in inputs]
        returned = forward(*(x.detach() for x in tensors))
        results = as_tuple(returned)
        if not results or not all(isinstance(y, Tensor) for y in results):
            raise ArgumentTypeError(
                f"{op.__name__} must return one tensor or a tuple of them; got {returned!r:.80}"
            )
        if any(y._current()._grad_edge for y in results):
            raise StateError(
                f"{op.__name__} uses a variable that is not among its inputs, which would get no "
                "gradient; pass it in, or use its detach()"
            )
        return with_history([y.detach() for y in results], tensors, isinstance(returned, Tensor))

    def with_history(values: Sequence[Tensor], inputs: Sequence[Tensor], is_single: bool) -> Any:
        """New tensors for `values`. The tape holds those, since holding these would be a cycle."""

        def pullback(inputs: Sequence[Tensor], cotangents: Any, wanted: Sequence[bool]) -> Any:
            given = tuple(map(_cotangent_of, values, cotangents))
            result = with_history(values, inputs, is_single)
            found = as_tuple(derivative(given[0] if is_single else given, result, *inputs))
            if len(found) != len(inputs):
                raise ArgumentTypeError(
                    f"the derivative of {op.__name__} gave {len(found)} cotangents "
                    f"for {len(inputs)} inputs"
                )
            return [_cotangent_of(x, g) for x, g, want in zip(inputs, found, wanted) if want]

        entry = None
        if modes.gradients and any(x._grad_edge for x in inputs):
            entry = TapeEntry(inputs, len(values), pullback, (op, None))
        results = tuple(value.detach() for value in values)
        for number, result in enumerate(results):
            # The values came from detached inputs, whose variables `cw.compile` would not follow.
            result._versions = versions_of(inputs)
            if result.is_symbolic:
                result._content = Deferred((op, inputs, None, number))
            if entry and result.dtype.is_inexact:
                result._grad_edge = entry, number
        return results[0] if is_single else results

    return op


def _cotangent_of(x: Tensor, given: Any) -> Tensor:
    if given is None:
        return filled(x._context, x.shape, 0, x.dtype)
    g = as_tensor(given, x._context, x.dtype).astype(x.dtype)
    if g.shape != x.shape:
        raise ShapeError(f"a derivative gave a cotangent of shape {g.shape} for an input {x.shape}")
    return g
