"""Fits a program within its handler's `memory_limit`, by taking algorithms with less workspace."""

from collections.abc import Callable
from functools import partial

from cudnnwrap.graph.choice import smallest
from cudnnwrap.graph.passes.memory import plan_arena
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.step import Step
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.pool import size_class


def program_bytes(program: Program) -> int:
    """What `Program.run` takes from the pool."""
    arena = 0 if program._has_small_arena else program.arena.size
    return sum(map(size_class, program.graph.result_sizes)) + (arena and size_class(arena))


def fit_workspaces(program: Program, needed: Callable[[], int], timed: bool = False) -> bool:
    """Lowers the workspaces until the pool has room for `needed()` more bytes, if it can.

    Says whether the program has changed. With `timed`, each new operation is the fastest that fits.
    """
    handler, graph, runtime = program._handler, program.graph, program._handler._runtime
    if (limit := runtime.options.memory_limit) is None:
        return False
    has_changed = False
    with runtime.lock, runtime.outside_capture():
        while (excess := runtime.pool.stats().in_use + needed() - limit) > 0:
            # Each branch has one workspace, and gives up the same share of it.
            sizes = [size for _, size in program.arena.workspaces]
            total = max(sum(sizes), 1)
            limits = [size * max(total - excess, 0) // total for size in sizes]
            operations = [
                _within(limits[branch], step, operation, handler, timed)
                for step, operation, branch in zip(
                    graph.steps, program.operations, graph.on_side_branch
                )
            ]
            arena = plan_arena(graph, operations)
            if arena.size >= program.arena.size:
                break
            program.operations, program.arena, has_changed = operations, arena, True
            runtime.tasks.clear()  # those of this program have the old operations
    return has_changed


def _within(
    limit: int, step: Step, operation: Operation, handler: Handler, timed: bool
) -> Operation:
    """The step's best operation within the limit, or else the one that comes closest."""
    if operation.workspace_size <= limit or operation.named or not step.product:
        return operation
    layouts = [ref.descriptor for ref in step.operands]
    smaller = smallest(partial(step.product.requested, layouts, handler), limit, operation)
    smaller = handler.fastest(smaller) if timed else smaller
    return smaller if smaller.workspace_size < operation.workspace_size else operation
