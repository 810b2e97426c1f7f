"""Renders kernels as functions of CUDA C, in a source that needs no header."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnnwrap.cuda.codegen import builtins, complex, unaligned
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.numbers import DIVISION, NumberArguments
from cudnnwrap.cuda.codegen.short_rows import COPY
from cudnnwrap.cuda.codegen.statements import Schedule, shared_bytes, statements
from cudnnwrap.ir.kernel import Kernel

PRELUDE = r"""template <class T, int N> struct alignas(sizeof(T) * N) cw_pack { T at[N]; };
__device__ __forceinline__ float cw_from_bfloat16(unsigned short h) {
  return __uint_as_float((unsigned)h << 16);
}
__device__ __forceinline__ unsigned short cw_to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;
#else
  const unsigned u = __float_as_uint(x);
  return x != x ? 0x7fff : (u + 0x7fff + (u >> 16 & 1)) >> 16;
#endif
}
__device__ __forceinline__ float cw_round_to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800  // converting a pair has four times the throughput of converting one
  unsigned u; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(u) : "f"(x), "f"(0.0f));
  return __uint_as_float(u);
#else
  return cw_from_bfloat16(cw_to_bfloat16(x));
#endif
}
__device__ __forceinline__ float cw_max(float a, float b) {  // NaN if either is
#if __CUDA_ARCH__ >= 800
  float x; asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x;
#else
  return a > b || a != a ? a : b;
#endif
}
__device__ __forceinline__ float cw_min(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float x; asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x;
#else
  return a < b || a != a ? a : b;
#endif
}
// A division has a branch, and this reciprocal is within one unit in the last place. The factors
// of a quarter keep it from flushing a subnormal result to 0.
__device__ __forceinline__ float cw_sigmoid(float x) {
  float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(fmaf(expf(-x), 0.25f, 0.25f)));
  return 0.25f * r;
}
__device__ __forceinline__ bool cw_byte_equals(unsigned word, int byte, unsigned char value) {
  unsigned differs;  // (a ^ b) & c, in assembly so that the compiler keeps it one instruction
  asm("lop3.b32 %0, %1, %2, %3, 0x28;" : "=r"(differs)
      : "r"(word), "r"(value * 0x01010101u), "r"(255u << 8 * byte));
  return !differs;
}
template <class T> __device__ __forceinline__ T cw_shuffle(T x, int lanes) {
  return (T)__shfl_xor_sync(0xffffffff, x, lanes);
}
__device__ __forceinline__ float cw_from_float16(unsigned short h) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x;
}
__device__ __forceinline__ unsigned short cw_to_float16(float x) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;
}
__device__ __forceinline__ long long cw_checked(long long index, long long limit, long long code,
                                                long long* flag) {
  if (index >= 0 && index < limit) return index;
  flag[0] = code; flag[1] = index;
  return 0;
}"""


class Function(NamedTuple):
    """A rendered function, with what a launch of it needs."""

    name: str
    grid: tuple[int, int, int]
    numbers: tuple[Any, ...]
    """The bits of the arguments that follow its pointers."""


def render(kernel: Kernel, schedule: Schedule, name: str) -> tuple[str, Function]:
    """One `extern "C"` function, which takes a pointer for each operand, and then numbers."""
    arguments = NumberArguments("n")
    body = statements(kernel, schedule, "blockIdx.x", arguments)
    parameters = ", ".join(_pointers(kernel, "p") + arguments.declarations)
    function = Function(name, schedule.grid, tuple(arguments.values))
    parts = [(kernel, schedule)]
    return f"{_head(parts, _shared_arrays(parts), name, parameters)}\n{body}\n}}", function


def render_side_by_side(
    parts: Sequence[tuple[Kernel, Schedule]], name: str
) -> tuple[str, Function]:
    """One function whose blocks are shared out among kernels.

    It takes all inputs, then all outputs, then numbers.
    """
    functions, branches, blocks = [], [], 0
    inputs: list[str] = []
    outputs: list[str] = []
    bounds, arrays = NumberArguments("b"), _shared_arrays(parts)
    shared = [f"char* {array}" for array in arrays]
    all_arguments = [bounds]
    for number, (kernel, schedule) in enumerate(parts):
        all_arguments.append(arguments := NumberArguments(f"n{number}_"))
        body = statements(kernel, schedule, "block", arguments)
        parameters = ", ".join(
            ["unsigned block", *shared, *_pointers(kernel, "p"), *arguments.declarations]
        )
        functions.append(
            f"__device__ __forceinline__ void part{number}({parameters}) {{\n{body}\n}}"
        )
        own = _pointers(kernel, f"p{number}_")
        inputs += own[: -kernel.outputs]
        outputs += own[-kernel.outputs :]
        pointers = [f"p{number}_{slot}" for slot in range(len(own))]
        passed = ", ".join(
            [f"blockIdx.x - {bounds.integer(blocks)}", *arrays, *pointers, *arguments.names]
        )
        blocks += schedule.grid[0]
        branches.append(f"if (blockIdx.x < {bounds.integer(blocks)}) part{number}({passed});")
    choice = "\n  else ".join(branches)
    parameters = ", ".join(inputs + outputs + [x for a in all_arguments for x in a.declarations])
    functions.append(f"{_head(parts, arrays, name, parameters)}\n  {choice}\n}}")
    numbers = tuple(value for arguments in all_arguments for value in arguments.values)
    return "\n".join(functions), Function(name, (blocks, 1, 1), numbers)


def _shared_arrays(parts: Sequence[tuple[Kernel, Schedule]]) -> dict[str, int]:
    """Their lengths. The parts of a function use the same arrays, since a block runs only one."""
    arrays = {"shared": 1}
    for part in parts:
        arrays |= {x: n for x, n in shared_bytes(*part).items() if n > arrays.get(x, 0)}
    return arrays


def _head(
    parts: Sequence[tuple[Kernel, Schedule]], arrays: dict[str, int], name: str, parameters: str
) -> str:
    """A function's first lines."""
    bounds = f"__launch_bounds__({THREADS}, {min(schedule.occupancy for _, schedule in parts)})"
    shared = " ".join(
        f"__shared__ __align__(16) char {array}[{nbytes}];" for array, nbytes in arrays.items()
    )
    return f'extern "C" __global__ void {bounds} {name}({parameters}) {{\n  {shared}'


def _pointers(kernel: Kernel, prefix: str) -> list[str]:
    inputs = len(kernel.operands) - kernel.outputs
    return [
        f"{'const ' if slot < inputs else ''}{C_TYPES[operand.dtype]}* __restrict__ {prefix}{slot}"
        for slot, operand in enumerate(kernel.operands)
    ]


def translation_unit(kernels: Sequence[Kernel], functions: Sequence[str]) -> str:
    """The kernels' rendered functions, after the definitions that they need."""
    expressions = [expr for kernel in kernels for expr in kernel.expressions]
    rows = dict.fromkeys(expr.detail for expr in expressions if expr.op == "apply")
    helpers = dict.fromkeys(source for row in rows for source in builtins.sources(row))
    types = [x.dtype for x in expressions] + [x.dtype for k in kernels for x in k.operands]
    if any(dtype.is_complex for dtype in types):
        helpers = {complex.C_SOURCE: None} | helpers
    templates = {"cw_load_unaligned": unaligned.SOURCE, "cw_copy": COPY}
    used = [text for name, text in templates.items() if any(name in f for f in functions)]
    return "\n".join([PRELUDE, DIVISION, *used, *helpers, *functions, ""])
