"""Symbolic sizes: ordinary code runs once on them, and its result then serves many sizes.

A `Size` stands for an int, as PyTorch's `SymInt` does. Arithmetic on it builds a polynomial.
Anything that needs its value, such as a comparison, uses an example value and notes a condition
in its `SizeScope`. For other values that meet all those conditions the code would have taken the
same path, so its result holds for them too. `base/templates.py` keeps such results.

A Size is no subclass of int, so that no use of it goes unnoticed. `range(size)` and the like work,
but pin it to its example. `min` and `max` note which was larger: where that should not matter,
use `minimum` and `maximum`.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudnnwrap.base.errors import StateError

Terms = dict[tuple[str, ...], int]
"""A polynomial: the coefficient of each sorted tuple of atoms. The constant's tuple is empty."""

_serials = itertools.count()
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class SizeScope:
    """Symbols for some example values, and all that code has assumed about them.

    An atom is a symbol, or a named value that is no polynomial, such as a quotient.
    """

    def __init__(self, examples: Sequence[int | float]) -> None:
        self.serial, self.is_open = next(_serials), True
        self.conditions: dict[str, None] = {}
        """Python expressions of the atoms, all true for the examples."""
        self.definitions: dict[str, str] = {}
        """For each Python expression that defines an atom, the atom's name, oldest first."""
        self.functions: dict[str, Callable[..., Any]] = {}
        """Those that the definitions call."""
        self.results: dict[tuple[Any, ...], Any] = {}
        """Of each operator on its operands. The passes ask for the same ones again and again."""
        self.symbols = [Size(self, {(f"s{n}",): 1}, x) for n, x in enumerate(examples)]
        self.atoms = {symbol.text: symbol for symbol in self.symbols}

    def atom(self, definition: str, example: Any) -> "Size":
        name = self.definitions.setdefault(definition, f"t{len(self.definitions)}")
        return self.atoms.setdefault(name, Size(self, {(name,): 1}, example))

    def close(self) -> None:
        self.is_open = False
        self.results.clear()

    def note(self, condition: str) -> None:
        if not self.is_open:
            raise StateError(f"a symbolic size was tested after its template was made: {condition}")
        self.conditions[condition] = None


def _remembered(method: Callable[["Size", Any], Any]) -> Callable[["Size", Any], Any]:
    """An operator that works out each result on ints and Sizes once, while the scope is open."""

    def remembered(self: "Size", other: Any) -> Any:
        scope = self.scope
        is_size = type(other) is Size and other.scope is scope
        if not (scope.is_open and (is_size or type(other) is int)):
            return method(self, other)
        key = method, self.text, other.text if is_size else other
        if key not in scope.results:
            scope.results[key] = method(self, other)
        return scope.results[key]

    return remembered


def _comparison(sign: str, test: Callable[[Any, Any], bool]) -> Callable[["Size", Any], Any]:
    def compare(self: "Size", other: Any) -> Any:
        if not self._accepts(other):
            return NotImplemented
        holds = test(self.example, example_of(other))
        if self._is_exact(other):
            if isinstance(difference := self - other, int):
                return holds
            left, right = difference.text, "0"
        else:
            left, right = self.text, _text(other)
        # NaN makes both a comparison and its opposite false.
        is_ordered = self._is_exact(other) or sign in ("==", "!=")
        if holds or is_ordered:
            self.scope.note(f"{left} {sign if holds else _OPPOSITES[sign]} {right}")
        else:
            self.scope.note(f"not {left} {sign} {right}")
        return holds

    return _remembered(compare)


def _arithmetic(
    sign: str, function: Callable[[Any, Any], Any], exact: Callable[[Terms, Terms], Terms | None]
) -> tuple[Callable[["Size", Any], Any], Callable[["Size", Any], Any]]:
    """An operator and its reflection. `exact` gives the result as a polynomial, if it is one."""

    def apply(size: "Size", other: Any, left: Any, right: Any) -> Any:
        if not size._accepts(other):
            return NotImplemented
        example = function(example_of(left), example_of(right))
        terms = exact(_terms(left), _terms(right)) if size._is_exact(other) else None
        if terms is None:
            return size.scope.atom(f"{_text(left)} {sign} {_text(right)}", example)
        if sign in ("//", "%") and isinstance(right, Size):
            size.scope.note(f"{right.text} != 0")
        terms = {atoms: factor for atoms, factor in terms.items() if factor}
        return Size(size.scope, terms, example) if any(terms) else example

    return _remembered(lambda a, b: apply(a, b, a, b)), _remembered(lambda a, b: apply(a, b, b, a))


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return a | {atoms: a.get(atoms, 0) + sign * factor for atoms, factor in b.items()}


