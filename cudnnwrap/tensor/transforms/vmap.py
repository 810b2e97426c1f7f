"""`vmap`: a function of one sample, applied to a whole batch at once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError, StateError
from cudnnwrap.graph.batching import over_batch
from cudnnwrap.graph.composed.random import randint
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.constants import constant
from cudnnwrap.graph.ops.layout import move_axes
from cudnnwrap.graph.ops.reduction import broadcast_to, drop_axes
from cudnnwrap.graph.subgraph import Subgraph
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of
from cudnnwrap.tensor.transforms.body import BodyTracer, Nest, require_function

P = ParamSpec("P")
_SEEDS = 1 << 48


def vmap(function: Callable[P, Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[P, Any]:
    """Turns a function of one sample into a function of a batch, with no loop over the samples.

    The function is traced once for each call, so it cannot read a tensor's value. It may use
    layers and variables, which all samples share. Each sample draws its own random numbers.

    Args:
        function: a function of tensors, whose arguments and results may be nested.
        in_axes: the axis of the batch in each positional argument, or None for one that all samples
            share. It is one value for all, or a tuple with one for each, which may be nested like
            its argument. Keyword arguments have the batch as their first axis.
        out_axes: likewise, where each result gets that axis. None is for a result that is the same
            for all samples.

    Returns:
        A function with the same arguments, whose results are the samples' results, stacked.

    Example:
        >>> w, xs = cw.tensor([1.0, 2.0]), cw.tensor([[1.0, 0.0], [1.0, 1.0]])
        >>> loss = lambda w, x: (w @ x) ** 2
        >>> cw.vmap(cw.grad(loss), in_axes=(None, 0))(w, xs).tolist()  # a gradient for each sample
        [[2.0, 0.0], [6.0, 6.0]]
    """
    require_function(function, "vmap")

    @functools.wraps(function, updated=())
    def mapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        arguments = Nest.of((args, kwargs))
        axes = _axis_of_each_value((in_axes, 0), arguments, "in_axes")
        batched = [at for at, axis in zip(arguments.positions, axes) if axis is not None]
        arguments, context = arguments._replace(positions=batched), context_of(arguments.leaves)
        batches = [as_tensor(x, context) for x in arguments.values]
        given = _batch_axes(batches, [axis for axis in axes if axis is not None])

        tracer = BodyTracer(context, "vmap")
        samples = [
            tracer.argument(x.shape[:axis] + x.shape[axis + 1 :], x.dtype, x.requires_grad)
            for x, axis in zip(batches, given)
        ]
        sample_args, sample_kwargs = arguments.with_values(samples)
        results = Nest.of(tracer.run(function, *sample_args, **sample_kwargs))
        returned, written = tracer.tensors(results.values), list(tracer.assigned)
        outputs = tracer.numbers([*returned, *written])
        wanted = [
            None if axis is None else _resolved(axis, y.ndim + 1, "out_axes", y.shape)
            for axis, y in zip(_axis_of_each_value(out_axes, results, "out_axes"), returned)
        ]
        inputs = [*tracer.arguments, *tracer.captured]
        random = None
        if (counter := context.random_state.get("counter")) in tracer.assigned:
            seed, draw = (inputs.index(tracer.initial(x)) for x in context.random_state.values())
            random = seed, draw, len(wanted) + list(map(id, written)).index(id(counter))
        found = tracer.call(
            _vmap,
            [*batches, *tracer.captured],
            returned,
            written,
            body=tracer.subgraph(inputs, outputs),
            in_axes=tuple(given),
            out_axes=tuple(wanted),
            random=random,
        )
        return results.with_values(found)

    return mapped


def _axis_of_each_value(axes: Any, nest: Nest, name: str) -> list[int | None]:
    """`axes` are nested like the values, but one axis may stand for a whole part."""

    def of_leaves(axes: Any, structure: tree.Structure) -> Iterator[int | None]:
        if axes is None or not isinstance(axes, (tuple, list, dict)):
            axis = None if axes is None else integer(axes, name)
            yield from (axis for _ in tree.paths(structure, ""))
            return
        _, keys, parts = structure or (None, None, ())
        fits = set(axes) == set(keys or ()) if isinstance(axes, dict) else len(axes) == len(parts)
        if not fits:
            raise ArgumentError(
                f"vmap: {axes!r} in {name} does not fit the {len(parts) or 'unnested'} values that "
                "it is for; give one axis for all, or one for each"
            )
        for key, part in zip((keys or ()) if isinstance(axes, dict) else range(len(parts)), parts):
            yield from of_leaves(axes[key], part)

    found = list(of_leaves(axes, nest.structure))
    return [found[at] for at in nest.positions]


def _resolved(axis: int, ndim: int, name: str, shape: Shape, remedy: str = "") -> int:
    if not -ndim <= axis < ndim:
        raise ShapeError(f"vmap: the axis {axis} in {name} does not fit shape {shape}{remedy}")
    return axis % ndim


def _batch_axes(batches: Sequence[Tensor], axes: Sequence[int]) -> list[int]:
    """The axes, checked and not negative."""
    if not batches:
        raise ArgumentError("vmap needs a tensor argument whose axis in in_axes is not None")
    remedy = "; pass a value that all samples share by position, with None as its axis"
    axes = [_resolved(axis, x.ndim, "in_axes", x.shape, remedy) for x, axis in zip(batches, axes)]
    if len({x.shape[axis] for x, axis in zip(batches, axes)}) > 1:
        found = ", ".join(f"axis {axis} of shape {x.shape}" for x, axis in zip(batches, axes))
        raise ShapeError(f"vmap: the batches differ in size: {found}")
    return axes


def _vmap(
    *nodes: Node,
    body: Subgraph,
    in_axes: tuple[int, ...],
    out_axes: tuple[int | None, ...],
    random: tuple[int, int, int] | None,
) -> list[Node]:
    """Nodes beyond `in_axes` are shared, and results beyond `out_axes` go to variables.

    `random` has the positions of the seed and the counter, and that of the counter's new value.
    """
    inputs = [
        *(move_axes(x, axis, 1, 0) for x, axis in zip(nodes, in_axes)),
        *nodes[len(in_axes) :],
    ]
    has_axis, size = [at < len(in_axes) for at in range(len(nodes))], inputs[0].shape[0]
    seed, draw, new_draw = random or (-1, -1, -1)
    if random:  # each sample gets a seed of its own
        bounds = (constant(x, DataType.INT64) for x in (0, _SEEDS))
        seeds = randint(nodes[seed], nodes[draw], *bounds, shape=(size,), dtype=DataType.INT64)
        inputs[seed], has_axis[seed] = seeds, True
    results = []
    for at, (y, is_batched) in enumerate(over_batch(body, inputs, has_axis, size)):
        if at < len(out_axes) and (axis := out_axes[at]) is not None:
            y = move_axes(y if is_batched else broadcast_to(y, (size, *y.shape)), 0, 1, axis)
        elif is_batched and at == new_draw:  # the samples may have taken other branches
            y = drop_axes(y.reduce("max", (0,)), (0,)) if size else nodes[draw]
        elif is_batched and at < len(out_axes):
            raise ArgumentError("vmap: out_axes has None for a result that differs between samples")
        elif is_batched:
            raise StateError(
                "vmap's function writes to a variable, which cannot hold a value for each sample; "
                "return that value instead, or for batch norm use eval() or group norm"
            )
        results.append(y)
    return results
