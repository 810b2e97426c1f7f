"""Vectors for rows of odd length.

Along a row, they are aligned vectors between a head and a tail of single elements. Each row has its
own head, which ends at its first aligned address. All rows get the same number of vectors, and so
of single elements, which are called edges here. So every loop has a fixed length.

A reduction down the columns has unaligned vectors instead, of which the last overlaps the one
before, since each thread keeps its columns from row to row.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from cudnnwrap.base.sizes import Size, computed
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.numbers import constant_factor
from cudnnwrap.ir.expr.scalar import Access
from cudnnwrap.ir.kernel import Kernel

_FEWEST_VECTORS, _FEWEST_COLUMN_VECTORS = 32, 4
"""In a shorter row the edges would cost more than the vectors save."""
WIDE_ENOUGH_BYTES = 8
"""A row that divides into accesses of this size needs no edges."""


@dataclass(frozen=True)
class RaggedRows:
    origin: int
    strides: tuple[tuple[int, int], ...]
    """By outer axis. They give a row's offset, in the stores or else in the first load."""
    aligned: frozenset[Access]
    """Those whose offsets differ from that by whole vectors."""
    width: int
    edges: int
    """How many elements of a row are in its head and tail. A `Size` is 0 where rows have none."""
    vectors: int

    @classmethod
    def of(cls, kernel: Kernel, width: int, itemsize: int) -> "RaggedRows | None":
        """For vectors of `width` items of this size."""
        inner = len(kernel.shape) - 1
        length, along = kernel.merged[inner], _accesses_along_rows(kernel)
        stores = [x.access for x in kernel.stores if x.access.strides[inner]]
        leaders = stores or along[:1]
        if not along or not all(_is_aligned(kernel, access, width) for access in leaders):
            return None
        origin, *strides = _offsets(kernel, leaders[0])

        def differences(access: Access) -> list[int]:
            pairs = zip(_offsets(kernel, access), (origin, *strides))
            return [*(a - b for a, b in pairs), *access.gathered]

        # A load can be unaligned, but the stores must all have one head.
        needed = [x for access in leaders for x in differences(access)]
        known = [x for x in needed if not isinstance(x, Size)]
        if any(x % width for x in known):
            return None
        if not isinstance(length, Size) and not _edges(length, width, itemsize):
            return None
        edges = computed(_edges, length, width, itemsize, *needed)
        aligned = [x for x in along if not any(constant_factor(d) % width for d in differences(x))]
        by_axis, vectors = tuple(zip(kernel.merged, strides)), (length - edges) // width
        return cls(origin, by_axis, frozenset(aligned + leaders), width, edges, vectors)

    def vector(self, code: Code, positions: Mapping[int, str], number: str) -> str:
        """Where a row's vector with this number starts."""
        return code.declare(code.index, f"{self._head(code, positions)} + {number} * {self.width}")

    def edge(self, code: Code, positions: Mapping[int, str], number: str) -> str:
        """Where a row's single element with this number is."""
        head, body = self._head(code, positions), code.number(self.vectors * self.width)
        return code.declare(code.index, f"{number} < {head} ? {number} : {number} + {body}")

    def _head(self, code: Code, positions: Mapping[int, str]) -> str:
        terms = [f"{positions[axis]} * {code.number(stride)}" for axis, stride in self.strides]
        return f"(-({' + '.join([*terms, code.number(self.origin)])}) & {self.width - 1})"


def column_overlap(kernel: Kernel, width: int, itemsize: int) -> int:
    """For a reduction down columns: how many its last two vectors share, or 0 to have neither."""
    if not all(store.reduced for store in kernel.stores) or not _accesses_along_rows(kernel):
        return 0
    overlap: int = computed(_overlap, kernel.merged[len(kernel.shape) - 1], width, itemsize)
    return overlap


def _accesses_along_rows(kernel: Kernel) -> list[Access]:
    """The accesses that vary along the innermost axis, if they are all contiguous."""
    inner = len(kernel.shape) - 1
    along = [access for access in kernel.accesses if access.strides[inner]]
    gathers = any(i.axes >> inner for x in kernel.expressions if x.op == "load" for i in x.args)
    return [] if gathers or not all(access.strides[inner] == 1 for access in along) else along


def _is_aligned(kernel: Kernel, access: Access, width: int) -> bool:
    operand = kernel.operands[access.slot]
    return operand.alignment >= min(width * operand.dtype.itemsize, 16)


def _offsets(kernel: Kernel, access: Access) -> list[int]:
    """What the start of a row is made of: the origin, and the strides of the outer axes."""
    outer = list(kernel.merged)[:-1]
    return [kernel.operands[access.slot].origin, *(access.strides[axis] for axis in outer)]


def _divides(length: int, width: int, itemsize: int) -> bool:
    return length % width == 0 or length * itemsize % WIDE_ENOUGH_BYTES == 0


def _edges(length: int, width: int, itemsize: int, *differences: int) -> int:
    if _divides(length, width, itemsize) or length < _FEWEST_VECTORS * width:
        return 0
    fewest = (length + 1) % width + width - 1  # that hold the longest head
    return 0 if any(x % width for x in differences) else fewest


def _overlap(length: int, width: int, itemsize: int) -> int:
    is_short = length < _FEWEST_COLUMN_VECTORS * width
    return 0 if is_short or _divides(length, width, itemsize) else -length % width
