"""Compiles a function of nodes once for many sizes.

The passes run on symbolic sizes, and the steps that come out are a template. For a new size it is
only filled in and linked, with kernels whose code is shared. The steps are those that an exact
compile would give, so the results have the same bits.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor, dense_strides, strided
from cudnnwrap.base.templates import Templates
from cudnnwrap.graph.compile import link
from cudnnwrap.graph.composed.indexing import Key
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.step import KernelStep, LoweredGraph, Step
from cudnnwrap.graph.subgraph import Subgraph
from cudnnwrap.handler import Handler
from cudnnwrap.ir.generic import GenericKernel
from cudnnwrap.ir.kernel import Kernel

T = TypeVar("T")
Options = tuple[tuple[str, Any], ...]

_SIZE_OPTIONS = frozenset(
    ["shape", "key", "count", "size", "widths", "reps", "repeats", "shifts", "offset"]
)
"""The options of ops whose ints are sizes. Any other, such as an axis, is always a constant."""
_EXACT_SHAPES, _EXACT_LENGTHS = 16, 3
"""An op is compiled exactly for this many shapes, or for this many if only one extent differs.

The layers of a network with fixed shapes use each op at a few shapes, and exact code is fastest.
"""
_MOST_FAILURES = 2


class Signature:
    """Takes the `sizes` out of layouts and options. What is left of each is a hashable pattern."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def layout(self, layout: TensorDescriptor) -> Hashable:
        pattern, sizes = _split(layout)
        self.sizes += sizes
        return pattern

    def options(self, options: Options) -> Options:
        return _map_size_options(options, self._value) if options else ()

    def _value(self, value: Any) -> Any:
        if type(value) is int:
            self.sizes.append(value)
            return int
        return _map_parts(value, self._value)


@functools.lru_cache(maxsize=256)
def _split(layout: TensorDescriptor) -> tuple[Hashable, tuple[int, ...]]:
    """A layout's pattern and its sizes, among which are the strides unless they are dense."""
    shape, order = layout.shape, layout.order
    if layout.strides == dense_strides(shape, order):
        return (len(shape), layout.dtype, layout.alignment, order), shape
    return (len(shape), layout.dtype, layout.alignment, None), shape + layout.strides


def layout_from(pattern: Any, sizes: Iterator[Any]) -> TensorDescriptor:
    """The layout of a `Signature`'s pattern, with the next of these sizes."""
    ndim, dtype, alignment, order = pattern
    shape = tuple([next(sizes) for _ in range(ndim)])
    if order is None:
        return strided(shape, dtype, tuple([next(sizes) for _ in range(ndim)]), alignment)
    return strided(shape, dtype, dense_strides(shape, order), alignment)


def options_from(pattern: Options, sizes: Iterator[Any]) -> Options:
    """The options of a `Signature`'s pattern, with the next of these sizes."""

    def filled(value: Any) -> Any:
        return next(sizes) if value is int else _map_parts(value, filled)

    return _map_size_options(pattern, filled)


def _map_size_options(options: Options, function: Callable[[Any], Any]) -> Options:
    mapped = []
    for name, value in options:
        if name == "options":  # those of the op whose derivative or update this is
            value = _map_size_options(value, function)
        elif name in _SIZE_OPTIONS:
            value = function(value)
        elif name == "bodies":
            value = tuple([_map_body(body, function) for body in value])
        elif type(value) is Subgraph:
            value = _map_body(value, function)
        mapped.append((name, value))
    return tuple(mapped)


def _map_body(body: Subgraph, function: Callable[[Any], Any]) -> Subgraph:
    ops = [(op, _map_size_options(options, function), xs) for op, options, xs in body.ops]
    return dataclasses.replace(body, ops=tuple(ops))


