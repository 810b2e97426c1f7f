"""Templates: what code made from symbolic sizes, kept to be filled in with other sizes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from cudnnwrap.base.descriptors import TensorDescriptor, strided
from cudnnwrap.base.sizes import Size, SizeScope

T = TypeVar("T")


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
    return value if all(a is b for a, b in zip(new, parts)) else _maker(value)(*new)


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, (tuple, list)):
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _maker(model: Any) -> Callable[..., Any]:
    """The function from the `_parts` of a value like `model` to that value."""
    kind = type(model)
    if kind is tuple or kind is list:
        return lambda *parts: kind(parts)
    if isinstance(model, tuple):  # a named tuple
        return kind
    names = [field.name for field in dataclasses.fields(model)]

    def make(*parts: Any) -> Any:
        value = object.__new__(kind)  # its checks have passed on the symbols
        vars(value).update(zip(names, parts))
        return value

    return make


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
            scope.is_open = False
        self._names: dict[str, Any] = dict(scope.functions)
        lines = [f"def fill({', '.join(symbol.text for symbol in scope.symbols)}):", "    try:"]
        lines += [f"        {name} = {text}" for text, name in scope.definitions.items()]
        lines += [
            f"        if not ({' and '.join(scope.conditions) or True}): return None",
            "    except (ArithmeticError, ValueError): return None",
            f"    return {self._source(variable)[0]}",
        ]
        exec("\n".join(lines), self._names)
        self.fill: Callable[..., Any] = self._names["fill"]
        """From a value for each symbol to the second part, or to None if a condition fails."""

    def _source(self, value: Any) -> tuple[str, bool]:
        """A Python expression that makes `value`, and whether that has any size in it."""
        if type(value) is Size:
            return value.text, True
        if isinstance(value, TensorDescriptor):
            parts = value.shape, value.dtype, value.strides, value.alignment
        else:
            parts = _parts(value) or ()  # type: ignore[assignment]
        sources = [self._source(part) for part in parts]
        if not any(has_size for _, has_size in sources):
            return str(value) if type(value) is int else self._name(value), False
        listed = "".join(f"{text}, " for text, _ in sources)
        if type(value) is tuple:
            return f"({listed})", True
        make = strided if isinstance(value, TensorDescriptor) else _maker(value)
        return f"{self._name(make)}({listed})", True

    def _name(self, value: object) -> str:
        name = f"c{id(value)}"
        self._names[name] = value
        return name


class Templates(Generic[T]):
    """The templates of one piece of code, of which each serves the sizes that took one path."""

    def __init__(self, limit: int = 64) -> None:
        self._templates: list[Template[T]] = []
        self._limit = limit

    def get(
        self, sizes: Sequence[int | float], build: Callable[[list[Any]], tuple[T, Any]]
    ) -> tuple[T, Any]:
        """What `build(sizes)` would give. It is called, on symbols, only if no template fits."""
        for template in self._templates:
            if (filled := template.fill(*sizes)) is not None:
                return template.fixed, filled
        template = Template(sizes, build)
        self._templates = [template, *self._templates[: self._limit - 1]]
        return template.fixed, template.fill(*sizes)
