"""Kernels along short rows, which pass through shared memory.

The few threads of a short row would use little of each sector. But the rows of a block are one
run of memory, which all its threads can copy together. That changes no order of adding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.hardware import SECTOR_BYTES, THREADS
from cudnnwrap.cuda.codegen.join import join_bytes
from cudnnwrap.cuda.codegen.numbers import is_at_most
from cudnnwrap.cuda.codegen.traits import is_exact
from cudnnwrap.ir.expr.scalar import Access, Expr
from cudnnwrap.ir.kernel import Kernel

_VECTOR_BYTES = 16
_LONGEST_ROW_BYTES = 512
_FEWEST_POINTS = 1 << 16
"""A smaller kernel waits for its launch, and not for memory."""
_MOST_BYTES = {"shared": 32 << 10, "results": 16 << 10}
"""Of the two arrays in shared memory. Outputs have their own, so that the compiler knows that a
store changes no input, and keeps what an earlier pass computed."""
_ELEMENTS_PER_THREAD = 16
_ROWS_TO_ALIGN = 8
"""So many rows of half precision make whole vectors, whatever their length."""

# Both pointers are aligned for a vector. A block's last elements may not fill one.
COPY = f"""\
template <int MOST, class T>
__device__ __forceinline__ void cw_copy(T* to, const T* from, int count) {{
  constexpr int N = {_VECTOR_BYTES} / sizeof(T), TURNS = (MOST / N + {THREADS - 1}) / {THREADS};
  const int thread = threadIdx.x, vectors = count / N;
  cw_pack<unsigned, 4> held[TURNS] = {{}};
  #pragma unroll
  for (int k = 0, n = thread; k < TURNS; ++k, n += {THREADS})
    if (n < vectors) held[k] = ((const cw_pack<unsigned, 4>*)from)[n];
  #pragma unroll
  for (int k = 0, n = thread; k < TURNS; ++k, n += {THREADS})
    if (n < vectors) ((cw_pack<unsigned, 4>*)to)[n] = held[k];
  if (thread < count % N) to[vectors * N + thread] = from[vectors * N + thread];
}}"""


class _Copy(NamedTuple):
    array: str
    offset: int
    """In bytes."""
    length: int
    """Of a block's rows together, in elements."""


@dataclass(frozen=True)
class ShortRows:
    copies: dict[int, _Copy]
    """By the operand's slot."""
    nbytes: dict[str, int]
    """The length of each array."""

    @classmethod
    def of(cls, kernel: Kernel, geometry: Geometry) -> "ShortRows | None":
        """For a reduction. None if no operand gains from a copy."""
        g = geometry
        if not g.along_rows or len(g.reduced) > 1 or g.ragged or not is_at_most(g.chunks, 1):
            return None
        if not is_exact(kernel):
            return None
        row, pitches = kernel.count(kernel.reduced), {}
        for slot, pitch in _pitches(kernel).items():
            itemsize = kernel.operands[slot].dtype.itemsize
            run = min(g.threads_per_reduction * g.width, row)
            if row <= pitch and run < pitch and (run | row | pitch) * itemsize % SECTOR_BYTES:
                pitches[slot] = pitch
        return cls.holding(kernel, pitches, g.points_per_block, join_bytes(kernel, g))

    @classmethod
    def holding(
        cls, kernel: Kernel, pitches: dict[int, int], rows: int, taken: int = 0
    ) -> "ShortRows | None":
        """This many rows of the operands that fit beside `taken` bytes of shared memory."""
        copies, nbytes = {}, {"shared": taken, "results": 0}
        stored = {store.access.slot for store in kernel.stores}
        for slot, pitch in pitches.items():
            size = rows * pitch * kernel.operands[slot].dtype.itemsize
            array = "results" if slot in stored else "shared"
            if size % _VECTOR_BYTES == 0 and nbytes[array] + size <= _MOST_BYTES[array]:
                copies[slot] = _Copy(array, nbytes[array], rows * pitch)
                nbytes[array] += size
        return cls(copies, nbytes) if copies else None

    def load(self, code: Code, block: str) -> None:
        """Copies the inputs in, and has `code` use the copies."""
        for slot, (array, offset, length) in self.copies.items():
            operand, index = code.kernel.operands[slot], code.index
            c_type, end = C_TYPES[operand.dtype], operand.nbytes // operand.dtype.itemsize
            code.emit(
                f"const {index} run{slot} = ({index}){block} * {length};",
                f"const int length{slot} = min({end} - run{slot}, ({index}){length});",
                f"{c_type}* const s{slot} = ({c_type}*)({array} + {offset});",
            )
            code.copied.add(slot)
            if array == "shared":
                code.emit(f"cw_copy<{length}>(s{slot}, p{slot} + run{slot}, length{slot});")
        code.emit("__syncthreads();")

    def store(self, code: Code) -> None:
        """Copies the outputs out."""
        if slots := sorted({x.access.slot for x in code.kernel.stores} & set(self.copies)):
            code.emit("__syncthreads();")
            for n in slots:
                code.emit(f"cw_copy<{self.copies[n].length}>(p{n} + run{n}, s{n}, length{n});")


