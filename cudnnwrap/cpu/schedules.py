"""Schedules on the CPU: on NumPy, or compiled with their time loops."""

from collections.abc import Sequence
from functools import partial

from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.llvm.products import RoundingMatmul
from cudnnwrap.cpu.llvm.time_loop import CompiledLoop
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.calls.schedule import ScheduleBuilder, ScheduledCall, TimeLoop
from cudnnwrap.library.handles.cudnn.handle import Cudnn
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.pipeline import Pipeline
from cudnnwrap.library.scheduled import Schedules
from cudnnwrap.runtime.stream import Task

_WORTH_COMPILING = 1 << 20
"""From this many multiplications on, a schedule is compiled for its first call."""


class CpuSchedules(Schedules):
    def __init__(self, cudnn: Cudnn, compiler: TieredCompiler) -> None:
        super().__init__(cudnn)
        self._compiler = compiler

    def operation(self, call: ScheduledCall, schedule: ScheduleBuilder) -> Operation:
        return self._compiler.choose(
            call.work >= _WORTH_COMPILING,
            lambda: Schedules.operation(self, call, schedule),
            lambda: self._compiled(call, schedule),
        )

    def _compiled(self, call: ScheduledCall, schedule: ScheduleBuilder) -> Operation:
        # A small call begins on NumPy, which does not round, and its compiled form must agree.
        rounds = call.may_round_factors and call.work >= _WORTH_COMPILING
        add_loop = partial(self._add_compiled_loop, rounds=rounds)
        pipeline = self._pipeline(call, schedule, "compiled", add_loop)
        pipeline.join = self._joined
        return pipeline

    def _add_compiled_loop(self, pipeline: Pipeline, loop: TimeLoop, rounds: bool) -> None:
        if loop.steps > 1:
            compiled = CompiledLoop(self._runtime, loop, rounds)
            pipeline.add(compiled, *compiled.places)
        else:
            for call, places in loop.body:
                if rounds and isinstance(call, Matmul):
                    pipeline.add(RoundingMatmul(self._runtime, call), *places)
                else:
                    pipeline.add(self._compiler.fastest(self._prepare(call)), *places)

    def _joined(self, tasks: Sequence[Task]) -> Task:
        """As in a graph, compiled stages that follow each other become one job."""
        return self._runtime.stream._build_graph(tasks, ())
