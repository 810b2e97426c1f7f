"""A product with any elementwise work after it, or with its weights packed beforehand.

Only a compiled graph makes these calls, through the handle's `ProductFuser` if it has one.
"""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.call import CallSpec, Operands
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.request import ANY_ALGORITHM, AlgorithmRequest


class Extent(enum.Enum):
    """How many values an epilogue's operand has. Channels are the result's contiguous axis."""

    SCALAR = enum.auto()
    PER_CHANNEL = enum.auto()
    FULL = enum.auto()
    """One for each element of the result, in the same order."""


class EpilogueOperand(NamedTuple):
    variable: Expr
    extent: Extent


def variable(number: int, dtype: DataType) -> Expr:
    """Stands for an element in an epilogue: 0 for the product's, and the others for operands'."""
    return scalar.make("variable", dtype, (), (number, 0, "epilogue"))


@dataclass(frozen=True)
class ProductEpilogue:
    """An expression that replaces each element of a product, once that is rounded to its type."""

    value: Expr
    operands: tuple[EpilogueOperand, ...]

    @property
    def product(self) -> Expr:
        return variable(0, self.value.dtype)


@dataclass(frozen=True)
class PackWeights(CallSpec):
    """Copies a product's second factor into the form in which the device multiplies by it."""

    weights: TensorDescriptor
    nbytes: int
    form: Hashable
    """All else that the backend needs to know. Products that can share the copy have equal ones."""

    name = "pack"
    default_beta = None

    @property
    def operands(self) -> Operands:
        return {"weights": self.weights, "packed": dense((self.nbytes,), DataType.UINT8)}


@dataclass(frozen=True)
class FusedProduct(CallSpec):
    """Its buffers are the factors, the epilogue's operands, and the dense result."""

    product: Matmul | Convolution
    epilogue: ProductEpilogue | None
    inputs: tuple[TensorDescriptor, ...]
    """The layouts of the epilogue's operands."""
    packing: PackWeights | None = None
    """What made the second factor, if that is packed."""
    request: AlgorithmRequest = ANY_ALGORITHM

    default_beta = None

    @property
    def name(self) -> str:
        return self.product.name

    @property
    def channels(self) -> int:
        *_, result = self.product.operands.values()
        return result.shape[-1 if isinstance(self.product, Matmul) else 1]

    @property
    def operands(self) -> Operands:
        a, (name, b), result = self.product.operands.items()
        second = self.packing.operands["packed"] if self.packing else b
        inputs = ((f"operand {n}", x) for n, x in enumerate(self.inputs))
        return dict([a, (name, second), *inputs, result])


class ProductFuser(Protocol):
    def is_large(self, product: Matmul | Convolution) -> bool:
        """Whether the product is generated even for a plain call."""

    def can_fuse(self, epilogue: ProductEpilogue) -> bool:
        """Whether a product can compute this expression."""

    def packing(self, product: Matmul | Convolution, has_epilogue: bool) -> PackWeights | None:
        """The call that packs the second factor. None if that gains nothing or changes the bits."""

    def prepare(self, call: FusedProduct | PackWeights) -> Operation: ...
