"""The passes in order, for plain and jitted calls alike. Each has its own file in `passes/`."""

from collections.abc import Sequence

from cudnnwrap.base.gc_pause import collector_paused
from cudnnwrap.graph.node import Assignment, Input, Node, ancestry, placeholder
from cudnnwrap.graph.ops.bounds_check import FAULT_FLAG, CheckIndices
from cudnnwrap.graph.ops.collective import CollectiveOp
from cudnnwrap.graph.ops.elementwise import Cast
from cudnnwrap.graph.ops.launch import Launch
from cudnnwrap.graph.passes.assignments import assignment_steps
from cudnnwrap.graph.passes.branches import choose_side_branch
from cudnnwrap.graph.passes.epilogues import fuse_epilogues
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.few_channels import fold_taps
from cudnnwrap.graph.passes.folding import fold_scales
from cudnnwrap.graph.passes.fusion import fuse
from cudnnwrap.graph.passes.hoisting import hoist
from cudnnwrap.graph.passes.joining import join_slices
from cudnnwrap.graph.passes.launches import merge_launches
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.long_sums import split_long_sums
from cudnnwrap.graph.passes.masks import pack_masks
from cudnnwrap.graph.passes.materialize import choose_materialized
from cudnnwrap.graph.passes.memory import lifetimes, plan_arena
from cudnnwrap.graph.passes.online_softmax import sum_online
from cudnnwrap.graph.passes.packing import pack_weights
from cudnnwrap.graph.passes.padding import pad_channels, pad_matrices
from cudnnwrap.graph.passes.product_fusion import fuse_into_products
from cudnnwrap.graph.passes.pruning import prune_outputs
from cudnnwrap.graph.passes.reshapes import move_reshapes
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.step import LoweredGraph, MemoryRef
from cudnnwrap.handler import Handler


@collector_paused()
def lower(
    handler: Handler,
    inputs: Sequence[Node],
    results: Sequence[Node],
    assignments: Sequence[Assignment] = (),
    *,
    fused: bool = True,
    for_plan: bool = False,
) -> LoweredGraph:
    """The steps that compute `results`, and then do the `assignments`. Sizes may be symbolic.

    Args:
        handler: says what the device can do.
        inputs: placeholders.
        results: nodes that depend on no other placeholders.
        assignments: pairs of an input and its new value.
        fused: False makes each op a step of its own.
        for_plan: whether it will be replayed on memory of its own. Its inputs are then those that
            it needs, followed by its `hoisted` values.
    """
    targets = [target for target, _ in assignments]
    roots = [*results, *(value for _, value in assignments)]

    # From nodes to nodes.
    roots = expand(roots)
    if not handler.info.parallel_scans:
        roots = split_long_sums(roots)
    roots = prune_outputs(roots)
    roots = assign_layouts(roots)
    roots = simplify(roots)
    folds_are_valid = None
    if fused and for_plan:
        roots, folds_are_valid = fold_scales(roots, targets)
    if fused:
        roots = join_slices(roots)
        roots = fuse_epilogues(roots, handler)
        roots = fold_taps(roots, handler.info.tensor_cores)
        roots = pad_channels(roots, handler.info.tensor_cores)
        roots = pad_matrices(roots, handler.info.tensor_cores)
        roots = move_reshapes(roots)
        roots = sum_online(roots, handler.info)
        roots = pack_masks(roots, handler.info)
        roots = fuse_into_products(roots, len(results), handler, for_plan)
    if fused and for_plan:
        roots = pack_weights(roots, targets, handler)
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
        steps = merge_launches(steps, handler.kernels.launch_fraction)
    on_side_branch = [False] * len(steps)
    if fused and for_plan and handler.info.branches:
        on_side_branch = choose_side_branch(steps)

    refs = list(map(MemoryRef.of, results))
    kept = list(dict.fromkeys([*inputs, flag, *(ref.base for ref in refs)]))
    in_memory = list(dict.fromkeys([*kept, *(ref.base for x in steps for ref in x.operands)]))
    numbers = {node: number for number, node in enumerate(in_memory)}
    first_result = len(inputs) + 1
    return LoweredGraph(
        inputs=list(inputs),
        steps=steps,
        on_side_branch=on_side_branch,
        numbers=numbers,
        layouts=[node.descriptor for node in in_memory],
        first_temporary=len(kept),
        lifetimes=lifetimes(steps, in_memory[len(kept) :], on_side_branch),
        results=[(numbers[ref.base], ref.offset, ref.descriptor) for ref in refs],
        result_sizes=[node.descriptor.nbytes for node in kept[first_result:]],
        has_plain_results=all(
            numbers[ref.base] == number and ref.offset == 0
            for number, ref in enumerate(refs, first_result)
        ),
        assigned=[numbers[target] for target, _ in assignments],
        can_fault=any(node.op.can_fault(node) for node in materialized.nodes),
        input_checks=[
            (numbers[checked], node.op)
            for node in materialized.nodes
            if isinstance(node.op, CheckIndices) and (checked := _checked_input(node)) is not None
        ],
        hoisted=hoisted,
        folds_are_valid=folds_are_valid,
        has_foreign_calls=any(isinstance(x.op, (Launch, CollectiveOp)) for x in materialized.nodes),
    )


def link(handler: Handler, graph: LoweredGraph, timed: bool = False) -> Program:
    """Prepares each step as an operation of level 1, and gives each value its place in memory.

    With `timed`, each operation is the fastest that the handler can find.
    """
    operations = [step.prepare(handler) for step in graph.steps]
    if timed:
        with handler._runtime.outside_capture():
            operations = [handler.fastest(operation) for operation in operations]
    return Program(handler, graph, operations, plan_arena(graph, operations))


def _checked_input(check: Node) -> Node | None:
    """The input whose elements a check sees, all of them and nothing else."""
    (indices,) = check.inputs
    if isinstance(indices.op, Cast):
        (indices,) = indices.inputs
    is_whole = isinstance(indices.base.op, Input) and indices.size == indices.base.size
    return indices.base if is_whole else None
