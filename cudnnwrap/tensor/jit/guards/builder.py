"""Decides when a value is guarded: as soon as the code that has run so far could have reached it.

Code gets from one object to another only by a name that it holds, or through a container. So the
guard on an attribute, cell or default is deferred until any line uses that name. That may guard too
much, but no alias can make it guard too little.
"""

import abc
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from keyword import iskeyword
from types import FunctionType
from typing import Any

from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.bytecode import Site, Steps
from cudnnwrap.tensor.jit.guards.guard_set import (
    CONTAINS,
    ITEM,
    MISSING,
    NOT_IDENTICAL,
    Guard,
    read,
)

LazyGuard = Callable[[], tuple[Any, str]]
"""Guards one attribute or cell, and gives its value and name."""


def is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


class GuardBuilder(abc.ABC):
    def __init__(self) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.where = ""
        """The user's line that is about to run."""
        self.cause: str | None = None
        """The first reason why the call cannot be replayed."""
        self.lazy = defaultdict[Hashable, list[LazyGuard]](list)
        """By key: an attribute's name, a cell's name in a tuple, or the id of a code object."""
        self._uses = defaultdict[Hashable, dict[tuple[Steps, Site | None], None]](dict)
        """For each key that the code has used, the steps that it takes from there."""
        self._lazy_by_owner = defaultdict[int, list[LazyGuard]](list)
        self._uses_all = False
        self._pending: deque[tuple[Any, str, Steps, Site | None]] = deque()

    def give_up(self, what: str) -> None:
        self.cause = self.cause or f"{self.where} uses {what}"

    def guard(
        self, name: str, expression: str, *operands: Any, differs: str = NOT_IDENTICAL
    ) -> Any:
        """Gives the value at first sight: the function may have changed it since."""
        key = expression, *(x if type(x) in (str, int) else id(x) for x in operands)
        if key not in self.guards:
            value = read(expression, *operands)
            self.guards[key] = Guard(expression, operands, value, name, self.where, differs)
        return self.guards[key].expected

    def item(self, name: str, mapping: Mapping[Any, Any], key: Any) -> tuple[Any, str]:
        """Guards an item of a dict, or that it is missing. Gives its value and name."""
        is_known = key in mapping or (ITEM, id(mapping), key) in self.guards
        if is_known and (CONTAINS, id(mapping), key) not in self.guards:
            return self.guard(name, ITEM, mapping, key), name
        self.guard(name, CONTAINS, mapping, key)
        return MISSING, name

    def attribute(self, name: str, owner: Any, attribute: str) -> tuple[Any, str]:
        name = f"{name}.{attribute}"
        if attribute.isidentifier() and not iskeyword(attribute):
            return self.guard(name, "{0}." + attribute, owner), name
        return self.guard(name, "getattr({0}, {1})", owner, attribute), name

    def follow(self, value: Any, name: str, steps: Steps = (), site: Site | None = None) -> None:
        """The code takes these steps from the value, and may do anything with the result."""
        self._pending.append((value, name, steps, site))
        if len(self._pending) == 1:  # a queue, since a chain of objects may be too long to recurse
            while self._pending:
                try:
                    self._follow(*self._pending[0])
                except Exception as error:  # which the plain call would not have met
                    self.give_up(f"{self._pending[0][1]}, which cannot be inspected ({error!r})")
                self._pending.popleft()

    def use(self, key: Hashable, steps: Steps = (), site: Site | None = None) -> None:
        """The code takes an attribute or cell of any object that has one, and then these steps."""
        if key in allowed.UNSAFE_ATTRIBUTES:
            self.give_up(f"the attribute {key}")
        elif (steps, site) not in self._uses[key]:
            self._uses[key][steps, site] = None
            for lazy in self.lazy.get(key, [])[:]:
                self.follow(*lazy(), steps, site)

    def use_each(self, steps: Steps, site: Site | None) -> None:
        """The code takes these steps from a value that we do not know."""
        for at, step in enumerate(steps):
            if isinstance(step, str):
                self.use(step, steps[at + 1 :], site)

    def use_all(self, *owners: Any) -> None:
        """The code may take any attribute of these, or with none given, of any object."""
        self._uses_all |= not owners
        for key in list(map(id, owners) if owners else self._lazy_by_owner):
            for lazy in self._lazy_by_owner.pop(key, ()):
                self.follow(*lazy())

    def defer(self, owner: Any, key: Hashable, lazy: LazyGuard) -> None:
        """Guards once the code uses `key`, or any attribute of `owner` unless that is None."""
        self.lazy[key].append(lazy)
        for steps, site in list(self._uses.get(key, ())):
            self.follow(*lazy(), steps, site)
        is_internal = is_special(key) and isinstance(owner, type | FunctionType)
        if owner is not None and isinstance(key, str) and not is_internal:
            self._lazy_by_owner[id(owner)].append(lazy)
            if self._uses_all:
                self.use_all(owner)

    @abc.abstractmethod
    def _follow(self, value: Any, name: str, steps: Steps, site: Site | None) -> None:
        """Guards what one value holds."""
