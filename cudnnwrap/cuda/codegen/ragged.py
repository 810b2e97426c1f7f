"""Rows of odd length, as aligned vectors between a head and a tail of single elements.

Each row has its own head, which ends at its first aligned address. All rows get the same number of
vectors, and so of single elements, which are called edges here. So every loop has a fixed length.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from cudnnwrap.base.sizes import Size, computed
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.ir.expr.scalar import Access
from cudnnwrap.ir.kernel import Kernel

_FEWEST_VECTORS = 32
"""In a shorter row the edges would cost more than the vectors save."""
_WIDE_ENOUGH_BYTES = 8
"""A row that divides into accesses of this size needs no edges."""


@dataclass(frozen=True)
class RaggedRows:
    origin: int
    strides: tuple[tuple[int, int], ...]
    """By outer axis. They give a row's offset, which all accesses share up to whole vectors."""
    width: int
    edges: int
    """How many elements of a row are in its head and tail. A `Size` is 0 where rows have none."""
    vectors: int

    @classmethod
    def of(cls, kernel: Kernel, divisor: int, width: int, itemsize: int) -> "RaggedRows | None":
        """For vectors of `width` items of this size. `divisor` is known to divide a row's length."""
        if divisor == width or divisor * itemsize >= _WIDE_ENOUGH_BYTES:
            return None
        inner = len(kernel.shape) - 1
        length = kernel.merged[inner]
        along = [access for access in kernel.accesses if access.strides[inner]]
        if not along or not all(_is_contiguous(kernel, access, width) for access in along):
            return None
        if any(i.axes >> inner for x in kernel.expressions if x.op == "load" for i in x.args):
            return None
        leader, *others = (_offsets(kernel, access) for access in along)
        differences = [a - b for other in others for a, b in zip(leader, other)]
        differences += [stride for access in along for stride in access.gathered]
        known = [x for x in differences if type(x) is not Size]
        if type(length) is Size:  # some sizes may qualify, unless a constant rules that out
            possible = not any(x % width for x in known)
        else:
            possible = bool(_edges(length, width, itemsize, *known))
        if not possible:
            return None
        edges = computed(_edges, length, width, itemsize, *differences)
        return cls(
            leader[0],
            tuple(zip(kernel.merged, leader[1:])),
            width,
            edges,
            (length - edges) // width,
        )

    def vector(self, code: Code, positions: Mapping[int, str], number: str) -> str:
        """Where a row's vector with this number starts."""
        return code.declare(code.index, f"{self._head(code, positions)} + {number} * {self.width}")

    def edge(self, code: Code, positions: Mapping[int, str], number: str) -> str:
        """Where a row's single element with this number is."""
        head, body = self._head(code, positions), f"{code.number(self.vectors)} * {self.width}"
        return code.declare(code.index, f"{number} < {head} ? {number} : {number} + {body}")

    def _head(self, code: Code, positions: Mapping[int, str]) -> str:
        terms = [f"{positions[axis]} * {code.number(stride)}" for axis, stride in self.strides]
        return f"(-({' + '.join([*terms, code.number(self.origin)])}) & {self.width - 1})"


def _is_contiguous(kernel: Kernel, access: Access, width: int) -> bool:
    operand = kernel.operands[access.slot]
    return access.strides[-1] == 1 and operand.alignment >= min(width * operand.dtype.itemsize, 16)


def _offsets(kernel: Kernel, access: Access) -> list[int]:
    """What the start of a row is made of: the origin, and the strides of the outer axes."""
    outer = list(kernel.merged)[:-1]
    return [kernel.operands[access.slot].origin, *(access.strides[axis] for axis in outer)]


def _edges(length: int, width: int, itemsize: int, *differences: int) -> int:
    divides = length % width == 0 or length * itemsize % _WIDE_ENOUGH_BYTES == 0
    if divides or length < _FEWEST_VECTORS * width or any(x % width for x in differences):
        return 0
    return (length + 1) % width + width - 1  # the fewest that hold the longest head
