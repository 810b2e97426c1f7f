"""Derivatives of functions. They nest to any order, run under `jit`, and never touch `.grad`.

Arguments and results may be nested tuples, lists and dicts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.arguments import Ints, integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.functions.creation import arange, ones_like, zeros_like
from cudnnwrap.tensor.functions.shaping import stack
from cudnnwrap.tensor.modes import modes, setting
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of

Function = Callable[..., Any]


def _tensors(nested: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves: list[Any] = []
    structure = tree.flatten(nested, leaves)
    return [as_tensor(leaf, context_of(leaves)) for leaf in leaves], structure


def _like(
    models: Sequence[Tensor], structure: tree.Structure, given: Any, what: str
) -> list[Tensor]:
    """Cotangents or tangents, which must have their models' structure and shapes."""
    leaves: list[Any] = [given]
    if structure is not None and tree.flatten(given, leaves := []) != structure:
        raise ArgumentError(f"the {what}s are not nested like the values that they belong to")
    tensors = [as_tensor(x, model._context, model.dtype) for x, model in zip(leaves, models)]
    for tensor, model in zip(tensors, models):
        if tensor.shape != model.shape:
            raise ShapeError(f"a {what} of shape {tensor.shape} for a value of {model.shape}")
    return [tensor.astype(model.dtype) for tensor, model in zip(tensors, models)]


def _settled(value: Any) -> Any:
    """Without its history, if no variable and no running transform can still want that."""
    if not isinstance(value, Tensor) or not value._grad_edge:
        return value
    return value if modes.gradients and tape.is_wanted(value._grad_edge[0]) else value.detach()


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function from its cotangent to a tuple of the primals'.

    With `has_aux`, the function returns a pair, whose second part comes back third, untouched.
    """
    values, structure = _tensors(primals)
    for x in values:
        if not x.dtype.is_inexact:
            raise ArgumentTypeError(f"there is no derivative by {x.dtype} values; use astype()")
    level = tape.Level()
    inputs = [level.watch(x) for x in values]
    before = modes.gradients, modes.transforming
    try:  # not `with`, since Ctrl-C may come as `__exit__` starts
        level.running = modes.gradients = modes.transforming = True
        result = function(*tree.rebuild(structure, iter(inputs)))
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise ArgumentTypeError("with has_aux, the function must return a pair")
        outputs, output_structure = _tensors(result[0] if has_aux else result)
    finally:
        level.running, (modes.gradients, modes.transforming) = False, before

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _like(outputs, output_structure, cotangent, "cotangent")
        found = tape.cotangents(outputs, seeds, [x._grad_edge for x in inputs], since=level.serial)
        results = (zeros_like(x) if g is None else _settled(g) for x, g in zip(inputs, found))
        return tuple(tree.rebuild(structure, results))

    y = tree.rebuild(output_structure, map(_settled, outputs))
    return (y, pullback, tree.mapped(_settled, result[1])) if has_aux else (y, pullback)


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative in the direction of `tangents`."""
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise ArgumentTypeError("jvp takes a tuple of primals and a tuple of tangents")
    with setting("gradients", True):
        y, pullback = vjp(function, *primals)
        outputs, structure = _tensors(y)
        varying = [at for at, output in enumerate(outputs) if output.dtype.is_inexact]
        results = list(map(zeros_like, outputs))

        def linear(*cotangents: Tensor) -> Any:
            given = dict(enumerate(results)) | dict(zip(varying, cotangents))
            return pullback(tree.rebuild(structure, iter(given.values())))

        # The pullback is linear, so its own pullback is the derivative itself.
        inputs, push = vjp(linear, *(results[at] for at in varying))
    models, nesting = _tensors(inputs)
    directions = tree.rebuild(nesting, iter(_like(models, nesting, tuple(tangents), "tangent")))
    for at, tangent in zip(varying, push(directions)):
        results[at] = tangent
    return tree.mapped(_settled, y), tree.rebuild(structure, iter(results))


