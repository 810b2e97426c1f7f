"""Topological order, without recursion."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")


def toposort(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Return `roots` and all that they depend on, each item after its `sources`."""
    seen: set[int] = set()
    ordered: list[Item] = []
    stack: list[tuple[Any, Iterable[Item]]] = [(None, iter(roots))]
    while stack:
        for source in stack[-1][1]:
            if id(source) not in seen:
                seen.add(id(source))
                stack.append((source, iter(sources(source))))
                break
        else:
            ordered.append(stack.pop()[0])
    return ordered[:-1]