def _product(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for (these, m), (those, n) in itertools.product(a.items(), b.items()):
        atoms = tuple(sorted(these + those))
        result[atoms] = result.get(atoms, 0) + m * n
    return result


def _quotient(a: Terms, b: Terms) -> Terms | None:
    """`a // b`, if b is one term that divides each of a's, or all but a constant remainder."""
    if len(b) != 1:
        return {(): 1} if a == b else None
    ((divisor_atoms, divisor),) = b.items()
    result: Terms = {}
    for atoms, factor in a.items():
        rest = list(atoms)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if atoms and factor % divisor:
            return None
        result[tuple(rest)] = factor // divisor
    return result


def _remainder(a: Terms, b: Terms) -> Terms | None:
    quotient = _quotient(a, b)
    return None if quotient is None else _sum(a, _product(quotient, b), -1)


class Size:
    """An int, or a float that was computed from ints, which depends on a scope's symbols."""

    __slots__ = ("_text", "example", "scope", "terms")
    __array_ufunc__ = None  # NumPy must not make an array of objects of it

    def __init__(self, scope: SizeScope, terms: Terms, example: Any) -> None:
        self.scope, self.terms, self.example = scope, terms, example
        self._text = ""

    @property
    def text(self) -> str:
        """A Python expression of the atoms. It is the same for equal polynomials."""
        if not self._text:
            parts = [
                "*".join(atoms if factor == 1 and atoms else (str(factor), *atoms))
                for atoms, factor in sorted(self.terms.items())
            ]
            self._text = (
                parts[0] if parts[0].isalnum() and not parts[1:] else f"({'+'.join(parts)})"
            )
        return self._text

    def at(self, values: Mapping[str, Any]) -> Any:
        """Its value, from those of its atoms. They may be the sizes of another scope."""
        if self.text in values:
            return values[self.text]
        total = 0
        for atoms, term in self.terms.items():
            for atom in atoms:
                term = term * values[atom]
            total = total + term
        return total

    def _accepts(self, other: object) -> bool:
        return other.scope is self.scope if type(other) is Size else isinstance(other, (int, float))

    def _is_exact(self, other: Any) -> bool:
        """Whether both are integers. Arithmetic on floats may not be reordered."""
        return type(self.example) is int and type(example_of(other)) in (int, bool)

    __add__, __radd__ = _arithmetic("+", operator.add, _sum)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, lambda a, b: _sum(a, b, -1))
    __mul__, __rmul__ = _arithmetic("*", operator.mul, _product)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, _quotient)
    __mod__, __rmod__ = _arithmetic("%", operator.mod, _remainder)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv, lambda a, b: None)
    __pow__, __rpow__ = _arithmetic("**", operator.pow, lambda a, b: None)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def pinned(self) -> Any:
        """Its example value, to which the result is then tied."""
        self.scope.note(f"{self.text} == {_text(self.example)}")
        return self.example

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        """Not that of its value, so that no cache confuses it with a number."""
        return hash((self.scope.serial, self.text))

    def __repr__(self) -> str:
        return f"<{self.text} in scope {self.scope.serial}>"


def example_of(value: Any) -> Any:
    """A number as it is, or a Size's example. Nothing is noted, so no result may depend on it."""
    return value.example if type(value) is Size else value


def _terms(value: Any) -> Terms:
    return value.terms if type(value) is Size else {(): int(value)}


def _text(value: Any) -> str:
    if type(value) is Size:
        return value.text
    return f"float({repr(float(value))!r})" if isinstance(value, float) else f"({value!r})"


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which is an atom if any is a Size, so that nothing is noted.

    The function must be pure, and give a result of one type whatever its arguments are.
    """
    size = next((x for x in arguments if type(x) is Size), None)
    if size is None:
        return function(*arguments)
    functions = size.scope.functions
    name = next((name for name, f in functions.items() if f == function), f"f{len(functions)}")
    functions[name] = function
    definition = f"{name}({', '.join(map(_text, arguments))})"
    return size.scope.atom(definition, function(*map(example_of, arguments)))


def minimum(a: Any, b: Any) -> Any:
    """`min` of two ints, with no condition on which is the smaller."""
    return computed(min, a, b)


def maximum(a: Any, b: Any) -> Any:
    """`max` of two ints, with no condition on which is the larger."""
    return computed(max, a, b)
