"""`scan`, `cond` and `checkpoint`: loops, branches and recomputation, each as one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.control import scan as loops
from cudnnwrap.graph.control.checkpoint import Checkpoint
from cudnnwrap.graph.control.cond import Cond, Select
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.subgraph import Subgraph
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of
from cudnnwrap.tensor.transforms.body import BodyTracer, Nest, require_function
from cudnnwrap.tensor.variable import Variable

P = ParamSpec("P")
R = TypeVar("R")


def scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A loop over the first axis of `xs`, which carries a state from step to step.

    It computes `carry, ys[t] = function(carry, xs[t])` for each `t`. The function is traced and
    compiled once, whatever the length, so it cannot read a tensor's value. It may use layers and
    variables, and draws new random numbers at each step. The derivative keeps each step's carry,
    and computes the rest of the step again.

    Args:
        function: from `(carry, x)` to `(carry, y)`, which may all be nested. The carry must keep
            its structure, shapes and types. `y` may be None.
        init: the first carry. A Python number in it is as from `cw.tensor`, unless the function
            returns another type, which it then takes.
        xs: tensors whose first axis has an item for each step, or None.
        length: the number of steps. It is needed only if `xs` holds no tensor.
        reverse: go from the last item to the first. `ys[t]` still belongs to `xs[t]`.

    Returns:
        The last carry, and each step's `y`, stacked along a new first axis.

    Example:
        >>> total, before = cw.scan(lambda total, x: (total + x, total), 0, cw.tensor([1, 2, 3]))
        >>> total.item(), before.tolist()
        (6, [0, 1, 3])
    """
    first, items = Nest.of(init), Nest.of(xs)
    context = context_of([*first.values, *items.values])
    carries, sequences = ([as_tensor(x, context) for x in each.values] for each in (first, items))
    length = _length(sequences, items, length)

    # A number in `init` may take a new type, which may give the next one a new type in turn.
    for _ in range(len(carries) + 1):
        tracer = BodyTracer(context, "scan")
        old = [tracer.argument(x.shape, x.dtype) for x in carries]
        given = [tracer.argument(x.shape[1:], x.dtype, x.requires_grad) for x in sequences]
        returned = tracer.run(function, first.with_values(old), items.with_values(given))
        last, ys = _carry_and_ys(returned, init)
        new = tracer.run(_typed_like, last.values, old)
        if any(a.dtype != b.dtype for a, b in zip(old, new)):
            carries = _typed_like(first.values, new)
        if all(a.dtype == b.dtype for a, b in zip(old, carries)):
            break
    _require_same(old, new, first.paths("scan: init"), "a step")

    # A variable that the function writes is carried too.
    stacked, written = tracer.tensors(ys.values), list(tracer.assigned)
    outputs = tracer.numbers([*new, *written, *stacked])
    variables = list(map(tracer.initial, written))
    shared = [number for number in tracer.captured if number not in variables]
    inputs = [*tracer.arguments[: len(old)], *variables, *tracer.arguments[len(old) :], *shared]
    results = tracer.call(
        _scan,
        [*carries, *variables, *sequences, *shared],
        [*(new if length else old), *stacked],
        written,
        body=tracer.subgraph(inputs, outputs),
        counts=(len(carries), len(written), len(sequences)),
        count=length,
        reverse=bool(reverse),
    )
    return first.with_values(results[: len(old)]), ys.with_values(results[len(old) :])


def _carry_and_ys(returned: Any, init: Any) -> tuple[Nest, Nest]:
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
        raise ArgumentTypeError(
            f"scan's function must return (carry, y), where y may be None; got {returned!r:.80}"
        )
    carry = Nest.of(_keys_ordered_like(returned[0], init))
    if not carry.matches(Nest.of(init)):
        raise ArgumentError(
            f"scan: the carry must keep its structure, but {init!r:.80} became {returned[0]!r:.80}"
        )
    return carry, Nest.of(returned[1])