def _map_parts(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple(map(function, value))
    if isinstance(value, tuple):  # a named tuple
        return type(value)(*map(function, value))
    if type(value) is Key:
        return Key(function(value.slices), function(value.shape), value.axes, value.adjacent)
    return value


class _SymbolMap(NamedTuple, Generic[T]):
    """Which of a family's sizes are constants and which share a symbol, with the templates."""

    sources: list[int]
    """For each size, its position among the values of the symbols followed by the `constants`."""
    constants: list[int]
    first_uses: list[int]
    """For each symbol, the position of a size that has it."""
    templates: Templates[T]


class ShapeFamily(Generic[T]):
    """The calls that have one pattern, and differ only in their sizes.

    A size becomes a symbol once it has been seen to differ. Those that have always been equal share
    a symbol. 0 and 1 stay constants, since nearly all code treats them apart.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._first = sizes
        self._varying: set[int] = set()
        self._groups = list(sizes)
        """A number for each size, the same for those that have been equal in every call."""
        self._templates = Cache[Templates[T]](limit=64)
        self._latest: _SymbolMap[T] | None = None
        self.shapes = 0
        """How many calls it has been told of."""
        self.failures = 0
        """How often the function could not be built on symbols."""

    def refilled(self, sizes: list[int]) -> tuple[T, Any] | None:
        """A short cut for `observe` and `filled`, where there is nothing to note or to build."""
        if self._latest is None:
            return None
        sources, constants, first_uses, templates = self._latest
        values = [sizes[at] for at in first_uses]
        known = values + constants
        if sizes != [known[at] for at in sources] or min(values, default=2) < 2:
            return None
        return templates.find(values)

    def observe(self, sizes: Sequence[int]) -> int:
        """Notes a call. Returns the number of different values among the sizes that vary."""
        self.shapes += 1
        self._varying.update(at for at, (a, b) in enumerate(zip(self._first, sizes)) if a != b)
        numbers: dict[tuple[int, int], int] = {}
        self._groups = [numbers.setdefault(pair, len(numbers)) for pair in zip(self._groups, sizes)]
        return len({sizes[at] for at in self._varying})

    def filled(
        self, sizes: Sequence[int], build: Callable[[Iterator[Any]], tuple[T, Any]]
    ) -> tuple[T, Any] | None:
        """What `build` would give for these sizes, as `Templates.get` does, or None if it raises.

        The caller then builds for the exact sizes, which raises an error with the real numbers.
        """
        if self.failures >= _MOST_FAILURES:
            return None
        symbols: dict[tuple[int, int], int] = {}
        constants, numbers = [], []
        first_uses: list[int] = []
        for at, (group, size) in enumerate(zip(self._groups, sizes)):
            if size > 1 and at in self._varying:
                numbers.append(symbols.setdefault((group, size), len(symbols)))
                if len(symbols) > len(first_uses):
                    first_uses.append(at)
            else:
                numbers.append(-1)
                constants.append(size)
        later = itertools.count(len(symbols))
        sources = [next(later) if number < 0 else number for number in numbers]
        templates = self._templates.get((*sources, None, *constants), Templates)
        self._latest = _SymbolMap(sources, constants, first_uses, templates)

        def on_symbols(values: list[Any]) -> tuple[T, Any]:
            return build(map((values + constants).__getitem__, sources))

        try:
            return templates.get([sizes[at] for at in first_uses], on_symbols)
        except Exception:
            self.failures += 1
            return None


def with_generic_kernels(
    graph: LoweredGraph, known: Cache[GenericKernel] | None = None
) -> LoweredGraph:
    """A graph that was lowered on symbols, in the form that a template can fill in.

    It shares its kernels with the other graphs that were given the same `known` ones.
    """

    def generic(step: Step) -> Step:
        if not isinstance(step, KernelStep):
            return step
        kernels = [GenericKernel(x) for x in step.kernels if isinstance(x, Kernel)]
        if not any(kernel.atoms for kernel in kernels):
            return step
        return dataclasses.replace(step, kernels=tuple(x.sized(known) for x in kernels))

    steps = list(map(generic, graph.steps))
    changed = [step for step, before in zip(steps, graph.steps) if step is not before]
    nbytes = sum(ref.descriptor.nbytes for step in changed for ref in step.operands)
    return dataclasses.replace(graph, steps=steps, generic_bytes=nbytes, is_template=True)


class OpCompiler:
    """Compiles the plain ops of one handler: exactly at first, and by templates if sizes vary."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._families = Cache[tuple[ShapeFamily[Any], dict[int, list[int]]]](limit=1024)
        """With each, the sizes at which each variable was first used, by the variable's id."""
        self._kernels = Cache[GenericKernel](limit=1024)
        self._sizes_vary = False
        """Whether one variable has met two shapes in one op, as when a layer gets a new length."""

    def compile(
        self,
        op: Hashable,
        options: Options,
        layouts: Sequence[TensorDescriptor],
        variables: Sequence[object | None],
        lower: Callable[[Options, Sequence[TensorDescriptor]], tuple[T, LoweredGraph]],
        exact: bool = False,
    ) -> tuple[T, Program]:
        """What `lower(options, layouts)` gives, with its graph linked into a program.

        Args:
            op: equal for calls whose `lower` does the same.
            options: the op's.
            layouts: of its operands.
            variables: for each operand, the variable that it is, if any. Its sizes are constants.
            lower: gives anything that holds no size, and the lowered graph.
            exact: never use a template, as for a shape that has proved hot.
        """
        signature = Signature()
        patterns = [x if v is not None else signature.layout(x) for x, v in zip(layouts, variables)]
        option_pattern, sizes = signature.options(options), signature.sizes
        family, first_sizes = self._families.get(
            (op, option_pattern, *patterns), lambda: (ShapeFamily(sizes), {})
        )
        if not exact and (found := family.refilled(sizes)):
            return found[0], link(self._handler, found[1])
        varying = family.observe(sizes)
        for variable in variables:
            if variable is not None and not self._sizes_vary:
                self._sizes_vary = first_sizes.setdefault(id(variable), sizes) != sizes

        def on_symbols(symbols: Iterator[Any]) -> tuple[T, LoweredGraph]:
            given = [
                x if isinstance(x, TensorDescriptor) else layout_from(x, symbols) for x in patterns
            ]
            fixed, graph = lower(options_from(option_pattern, symbols), given)
            return fixed, with_generic_kernels(graph, self._kernels)

        exact_calls = _EXACT_LENGTHS if varying == 1 else _EXACT_SHAPES
        is_generic = varying > 0 and (self._sizes_vary or family.shapes > exact_calls)
        failures = family.failures
        found = family.filled(sizes, on_symbols) if is_generic and not exact else None
        if found is None:
            try:
                found = lower(options, layouts)
            except Exception:
                family.failures = failures  # the call was wrong, and not the template
                raise
        return found[0], link(self._handler, found[1])

    def clear(self) -> None:
        self._families.clear()
        self._kernels.clear()
