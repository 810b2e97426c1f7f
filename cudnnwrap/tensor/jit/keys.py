"""The key by which a jitted function finds a call's traces, and the names of its parts."""

import inspect
from collections.abc import Callable
from typing import Any

from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.trace import is_data

Key = tuple[Any, ...]
"""Identifies a call: what _PREFIX names, each leaf of the arguments, and repeated leaves."""
_PREFIX = (
    "the structure of the arguments",
    "no_grad",
    "autocast",
    "cw.algorithms",
    "cw.defaults",
)
"""In the order in which `Jitted.__call__` puts them."""


def repeated(leaves: list[Any]) -> list[tuple[int, int]]:
    """For each tensor or array that is passed again, its position and its first position."""
    first: dict[int, int] = {}
    pairs = [(at, first.setdefault(id(x), at)) for at, x in enumerate(leaves) if is_data(x)]
    return [(at, earlier) for at, earlier in pairs if at != earlier]


def without_values(key: Key, leaves: list[Any]) -> Key:
    """The key with only a tensor's layout and gradient flag, and only any other leaf's type."""
    prefix, parts = key[: len(_PREFIX)], key[len(_PREFIX) :]
    return *prefix, *[x[:2] if is_data(leaf) else type(leaf) for x, leaf in zip(parts, leaves)]


def without_shapes(key: Key, leaves: list[Any]) -> Key:
    """The part of the key that says which objects the function can reach."""
    prefix, parts = key[: len(_PREFIX)], key[len(_PREFIX) :]
    return *prefix, *[
        None if is_data(leaf) or tree.is_plain(leaf) else x for x, leaf in zip(parts, leaves)
    ]


def changed_argument(key: Key, last_key: Key, names: list[str]) -> str | None:
    """Name the first part of the key that differs from the previous traced call's."""
    parts = [*_PREFIX, *(f"the argument {name}" for name in names)]
    return next((part for part, now, last in zip(parts, key, last_key) if now != last), None)


def leaf_names(function: Callable[..., Any], structure: Any) -> list[str]:
    """Each leaf of the arguments, as the function's signature names it."""
    (_, _, positional), (_, keywords, by_keyword) = structure[2]
    names = positional_names(function)
    names += [f"number {position}" for position in range(len(names), len(positional))]
    named = [*zip(names, positional), *zip(keywords, by_keyword)]
    return [path for name, part in named for path in tree.paths(part, name)]


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Those of the parameters that can be given by position; none if it has no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
