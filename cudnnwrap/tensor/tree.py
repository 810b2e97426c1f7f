"""Nested tuples, lists, dicts and dataclasses of tensors, as a structure and its leaves."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from cudnnwrap.tensor.tensor import Tensor

Structure = tuple[type, Any, tuple[Any, ...]] | None
"""A container's type, its keys if it has any, and its items' structures. None is a leaf."""
_DATA = frozenset([Tensor, np.ndarray])


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if hasattr(kind, "__dataclass_fields__"):
        values = [getattr(tree, each.name, None) for each in fields(tree)]
        if values and all(
            type(value) is Tensor or isinstance(value, np.ndarray) for value in values
        ):
            leaves += values
            return kind, tuple(each.name for each in fields(tree)), (None,) * len(values)
    leaves.append(tree)
    return None


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Structure:
    """`flatten` of the pair, quickly where the arguments are only tensors and arrays."""
    if kwargs or not _DATA.issuperset(map(type, args)):
        return flatten((args, kwargs), leaves)
    leaves += args
    return tuple, None, ((tuple, None, (None,) * len(args)), (dict, (), ()))


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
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
    """How each leaf is reached."""
    if structure is None:
        yield prefix
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children):
        yield from paths(child, f"{prefix}[{key!r}]")


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    return rebuild(flatten(tree, leaves), map(function, leaves))
