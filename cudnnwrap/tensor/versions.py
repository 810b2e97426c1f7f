"""Which values of variables a tensor came from, so that `cw.compile` can tell a stale constant."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_MOST_VERSIONS = 256
"""A sum over many steps would collect versions without end. One outdated one is enough to know."""


@dataclass(eq=False, slots=True)
class VariableVersion:
    """Stands for a variable's value from one write to the next."""

    name: str | None
    outdated: bool = False


NO_VERSIONS: frozenset[VariableVersion] = frozenset()


def merged(
    some: frozenset[VariableVersion], more: frozenset[VariableVersion]
) -> frozenset[VariableVersion]:
    """The union of both sets or, past `_MOST_VERSIONS`, the larger of them."""
    if some <= more:
        return more
    if more <= some:
        return some
    fits = len(some) + len(more) <= _MOST_VERSIONS
    return some | more if fits else max(some, more, key=len)


def versions_of(operands: Iterable[Any]) -> frozenset[VariableVersion]:
    """Those of all the operands together."""
    return functools.reduce(merged, [x._versions for x in operands], NO_VERSIONS)
