"""A kernel's loop as statements of CUDA C, in the form that suits it."""

from dataclasses import replace

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.elementwise import write_elementwise
from cudnnwrap.cuda.codegen.geometry import THREADS, Geometry, is_at_most
from cudnnwrap.cuda.codegen.numbers import NumberArguments
from cudnnwrap.cuda.codegen.reductions import ReductionBody
from cudnnwrap.cuda.codegen.tiles import TiledBody, Tiles
from cudnnwrap.ir.kernel import Kernel

Schedule = Geometry | Tiles
"""How a kernel's loop is shared out among threads."""


def schedule_of(kernel: Kernel, multiprocessors: int) -> Schedule:
    return Tiles.of(kernel) or Geometry.of(kernel, multiprocessors)


def shared_bytes(kernel: Kernel, schedule: Schedule) -> int:
    """The length of the array `shared`, which the statements expect."""
    if isinstance(schedule, Tiles):
        return schedule.shared_bytes
    if is_at_most(schedule.threads_per_reduction, 1):
        return 0
    return join_bytes(kernel, schedule.widths[0])


def join_bytes(kernel: Kernel, width: int) -> int:
    """All reductions reuse one array, so any number of them fits."""
    widest = max((reduction.dtype.itemsize for reduction in kernel.reductions), default=0)
    return widest * width * THREADS


def statements(kernel: Kernel, schedule: Schedule, block: str, arguments: NumberArguments) -> str:
    """A function's body, with a branch for each width. `block` is C for the block's number."""
    code = Code(kernel, arguments)
    if kernel.fault_flag is not None:
        code.emit(f"if (p{kernel.fault_flag}[0]) return;")
    if isinstance(schedule, Tiles):
        TiledBody(code, schedule, block)
        return "\n".join(code.lines)
    write = ReductionBody if kernel.reduced else write_elementwise
    for condition, geometry in _forms(schedule, arguments):
        with code.block(f"if ({condition})"):
            write(code, geometry, block)
            code.emit("return;")
    return "\n".join(code.lines)


def _forms(geometry: Geometry, arguments: NumberArguments) -> list[tuple[str, Geometry]]:
    """A geometry for each piece of code that a kernel needs, with the condition for running it."""
    if type(geometry.width) is not Size:
        return [("true", geometry)]
    forms = []
    if rows := geometry.ragged:
        forms.append((arguments.integer(rows.edges), replace(geometry, width=rows.width)))
    for width in geometry.widths:
        condition = f"{arguments.integer(geometry.width)} == {width}"
        forms.append((condition, replace(geometry, width=width, ragged=None)))
    return forms
