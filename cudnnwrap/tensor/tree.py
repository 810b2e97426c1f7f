"""Nested tuples, lists, dicts and dataclasses of tensors, as a structure and its leaves.

These are JAX's pytrees. `identity` and `same` say when `jit` may take one leaf for another.
"""

import enum
import functools
import operator
import struct
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields
from types import MethodType
from typing import Any

import numpy as np

from cudnnwrap.tensor.tensor import Tensor

Structure = tuple[type, Any, tuple[Any, ...]] | None
"""A container's type, its keys if it has any, and its items' structures. None is a leaf."""
_DATA, _ONLY_STR = frozenset([Tensor, np.ndarray]), frozenset([str])
_LEAVES = _DATA | {int}
_BY_VALUE = frozenset([type(None), bool, int, str, bytes, type(Ellipsis)])
_BY_BITS = frozenset([float, complex, *np.sctypeDict.values()]) - {np.void, np.object_}
"""Types whose `==` will not do, since 0.0 equals -0.0 and NaN does not equal itself."""
PLAIN = *_BY_VALUE, float, complex, range, np.generic, np.dtype, enum.Enum
"""Types that a jitted function may return as constants."""


def is_plain(value: object) -> bool:
    """Whether it never changes, and refers to nothing that does."""
    kind = type(value)
    return kind in _BY_VALUE or kind in _BY_BITS or kind is range or issubclass(kind, np.dtype)


def identity(value: Any) -> Hashable:
    """A key that is equal only for values that no function can tell apart.

    So 2 differs from 2.0, and 0.0 from -0.0. For most objects it is the id, so the caller must keep
    the value alive.
    """
    kind: Any = type(value)
    if kind in _BY_VALUE or issubclass(kind, np.dtype):
        return kind, value
    if kind is float or kind is complex:
        return kind, struct.pack("dd", value.real, value.imag)
    if kind in _BY_BITS:
        return kind, value.dtype, value.tobytes()
    if kind is slice or kind is range:
        return kind, identity((value.start, value.stop, value.step))
    if kind is MethodType:
        return kind, id(value.__self__), id(value.__func__)
    return (kind, *map(identity, value)) if kind is tuple or kind is frozenset else id(value)


def same(a: Any, b: Any) -> bool:
    """Whether `a` and `b` have the same `identity`."""
    if type(a) is tuple and type(b) is tuple and len(a) == len(b):
        return all(map(operator.is_, a, b)) or all(map(same, a, b))
    return a is b or identity(a) == identity(b)


def tensor_fields(value: Any) -> tuple[str, ...]:
    """The names of a dataclass's fields, if all of them hold tensors or arrays."""
    if not hasattr(type(value), "__dataclass_fields__"):
        return ()
    names = tuple([each.name for each in fields(value)])
    values = (getattr(value, name, None) for name in names)
    return names if all(type(x) is Tensor or isinstance(x, np.ndarray) for x in values) else ()


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the tree's leaves to `leaves`, and return its structure."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        keys = tuple(tree) if _ONLY_STR.issuperset(map(type, tree)) else _Keys(tree)
        return kind, keys, tuple([flatten(item, leaves) for item in tree.values()])
    if kind not in _DATA and (names := tensor_fields(tree)):
        names += tuple([name for name in getattr(tree, "__dict__", ()) if name not in names])
        return kind, names, tuple([flatten(getattr(tree, name), leaves) for name in names])
    leaves.append(tree)
    return None


class _Keys(tuple[Any, ...]):
    """A dict's keys, compared by `identity`, so that `{1: x}` and `{1.0: x}` differ."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and same(tuple(self), tuple(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(identity(tuple(self)))


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Structure:
    """`flatten((args, kwargs))`, with a fast path for positional tensors and arrays."""
    if kwargs or not _LEAVES.issuperset(map(type, args)):
        return flatten((args, kwargs), leaves)
    leaves += args
    return _of_positional(len(args))


@functools.cache
def _of_positional(count: int) -> Structure:
    """The structure of `count` positional leaves. It is cached, so that keys compare by `is`."""
    return flatten(((None,) * count, {}), [])


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [rebuild(child, leaves) for child in children]
    if hasattr(kind, "__dataclass_fields__"):
        instance: Any = object.__new__(kind)
        for name, item in zip(keys, items):
            object.__setattr__(instance, name, item)
        return instance
    if keys is not None:
        return kind(zip(keys, items))
    return kind(items) if kind is tuple or kind is list else kind(*items)


def paths(structure: Structure, prefix: str) -> Iterator[str]:
    """The expression for each leaf, such as `batch['x'][0]`."""
    if structure is None:
        yield prefix
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children):
        yield from paths(child, f"{prefix}[{key!r}]")


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree, with `function` applied to each leaf."""
    leaves: list[Any] = []
    return rebuild(flatten(tree, leaves), map(function, leaves))
