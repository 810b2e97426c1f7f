"""Which values of variables a tensor came from, so that `cw.compile` can tell a stale constant."""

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


def versions_of(operands: Iterable[Any]) -> frozenset[VariableVersion]:
    """Those of all the operands together, as far as they fit."""
    versions = NO_VERSIONS
    for x in operands:
        more = x._versions
        if not versions or versions <= more:
            versions = more
        elif not more <= versions:
            fits = len(versions) + len(more) <= _MOST_VERSIONS
            versions = versions | more if fits else max(versions, more, key=len)
    return versions