@dataclass(frozen=True)
class WholeRows:
    """The launch of a kernel without reductions that pads short rows, or drops their padding."""

    geometry: Geometry
    points_per_block: int
    """They make whole rows."""
    staged: ShortRows
    occupancy: int = 1
    """As in `Geometry`."""

    @classmethod
    def of(cls, kernel: Kernel, multiprocessors: int) -> "WholeRows | None":
        """None if no input gains from a copy."""
        if kernel.reduced or not (pitches := _pitches(kernel)):
            return None
        inner, narrow = len(kernel.shape) - 1, {}
        for x in kernel.expressions:
            if x.op == "load" and x.axes >> inner and (pitch := pitches.get(x.detail.slot)):
                row = kernel.merged[inner]
                has_gaps = pitch != row and row * x.dtype.itemsize % SECTOR_BYTES
                if has_gaps or not x.detail.strides[inner]:
                    narrow[x.detail.slot] = pitch
        if not narrow:
            return None
        geometry = Geometry.of(kernel, multiprocessors, unroll=False)
        steps = geometry.kept[-1][1]
        most = THREADS * max(_ELEMENTS_PER_THREAD // geometry.width, 1)
        rows = most // steps // _ROWS_TO_ALIGN * _ROWS_TO_ALIGN
        staged = None if geometry.ragged else ShortRows.holding(kernel, narrow, rows)
        return cls(geometry, rows * steps, staged) if staged else None

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.geometry.points // self.points_per_block), 1, 1


def _pitches(kernel: Kernel) -> dict[int, int]:
    """By slot, the distance between rows, for the operands that a block could copy as one run."""
    if not is_exact(kernel) or kernel.count(kernel.all_axes) < _FEWEST_POINTS:
        return {}
    *outer, inner = kernel.merged
    row, found = kernel.merged[inner], dict[int, set[int | None]]()
    if not outer or row > _LONGEST_ROW_BYTES:
        return {}
    for x in kernel.expressions:
        if x.op == "load":
            found.setdefault(x.detail.slot, set()).add(_pitch(kernel, x.detail, x.args))
    for access, _, _ in kernel.stores:
        # Idle threads would race an update in place, and a copy would overwrite any gaps.
        is_whole = access.strides[inner] and _pitch(kernel, access, ()) == row
        found[access.slot] = {row if is_whole and access.slot not in found else None}
    pitches = {slot: each.pop() for slot, each in found.items() if len(each) == 1}
    return {slot: pitch for slot, pitch in pitches.items() if pitch}


def _pitch(kernel: Kernel, access: Access, computed: Sequence[Expr]) -> int | None:
    """If each row of the loop stays within its own short row of an operand, their distance."""
    operand, (*outer, inner) = kernel.operands[access.slot], kernel.merged
    strides, within = list(access.strides), []
    for index, stride in zip(computed, access.gathered):
        is_widened = index.op == "cast" and index.dtype is DataType.INT64
        if (source := index.args[0] if is_widened else index).op == "axis":
            strides[source.detail] += stride
        else:  # such as a label, or a position that is kept out of the padding
            within.append(stride)
    if (strides[inner], within) not in ((1, []), (0, [1]), (0, [])):
        return None
    pitch = span = strides[outer[-1]]
    for axis in reversed(outer):
        if strides[axis] != span:
            return None
        span *= kernel.merged[axis]
    itemsize = operand.dtype.itemsize
    is_aligned = operand.alignment == _VECTOR_BYTES and not operand.origin
    is_short = 0 < pitch * itemsize <= _LONGEST_ROW_BYTES
    is_dense = (pitch - kernel.merged[inner]) * itemsize < SECTOR_BYTES
    return (
        pitch
        if is_aligned and is_short and is_dense and operand.nbytes <= span * itemsize
        else None
    )
