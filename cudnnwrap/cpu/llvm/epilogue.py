"""A product's epilogue as a function, which the product calls on results that are still in cache.

So each product is compiled once, whatever follows it, and each epilogue once for all products.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnnwrap.cpu.llvm import arithmetic, panels, tiles, words
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert
from cudnnwrap.cpu.llvm.axes import Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import FunctionBuilder, IRValue, Pointer
from cudnnwrap.cpu.llvm.machine import Compiled, Machine, machine
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine, count_parts
from cudnnwrap.ir.expr.scalar import Expr, walk
from cudnnwrap.library.calls.fused_product import Extent, ProductEpilogue

_MIN_RESULTS_PER_PART = 1 << 14


class EpilogueNumbers(NamedTuple):
    """What a routine is told of its epilogue. The operands of that follow its own."""

    function: Any = 0
    """The address of the code, or 0 if there is none."""
    channels: Any = 1
    """The extent of the result's contiguous axis."""

    def call(
        self, first_operand: int, c: Pointer, rows: Pointer, count: Any, left: IRValue, width: Any
    ) -> None:
        """Emits the epilogue of `count` rows of c, whose offsets are in a table.

        It takes `width` channels of each, from `left` elements after that offset.
        """
        code = left.code
        with code.when(self.function.differs(0)):
            operands = Pointer(code.parameters[0], "ptr") + first_operand
            numbers = code.broadcast(count, left, left % self.channels, width)
            code.call_at(self.function, operands.address, c.address, rows.address, *numbers)

    def over(self, size: int) -> CompiledRoutine:
        """A routine of (c, *operands), for a whole result that is already stored."""
        rows = size // self.channels
        return _over_rows(count_parts(rows, size, _MIN_RESULTS_PER_PART), [rows, *self], ())


NO_EPILOGUE = EpilogueNumbers()


@generic_routine
def _over_rows() -> Routine:
    code = Routine(1)
    rows, *numbers = Arguments(code).numbers(1 + len(EpilogueNumbers._fields))
    epilogue, offset = EpilogueNumbers(*numbers), code.local("i64", 0)
    with code.loop(*code.item_range(rows)) as row:
        offset.store(row * epilogue.channels)
        epilogue.call(1, code.operand(0, "i8"), offset, 1, row * 0, epilogue.channels)
    return code


def compiled(epilogue: ProductEpilogue) -> Compiled:
    return _compiled(machine(), epilogue)


@functools.lru_cache(maxsize=128)
def _compiled(target: Machine, epilogue: ProductEpilogue) -> Compiled:
    code = FunctionBuilder("epilogue", "ptr", "ptr", "ptr", *["i64"] * 4)
    addresses, c, rows, count, left, channel, width = code.parameters
    result_type = LLVM_TYPES[epilogue.value.dtype]
    lanes = tiles.lanes_of(words.total_type(result_type))
    operands = [
        (Pointer((Pointer(addresses, "ptr") + n).load(), _stored_type(x.variable)), x)
        for n, x in enumerate(epilogue.operands)
    ]
    with code.loop(0, count) as row:
        offset = (Pointer(rows, "i64") + row).load() + left

        def vector(first: IRValue, rest: IRValue | None) -> None:
            mask, result = panels.mask_of(rest, lanes), Pointer(c, result_type) + offset + first
            values = {epilogue.product: result.load(lanes, mask)}
            for start, (variable, extent) in operands:
                if extent is Extent.SCALAR:
                    value = start.load().splat(lanes)
                else:
                    at = offset if extent is Extent.FULL else channel
                    value = (start + at + first).load(lanes, mask)
                values[variable] = convert(value, LLVM_TYPES[variable.dtype])
            for expr in walk([epilogue.value]):
                if expr not in values:
                    values[expr] = _value(code, expr, [values[x] for x in expr.args], lanes)
            result.store(values[epilogue.value], mask)

        panels.in_vectors(width, lanes, vector)
    return target.compile(code.source(), "epilogue")


def _stored_type(variable: Expr) -> str:
    name = LLVM_TYPES[variable.dtype]
    return "i8" if name == "i1" else name


def _value(code: FunctionBuilder, expr: Expr, args: Sequence[IRValue], lanes: int) -> IRValue:
    element_type = LLVM_TYPES[expr.dtype]
    if expr.op == "constant":
        return code.constant(expr.detail, element_type, lanes)
    if expr.op == "apply":
        return arithmetic.apply(expr.detail, args, element_type)
    return convert(args[0], element_type)
