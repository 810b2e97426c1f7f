"""One guard, and the set of a trace's guards compiled into a single function."""

import ctypes
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from cudnnwrap.tensor.tree import same
from cudnnwrap.tensor.variable import Variable, flags_version

MISSING = object()
"""The value of an attribute, item or cell that does not exist."""
_LOOKUP_ERRORS = KeyError, AttributeError, ValueError  # an empty cell raises ValueError

# The quick test for a changed value. Where it is true, `Guard.is_broken` has the last word.
NOT_IDENTICAL, UNEQUAL, NOT_SAME = "{} is not {}", "{} != {}", "not same({}, {})"

# Expressions that read a container {0}. In the last two, {1} is its built-in base class, so that
# no method of a subclass runs.
ITEM, CONTAINS, KEYS = "{0}[{1}]", "({1} in {0})", "[*{0}]"
ITEMS, VALUES = "(*{1}.__iter__({0}),)", "(*{1}.values({0}),)"
_DICT_READS = ITEM, CONTAINS, KEYS, ITEMS, VALUES
_VARIABLE_FLAGS = "{0}._requires_grad", "{0}._frozen", "{0}._retired"

# PEP 509 stores a version after a dict's length. From Python 3.13 on, not every change updates it.
_DICTS_HAVE_VERSIONS = sys.version_info < (3, 13) and sys.implementation.name == "cpython"
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)

_CHECK = """def check():
 try:
  {}
 except lookup_errors:
  return next((guard for guard in guards if guard.is_broken()), None)"""


@functools.lru_cache(maxsize=1024)
def _reader(expression: str) -> Any:
    return eval(f"lambda a, b=None: {expression.format('a', 'b')}")


def read(expression: str, *operands: Any) -> Any:
    """Evaluate a guard's expression. Gives MISSING if the lookup fails."""
    try:
        return _reader(expression)(*operands)
    except _LOOKUP_ERRORS:
        return MISSING


class Guard(NamedTuple):
    """The condition that an expression still has the value that it had during tracing."""

    expression: str
    """Python source with {0} and {1} for the operands, such as "{0}[{1}]"."""
    operands: tuple[Any, ...]
    expected: Any
    name: str
    """The value as the user's code names it, for messages."""
    location: str
    """The file and line that first used it."""
    differs: str
    """NOT_IDENTICAL, UNEQUAL or NOT_SAME."""

    def read(self) -> Any:
        return read(self.expression, *self.operands)

    def is_broken(self) -> bool:
        if self.differs is UNEQUAL:
            return bool(self.read() != self.expected)
        return not same(self.read(), self.expected)


def _version_address(guard: Guard) -> int | None:
    """The address of a counter that changes whenever the guarded value does, if there is one."""
    owner = guard.operands[0]
    if guard.expression in _VARIABLE_FLAGS and isinstance(owner, Variable):
        return ctypes.addressof(flags_version)
    if _DICTS_HAVE_VERSIONS and type(owner) is dict and guard.expression in _DICT_READS:
        return id(owner) + _VERSION_OFFSET  # the guard keeps the dict alive
    return None


@functools.lru_cache(maxsize=16)
def _check_code(body: str) -> CodeType:
    """A function's guards are mostly the same text for all of its shapes."""
    return compile(_CHECK.format(body), "<guards>", "exec")


class GuardSet:
    """The guards of one trace."""

    def __init__(self, guards: list[Guard]) -> None:
        self._guards = guards

    def __len__(self) -> int:
        return len(self._guards)

    @functools.cached_property
    def first_broken(self) -> Callable[[], Guard | None]:
        """A generated function that gives a broken guard, or None if all hold.

        It has one `if` for each guard. Guards that share a version counter, such as those on one
        dict, are skipped together while the counter is where it was when they last held.
        """
        scope: dict[str, Any] = {
            "lookup_errors": _LOOKUP_ERRORS,
            "same": same,
            "guards": self._guards,
        }

        names: dict[int, str] = {}

        def name_of(value: Any) -> str:
            if value is None or type(value) is bool:
                return repr(value)
            name = names.setdefault(id(value), f"v{len(names)}")
            scope[name] = value
            return name

        def test(index: int, guard: Guard) -> str:
            exact = f"(guard := guards[{index}]).is_broken()"
            if guard.expected is MISSING:  # the quick test would raise
                return f"if {exact}: return guard"
            operands = [repr(x) if type(x) is str else name_of(x) for x in guard.operands]
            value = guard.expression.format(*operands)
            quick = guard.differs.format(value, name_of(guard.expected))
            return f"if {quick} and {exact}: return guard"

        tests_by_version = defaultdict[int | None, list[str]](list)
        for index, guard in enumerate(self._guards):
            tests_by_version[_version_address(guard)].append(test(index, guard))
        lines = []
        for address, tests in tests_by_version.items():
            if address is not None:
                version = name_of(ctypes.c_uint64.from_address(address))
                checked = f"checked_{version}"
                scope[checked] = None
                lines += [f"global {checked}", f"if {version}.value != {checked}:"]
                lines += [f" now = {version}.value", *(f" {x}" for x in tests), f" {checked} = now"]
        exec(_check_code("\n  ".join([*lines, *tests_by_version[None], "pass"])), scope)
        check: Callable[[], Guard | None] = scope.pop("check")  # or it would be a reference cycle
        return check
