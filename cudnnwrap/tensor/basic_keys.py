"""A cache for keys of integers and slices, which cost more to resolve than their view to make."""

import functools
from typing import Any

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.graph.composed.indexing import Key
from cudnnwrap.tensor.indexing import resolve_key

_BOUND_TYPES = frozenset([int, type(None)])


def resolve_basic_key(key: Any, shape: Shape) -> Key | None:
    """The normal form of a key of Python's ints, slices of them, None and `...`, or else None."""
    items: list[Any] = []
    # The types must be exact, since a cache would take 1.0 and True for 1.
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            bounds = item.start, item.stop, item.step  # a slice has no hash before Python 3.12
            if not _BOUND_TYPES.issuperset(map(type, bounds)):
                return None
            items.append(bounds)
        elif type(item) is int or item is None or item is ...:
            items.append(item)
        else:
            return None
    return _resolved(tuple(items), shape)


@functools.lru_cache(maxsize=1024)
def _resolved(items: tuple[Any, ...], shape: Shape) -> Key:
    return resolve_key(tuple(slice(*x) if type(x) is tuple else x for x in items), shape)[0]
