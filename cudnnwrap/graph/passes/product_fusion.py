"""Moves the elementwise work after a product into it, on a device that generates its products.

That is a bias, an activation, a residual sum, or any other expression whose result would be stored
anyway. Each op still rounds as it did, so the bits stay the same.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from cudnnwrap.base.sizes import Size
from cudnnwrap.graph.choice import NO_CHOICE
from cudnnwrap.graph.node import Node, Op, ancestry
from cudnnwrap.graph.op_kinds import FusibleOp, LibraryCall, Product
from cudnnwrap.graph.ops.constants import Constant
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.fused_product import Fused
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite, users_of
from cudnnwrap.graph.scope import in_scope
from cudnnwrap.graph.step import scopes_of
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.fused_product import (
    EpilogueOperand,
    Extent,
    ProductEpilogue,
    variable,
)

_MOST_NODES = 64
"""Of one epilogue, which keeps it quick to compile."""


class _Match(NamedTuple):
    """A product with the nodes after it, up to `last`."""

    product: Node
    last: Node
    views: tuple[Op, ...]
    """They give the product the shape and layout of `last`."""
    epilogue: ProductEpilogue
    operands: list[Node]
    nodes: list[Node]
    """All that the epilogue computes."""


def fuse_into_products(
    roots: Sequence[Node], results: int, handler: Handler, for_plan: bool
) -> list[Node]:
    """The first `results` roots are returned to the caller, and the others are assigned."""
    if not (fuser := handler.cudnn.fused_products):
        return list(roots)
    nodes = ancestry(roots)
    products = {x: x.op for x in nodes if isinstance(x.op, Product) and x.op.choice is NO_CHOICE}
    if not products:
        return list(roots)
    graph, matches = _Graph(nodes, roots, results), {}
    for product, op in products.items():
        match = _Epilogue(graph, product).longest()
        if not (match and fuser.can_fuse(match.epilogue)):
            continue
        if for_plan or fuser.is_large(op.call([x.descriptor for x in (*product.inputs, product)])):
            matches[match.last] = match
            graph.taken.update(match.nodes)

    def fused(node: Node, new: Rewritten) -> Node | None:
        if node not in matches:
            return None
        product, _, views, epilogue, operands, inside = matches[node]
        scopes = scopes_of(x for x in inside if not x.op.is_view)
        op = Fused(products[product], product.shape, epilogue, scopes=scopes)
        return _viewed(in_scope(product.scope, op, *map(new, [*product.inputs, *operands])), views)

    return rewrite(roots, fused) if matches else list(roots)


class _Graph:
    def __init__(self, nodes: list[Node], roots: Sequence[Node], results: int) -> None:
        self.nodes, self.users = nodes, users_of(roots)
        self.position = {node: at for at, node in enumerate(nodes)}
        read = [*roots[:results]]
        read += [x for node in nodes if isinstance(node.op, LibraryCall) for x in node.inputs]
        self.in_memory = {x.base for x in read}
        # What only feeds assignments, as a trainer's rule does, belongs in their kernel.
        self.needed = set(ancestry(read))
        self.taken: set[Node] = set()
        """The nodes that are in an epilogue already."""

    def is_shared_sum(self, node: Node) -> bool:
        """Whether it is a sum with several users, as in a residual stream. Such a sum is stored."""
        unrounded = node.inputs[0] if isinstance(node.op, Cast) and node.dtype.is_half else node
        return unrounded.op.name == "add" and self._readers(node) > 1

    def _readers(self, node: Node) -> int:
        """How many nodes use its elements, also through views and through a widening cast."""
        return sum(
            self._readers(x) if x is not None and (x.op.is_view or _widens(x)) else 1
            for x in self.users[node]
        )

    def is_stored(self, node: Node) -> bool:
        is_fusible = isinstance(node.op, FusibleOp)
        return not is_fusible or node in self.in_memory or self.is_shared_sum(node)


class _Epilogue:
    """Follows a product's users in order, for as long as an epilogue can compute them."""

    def __init__(self, graph: _Graph, product: Node) -> None:
        assert isinstance(product.op, Product)
        self._graph, self._product = graph, product
        self._channels = product.shape[product.op.channel_axis]
        self._values = {product: variable(0, product.dtype)}
        self._views: dict[Node, tuple[Op, ...]] = {product: ()}
        """For each node that depends on the product, the views on the way to it."""
        self._operands: dict[Node, EpilogueOperand] = {}

    def longest(self) -> _Match | None:
        graph, node, best = self._graph, self._product, None
        waiting: list[int] = []
        """The positions of the users that are not in the epilogue yet."""
        while None not in graph.users[node] and len(self._values) < _MOST_NODES:
            for user in graph.users[node]:
                if user is not None and graph.position[user] not in waiting:
                    heapq.heappush(waiting, graph.position[user])
            node = graph.nodes[heapq.heappop(waiting)]
            if node in graph.taken or node not in graph.needed or not self._add(node):
                break
            if not waiting:  # nothing else reads the nodes before this one
                best = self._ending_at(node) or best
        return best

    def _add(self, node: Node) -> bool:
        before = next(x for x in node.inputs if x in self._views)
        if node.op.is_view and _keeps_order(node):
            self._values[node] = self._values[before]
            self._views[node] = (*self._views[before], node.op)
            return True
        self._views[node] = self._views[before]
        return self._computed(node) is not None

    def _computed(self, node: Node) -> Expr | None:
        if not isinstance(node.op, (Cast, Elementwise)) or node.dtype.is_complex:
            return None
        elements = {}
        for x in node.inputs:
            if (element := self._element(x, node)) is None:
                return None
            elements[x] = element
        self._values[node] = node.op.element(node, (), lambda x, _: elements[x])
        return self._values[node]

    def _element(self, x: Node, user: Node) -> Expr | None:
        """The element of an input, if the epilogue can have it at no cost."""
        graph, op, steps = self._graph, x.base.op, _steps(x)
        is_in_order = steps == _steps(user)
        if x in self._values:
            return self._values[x] if is_in_order else None
        if isinstance(op, Constant) and op.dtype is x.dtype and not isinstance(op.value, Size):
            return scalar.constant(op.value, x.dtype)
        if not any(step for _, step in steps):
            return self._operand(x, Extent.SCALAR)
        if steps == [(n, int(step == 1)) for n, step in _steps(user)]:
            return self._operand(x, Extent.PER_CHANNEL) if (self._channels, 1) in steps else None
        if not is_in_order:
            return None
        if graph.is_stored(x.base):
            return self._operand(x, Extent.FULL)
        if x.base in graph.taken or not (len(graph.users[x]) == 1 or _widens(x)):
            return None
        if x.op.is_view:
            return self._element(x.inputs[0], x.inputs[0]) if _keeps_order(x) else None
        return self._computed(x)

    def _operand(self, x: Node, extent: Extent) -> Expr:
        new = EpilogueOperand(variable(len(self._operands) + 1, x.dtype), extent)
        return self._operands.setdefault(x, new).variable

    def _ending_at(self, last: Node) -> _Match | None:
        graph, product, value = self._graph, self._product, self._values[last]
        operands = tuple(self._operands.values())
        has_residual = any(x.extent is Extent.FULL for x in operands)
        is_stored = last in graph.in_memory or (has_residual and graph.is_shared_sum(last))
        if not is_stored or last.dtype is not product.dtype:
            return None
        (result,) = assign_layouts([_viewed(product, self._views[last])])
        if result.descriptor != last.descriptor:
            return None
        nodes = [x for x in self._values if not _widens(x)]
        epilogue = ProductEpilogue(value, operands)
        return _Match(product, last, self._views[last], epilogue, list(self._operands), nodes)


def _viewed(x: Node, views: Sequence[Op]) -> Node:
    for view in views:
        x = view(x)
    return x


def _steps(x: Node) -> list[tuple[int, int]]:
    """The extent and the stride of each axis that has several elements."""
    return [(n, step) for n, step in zip(x.shape, x.descriptor.strides) if n != 1]


def _keeps_order(view: Node) -> bool:
    """Whether a view has all the elements of a dense input, each once and in the same place."""
    source, *others = view.inputs
    return (
        not others
        and view.dtype is source.dtype
        and view.size == source.size
        and all(x.descriptor.is_dense and not x.descriptor.origin for x in (source, view))
    )


def _widens(x: Node) -> bool:
    return isinstance(x.op, Cast) and x.inputs[0].dtype.is_half
