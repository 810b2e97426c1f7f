"""Guards: the Python values that a recording depended on, and whether they still hold."""

import ctypes
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from cudnnwrap.tensor.tree import same
from cudnnwrap.tensor.variable import Variable, flags_version

MISSING = object()
NOT_IDENTICAL, UNEQUAL, NOT_SAME = "{} is not {}", "{} != {}", "not same({}, {})"
"""How a guard compares. After the first, which is quickest, it tries the last."""
ITEM, CONTAINS, KEYS = "{0}[{1}]", "({1} in {0})", "[*{0}]"
ITEMS, VALUES = "(*{1}.__iter__({0}),)", "(*{1}.values({0}),)"
FLAGS = "{0}._requires_grad", "{0}._frozen", "{0}._retired"
"""What a guard reads: of a container, or of a Variable."""
_OF_DICT = ITEM, CONTAINS, KEYS, ITEMS, VALUES
_ABSENT = KeyError, AttributeError, ValueError  # the last is that of an empty cell

# PEP 509 puts a count of changes after a dict's length. Python 3.13 lets some changes pass it by.
_DICTS_HAVE_VERSIONS = sys.version_info < (3, 13) and sys.implementation.name == "cpython"
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_CHECK = """def check():
 try:
  {}
 except absent:
  return next((x for x in guards if x.is_broken()), None)"""


@functools.lru_cache(maxsize=1024)
def _reader(expression: str) -> Any:
    return eval(f"lambda a, b=None: {expression.format('a', 'b')}")


def read(expression: str, *operands: Any) -> Any:
    try:
        return _reader(expression)(*operands)
    except _ABSENT:
        return MISSING


class Guard(NamedTuple):
    expression: str
    """Reads the value from the operands, such as "{0}[{1}]"."""
    operands: tuple[Any, ...]
    expected: Any
    name: str
    """The value as the user's code names it."""
    where: str
    differs: str
    """NOT_IDENTICAL, UNEQUAL or NOT_SAME."""

    def read(self) -> Any:
        return read(self.expression, *self.operands)

    def is_broken(self) -> bool:
        value = self.read()
        return value != self.expected if self.differs is UNEQUAL else not same(value, self.expected)


def _version_address(guard: Guard) -> int:
    """That of a count which moves whenever what the guard reads changes, or else 0."""
    owner = guard.operands[0]
    if guard.expression in FLAGS and isinstance(owner, Variable):
        return ctypes.addressof(flags_version)
    if _DICTS_HAVE_VERSIONS and type(owner) is dict and guard.expression in _OF_DICT:
        return id(owner) + _VERSION_OFFSET  # the guard keeps the dict alive
    return 0


class Guards:
    """They are compiled into one function, which skips those whose version it has seen hold."""

    def __init__(self, guards: list[Guard]) -> None:
        self.all = guards

    @functools.cached_property
    def first_broken(self) -> Callable[[], Guard | None]:
        scope: dict[str, Any] = {"absent": _ABSENT, "same": same, "guards": self.all}

        def named(value: Any) -> str:
            if value is None or type(value) is bool:
                return repr(value)
            scope[f"v{id(value)}"] = value
            return f"v{id(value)}"

        def test(number: int, guard: Guard) -> str:
            operands = [repr(x) if type(x) is str else named(x) for x in guard.operands]
            quick = guard.differs.format(guard.expression.format(*operands), named(guard.expected))
            quick = "True" if guard.expected is MISSING else quick  # reading it would raise
            return f"if {quick} and (x := guards[{number}]).is_broken(): return x"

        by_version = defaultdict[int, list[str]](list)
        for number, guard in enumerate(self.all):
            by_version[_version_address(guard)].append(test(number, guard))
        lines, unversioned = [], by_version.pop(0, [])
        for address, tests in by_version.items():
            held, now = f"held{address}", named(ctypes.c_uint64.from_address(address))
            scope[held] = None
            lines += [f"global {held}", f"if {now}.value != {held}:", f" now = {now}.value"]
            lines += [*(f" {x}" for x in tests), f" {held} = now"]
        exec(_CHECK.format("\n  ".join([*lines, *unversioned, "pass"])), scope)
        check: Callable[[], Guard | None] = scope.pop("check")
        return check
