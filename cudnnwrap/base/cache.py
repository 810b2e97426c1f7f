"""A least-recently-used cache."""

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_EXTRA_EVICTION_DIVISOR = 32
"""An eviction sorts all entries, so it also frees 1/32 of the limit to put off the next one."""
_TIME = operator.itemgetter(0)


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
            self._evict()
        return value

    def _evict(self) -> None:
        entries = self._entries.copy()  # other threads go on using them
        times = list(map(_TIME, entries.values()))
        excess = len(times) - (self._limit - self._limit // _EXTRA_EVICTION_DIVISOR)
        if excess > 0:
            latest = sorted(times)[excess - 1]
            for key in [key for key, time in zip(entries, times) if time <= latest]:
                self._entries.pop(key, None)

    def values(self) -> list[Value]:
        return [value for _, value in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
