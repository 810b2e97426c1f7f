"""A least-recently-used cache."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_EXTRA_EVICTION_DIVISOR = 32
"""An eviction sorts all entries, so it also frees 1/32 of the limit to put off the next one."""


class Cache(Generic[Value]):
    """Holds the `limit` most recently used values. A hit hashes its key once and takes no lock."""

    def __init__(self, limit: int) -> None:
        self._limit, self._clock = limit, itertools.count()
        self._entries: dict[Hashable, list[Any]] = {}
        """The time of the last use, and the value."""

    def find(self, key: Hashable) -> Value | None:
        """Return the value for `key`, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry[0] = next(self._clock)
        return entry[1]  # type: ignore[no-any-return]

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return the value for `key`, calling `make` and storing its result on a miss."""
        value = self.find(key)
        return self.put(key, make()) if value is None else value

    def put(self, key: Hashable, value: Value) -> Value:
        self._entries[key] = [next(self._clock), value]
        if len(self._entries) > self._limit:
            entries = sorted(self._entries.copy().items(), key=lambda item: item[1][0])
            remaining = self._limit - self._limit // _EXTRA_EVICTION_DIVISOR
            for old, _ in entries[: max(len(entries) - remaining, 0)]:
                self._entries.pop(old, None)
        return value

    def values(self) -> list[Value]:
        return [value for _, value in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
