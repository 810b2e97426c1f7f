"""Topological order, without recursion."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")


def toposort(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that `roots` depend on, each after its sources. No depth is too great."""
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
