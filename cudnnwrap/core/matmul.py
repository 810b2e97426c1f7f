"""What a matrix product is: its shape rule, and the layouts that BLAS can read."""

from dataclasses import dataclass

from cudnnwrap.core.descriptors import Shape, TensorDescriptor, dense, shared_float_type
from cudnnwrap.core.errors import ArgumentError, ShapeError


def product_shape(a: Shape, b: Shape) -> Shape:
    operands = f"matmul of shapes {a} and {b}"
    if len(a) not in (2, 3) or len(b) not in (2, 3):
        raise ShapeError(f"{operands}: each must be a matrix or a batch of matrices")
    if a[-1] != b[-2]:
        raise ShapeError(f"{operands}: {a[-1]} columns do not match {b[-2]} rows")
    if len(a) == len(b) and a[:-2] != b[:-2]:
        raise ShapeError(f"{operands}: the batches differ")
    return (*(a[:-2] or b[:-2]), a[-2], b[-1])


def leading_dimension(matrix: TensorDescriptor) -> int | None:
    """The distance between rows, if rows are contiguous and do not overlap."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
    if (columns > 1 and across != 1) or (rows > 1 and down < columns) or matrix.origin:
        return None
    return down if rows > 1 else columns


def blas_can_read(matrix: TensorDescriptor) -> bool:
    return bool(leading_dimension(matrix) or leading_dimension(matrix.transpose()))


@dataclass(frozen=True)
class Matmul:
    """One checked product, c = a @ b."""

    a: TensorDescriptor
    b: TensorDescriptor
    c: TensorDescriptor

    @classmethod
    def checked(cls, a: TensorDescriptor, b: TensorDescriptor) -> "Matmul":
        dtype = shared_float_type("matmul", a=a, b=b)
        c = dense(product_shape(a.shape, b.shape), dtype)
        for name, matrix in (("a", a), ("b", b)):
            if not blas_can_read(matrix):
                raise ArgumentError(
                    f"matmul: {name} needs contiguous rows or columns that do not overlap; "
                    f"got {matrix}"
                )
        return cls(a, b, c)

    @property
    def operands(self) -> dict[str, TensorDescriptor]:
        return {"a": self.a, "b": self.b, "c": self.c}
