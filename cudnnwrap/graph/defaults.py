"""What compiles and runs plans, and where variables and arguments get their memory."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.graph.compile import link, lower
from cudnnwrap.graph.node import Assignment, Node
from cudnnwrap.graph.plan import Plan
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.shared_buffers import Allocator
from cudnnwrap.handler import Handler


@dataclass(frozen=True)
class Compiler:
    """The usual compiler of `jit` and `compile`. Give `cw.defaults` one with other settings.

    Args:
        fuse: False makes each op a step of its own, to read or to time.
        timed: on a GPU, time each library call's algorithms rather than trust the library's guess.
    """

    fuse: bool = True
    timed: bool = True

    def __call__(
        self,
        handler: Handler,
        inputs: Sequence[Node],
        results: Sequence[Node],
        assignments: Sequence[Assignment],
    ) -> Program:
        """Compiles a traced graph, in which composed ops still have their names and arguments.

        Args:
            handler: will run the program.
            inputs: the graph's placeholders.
            results: the nodes that the function returns.
            assignments: pairs of a variable's placeholder and its new value.

        Returns:
            The steps, for a plan to run.
        """
        graph = lower(handler, inputs, results, assignments, fused=self.fuse, for_plan=True)
        return link(handler, graph, self.timed)


@dataclass(frozen=True, eq=False)
class Choices:
    compiler: Callable[..., Program]
    evaluator: Callable[[Plan], object]
    variable_allocator: Allocator
    argument_allocator: Allocator


class defaults:
    """Changes how plans are made and run, for all threads: for good, or in `with` for a block.

    Args:
        compiler: of `jit` and `compile`, such as `Compiler(fuse=False)` or a wrapper of one.
        evaluator: runs a plan, such as `Plan.replay` or `Plan.run_steps`.
        variable_allocator: from a handler and a size in bytes to the buffer of a new Variable.
        argument_allocator: the same, for the buffers into which a plan's arguments are copied.

    Example:
        >>> with cw.defaults(compiler=cw.Compiler(fuse=False)):
        ...     f = cw.jit(lambda x: cw.exp(-x))
        ...     y = f(cw.ones(3))
        >>> f.plan.steps
        ['kernel [3]: negative', 'kernel [3]: exp']
    """

    current = Choices(Compiler(), Plan.replay, Handler.allocate, Handler.allocate)
    """The choices that are in force."""

    def __init__(
        self,
        *,
        compiler: Callable[..., Program] | None = None,
        evaluator: Callable[[Plan], object] | None = None,
        variable_allocator: Allocator | None = None,
        argument_allocator: Allocator | None = None,
    ) -> None:
        self._before = before = defaults.current
        choices = Choices(
            before.compiler if compiler is None else compiler,
            before.evaluator if evaluator is None else evaluator,
            before.variable_allocator if variable_allocator is None else variable_allocator,
            before.argument_allocator if argument_allocator is None else argument_allocator,
        )
        for field in dataclasses.fields(choices):
            if not callable(choice := getattr(choices, field.name)):
                raise ArgumentTypeError(
                    f"defaults takes a function for {field.name}; got {choice!r}"
                )
        defaults.current = choices

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        defaults.current = self._before
