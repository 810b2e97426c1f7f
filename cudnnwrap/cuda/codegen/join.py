"""The CUDA C that combines the totals of the threads that share a reduction."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, expression
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.hardware import THREADS, WARP
from cudnnwrap.cuda.codegen.numbers import NumberArguments, is_at_most
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import Kernel


def combined(reduction: Expr, total: str, value: str) -> str:
    """The statement that takes one more value into a total."""
    kind = reduction.detail[0]
    if kind != "sum" and reduction.dtype is DataType.FLOAT32:
        return f"{total} = cw_{kind}({total}, {value});"
    return f"{total} = {expression(REDUCTIONS[kind], reduction.dtype, total, value)};"


def join_bytes(kernel: Kernel, geometry: Geometry) -> int:
    """The shared memory that `join` needs. All reductions reuse it, so any number of them fits."""
    if is_at_most(geometry.threads_per_reduction, WARP if geometry.along_rows else 1):
        return 0
    return max(x.dtype.itemsize for x in kernel.reductions) * geometry.widths[0] * THREADS


def join(
    totals: dict[Expr, list[str]], geometry: Geometry, arguments: NumberArguments
) -> list[str]:
    """Lines that leave each result in all of a point's threads. The order of adding is fixed.

    `totals` has each reduction's accumulators. Warps use shuffles, and then shared memory.
    """
    # A point's threads are `stride` apart, and within `span` of the first.
    stride = arguments.integer(1 if geometry.along_rows else geometry.points_per_block)
    span = arguments.integer(geometry.threads_per_reduction if geometry.along_rows else THREADS)
    lines = [f"for (int far = {stride}; far < {span} && far < {WARP}; far *= 2) {{"]
    for reduction, names in totals.items():
        for name in names:
            other = f"const {C_TYPES[reduction.dtype]} other = cw_shuffle({name}, far);"
            lines.append(f"  {{ {other} {combined(reduction, name, 'other')} }}")
    if geometry.along_rows and is_at_most(geometry.threads_per_reduction, WARP):
        return [*lines, "}"]
    lines += "}", f"if ({span} > {WARP}) {{"
    for reduction, names in totals.items():
        lines += (f"  {line}" for line in _across_warps(reduction, names, stride, span))
    return [*lines, "}"]


def _across_warps(reduction: Expr, names: list[str], stride: str, span: str) -> list[str]:
    c_type, step = C_TYPES[reduction.dtype], f"max({stride}, {WARP})"
    arrays = {name: f"(({c_type}*)shared + {lane * THREADS})" for lane, name in enumerate(names)}
    publish = [f"{array}[threadIdx.x] = {name};" for name, array in arrays.items()]
    others = {name: f"{array}[threadIdx.x + far]" for name, array in arrays.items()}
    return [
        *publish,
        "__syncthreads();",
        "if (rank == 0) {",
        f"  for (int far = {step}; far < {span}; far += {step}) {{",
        *(f"    {combined(reduction, name, other)}" for name, other in others.items()),
        "  }",
        *(f"  {line}" for line in publish),
        "}",
        "__syncthreads();",
        *(f"{name} = {array}[threadIdx.x - rank * {stride}];" for name, array in arrays.items()),
        "__syncthreads();",
    ]
