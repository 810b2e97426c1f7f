"""Cuts long running sums into blocks, for a device whose cumsum adds each line in order."""

from collections.abc import Sequence

from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.prefix_sum import Cumsum, in_blocks
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite


def split_long_sums(roots: Sequence[Node]) -> list[Node]:
    """It comes before the layouts are assigned."""
    if not any(isinstance(node.op, Cumsum) for node in ancestry(roots)):
        return list(roots)

    def split(node: Node, new: Rewritten) -> Node | None:
        return in_blocks(new(node.inputs[0])) if isinstance(node.op, Cumsum) else None

    return rewrite(roots, split)
