"""The inputs of a trace, and how a plan treats each."""

import enum
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from cudnnwrap.graph.node import ChangeRate


class SourceKind(enum.StrEnum):
    """Where a plan gets an input."""

    ARGUMENT = "an argument"
    GRADIENT = "a gradient"
    VARIABLE = "a Variable"
    NUMBER = "a Python number"
    ARRAY = "the values of a NumPy array or list"
    TENSOR = "a closed-over tensor"


CONSTANTS = frozenset([SourceKind.NUMBER, SourceKind.ARRAY, SourceKind.TENSOR])
"""A plan holds these itself, until it has seen them change."""


class Source(NamedTuple):
    """An input of a trace."""

    kind: SourceKind
    key: Hashable
    """Equal in two traces if the input is the same. None for an array that is read anew."""
    value: Any
    """The number, array, tensor, variable or gradient slot; of an argument, its position."""
    name: str


class InputRole(NamedTuple):
    """All that the compiler is told about an input, apart from its layout."""

    changes: ChangeRate | None
    """None for a number that is written into the kernels."""
    same_as: int | None = None
    """For a constant array, the position of the first one with the same values."""


_LITERAL, _EVERY_CALL = InputRole(None), InputRole(ChangeRate.EVERY_CALL)


def input_roles(
    sources: Sequence[Source], varying: Collection[int], hoists: bool
) -> tuple[InputRole, ...]:
    """Constants whose position is `varying` count as arguments.

    Unless the plan `hoists`, the compiler is told that every input changes at every call.
    """
    never = ChangeRate.NEVER if hoists else ChangeRate.EVERY_CALL
    weight = InputRole(ChangeRate.SELDOM) if hoists else _EVERY_CALL
    arrays: dict[Hashable, int] = {}
    roles = []
    for at, (kind, key, value, _) in enumerate(sources):
        if kind is SourceKind.VARIABLE:
            # A single number, such as a rate, changes often.
            roles.append(weight if value._descriptor.shape else _EVERY_CALL)
        elif kind not in CONSTANTS or at in varying:
            roles.append(_EVERY_CALL)
        elif kind is SourceKind.NUMBER:
            roles.append(_LITERAL)
        elif kind is SourceKind.ARRAY:
            roles.append(InputRole(never, arrays.setdefault((key, value.shape, value.dtype), at)))
        else:
            roles.append(InputRole(never))
    return tuple(roles)
