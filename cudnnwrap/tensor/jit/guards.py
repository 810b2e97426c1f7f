"""Guards: the Python values that a recording depended on, and whether they still hold."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from cudnnwrap.tensor.tree import same

MISSING = object()
NOT_IDENTICAL, UNEQUAL, NOT_SAME = "{} is not {}", "{} != {}", "not same({}, {})"
"""How a guard compares. After the first, which is quickest, it tries the last."""
_ABSENT = KeyError, AttributeError, ValueError  # the last is that of an empty cell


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


class Guards:
    """They are compiled into one function, in which each takes about 25 ns."""

    def __init__(self, guards: list[Guard]) -> None:
        self.all = guards

    @functools.cached_property
    def may_differ(self) -> Callable[[], Any]:
        return self._compiled(
            lambda tests: "".join(f"if {x}: return True\n  " for x in tests) + "pass"
        )

    @functools.cached_property
    def _suspects(self) -> Callable[[], Any]:
        return self._compiled(lambda tests: f"return [{', '.join(tests)}]")

    def first_broken(self) -> Guard | None:
        suspects = self._suspects()
        guards = self.all if suspects is True else itertools.compress(self.all, suspects)
        return next(filter(Guard.is_broken, guards), None)

    def _compiled(self, join: Callable[[list[str]], str]) -> Callable[[], Any]:
        """A function of the joined tests, which gives True if a value has gone."""
        scope: dict[str, Any] = {"absent": _ABSENT, "same": same}

        def named(value: Any) -> str:
            if value is None or type(value) is bool:
                return repr(value)
            scope[f"v{id(value)}"] = value
            return f"v{id(value)}"

        def operand(value: Any) -> str:
            return repr(value) if type(value) is str else named(value)

        tests = [
            x.differs.format(x.expression.format(*map(operand, x.operands)), named(x.expected))
            for x in self.all
        ]
        exec(f"def check():\n try:\n  {join(tests)}\n except absent: return True", scope)
        check: Callable[[], Any] = scope.pop("check")
        return check
