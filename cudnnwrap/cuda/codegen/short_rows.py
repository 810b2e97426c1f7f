"""Reductions along short rows, which pass through shared memory.

The few threads of a short row would use little of each sector. But the rows of a block are one
run of memory, which all its threads can copy together. That changes no order of adding.
"""

from dataclasses import dataclass

from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.geometry import SECTOR_BYTES, THREADS, Geometry, is_exact
from cudnnwrap.cuda.codegen.join import join_bytes
from cudnnwrap.ir.kernel import Kernel

_VECTOR_BYTES = 16
_LONGEST_ROW_BYTES = 512
_FEWEST_POINTS = 1 << 16
"""A smaller kernel waits for its launch, and not for memory."""
_MOST_SHARED_BYTES = 40 << 10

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


@dataclass(frozen=True)
class ShortRows:
    offsets: dict[int, int]
    """Where each operand's copy is, in bytes of shared memory, by its slot."""
    length: int
    """Of a block's rows together, in elements."""
    nbytes: int

    @classmethod
    def of(cls, kernel: Kernel, geometry: Geometry) -> "ShortRows | None":
        """None if no operand gains from a copy."""
        g = geometry
        if not g.along_rows or len(g.reduced) > 1 or g.ragged or not is_exact(kernel):
            return None
        if g.chunks > 1 or kernel.count(kernel.all_axes) < _FEWEST_POINTS:
            return None
        row, strides, step = kernel.count(kernel.reduced), {}, 1
        for axis, extent in reversed(list(kernel.merged.items())):
            strides[axis], step = step, step * extent
        length, offsets, nbytes = row * g.points_per_block, {}, 0
        for slot, operand in enumerate(kernel.operands):
            accesses, itemsize = (
                [x for x in kernel.accesses if x.slot == slot],
                operand.dtype.itemsize,
            )
            is_dense = all(
                not x.gathered and all(x.strides[axis] == n for axis, n in strides.items())
                for x in accesses
            )
            is_aligned = operand.alignment == _VECTOR_BYTES and not operand.origin
            run = min(g.threads_per_reduction * g.width, row) * itemsize
            is_coalesced = run == row * itemsize or (run | row * itemsize) % SECTOR_BYTES == 0
            is_short = row * itemsize <= _LONGEST_ROW_BYTES and not is_coalesced
            # One that is updated in place has a load and a store, which idle threads would race.
            fits = len(accesses) == 1 and length * itemsize % _VECTOR_BYTES == 0
            if is_dense and is_aligned and is_short and fits:
                offsets[slot], nbytes = nbytes, nbytes + length * itemsize
        return (
            cls(offsets, length, nbytes)
            if 0 < nbytes <= _MOST_SHARED_BYTES - join_bytes(kernel, g)
            else None
        )

    def load(self, code: Code, block: str, start: int) -> None:
        """Copies the inputs in, at this offset in shared memory, and has `code` use the copies."""
        kernel = code.kernel
        code.emit(f"const {code.index} run = ({code.index}){block} * {self.length};")
        rest = f"{kernel.count(kernel.all_axes)} - run"
        code.emit(f"const int run_length = min({rest}, ({code.index}){self.length});")
        loaded = {x.detail.slot for x in kernel.expressions if x.op == "load"}
        for slot, offset in self.offsets.items():
            c_type = C_TYPES[kernel.operands[slot].dtype]
            code.emit(f"{c_type}* const s{slot} = ({c_type}*)(shared + {start + offset});")
            code.copied.add(slot)
            if slot in loaded:
                code.emit(f"cw_copy<{self.length}>(s{slot}, p{slot} + run, run_length);")
        code.emit("__syncthreads();")

    def store(self, code: Code) -> None:
        """Copies the outputs out."""
        if slots := sorted({x.access.slot for x in code.kernel.stores} & set(self.offsets)):
            code.emit("__syncthreads();")
            code.emit(*(f"cw_copy<{self.length}>(p{n} + run, s{n}, run_length);" for n in slots))
