"""Templates: what code made from symbolic sizes, kept to be filled in with other sizes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from cudnnwrap.base.descriptors import TensorDescriptor, strided
from cudnnwrap.base.sizes import Size, SizeScope

T = TypeVar("T")
_MOST_TEMPLATES = 64
"""Of one piece of code. The oldest is dropped for another."""


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dataclasses and descriptors, with `function` of each leaf.

    A part in which no leaf changes stays the same object.
    """
    if isinstance(value, TensorDescriptor):
        shape, strides = map_leaves((value.shape, value.strides), function)
        same = shape is value.shape and strides is value.strides
        return value if same else strided(shape, value.dtype, strides, value.alignment)
    if (parts := _parts(value)) is None:
        return function(value)
    new = [map_leaves(part, function) for part in parts]
    if all(a is b for a, b in zip(new, parts)):
        return value
    if isinstance(value, list):
        return new
    if isinstance(value, tuple):
        return tuple.__new__(type(value), new)
    return _with_fields(type(value), dict(zip(_field_names(value), new)))


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, (tuple, list)):
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, name) for name in _field_names(value)]
    return None


def _field_names(value: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(value)]


def _with_fields(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass, made without its checks, which have passed on the symbols."""
    value: Any = object.__new__(kind)
    object.__setattr__(value, "__dict__", fields)
    return value


class Template(Generic[T]):
    """The result of `build` on symbols, for all sizes that meet the conditions that it noted.

    Args:
        examples: a value for each symbol.
        build: from the symbols to a pair. Its first part is `fixed`, which is kept as it is. Its
            second holds sizes in tuples, lists, dataclasses and descriptors, which `fill` fills in.
    """

    def __init__(
        self, examples: Sequence[int | float], build: Callable[[list[Any]], tuple[T, Any]]
    ) -> None:
        scope = SizeScope(examples)
        try:
            self.fixed, variable = build(scope.symbols)
        finally:
            scope.close()
        source = _Source(scope.functions)
        result = source.of(variable) or source.name(variable)
        lines = [f"def fill({', '.join(symbol.text for symbol in scope.symbols)}):", "    try:"]
        lines += [f"        {name} = {text}" for text, name in scope.definitions.items()]
        lines += [
            f"        if not ({' and '.join(scope.conditions) or True}): return None",
            "    except (ArithmeticError, ValueError): return None",
            *(f"    {name} = {text}" for text, name in source.locals.items()),
            f"    return {result}",
        ]
        exec("\n".join(lines), source.globals)
        self.fill: Callable[..., Any] = source.globals["fill"]
        """From a value for each symbol to the second part, or to None if a condition fails."""


class _Source:
    """Writes the Python that makes values with sizes in them. Equal parts are made once."""

    def __init__(self, functions: dict[str, Any]) -> None:
        self.globals = dict(functions)
        self.locals: dict[str, str] = {}
        """The name of each expression, in the order in which they must be evaluated."""

    def of(self, value: Any) -> str | None:
        """An expression for `value`, or None if it has no size in it."""
        if type(value) is Size:
            return value.text if value.text.isalnum() else self._local(value.text)
        if isinstance(value, TensorDescriptor):
            parts: Sequence[Any] = value.shape, value.dtype, value.strides, value.alignment
        else:
            parts = _parts(value) or ()
        found = [self.of(part) for part in parts]
        if not any(found):
            return None
        texts = [text or self.name(part) for text, part in zip(found, parts)]
        listed, kind = "".join(f"{text}, " for text in texts), type(value)
        if isinstance(value, TensorDescriptor):
            return self._local(f"{self.name(strided)}({listed})")
        if kind is list:
            return f"[{listed}]"
        if kind is tuple:
            return self._local(f"({listed})")
        if isinstance(value, tuple):
            return self._local(f"{self.name(tuple.__new__)}({self.name(kind)}, ({listed}))")
        fields = ", ".join(f"{name!r}: {x}" for name, x in zip(_field_names(value), texts))
        return f"{self.name(_with_fields)}({self.name(kind)}, {{{fields}}})"

    def name(self, value: object) -> str:
        """An expression for a value that is the same for all sizes."""
        if type(value) is int:
            return str(value)
        self.globals[name := f"c{id(value)}"] = value
        return name

    def _local(self, text: str) -> str:
        return self.locals.setdefault(text, f"v{len(self.locals)}")


class Templates(Generic[T]):
    """The templates of one piece of code, of which each serves the sizes that took one path."""

    def __init__(self) -> None:
        self._templates: list[Template[T]] = []

    def find(self, sizes: Sequence[int | float]) -> tuple[T, Any] | None:
        """Both parts of the first template that fits."""
        for template in self._templates:
            if (filled := template.fill(*sizes)) is not None:
                return template.fixed, filled
        return None

    def get(
        self, sizes: Sequence[int | float], build: Callable[[list[Any]], tuple[T, Any]]
    ) -> tuple[T, Any]:
        """What `build(sizes)` would give. It is called, on symbols, only if no template fits."""
        if found := self.find(sizes):
            return found
        template = Template(sizes, build)
        self._templates = [template, *self._templates[: _MOST_TEMPLATES - 1]]
        return template.fixed, template.fill(*sizes)
