"""What compiles and runs plans, and where variables and arguments get their memory."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.assignments import Assignment
from cudnnwrap.graph.plan import Plan
from cudnnwrap.graph.program import Program
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import Buffer


@dataclass(frozen=True)
class Compiler:
    """The usual compiler."""

    fuse: bool = True
    """Without it, each op is a step of its own, to read or to time."""
    timed: bool = True
    """On a GPU, time each library call's algorithms, rather than trust the library's guess."""

    def __call__(
        self,
        handler: Handler,
        inputs: Sequence[Node],
        results: Sequence[Node],
        assignments: Sequence[Assignment],
    ) -> Program:
        return Program(handler, inputs, results, assignments, self.fuse, self.timed, replayed=True)


@dataclass(frozen=True, eq=False)
class Choices:
    compiler: Callable[..., Program]
    evaluator: Callable[[Plan], object]
    variable_allocator: Callable[[Handler, int], Buffer]
    argument_allocator: Callable[[Handler, int], Buffer]


class defaults:
    """Swap some choices for all threads: for good, or as a context manager for a block.

    Args:
        compiler: of `jit` and `compile`, such as `Compiler(fuse=False)` or a wrapper of one.
        evaluator: runs a plan, such as `Plan.replay` or `Plan.run_steps`.
        variable_allocator: from a handler and a size to the buffer of a new Variable.
        argument_allocator: the same, for the buffers into which a plan's arguments are copied.
    """

    now = Choices(Compiler(), Plan.replay, Handler.allocate, Handler.allocate)

    def __init__(self, **choices: Any) -> None:
        names = [field.name for field in dataclasses.fields(Choices)]
        for name, choice in choices.items():
            if name not in names or not callable(choice):
                raise ArgumentTypeError(
                    f"defaults takes functions for {', '.join(names)}; got {name}={choice!r}"
                )
        self._before, defaults.now = defaults.now, dataclasses.replace(defaults.now, **choices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        defaults.now = self._before
