"""Generic kernels, whose extents, strides and constants depend on arguments.

A backend compiles one once for many sizes. It must give the bits of the kernel for those very
sizes, since which of the two runs depends on what the process has seen before.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.sizes import Size
from cudnnwrap.base.templates import Templates, map_leaves
from cudnnwrap.ir.expr.scalar import Expr, make
from cudnnwrap.ir.kernel import Kernel, Store

T = TypeVar("T")


class GenericKernel:
    """A kernel that was built from symbolic sizes. Its arguments are the atoms in those."""

    def __init__(self, kernel: Kernel) -> None:
        self.symbolic = kernel
        """Its structure can be read. Its sizes can no longer be compared: use `at` for that."""
        atoms: dict[str, Size] = {}

        def note(size: Size) -> Size:
            atoms.update((name, size.scope.atoms[name]) for term in size.terms for name in term)
            return size

        _map_sizes(kernel, note)
        self.atoms, self._arguments = tuple(atoms), tuple(atoms.values())
        self.templates = defaultdict[object, Templates[None]](Templates)
        """Those of each function that has been `applied` to it."""

    def sized(self, known: "Cache[GenericKernel] | None" = None) -> "SizedKernel":
        """With its own atoms as its arguments, for the template that it belongs to.

        An equal kernel among the `known` ones takes its place, so that it is not rendered again.
        """
        generic = known.get(self._fingerprint(), lambda: self) if known else self
        return SizedKernel(generic, self._arguments, self.symbolic.operands, self.symbolic.outputs)

    def _fingerprint(self) -> Hashable:
        """Equal for kernels that differ only in the names of their atoms."""

        def leaf(value: Any) -> Any:
            if type(value) is Size:
                terms = [(*map(self.atoms.index, xs), factor) for xs, factor in value.terms.items()]
                return type(value.example), frozenset(terms)
            return repr(value) if isinstance(value, (float, complex)) else value  # -0.0 is not 0.0

        kernel = self.symbolic
        numbers = {expr: number for number, expr in enumerate(kernel.expressions)}
        layouts = tuple((x.shape, x.strides, x.dtype, x.alignment) for x in kernel.operands)
        stores = tuple((x.access, numbers[x.value], x.reduced) for x in kernel.stores)
        details = [x.detail if x.op == "apply" else map_leaves(x.detail, leaf) for x in numbers]
        return (
            map_leaves((kernel.shape, layouts, stores, kernel.outputs, kernel.fault_flag), leaf),
            *[(x.op, x.dtype, y, *map(numbers.get, x.args)) for x, y in zip(numbers, details)],
        )

    def at(self, arguments: Sequence[Any]) -> Kernel:
        """The kernel for these arguments. They are numbers, or the symbols of a new scope."""
        values = dict(zip(self.atoms, arguments, strict=True))
        return _map_sizes(self.symbolic, lambda size: size.at(values))


class SizedKernel(NamedTuple):
    """A generic kernel with its arguments, and the operands that follow from them."""

    generic: GenericKernel
    arguments: tuple[Any, ...]
    operands: tuple[TensorDescriptor, ...]
    outputs: int

    def specialized(self) -> Kernel:
        return self.generic.at(self.arguments)

    def applied(self, function: Callable[[Kernel], T]) -> T:
        """`function(self.specialized())`, which is filled in from a template if one fits."""
        generic = self.generic
        # The result is in a tuple since `fill` gives None for sizes that do not fit.
        _, (result,) = generic.templates[function].get(
            self.arguments, lambda symbols: (None, (function(generic.at(symbols)),))
        )
        return result  # type: ignore[no-any-return]


def _map_sizes(kernel: Kernel, function: Callable[[Size], Any]) -> Kernel:
    def mapped(value: Any) -> Any:
        return map_leaves(value, lambda leaf: function(leaf) if type(leaf) is Size else leaf)

    shape, operands = mapped((kernel.shape, kernel.operands))
    new: dict[Expr, Expr] = {}
    for expr in kernel.expressions:
        detail = expr.detail if expr.op == "apply" else mapped(expr.detail)
        new[expr] = make(expr.op, expr.dtype, tuple([new[x] for x in expr.args]), detail)
    stores = tuple(Store(mapped(x.access), new[x.value], x.reduced) for x in kernel.stores)
    return Kernel(shape, operands, kernel.outputs, stores, kernel.fault_flag)
