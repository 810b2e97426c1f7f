"""Which values of variables a tensor came from, so that a plan never holds a stale one unseen."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_MOST = 256
"""A sum over many steps would collect them without end; some of its first are outdated anyway."""


@dataclass(eq=False, slots=True)
class Reading:
    """Stands for a variable's value from one write to the next."""

    name: str | None
    outdated: bool = False


NO_READINGS: frozenset[Reading] = frozenset()


def readings_of(operands: Iterable[Any]) -> frozenset[Reading]:
    readings = NO_READINGS
    for x in operands:
        if not readings:
            readings = x.readings
        elif not x.readings <= readings:
            fits = len(readings) + len(x.readings) <= _MOST
            readings = readings | x.readings if fits else max(readings, x.readings, key=len)
    return readings
