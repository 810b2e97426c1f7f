"""Plans a function for the fake GPU's H100, or runs it on a real card, and records its steps."""

import contextlib
import gc
import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import cudnnwrap as cw
from benchmarks.gpu_model.recording import RecordedStep, Recorder
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.shared_buffers import SharedBuffers

_FAKE_MEMORY = 80 << 30


class Case(NamedTuple):
    name: str
    make: Callable[[], tuple[Callable[..., Any], Sequence[Any]]]
    """Gives a function and its arguments, on the current handler."""
    tokens: int = 0
    """How many a call trains on or generates."""
    jits_itself: bool = False


class Planned(NamedTuple):
    """One program that a call runs."""

    steps: list[RecordedStep]
    runs: int
    measured: list[float] | None = None
    """Each step's seconds, if it ran on a card."""


def planned(case: Case, math: cw.MathType) -> list[Planned]:
    """The programs of one call, of which none is run."""
    fake_gpu = importlib.import_module("tests.fake_gpu")  # which has no type annotations
    recorder, programs = Recorder(to_run=False), Counter[Program]()
    with (
        fake_gpu.FakeGPU(_FAKE_MEMORY).installed(),
        recorder.installed(),
        cw.Handler("cuda", math=math),
    ):
        function, arguments = case.make()
        with _counting(programs):
            if case.jits_itself:
                function(*arguments)  # the first call also makes what later ones keep
                programs.clear()
                function(*arguments)
            else:
                (jitted := cw.jit(function))(*arguments)
                programs = Counter([_plan_of(jitted).program])
        result = [Planned(recorder.steps(program), runs) for program, runs in programs.items()]
    gc.collect()
    return result


def measured(case: Case, math: cw.MathType) -> list[Planned]:
    """The plan of one call, with the time of each step on the machine's GPU."""
    recorder = Recorder(to_run=True)
    with recorder.installed(), cw.Handler("cuda", math=math):
        function, arguments = case.make()
        (jitted := cw.jit(function))(*arguments)
        plan = _plan_of(jitted)
        seconds = [timing.seconds for timing in plan.profile()]
        return [Planned(recorder.steps(plan.program), 1, seconds)]


def _plan_of(jitted: Any) -> cw.Plan:
    if not isinstance(plan := jitted.plan, cw.Plan):
        raise cw.ArgumentError("the function computes nothing on tensors, so it has no plan")
    return plan


@contextlib.contextmanager
def _counting(programs: Counter[Program]) -> Iterator[None]:
    """Counts each run of a plan or a plain call, in place of doing it."""
    get = SharedBuffers.get

    def without_arena(shared: SharedBuffers, role: Any, allocator: Any = None) -> Any:
        return mock.Mock() if role == "arena" else get(shared, role, allocator)

    def run(program: Program, given: object) -> list[cw.Buffer]:
        programs[program] += 1
        return program.allocate_results()

    with (
        cw.defaults(
            compiler=cw.Compiler(timed=False), evaluator=lambda x: programs.update([x.program])
        ),
        mock.patch.multiple(Program, bind=lambda *_: [], run=run),
        mock.patch.object(SharedBuffers, "get", without_arena),
    ):
        yield
