"""Plans a function for the fake GPU's H100, or runs it on a real card, and records its steps."""

import contextlib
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
    has_own_types: bool = False
    """Whether it is the same at every precision."""


class Planned(NamedTuple):
    """One program that a call runs."""

    steps: list[RecordedStep]
    runs: int
    measured: list[float] | None = None
    """Each step's seconds, if it ran on a card."""
    device: str = ""
    """That card's name."""


def planned(case: Case, math: cw.MathType, on_card: bool = False) -> list[Planned]:
    """The programs of one call. On a card, the steps of a function's plan are also timed."""
    recorder, programs, seconds = Recorder(to_run=on_card), Counter[Program](), None
    with (
        contextlib.nullcontext() if on_card else _fake_gpu(),
        recorder.installed(),
        cw.Handler("cuda", math=math) as handler,
    ):
        function, arguments = case.make()
        if case.jits_itself:
            with _counting(programs):
                function(*arguments)  # the first call also makes what later ones keep
                programs.clear()
                function(*arguments)
        else:
            with contextlib.nullcontext() if on_card else _counting(Counter()):
                (jitted := cw.jit(function))(*arguments)
            programs[(plan := _plan_of(jitted)).program] = 1
            seconds = [timing.seconds for timing in plan.profile()] if on_card else None
        name = handler.info.name
        return [Planned(recorder.steps(x), runs, seconds, name) for x, runs in programs.items()]


def _fake_gpu() -> Any:
    """Imported by name, since the tests have no type annotations."""
    return importlib.import_module("tests.fake_gpu").FakeGPU(_FAKE_MEMORY).installed()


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
