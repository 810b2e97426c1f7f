"""The statements of a kernel without reductions, whose threads need nothing from each other."""

from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.short_rows import WholeRows
from cudnnwrap.cuda.codegen.values import Values
from cudnnwrap.ir.expr.scalar import Expr


def write_elementwise(code: Code, geometry: Geometry, block: str) -> None:
    """`block` is C for the block's number."""
    first = f"({code.index}){block} * {geometry.points_per_block} + threadIdx.x % {THREADS}"
    code.emit(f"const {code.index} point = {first};")
    if geometry.repeats > 1:
        _repeated(code, geometry)
        return
    with code.block(f"if (point < {code.number(geometry.points)})"):
        if geometry.ragged:
            _ragged(code, geometry)
            return
        for values in _values(code, geometry, "point").neighbours(geometry.unrolled):
            values.store(code.kernel.stores)


def write_whole_rows(code: Code, rows: WholeRows, block: str) -> None:
    """`block` is C for the block's number."""
    rows.staged.load(code, block)
    count, geometry = rows.points_per_block, rows.geometry
    with code.counted(-(-count // THREADS)) as k:
        local = code.declare("int", f"{k} * {THREADS} + threadIdx.x % {THREADS}")
        point = code.declare(code.index, f"({code.index}){block} * {count} + {local}")
        with code.block(f"if ({local} < {count} && {point} < {geometry.points})"):
            _values(code, geometry, point).store(code.kernel.stores)


def _values(code: Code, geometry: Geometry, point: str) -> Values:
    positions, inner = code.unravel(point, geometry.kept), len(code.kernel.shape) - 1
    if positions:
        positions[inner] = code.declare(code.index, f"{positions[inner]} * {geometry.width}")
    return Values(code, positions, geometry.width)


def _ragged(code: Code, geometry: Geometry) -> None:
    """Each thread takes a vector, and the first threads of each row also take one of its edges."""
    rows, inner = geometry.ragged, len(code.kernel.shape) - 1
    assert rows
    positions = code.unravel("point", geometry.kept)
    number = positions[inner]
    start = rows.vector(code, positions, number)
    Values(code, positions | {inner: start}, rows.width, aligned=rows.aligned).store(
        code.kernel.stores
    )
    with code.block(f"if ({number} < {rows.edges})"):
        edge = rows.edge(code, positions, number)
        Values(code, positions | {inner: edge}, 1).store(code.kernel.stores)


def _repeated(code: Code, geometry: Geometry) -> None:
    """A thread loads for all of its points before it computes any, so that the loads overlap."""
    held: dict[Expr, str] = {x: code.new_name() for x in code.kernel.expressions if x.op == "load"}
    for load, name in held.items():
        code.emit(f"{C_TYPES[load.dtype]} {name}[{geometry.repeats}][{geometry.width}];")
    last = f"({code.index}){geometry.points - 1}"

    def values_at(repeat: str) -> Values:
        point = code.declare(code.index, f"min(point + {repeat} * {THREADS}, {last})")
        return _values(code, geometry, point)

    with code.counted(geometry.repeats) as repeat:
        values = values_at(repeat)
        values.compute(list(held))
        for load, name in held.items():
            code.emit(*(f"{name}[{repeat}][{n}] = {x};" for n, x in enumerate(values.names[load])))
    with code.counted(geometry.repeats) as repeat:
        values = values_at(repeat)
        for load, name in held.items():
            values.names[load] = [f"{name}[{repeat}][{n}]" for n in values.lanes(load.axes)]
        values.compute([store.value for store in code.kernel.stores])
        with code.block(f"if (point + {repeat} * {THREADS} <= {last})"):
            values.store(code.kernel.stores)
