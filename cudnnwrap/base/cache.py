"""A cache that stays bounded."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Keeps up to `limit` of the values that were used last. A hit hashes its key only once."""

    def __init__(self, limit: int) -> None:
        self._limit, self._clock = limit, itertools.count()
        self._entries: dict[Hashable, list[Any]] = {}
        """The time of the last use, and the value."""

    def find(self, key: Hashable) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry[0] = next(self._clock)
        return entry[1]  # type: ignore[no-any-return]

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self.find(key)
        return self.put(key, make()) if value is None else value

    def put(self, key: Hashable, value: Value) -> Value:
        self._entries[key] = [next(self._clock), value]
        if len(self._entries) > self._limit:
            entries = sorted(self._entries.copy().items(), key=lambda item: item[1][0])
            for old, _ in entries[: max(len(entries) - self._limit + self._limit // 32, 0)]:
                self._entries.pop(old, None)
        return value

    def values(self) -> list[Value]:
        return [value for _, value in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
