"""The statements of a kernel without reductions, whose threads need nothing from each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.geometry import THREADS, Geometry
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
        with _values(code, geometry, "point") as values:
            values.store(code.kernel.stores)


@contextmanager
def _values(code: Code, geometry: Geometry, point: str) -> Iterator[Values]:
    """Loops over the neighbours that a thread handles along the outer axes."""
    positions, inner = code.unravel(point, geometry.kept), len(code.kernel.shape) - 1
    with ExitStack() as loops:
        if positions:
            positions[inner] = code.declare(code.index, f"{positions[inner]} * {geometry.width}")
        for axis, count in geometry.unrolled:
            offset = loops.enter_context(code.unrolled(count))
            positions[axis] = code.declare(code.index, f"{positions[axis]} * {count} + {offset}")
        yield Values(code, positions, geometry.width)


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
    with code.unrolled(geometry.repeats) as repeat:
        last = f"({code.index}){geometry.points - 1}"
        point = code.declare(code.index, f"min(point + {repeat} * {THREADS}, {last})")
        with _values(code, geometry, point) as values:
            values.compute(list(held))
            for load, name in held.items():
                for lane, value in enumerate(values.names[load]):
                    code.emit(f"{name}[{repeat}][{lane}] = {value};")
    with code.unrolled(geometry.repeats) as repeat:
        point = code.declare(code.index, f"min(point + {repeat} * {THREADS}, {last})")
        with _values(code, geometry, point) as values:
            for load, name in held.items():
                values.names[load] = [f"{name}[{repeat}][{n}]" for n in values.lanes(load.axes)]
            values.compute([store.value for store in code.kernel.stores])
            with code.block(f"if (point + {repeat} * {THREADS} < {geometry.points})"):
                values.store(code.kernel.stores)