def _keys_ordered_like(nested: Any, model: Any) -> Any:
    """`nested`, where each dict has its keys in the order of the one at that place in `model`."""
    kind = type(nested)
    if kind is not type(model):
        return nested
    if kind is dict and nested.keys() == model.keys():
        return {key: _keys_ordered_like(nested[key], model[key]) for key in model}
    if (kind in (tuple, list) or hasattr(kind, "_fields")) and len(nested) == len(model):
        items = map(_keys_ordered_like, nested, model)
        return getattr(kind, "_make", kind)(items)
    return nested


def _typed_like(values: Sequence[Any], models: Sequence[Tensor]) -> list[Tensor]:
    """The values as tensors. A Python number takes its model's type, if that has such values."""

    def typed(value: Any, model: Tensor) -> Tensor:
        dtype = model.dtype
        fits = {
            bool: True,
            int: dtype is not DataType.BOOL,
            float: dtype.is_inexact,
            complex: dtype.is_complex,
        }
        return as_tensor(value, model._context, dtype if fits.get(type(value)) else None)

    return list(map(typed, values, models))


def _length(sequences: Sequence[Tensor], items: Nest, length: int | None) -> int:
    found = {} if length is None else {"length": integer(length, "length", least=0)}
    for path, x in zip(items.paths("xs"), sequences):
        if not x.shape:
            raise ShapeError(f"scan: {path} has no axis to loop over; pass a list as one tensor")
        found[path] = x.shape[0]
    if not found:
        raise ArgumentError("scan needs a length, since xs holds no tensor")
    if len(set(found.values())) > 1:
        listed = ", ".join(f"{path} gives {count}" for path, count in found.items())
        raise ShapeError(f"scan: the numbers of steps differ: {listed}")
    return next(iter(found.values()))


def _require_same(
    these: Sequence[Tensor], those: Sequence[Tensor], paths: Sequence[str], other: str
) -> None:
    for path, a, b in zip(paths, these, those):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            error = ShapeError if a.shape != b.shape else ArgumentTypeError
            raise error(
                f"{path} is {a.dtype} of shape {a.shape}, but {other} gives {b.dtype} of shape "
                f"{b.shape}; they must be the same"
            )


def _scan(
    *nodes: Node, body: Subgraph, counts: tuple[int, int, int], count: int, reverse: bool
) -> list[Node]:
    """`counts` are those of the carries, the variables and the sequences. The rest is shared."""
    carries, first_sequence, first_shared = counts[0], sum(counts[:2]), sum(counts)
    parts = nodes[:first_sequence], nodes[first_sequence:first_shared], nodes[first_shared:]
    results = loops.scan(body, *parts, count, reverse)
    return [*results[:carries], *results[first_sequence:], *results[carries:first_sequence]]


