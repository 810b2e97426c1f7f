"""3 x 3 convolutions at stride 1, with up to four times fewer multiplications (Lavin and Gray).

F(m x m, 3 x 3) makes an m x m tile of the output from an (m + 2) x (m + 2) tile of the input; m is
called `side` here. Input tiles and filters are transformed into (m + 2)**2 components each. Every
component is then a matrix product over the channels, and the results are transformed back.

Of the input and the filters, the smaller is transformed up front, and the larger a block at a
time. The method would smear a NaN or an infinity over its tile, so a routine that meets one gives
up, and a direct convolution takes over.
"""

from dataclasses import replace

import numpy as np

from cudnnwrap.base.descriptors import Array, channels_last, dense
from cudnnwrap.base.enums import ConvolutionMode, DataType, NumericalNote
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.products import addresses
from cudnnwrap.cpu.llvm.winograd_schedules import Bind, FilterGradientSchedule, ForwardSchedule
from cudnnwrap.cpu.llvm.winograd_transforms import POINTS, Tiling
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.runtime.runtime import Runtime


def best_side(problem: Convolution) -> int | None:
    """The output tile's side that should be fastest, or None if a direct convolution should be."""
    settings, (filters, channels, *taps) = problem.settings, problem.w.shape
    if (
        (*taps, *settings.stride, *settings.dilation, settings.groups) != (3, 3, 1, 1, 1, 1, 1)
        or max(map(max, settings.padding)) > 2
        or settings.mode is not ConvolutionMode.CROSS_CORRELATION
        or problem.x.dtype.widened is not DataType.FLOAT32
        or (filters | channels) % tiles.lanes_of("float")
    ):
        return None

    def cost(side: int) -> float:
        """In multiplications. The constants stand for the transforms, and were fitted."""
        count = Tiling(problem, side).count
        return (side + 2) ** 2 * (
            (count * 1.1 + 30) * filters * channels + 14 * count * (filters + channels)
        )

    side = min(POINTS, key=cost)
    return side if cost(side) < (problem.y.size + 30 * filters) * channels * 9 else None


class Winograd(BlasOperation):
    method, notes = "compiled Winograd", frozenset([NumericalNote.WINOGRAD])

    def __init__(self, runtime: Runtime, problem: Convolution, side: int) -> None:
        order = channels_last(4)
        super().__init__(runtime, problem.direction.call_name, problem.operands, order)
        x, w, y = (dense(d.shape, self.dtype, order) for d in (problem.x, problem.w, problem.y))
        self._problem = replace(problem, x=x, w=w, y=y)
        of_filters = problem.direction is Direction.BACKWARD_FILTER
        schedule = FilterGradientSchedule if of_filters else ForwardSchedule
        self._schedule = schedule(Tiling(problem, side))
        sizes = self._schedule.shared, threads.count() * self._schedule.private
        self._scratch = [self.workspace.reserve((size,), self.dtype) for size in sizes]
        self._routines: list[Bind] = []

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        self._routines = self._routines or self._schedule.routines()
        operands = addresses(*arrays, *(scratch.within(workspace) for scratch in self._scratch))
        runtime, problem = self.runtime, self._problem

        def directly() -> None:
            direct = CpuConvolution(runtime, problem, frugal=False)
            threads.run(direct._steps(arrays, np.empty(direct.workspace.nbytes, np.uint8)))

        return [routine(*operands, fallback=directly) for routine in self._routines]
