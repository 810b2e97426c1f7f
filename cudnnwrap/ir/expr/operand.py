"""The operators that expressions, nodes and tensors share."""

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from cudnnwrap.base.enums import DataType

if TYPE_CHECKING:
    # An operator's result has the type that `_apply` declares. `Self` would be wrong, since a
    # sum of Variables is a Tensor.
    _Result = TypeVar("_Result", covariant=True)

    class _Applies(Protocol[_Result]):
        def _apply(self, name: str, *operands: Any) -> _Result: ...

    class _BinaryMethod(Protocol):
        def __get__(self, instance: _Applies[_Result], owner: Any) -> Callable[[Any], _Result]: ...


def _binary(name: str) -> "tuple[_BinaryMethod, _BinaryMethod]":
    """The methods for `self <op> other` and `other <op> self`."""

    def forward(self: "Operand", other: Any) -> Any:
        return self._apply(name, self, other)

    def reflected(self: "Operand", other: Any) -> Any:
        return self._apply(name, other, self)

    return forward, reflected


class Operand:
    """Anything that formulas can compute with. Its operators are rows of the elementwise table."""

    __slots__ = ()
    __array_ufunc__ = None  # so that NumPy leaves `array + operand` to `__radd__`

    dtype: DataType

    def _apply(self, name: str, *operands: Any) -> Self:
        """The table's row `name` on `operands`, of which `self` is one."""
        raise NotImplementedError

    def astype(self, dtype: DataType) -> Self:
        """Each element converted to another type.

        Args:
            dtype: The new type.
        """
        raise NotImplementedError

    def _sum(self, axes: tuple[int, ...]) -> Self:
        raise NotImplementedError

    def detach(self) -> Self:
        """The same value, through which no derivative flows."""
        return self

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")

    def __neg__(self: "_Applies[_Result]") -> "_Result":
        return self._apply("negative", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self: "_Applies[_Result]") -> "_Result":
        return self._apply("abs", self)

    def __invert__(self: "_Applies[_Result]") -> "_Result":
        return self._apply("invert", self)

    def __pow__(self: "_Applies[_Result]", exponent: Any) -> "_Result":
        if type(exponent) is int and exponent == 2:
            return self._apply("multiply", self, self)
        if isinstance(exponent, Integral) and int(exponent) < 0:
            exponent = float(exponent)  # so that an integer base gives a fraction
        return self._apply("power", self, exponent)

    def __rpow__(self: "_Applies[_Result]", base: Any) -> "_Result":
        return self._apply("power", base, self)


X = TypeVar("X", bound=Operand)


def apply(name: str, *operands: Any) -> Any:
    """The table's row `name`, on operands of which at least one is not a plain number."""
    return next(x for x in operands if isinstance(x, Operand))._apply(name, *operands)


def where(condition: Operand, a: Any, b: Any) -> Any:
    # `a == b` on two symbols compares their identity, and gives Python's False.
    assert isinstance(condition, Operand), 'for a condition, write apply("equal", a, b), not =='
    return apply("where", condition, a, b)


def times_mask(x: Any, mask: Any) -> Any:
    """`x * mask`, which is 0 where `mask` is, even if `x` is infinite or NaN there."""
    return apply("_keep_zero", mask, x * mask)


def summed(x: X, axes: tuple[int, ...]) -> X:
    """The sum over `axes`, which stay with one element each."""
    return x._sum(axes)


def widened(x: X) -> X:
    """Half-precision values as float32."""
    return x.astype(x.dtype.widened)
