"""Decides when a value is guarded: as soon as the code that has run so far could have reached it.

Code gets from one object to another only through a name in its bytecode, or through a container. So
the guard on an attribute, cell or default is deferred until some line uses that name, on whatever
object. That may guard too much, but no alias can make it guard too little.

A *trigger* is what ends the deferral: an attribute's name, a cell's name in a tuple of one, or the
id of a code object that starts to run.
"""

import abc
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from keyword import iskeyword
from types import CodeType, FunctionType
from typing import Any

from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.guard_set import (
    CONTAINS,
    ITEM,
    MISSING,
    NOT_IDENTICAL,
    Guard,
    read,
)
from cudnnwrap.tensor.jit.guards.instructions import Accesses, OperandSite

Named = tuple[Any, str]
"""A value, and the name that messages give it."""
Line = tuple[CodeType, int]
"""Some code, and the number of a line in it."""
DeferredGuard = tuple[Any, ...]
"""A builder's method and its arguments. It guards one attribute or cell, and gives what that holds.

The method is unbound, or a builder would be in a reference cycle with all that it has reached.
"""


def is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


class GuardBuilder(abc.ABC):
    """Collects the guards of one trace. A subclass says what each kind of object holds."""

    def __init__(self) -> None:
        self.guards: dict[Hashable, Guard] = {}
        """By their expression and operands."""
        self._line: Line | None = None
        """The user's line that is about to run."""
        self.cause: str | None = None
        """The first reason why the call cannot be replayed."""
        self._deferred = defaultdict[Hashable, list[DeferredGuard]](list)
        """By trigger."""
        self._deferred_by_owner = defaultdict[int, list[DeferredGuard]](list)
        """The same guards, by the id of the object whose attribute they read."""
        self._uses = defaultdict[Hashable, dict[tuple[Accesses, OperandSite | None], None]](dict)
        """For each trigger that has been used, the ways in which the code goes on from there."""
        self._uses_every_attribute = False
        self._worklist: deque[tuple[Any, str, Accesses, OperandSite | None]] = deque()

    @property
    def location(self) -> str:
        return f"{self._line[0].co_filename}:{self._line[1]}" if self._line else "the call"

    def give_up(self, what: str) -> None:
        """Note that the code uses something that cannot be guarded."""
        self.cause = self.cause or f"{self.location} uses {what}"

    def guard(
        self, name: str, expression: str, *operands: Any, differs: str = NOT_IDENTICAL
    ) -> Any:
        """Add a guard unless it exists. Gives the expected value, which may have changed since."""
        key = expression, *(x if type(x) in (str, int) else id(x) for x in operands)
        if key not in self.guards:
            value = read(expression, *operands)
            self.guards[key] = Guard(expression, operands, value, name, self.location, differs)
        return self.guards[key].expected

    def guard_item(self, name: str, mapping: Mapping[Any, Any], key: Any) -> Named:
        """Guard an item of a dict, or its absence, as it was when the code first used it."""
        was_absent = (CONTAINS, id(mapping), key) in self.guards
        was_present = (ITEM, id(mapping), key) in self.guards
        if not was_absent and (was_present or key in mapping):
            return self.guard(name, ITEM, mapping, key), name
        self.guard(name, CONTAINS, mapping, key)
        return MISSING, name

    def guard_attribute(self, owner_name: str, owner: Any, attribute: str) -> Named:
        name = f"{owner_name}.{attribute}"
        if attribute.isidentifier() and not iskeyword(attribute):
            return self.guard(name, "{0}." + attribute, owner), name
        return self.guard(name, "getattr({0}, {1})", owner, attribute), name

    def visit(
        self, value: Any, name: str, accesses: Accesses = (), site: OperandSite | None = None
    ) -> None:
        """Note that the code gets to `value`, makes `accesses` on it, and uses their result."""
        self._worklist.append((value, name, accesses, site))
        if len(self._worklist) > 1:  # an outer call does it; long chains would overflow the stack
            return
        while self._worklist:
            try:
                self._guard_value(*self._worklist[0])
            except Exception as error:  # the plain call would not have raised it
                self.give_up(f"{self._worklist[0][1]}, which cannot be inspected ({error!r})")
            self._worklist.popleft()

    def use(
        self, trigger: Hashable, accesses: Accesses = (), site: OperandSite | None = None
    ) -> None:
        """Note that the code reads `trigger` on any object that has it, then makes `accesses`."""
        if trigger in allowed.UNSAFE_ATTRIBUTES:
            self.give_up(f"the attribute {trigger}")
        elif (accesses, site) not in self._uses[trigger]:
            self._uses[trigger][accesses, site] = None
            for deferred in list(self._deferred.get(trigger, ())):
                self.add_deferred(deferred, accesses, site)

    def use_accesses(self, accesses: Accesses, site: OperandSite | None) -> None:
        """Note that the code makes `accesses` on a value that is not known."""
        for at, access in enumerate(accesses):
            if isinstance(access, str):
                self.use(access, accesses[at + 1 :], site)

    def use_all_attributes(self, *owners: Any) -> None:
        """Note that the code may read any attribute of `owners` or, without them, of any object."""
        if not owners:
            self._uses_every_attribute = True
        for key in list(map(id, owners) if owners else self._deferred_by_owner):
            for deferred in self._deferred_by_owner.pop(key, ()):
                self.add_deferred(deferred)

    def defer(self, owner: Any, trigger: Hashable, deferred: DeferredGuard) -> None:
        """Add a guard once the code uses `trigger`, or all attributes of `owner` if not None."""
        self._deferred[trigger].append(deferred)
        for accesses, site in list(self._uses.get(trigger, ())):
            self.add_deferred(deferred, accesses, site)
        is_internal = is_dunder(trigger) and isinstance(owner, type | FunctionType)
        if owner is not None and isinstance(trigger, str) and not is_internal:
            self._deferred_by_owner[id(owner)].append(deferred)
            if self._uses_every_attribute:
                self.use_all_attributes(owner)

    def add_deferred(
        self, deferred: DeferredGuard, accesses: Accesses = (), site: OperandSite | None = None
    ) -> None:
        method, *arguments = deferred
        value, name = method(self, *arguments)
        self.visit(value, name, accesses, site)

    def defer_attribute(self, owner_name: str, owner: Any, attribute: str) -> None:
        """Guard an attribute once the code uses its name."""
        self.defer(owner, attribute, (GuardBuilder.guard_attribute, owner_name, owner, attribute))

    def defer_giving_up(self, owner: Any, attribute: str, owner_name: str) -> None:
        """Give up once the code uses the name of an attribute that cannot be guarded."""
        self.defer(owner, attribute, (GuardBuilder._refuse, owner_name, attribute))

    def _refuse(self, owner_name: str, attribute: str) -> Named:
        self.give_up(f"{owner_name}.{attribute}")
        return MISSING, owner_name

    @abc.abstractmethod
    def _guard_value(
        self, value: Any, name: str, accesses: Accesses, site: OperandSite | None
    ) -> None:
        """Guard what one reached value holds."""
