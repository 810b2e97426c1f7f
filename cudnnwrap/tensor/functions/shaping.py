"""Joining, splitting and repeating, with NumPy's names, and Tensor's methods as functions."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed import basic, shaping
from cudnnwrap.graph.ops import slicing
from cudnnwrap.tensor.indexing import resolve_axis
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, run


def _tensor(x: Any) -> Tensor:
    return as_tensor(x, context_of([x]))


def _as_function(name: str) -> Callable[..., Tensor]:
    method = getattr(Tensor, name)
    method = getattr(method, "fget", method)

    @functools.wraps(method)
    def function(a: Any, *args: Any, **kwargs: Any) -> Any:
        return method(_tensor(a), *args, **kwargs)

    return function


_METHODS = (
    "all any argmax argmin astype broadcast_to cumsum expand_dims flip imag logsumexp max mean min "
    "prod ravel real squeeze std sum swapaxes var"
)
FROM_METHODS = {name: _as_function(name) for name in _METHODS.split()}


def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`: over the last two axes, with the others broadcast. It follows `autocast`."""
    return run(basic.matmul, a, b, autocast=modes.autocast)


def reshape(a: Any, shape: Ints) -> Tensor:
    """In row-major order; one extent may be -1. It copies only where no view can do it."""
    return _tensor(a).reshape(shape)


def transpose(a: Any, axes: Ints | None = None) -> Tensor:
    """A view with all axes permuted, by default reversed. `swapaxes` exchanges two."""
    return _tensor(a).transpose(axes)


def take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    """By default from the flattened `a`. Negative indices count from the end."""
    x = _tensor(a).ravel() if axis is None else _tensor(a)
    if (indices if isinstance(indices, Tensor) else np.asarray(indices)).dtype == np.bool_:
        raise ArgumentTypeError("take needs integer indices; for a mask, write a[mask]")
    return x[*[slice(None)] * resolve_axis(axis or 0, x.ndim), indices]


def _all_of(arrays: Iterable[Any], call: str) -> list[Tensor]:
    given = list(arrays)
    if not given:
        raise ArgumentError(f"{call} needs at least one tensor")
    context = context_of(given)
    return [as_tensor(x, context) for x in given]


def concatenate(arrays: Iterable[Any], axis: int | None = 0) -> Tensor:
    """Joins along an axis that exists. With `axis=None`, each is flattened first."""
    parts = [x.ravel() if axis is None else x for x in _all_of(arrays, "concatenate")]
    return run(slicing.concatenate, *parts, axis=resolve_axis(axis or 0, parts[0].ndim))


def stack(arrays: Iterable[Any], axis: int = 0) -> Tensor:
    """Joins tensors or arrays of one shape along a new axis."""
    parts = _all_of(arrays, "stack")
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        raise ShapeError(f"stack needs one shape; got {' and '.join(map(str, shapes))}")
    return concatenate([x.expand_dims(axis) for x in parts], axis)


def split(a: Any, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Views: so many equal ones, or those between the given positions."""
    x = _tensor(a)
    extent = x.shape[axis := resolve_axis(axis, x.ndim)]
    if np.ndim(indices_or_sections):
        cuts = integers(np.asarray(indices_or_sections).tolist(), "the positions")
    elif extent % (count := integer(indices_or_sections, "sections", least=1)):
        raise ShapeError(f"split: an axis of {extent} does not make {count} equal parts")
    else:
        cuts = tuple(extent // count * part for part in range(1, count))
    return [
        x[*[slice(None)] * axis, slice(*ends)] for ends in itertools.pairwise([0, *cuts, extent])
    ]


def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """`pad_width` is one number, one (before, after) pair, or a pair for each axis."""
    x = _tensor(array)
    try:
        pairs = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"pad: the widths {pad_width} do not fit shape {x.shape}") from None
    widths = tuple(integers(pair, "pad_width", least=0) for pair in pairs)
    if mode not in shaping.PAD_MODES:
        raise ArgumentError(
            f"pad: mode must be one of {', '.join(shaping.PAD_MODES)}; got {mode!r}"
        )
    if mode != "constant":
        return run(shaping.pad_from_itself, x, widths=widths, mode=mode)
    if (value := as_tensor(constant_values, x._context, x.dtype)).shape:
        raise ShapeError(f"pad: constant_values must be one number; got shape {value.shape}")
    return run(shaping.pad_with, x, value, widths=widths)


def repeat(a: Any, repeats: Ints, axis: int | None = None) -> Tensor:
    """Each element so many times: one count, or one for each."""
    x = _tensor(a).ravel() if axis is None else _tensor(a)
    axis = resolve_axis(axis or 0, x.ndim)
    counts = integers(np.asarray(repeats).ravel().tolist(), "repeats", least=0)
    if len(counts) == 1:
        inside = tuple(counts[0] if at == axis else 1 for at in range(x.ndim))
        return run(shaping.repeated, x, outside=(1,) * x.ndim, inside=inside)
    if len(counts) != x.shape[axis]:
        raise ShapeError(f"repeat: {len(counts)} counts for an axis of {x.shape[axis]}")
    return take(x, np.repeat(np.arange(len(counts)), counts), axis)


def tile(a: Any, reps: Ints) -> Tensor:
    """Repeats the whole of `a`. `reps` has a count for each of the last axes, as in NumPy."""
    x, counts = _tensor(a), integers(reps, "reps", least=0)
    ndim = max(x.ndim, len(counts))
    shape, outside = ((1,) * (ndim - len(sizes)) + sizes for sizes in (x.shape, counts))
    return run(shaping.repeated, x.reshape(shape), outside=outside, inside=(1,) * ndim)