def _by_arguments(
    function: Function, argnums: Ints, args: Sequence[Any], kwargs: Any
) -> tuple[Function, list[Any]]:
    """The function of the chosen arguments alone, and those."""
    chosen = integers(argnums, "argnums", least=0)
    if not chosen or max(chosen) >= len(args) or len(set(chosen)) < len(chosen):
        raise ArgumentError(f"argnums={argnums} does not fit a call with {len(args)} arguments")

    def of_chosen(*values: Any) -> Any:
        return function(*(dict(enumerate(args)) | dict(zip(chosen, values))).values(), **kwargs)

    return of_chosen, [args[at] for at in chosen]


def _one_or_all(results: Any, argnums: Ints) -> Any:
    return results if isinstance(argnums, (tuple, list, range)) else results[0]


def value_and_grad(function: Function, argnums: Ints = 0, has_aux: bool = False) -> Function:
    """A function that gives the value, which must be one real number, and its gradient."""

    @functools.wraps(function, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        partial, primals = _by_arguments(function, argnums, args, kwargs)
        y, pullback, *aux = vjp(partial, *primals, has_aux=has_aux)
        if not isinstance(y, Tensor) or y.size != 1 or not y.dtype.is_float:
            found = f"{y.dtype} of shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
            raise ShapeError(f"grad needs one real number; got {found}; sum it, or use jacobian")
        return (y, *aux) if has_aux else y, _one_or_all(pullback(ones_like(y)), argnums)

    return both


def grad(function: Function, argnums: Ints = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient; with `has_aux`, that and the second result."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def jacobian(function: Function, argnums: Ints = 0) -> Function:
    """A function that gives tensors of the result's shape followed by the argument's.

    It takes one backward pass for each element of the result, which must be real.
    """

    @functools.wraps(function, updated=())
    def matrix(*args: Any, **kwargs: Any) -> Any:
        partial, primals = _by_arguments(function, argnums, args, kwargs)
        y, pullback = vjp(partial, *primals)
        (outputs, structure), (inputs, nesting) = _tensors(y), _tensors(tuple(primals))
        blocks = []
        for at, output in enumerate(outputs):
            if not output.dtype.is_float:
                raise ArgumentTypeError(f"jacobian needs real results; got {output.dtype}")
            seeds, rows = list(map(zeros_like, outputs)), []
            numbers = arange(output.size, handler=output.handler).reshape(output.shape)
            for number in range(output.size):
                seeds[at] = (numbers == number).astype(output.dtype)
                rows.append(_tensors(pullback(tree.rebuild(structure, iter(seeds))))[0])
            columns = [
                stack([row[n] for row in rows]).reshape(output.shape + x.shape)
                if rows
                else zeros_like(x).broadcast_to(output.shape + x.shape)
                for n, x in enumerate(inputs)
            ]
            blocks.append(_one_or_all(tree.rebuild(nesting, iter(columns)), argnums))
        return tree.rebuild(structure, iter(blocks))

    return matrix


def hessian(function: Function, argnums: Ints = 0) -> Function:
    """The `jacobian` of the `jacobian`: for a scalar result, the argument's shape twice over."""
    return jacobian(jacobian(function, argnums), argnums)


def gradients(ys: Any, xs: Sequence[Tensor], cotangents: Any = None) -> list[Tensor]:
    """The gradients of the sum of `ys`, weighted by `cotangents`, by each of `xs`.

    These are placeholders, variables, or tensors computed from either.
    """
    outputs, structure = _tensors(ys)
    if isinstance(xs, Tensor) or not all(isinstance(x, Tensor) and x.requires_grad for x in xs):
        raise ArgumentTypeError(
            "gradients takes a list of float placeholders, variables, or tensors computed from "
            "them; for any other value, use grad"
        )
    seeds = (
        list(map(ones_like, outputs))
        if cotangents is None
        else _like(outputs, structure, cotangents, "cotangent")
    )
    found = tape.cotangents(outputs, seeds, [x._grad_edge or (x, 0) for x in xs])
    return [zeros_like(x) if g is None else g for x, g in zip(xs, found)]