def cond(
    predicate: Any,
    true_function: Callable[..., R],
    false_function: Callable[..., R],
    *operands: Any,
) -> R:
    """An `if` whose condition is a tensor. Unlike Python's, it works under `jit` and `vmap`.

    Both functions are traced, so neither can read a tensor's value. Only the chosen one has an
    effect: on the result, on derivatives, on variables, and by a bad index. On a GPU, and under
    `vmap` where the samples have their own predicates, both are computed nonetheless.

    Args:
        predicate: one number or bool. Any but 0 is true.
        true_function: gives the result if it is true.
        false_function: gives it otherwise, with the same structure, shapes and types. A Python
            number takes the type of the other function's result.
        *operands: the arguments of both.

    Returns:
        The chosen function's result.

    Example:
        >>> halve_if_large = cw.jit(lambda x: cw.cond(x.max() > 1, lambda: x / 2, lambda: x))
        >>> [halve_if_large(cw.tensor([1.0, n])).tolist() for n in (1.0, 4.0)]
        [[1.0, 1.0], [0.5, 2.0]]
    """
    arrays = Nest.of(operands, np.ndarray)
    context = context_of([predicate, *arrays.leaves])
    condition = as_tensor(predicate, context).detach()
    if condition.size != 1:
        raise ShapeError(
            f"cond takes one truth value; got shape {condition.shape}; "
            "reduce it with any() or all(), or use cw.where to choose for each element"
        )
    operands = arrays.with_values(as_tensor(x, context) for x in arrays.values)

    tracer = BodyTracer(context, "cond")
    if_false = _branch(tracer, false_function, operands)
    if_true = _branch(tracer, true_function, operands, model=if_false.nest)
    if not if_true.nest.matches(if_false.nest):
        a, b = (repr(x.nest.with_values(x.nest.values))[:80] for x in (if_true, if_false))
        raise ArgumentError(f"cond: the results differ in structure: {a} and {b}")
    for branch, other in (if_false, if_true), (if_true, if_false):  # gives numbers their types
        values = [
            b if isinstance(a, Tensor) else a for a, b in zip(branch.nest.values, branch.results)
        ]
        branch.results[:] = tracer.run(_typed_like, values, other.results)
    paths = if_true.nest.paths("cond: true_function()")
    _require_same(if_true.results, if_false.results, paths, "false_function")

    written, outputs = list(if_false.assigned | if_true.assigned), []
    for branch in if_false, if_true:
        tracer.assigned = branch.assigned
        outputs.append(tracer.numbers([*branch.results, *written]))
    results = tracer.call(
        _cond,
        [condition, *tracer.captured],
        if_false.results + if_true.results,
        written,
        bodies=tuple(tracer.subgraph(list(tracer.captured), each) for each in outputs),
        skips=not context.handler.info.asynchronous,
    )
    chosen: R = if_true.nest.with_values(results)
    return chosen


class _Branch(NamedTuple):
    nest: Nest
    results: list[Tensor]
    assigned: dict[Variable, int]


def _branch(
    tracer: BodyTracer, function: Callable[..., Any], operands: Any, model: Nest | None = None
) -> _Branch:
    """Traces one function of a cond, which sees none of the other one's writes."""
    tracer.assigned = {}
    returned = tracer.run(function, *tree.mapped(lambda x: x, operands))  # in new lists and dicts
    if model:
        returned = _keys_ordered_like(returned, model.with_values(model.values))
    nest = Nest.of(returned)
    return _Branch(nest, tracer.tensors(nest.values), tracer.assigned)


def _cond(
    condition: Node, *nodes: Node, bodies: tuple[Subgraph, Subgraph], skips: bool
) -> list[Node]:
    op = (Cond if skips else Select)(bodies, len(nodes))
    return op.results(reshape(condition, ()).astype(DataType.BOOL), *nodes)


def checkpoint(function: Callable[P, R]) -> Callable[P, R]:
    """Trades time for memory: the backward pass computes the function's values again.

    Only its inputs are kept until then. It draws the same random numbers both times, and writes to
    variables, such as running statistics, only once. It is traced at each call, so it cannot read a
    tensor's value.

    Args:
        function: a function of tensors or a layer. Its arguments and results may be nested.

    Returns:
        A function with the same arguments and results.

    Example:
        >>> block = cw.checkpoint(lambda x: cw.tanh(cw.tanh(x)))
        >>> cw.grad(block)(0.0).item()
        1.0
    """
    require_function(function, "checkpoint")

    @functools.wraps(function, updated=())
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> R:
        if not modes.gradients or modes.monitor:  # a monitor wants to see each op
            return function(*args, **kwargs)
        tracer = BodyTracer(context_of(Nest.of((args, kwargs)).leaves), "checkpoint")
        results = Nest.of(tracer.run(function, *args, **kwargs), Tensor)
        returned, written = tracer.tensors(results.values), list(tracer.assigned)
        outputs = tracer.numbers([*returned, *written])
        body = tracer.subgraph(list(tracer.captured), outputs)
        found = tracer.call(_checkpoint, list(tracer.captured), returned, written, body=body)
        nested: R = results.with_values(found)
        return nested

    return recomputed


def _checkpoint(*nodes: Node, body: Subgraph) -> list[Node]:
    return Checkpoint(body).results(*nodes)
