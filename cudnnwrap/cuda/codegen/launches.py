"""From the kernels of one operation to their source and its launches, within a GPU's limits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cudnnwrap.base.sizes import Size, maximum
from cudnnwrap.cuda.codegen.code import INT_LIMIT
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.numbers import is_at_most
from cudnnwrap.cuda.codegen.reduction_threads import may_be_split
from cudnnwrap.cuda.codegen.source import Function, render, render_side_by_side, translation_unit
from cudnnwrap.cuda.codegen.statements import schedule_of
from cudnnwrap.ir.kernel import Kernel

_MOST_PARAMETERS = 500  # every GPU takes 4,096 bytes of them, and none has more than 8
_MOST_BLOCKS = 1 << 30  # well within a grid's first axis
_NUMBERS_PER_DIVISOR = 3
"""The divisor itself, a multiplier and a shift."""
_NUMBERS_PER_GEOMETRY = 21
"""The most that a generic kernel takes for its width and its counts of threads and blocks."""


class Launches(NamedTuple):
    """The ways to run a source. A generic one may have both, and its sizes then choose."""

    whole: tuple[Function, ...]
    split: tuple[Function, ...] = ()
    """For a reduction in several chunks: the second function combines their partial results."""
    partial_bytes: tuple[int, ...] = ()
    """The sizes of the further operands that those two take."""
    chunks: int = 1

    def chosen(self) -> tuple[tuple[Function, ...], tuple[int, ...]]:
        """The functions to launch in turn, and the sizes of their partial results."""
        return (self.split, self.partial_bytes) if self.chunks > 1 else (self.whole, ())

    def fit(self, operands: int) -> bool:
        """Whether a launch on this many operands has room for its parameters."""
        numbers = max(len(function.numbers) for function in self.whole + self.split)
        return operands + len(self.partial_bytes) + numbers <= _MOST_PARAMETERS


def render_launches(kernels: Sequence[Kernel], multiprocessors: int) -> tuple[str, Launches]:
    """The translation unit of one kernel, or of several that share a launch."""
    parts = [(kernel, schedule_of(kernel, multiprocessors)) for kernel in kernels]
    if len(parts) > 1:
        text, function = render_side_by_side(parts, "loops")
        return translation_unit(kernels, [text]), Launches((function,))

    ((kernel, geometry),) = parts
    if not isinstance(geometry, Geometry):
        text, function = render(kernel, geometry, "loop")
        return translation_unit(kernels, [text]), Launches((function,))

    whole, split, partial_bytes = [], [], []
    if isinstance(geometry.chunks, Size) or geometry.chunks == 1:
        whole = [render(kernel, replace(geometry, chunks=1), "loop")]
    if not is_at_most(geometry.chunks, 1):
        chunks, cut = maximum(geometry.chunks, 2), geometry.reduced[0][0]
        by_axis = tuple(chunks if axis == cut else 1 for axis in range(len(kernel.shape)))
        first, finish = kernel.in_chunks(by_axis)
        # Finishing has few points, so it gains more from threads than from wide loads.
        finish_geometry = Geometry.of(finish, multiprocessors, vectorize=False)
        split = [
            render(first, replace(geometry, chunks=chunks), "chunk"),
            render(finish, replace(finish_geometry, chunks=1), "finish"),
        ]
        partial_bytes = [partial.nbytes for partial in first.operands[len(kernel.operands) :]]
    source = translation_unit(kernels, [text for text, _ in whole + split])
    functions = [tuple(function for _, function in each) for each in (whole, split)]
    return source, Launches(functions[0], functions[1], tuple(partial_bytes), geometry.chunks)


def launch_fraction(kernel: Kernel, multiprocessors: int) -> float:
    """The fraction of one launch's limits that a kernel uses; 1 if it must run alone."""
    if not kernel.outputs:
        return 1
    if sizes := _symbolic_sizes(kernel):
        return _fraction_for_any_sizes(kernel, len(sizes))
    geometry = Geometry.of(kernel, multiprocessors)
    if geometry.chunks > 1:
        return 1
    # With its one number more, it can follow a generic kernel's blocks.
    return _fraction(len(kernel.operands) + 1, geometry.grid[0])


def _fraction_for_any_sizes(kernel: Kernel, sizes: int) -> float:
    """An upper bound. A condition on the sizes would make their whole graph compile again."""
    if may_be_split(kernel) or kernel.count(kernel.all_axes) >= INT_LIMIT:
        return 1
    numbers = _NUMBERS_PER_DIVISOR * (sizes + len(kernel.shape)) + _NUMBERS_PER_GEOMETRY
    return _fraction(len(kernel.operands) + numbers, INT_LIMIT // THREADS)


def _fraction(parameters: int, blocks: int) -> float:
    return max(parameters / _MOST_PARAMETERS, blocks / _MOST_BLOCKS)


def _symbolic_sizes(kernel: Kernel) -> set[str]:
    """The text of each different Size in a kernel."""
    numbers: list[Any] = list(kernel.shape)
    for operand in kernel.operands:
        numbers += operand.origin, operand.nbytes
    for access in kernel.accesses:
        numbers += access.strides + access.gathered
    for expr in kernel.expressions:
        if expr.op in ("constant", "checked"):
            numbers += expr.detail if expr.op == "checked" else [expr.detail]
    return {number.text for number in numbers if type(number) is Size}
