"""A kernel's loop as statements of CUDA C, in the form that suits it."""

from dataclasses import replace

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.elementwise import write_elementwise, write_whole_rows
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.join import join_bytes
from cudnnwrap.cuda.codegen.numbers import NumberArguments, is_at_most
from cudnnwrap.cuda.codegen.reductions import ReductionBody
from cudnnwrap.cuda.codegen.short_rows import ShortRows, WholeRows
from cudnnwrap.cuda.codegen.tiles import TiledBody, Tiles
from cudnnwrap.ir.kernel import Kernel

Schedule = Geometry | Tiles | WholeRows
"""How a kernel's loop is shared out among threads."""


def schedule_of(kernel: Kernel, multiprocessors: int) -> Schedule:
    return (
        Tiles.of(kernel)
        or WholeRows.of(kernel, multiprocessors)
        or Geometry.of(kernel, multiprocessors)
    )


def shared_bytes(kernel: Kernel, schedule: Schedule) -> dict[str, int]:
    """The lengths of the arrays in shared memory that the statements expect, by name."""
    if isinstance(schedule, Tiles):
        return {"shared": schedule.shared_bytes}
    if isinstance(schedule, WholeRows):
        return schedule.staged.nbytes
    short_rows = ShortRows.of(kernel, schedule)
    return short_rows.nbytes if short_rows else {"shared": join_bytes(kernel, schedule)}


def statements(kernel: Kernel, schedule: Schedule, block: str, arguments: NumberArguments) -> str:
    """A function's body, with a branch for each width. `block` is C for the block's number."""
    code = Code(kernel, arguments)
    if kernel.fault_flag is not None:
        code.emit(f"if (p{kernel.fault_flag}[0]) return;")
    if isinstance(schedule, Tiles):
        TiledBody(code, schedule, block)
        return "\n".join(code.lines)
    if isinstance(schedule, WholeRows):
        write_whole_rows(code, schedule, block)
        return "\n".join(code.lines)
    write = ReductionBody if kernel.reduced else write_elementwise
    for condition, geometry in _forms(schedule, arguments):
        with code.block(f"if ({condition})"):
            write(code, geometry, block)
            code.emit("return;")
    return "\n".join(code.lines)


def _forms(geometry: Geometry, arguments: NumberArguments) -> list[tuple[str, Geometry]]:
    """A geometry for each piece of code that a kernel needs, with the condition for running it."""
    if not isinstance(geometry.width, Size):
        return [("true", geometry)]
    forms = []
    if rows := geometry.ragged:
        forms.append((arguments.integer(rows.edges), replace(geometry, width=rows.width)))
    elif not is_at_most(geometry.overlap, 0):
        overlap = arguments.integer(geometry.overlap)
        forms.append((overlap, replace(geometry, width=geometry.widths[0])))
    for width in geometry.widths:
        condition = f"{arguments.integer(geometry.width)} == {width}"
        forms.append((condition, replace(geometry, width=width, ragged=None, overlap=0)))
    return forms
