"""Guards: the Python values that a recording depended on, and whether they still hold."""

import enum
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.core.descriptors import Array
from cudnnwrap.tensor.watched import Watched

_BY_VALUE = (type(None), bool, int, str, bytes, range, enum.Enum, np.dtype, type(Ellipsis))
_BY_TEXT = (float, complex, np.generic)  # NaN is not equal to itself, and -0.0 equals 0.0
PLAIN = _BY_VALUE + _BY_TEXT


def identity(value: Any) -> Hashable:
    """Equal for values that a function cannot tell apart. Other objects must be kept alive."""
    kind: Any = type(value)
    if isinstance(value, _BY_TEXT):
        return kind, repr(value)
    if isinstance(value, _BY_VALUE):
        return kind, value
    if kind is slice:
        return kind, identity((value.start, value.stop, value.step))
    if kind is MethodType:
        return kind, id(value.__self__), id(value.__func__)
    return (kind, *map(identity, value)) if kind is tuple else id(value)


def same(a: Any, b: Any) -> bool:
    return a is b or identity(a) == identity(b)


def same_items(now: Sequence[Any], before: Sequence[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(same, now, before))


def same_array(now: Array, before: Array) -> bool:
    alike = now.shape == before.shape and now.dtype == before.dtype
    if alike and now.dtype.kind in "biuf" and now.itemsize <= 8:  # by their bits, with no copy
        return np.array_equal(now.view(f"u{now.itemsize}"), before.view(f"u{now.itemsize}"))
    return alike and now.tobytes() == before.tobytes()


class Guard(NamedTuple):
    path: str
    """The value as the user's code names it."""
    read: Callable[[], Any]
    expected: Any
    same: Callable[[Any, Any], bool] = same
    write: Callable[[Any], None] | None = None
    """Sets the value, where a replay may do that in the function's place."""


def first_broken(guards: Sequence[Guard]) -> Guard | None:
    for guard in guards:
        if (value := guard.read()) is not guard.expected and not guard.same(value, guard.expected):
            return guard
    return None


class Guards:
    def __init__(self) -> None:
        self.always: list[Guard] = []
        self.watched: list[Guard] = []
        """These can only break when the counter of Watched moves."""
        self._checked_at = -1

    def changes(self) -> tuple[list[Callable[[], None]], Guard | None]:
        """After a recording: its writes that can be replayed, or else one that cannot."""
        writes: list[Callable[[], None]] = []
        for guard in (*self.watched, *self.always):
            if first_broken([guard]):
                if guard.write is None or not isinstance(guard.read(), bool):
                    return [], guard
                writes.append(partial(guard.write, guard.read()))
        return writes, None

    def broken(self) -> Guard | None:
        if (changes := Watched.changes) != self._checked_at:
            if guard := first_broken(self.watched):
                return guard
            self._checked_at = changes
        # Most values are the very objects that they were, which takes no Python to see.
        reads, expected, others = self._by_identity
        unchanged = all(map(operator.is_, map(operator.call, reads), expected))
        return first_broken(others if unchanged else self.always)

    @cached_property
    def _by_identity(self) -> tuple[list[Callable[[], Any]], list[Any], list[Guard]]:
        identical = [guard.read() is guard.expected for guard in self.always]
        plain = list(itertools.compress(self.always, identical))
        others = [guard for guard, found in zip(self.always, identical) if not found]
        return [guard.read for guard in plain], [guard.expected for guard in plain], others
