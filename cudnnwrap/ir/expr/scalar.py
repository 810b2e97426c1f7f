"""Scalar expressions: what a kernel computes at one point of its loop."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cudnnwrap.base.descriptors import Shape, TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.ir.expr.promotion import Scalar, Symbol, exactly
from cudnnwrap.ir.expr.table import ElementwiseRow


def axis_mask(axes: Iterable[int]) -> int:
    """A set of loop axes, as a bit mask."""
    return sum(1 << axis for axis in set(axes))


class Access(NamedTuple):
    """Where an operand's element is, counted in elements from its first."""

    slot: int
    """The operand's position among the kernel's operands."""
    strides: Shape
    """One for each loop axis."""
    gathered: Shape = ()
    """A stride for each computed index. Those indices are the arguments of the load."""

    @property
    def axes(self) -> int:
        return axis_mask(axis for axis, stride in enumerate(self.strides) if stride)


class Expr(Symbol):
    """A node of a scalar expression. Equal expressions are the same object.

    | `op`      | `detail`                | `args`                          |
    |-----------|-------------------------|---------------------------------|
    | constant  | the value               |                                 |
    | axis      | the loop axis           |                                 |
    | load      | an Access               | its computed indices            |
    | cast      |                         | the value                       |
    | apply     | an ElementwiseRow       | the operands                    |
    | reduce    | the kind, and the axes  | the value                       |
    | variable  | a number, axes, a key   |                                 |
    | checked   | a slot, limit and code  | an index                        |
    | inverse   |                         | a count                         |

    A checked index that is not below its limit becomes 0, and writes (code, index) to the
    fault flag in the slot. A variable is state that a renderer carries through a reduction's
    loop, as in `m2.Welford`. An inverse may be off by two units in the last place.
    """

    __slots__ = ("__weakref__", "args", "axes", "detail", "dtype", "op", "stage")

    op: str
    args: tuple["Expr", ...]
    detail: Any
    axes: int
    """The loop axes along which the value varies, as a bit mask."""
    stage: int
    """How many reductions must finish, one after the other, before the value is known."""

    def constant(self, value: Scalar, dtype: DataType) -> "Expr":
        return constant(value, dtype)

    def _cast(self, dtype: DataType) -> "Expr":
        if self.op == "cast" and self.dtype.is_half and _fits(self.args[0], self.dtype):
            return self.args[0]  # there and back would change nothing
        return make("cast", dtype, (self,))

    def _elementwise(self, op: ElementwiseRow, operands: list["Expr"], dtype: DataType) -> "Expr":
        return make("apply", dtype, tuple(operands), op)

    def reduce(self, kind: str, axes: tuple[int, ...]) -> "Expr":
        if not axes:
            return self - self if kind == "m2" else self
        return make("reduce", self.dtype, (self,), (kind, axis_mask(axes)))


_SELECTING = "where", "maximum", "minimum", "_at_least"
"""The rows whose result is one of their last two operands."""


def _fits(x: Expr, half: DataType) -> bool:
    """Whether a float32 is known to be a value of this half type."""
    for source in toposort([x], _alternatives):
        if source.op == "constant":
            fits = type(source.detail) is float and exactly(source.detail, half) == source.detail
        else:
            fits = source.op == "cast" and source.args[0].dtype is half
        if not (fits or _alternatives(source)):
            return False
    return True


def _alternatives(x: Expr) -> tuple[Expr, ...]:
    """The expressions of which x selects one."""
    if x.op == "reduce" and x.detail[0] in ("max", "min"):
        return x.args
    return x.args[-2:] if x.op == "apply" and x.detail.name in _SELECTING else ()


_interned: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()


def make(op: str, dtype: DataType, args: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
    """Returns the one `Expr` with these fields, which is created if it does not exist."""
    key = (op, dtype, args, repr(detail) if op == "constant" else detail)  # repr tells -0.0 from 0
    if (known := _interned.get(key)) is not None:
        return known
    expr = Expr()
    expr.op, expr.dtype, expr.args, expr.detail = op, dtype, args, detail
    if op == "axis":
        expr.axes = 1 << detail
    elif op == "load":
        expr.axes = detail.axes
    elif op == "variable":
        expr.axes = detail[1]
    else:
        expr.axes = 0
    for arg in args:
        expr.axes |= arg.axes
    expr.stage = max((arg.stage for arg in args), default=0)
    if op == "reduce":
        expr.axes &= ~detail[1]
        expr.stage += 1
    _interned[key] = expr
    return expr


def constant(value: Scalar, dtype: DataType) -> Expr:
    return make("constant", dtype.widened, (), exactly(value, dtype)).astype(dtype)


def axis(number: int, extent: int) -> Expr:
    """The position along a loop axis. It is int32 only while that leaves room for sums."""
    return make("axis", DataType.INT32 if extent < 1 << 30 else DataType.INT64, (), number)


ZERO = constant(0, DataType.INT32)


def locate(
    slot: int, descriptor: TensorDescriptor, index: Sequence[Expr], loop_axes: int
) -> tuple[Access, tuple[Expr, ...]]:
    """The access to `descriptor[index]`, and the indices that must be computed for it."""
    strides, gathered, computed = [0] * loop_axes, [], []
    for extent, stride, position in zip(descriptor.shape, descriptor.strides, index):
        if extent == 1 or stride == 0 or position is ZERO:
            continue
        if position.op == "axis":
            strides[position.detail] += stride
        else:
            gathered.append(stride)
            computed.append(position)
    return Access(slot, tuple(strides), tuple(gathered)), tuple(computed)


def load(slot: int, descriptor: TensorDescriptor, index: Sequence[Expr], loop_axes: int) -> Expr:
    """The element `descriptor[index]` of the operand in `slot`, in a loop of `loop_axes` axes."""
    access, computed = locate(slot, descriptor, index, loop_axes)
    return make("load", descriptor.dtype, computed, access)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """The roots and all below them, each after its arguments."""
    return toposort(roots, lambda expr: expr.args)


def substitute(roots: Sequence[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """The roots, rebuilt with each key of `replacements` replaced by its value."""
    done = dict(replacements)
    for expr in toposort(roots, lambda expr: () if expr in replacements else expr.args):
        if expr not in done:
            done[expr] = make(expr.op, expr.dtype, tuple(done[a] for a in expr.args), expr.detail)
    return [done[root] for root in roots]


def chain_rule(y: Expr, x: Expr, cotangent: Expr) -> Expr:
    """The cotangent of x, where y is made from it by rows of the table alone."""
    totals = {y: cotangent}
    for expr in reversed(walk([y])):
        if expr in totals and expr.op == "apply" and expr.detail.derivative:
            for arg, g in zip(expr.args, expr.detail.derivative(totals[expr], expr, *expr.args)):
                if g is not None:
                    totals[arg] = totals[arg] + g if arg in totals else g
    return totals[x]
