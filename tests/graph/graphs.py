"""Small graphs for the tests of single passes."""

import cudnnwrap as cw
from cudnnwrap.base.descriptors import dense
from cudnnwrap.graph.compile import lower
from cudnnwrap.graph.node import ChangeRate, Input, ancestry, placeholder
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.simplify import simplify


def an_input(*shape, dtype=cw.DataType.FLOAT32, order=None, changes=ChangeRate.EVERY_CALL):
    return placeholder(dense(shape, dtype, order), changes)


def laid_out(*roots):
    """The graph as the passes after `simplify` get it."""
    return simplify(assign_layouts(roots))


def op_names(roots):
    """Of the nodes that compute something, oldest first."""
    return [x.op.name for x in ancestry(roots) if x.inputs and not x.op.is_view]


def labels(handler, results, assignments=(), **options):
    """Of the steps that the graph compiles to."""
    roots = [*results, *(node for pair in assignments for node in pair)]
    inputs = [node for node in ancestry(roots) if isinstance(node.op, Input)]
    return [x.label for x in lower(handler, inputs, results, assignments, **options).steps]
