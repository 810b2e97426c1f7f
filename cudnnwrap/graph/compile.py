"""The passes in order, for plain and jitted calls alike. Each has its own file in `passes/`."""

from collections.abc import Sequence

from cudnnwrap.base.gc_pause import collector_paused
from cudnnwrap.graph.node import Assignment, Node, ancestry, placeholder
from cudnnwrap.graph.ops.bounds_check import FAULT_FLAG
from cudnnwrap.graph.passes.assignments import assignment_steps
from cudnnwrap.graph.passes.branches import choose_side_branch
from cudnnwrap.graph.passes.epilogues import fuse_epilogues
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.folding import fold_scales
from cudnnwrap.graph.passes.fusion import fuse
from cudnnwrap.graph.passes.hoisting import hoist
from cudnnwrap.graph.passes.launches import share_launches
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.materialize import choose_materialized
from cudnnwrap.graph.passes.memory import plan_memory
from cudnnwrap.graph.passes.padding import pad_channels
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.graph.program import Program
from cudnnwrap.handler import Handler


@collector_paused()
def compile_graph(
    handler: Handler,
    inputs: Sequence[Node],
    results: Sequence[Node],
    assignments: Sequence[Assignment] = (),
    *,
    fused: bool = True,
    timed: bool = False,
    for_plan: bool = False,
) -> Program:
    """A program that computes `results` from `inputs`, and then does the `assignments`.

    Args:
        handler: prepares the steps.
        inputs: placeholders.
        results: nodes that depend on no other placeholders.
        assignments: pairs of an input and its new value.
        fused: False makes each op a step of its own.
        timed: choose each library call's algorithm by timing.
        for_plan: whether it will be replayed on memory of its own. Its inputs are then those that
            it needs, followed by its `hoisted` values.
    """
    targets = [target for target, _ in assignments]
    roots = [*results, *(value for _, value in assignments)]

    # From nodes to nodes.
    roots = expand(roots)
    roots = assign_layouts(roots)
    roots = simplify(roots)
    folds_are_valid = None
    if fused and for_plan:
        roots, folds_are_valid = fold_scales(roots, targets)
    if fused:
        roots = fuse_epilogues(roots, handler)
        roots = pad_channels(roots, handler.info.tensor_cores)
    results, values = roots[: len(results)], roots[len(results) :]
    assignments = [(x, value) for x, value in zip(targets, values) if value is not x]
    hoisted: dict[Node, Node] = {}
    if for_plan:
        needed = {*targets, *ancestry(roots)}
        results, assignments, hoisted = hoist(results, assignments)
        inputs = [*(x for x in inputs if x in needed), *hoisted]

    # From nodes to steps.
    flag = placeholder(FAULT_FLAG)
    materialized = choose_materialized(results, assignments, handler.info, fused)
    last_steps = assignment_steps(assignments, materialized, flag)
    steps = fuse(materialized, flag, last_steps, fused) + last_steps
    if fused:
        steps = share_launches(steps, handler.kernels.launch_fraction)
    on_side_branch = [False] * len(steps)
    if fused and for_plan and handler.info.branches:
        on_side_branch = choose_side_branch(steps)

    # From steps to operations of level 1, on places in memory.
    operations = [step.prepare(handler) for step in steps]
    if timed:
        operations = [handler.fastest(operation) for operation in operations]
    memory = plan_memory([*inputs, flag], results, steps, operations, on_side_branch)

    program = Program(handler, inputs, results, assignments, steps, operations, memory)
    program.find_checks(materialized.nodes)
    program.hoisted, program.folds_are_valid = hoisted, folds_are_valid
    return program
