"""What the forward pass of a plain call saves, so that its backward pass need not repeat it.

The two are separate programs. Elementwise work is cheaper to repeat than to store, so only the
outputs of library calls and of long reductions are saved, and only if the derivative reads them.
A result is saved where it can take an input's place, as relu's can.
Under `jit` none of this is needed, since one graph holds both passes.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from cudnnwrap.base.descriptors import dense
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.node import Node, NodeFunction, NoDerivativeError, ancestry, placeholder
from cudnnwrap.graph.op_kinds import LibraryCall, Output
from cudnnwrap.graph.ops.layout import WithLayoutOf
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.fusion import LAUNCH_BOUND_SIZE
from cudnnwrap.graph.passes.rewriting import rewrite
from cudnnwrap.graph.passes.simplify import deduplicate
from cudnnwrap.library.backend import Info

SavedKey = tuple[int, int]
"""Names a value in any graph of one function: which reduction or call, and which output."""
RESULT = -1
"""In a key, it stands for the function itself."""


def with_saved_values(
    function: NodeFunction, inputs: Sequence[Node], info: Info
) -> tuple[Sequence[Node], dict[SavedKey, Node]]:
    """The outputs of `function(*inputs)`, and the values that its derivative will want."""
    outputs = deduplicate(expand(function(*inputs)))
    if not any(_is_costly(node, info) for node in ancestry(outputs)):
        return outputs, {}
    if (joined := _with_gradients(function, inputs, outputs)) is None:
        return outputs, {}
    outputs, gradients, keys = joined
    keys = {x: key for x, key in keys.items() if _is_saved(x, info)}
    return outputs, {keys[x]: x for x in _values_read(gradients, keys) if x in keys}


class Needs(NamedTuple):
    """What a derivative needs, beside the saved values. Both are positions."""

    unread_inputs: frozenset[int] = frozenset()
    results: tuple[int, ...] = ()
    """Those that it reads, in place of inputs."""


def needs_of_derivative(function: NodeFunction, inputs: Sequence[Node], info: Info) -> Needs:
    joined = _with_gradients(function, inputs, deduplicate(expand(function(*inputs))))
    if joined is None:
        return Needs()
    outputs, gradients, keys = joined

    def needs(results: Sequence[Node]) -> Needs:
        read = set(_values_read(gradients, {*results, *(x for x in keys if _is_saved(x, info))}))
        unread = frozenset(at for at, x in enumerate(inputs) if x not in read)
        return Needs(unread, tuple(at for at, y in enumerate(results) if y in read))

    plain, with_results = needs(()), needs(outputs)
    return with_results if with_results.unread_inputs > plain.unread_inputs else plain


def _with_gradients(
    function: NodeFunction, inputs: Sequence[Node], outputs: Sequence[Node]
) -> tuple[list[Node], list[Node], dict[Node, SavedKey]] | None:
    cotangents = [placeholder(dense(y.shape, y.dtype)) for y in outputs]
    try:
        gradients = pull_back(function, inputs, cotangents, [x.dtype.is_inexact for x in inputs])
    except NoDerivativeError:  # it is raised again if a backward pass gets here
        return None
    return _joined(outputs, gradients)


def _values_read(gradients: Sequence[Node], saved: Container[Node]) -> list[Node]:
    def inputs_read(node: Node) -> Sequence[Node]:
        if node in saved:
            return ()
        return node.inputs[:-1] if isinstance(node.op, WithLayoutOf) else node.inputs

    return ancestry(gradients, inputs_read)


def from_saved_values(
    outputs: Sequence[Node], gradients: Sequence[Node], saved: Mapping[SavedKey, Node]
) -> list[Node]:
    """The `gradients`, reading the nodes in `saved` where they would compute those values.

    `outputs` are those of the forward function, and must have been built before the gradients.
    """
    outputs, gradients, keys = _joined(outputs, gradients)
    named = [*keys.items(), *((y, (RESULT, at)) for at, y in enumerate(outputs))]
    replacements = {node: saved[key] for node, key in named if key in saved}
    return rewrite(gradients, lambda node, _: replacements.get(node))


def _joined(
    outputs: Sequence[Node], gradients: Sequence[Node]
) -> tuple[list[Node], list[Node], dict[Node, SavedKey]]:
    """Both as one graph with no repeated work, and the keys of the values that could be saved."""
    roots = deduplicate(expand([*outputs, *gradients]))
    outputs, gradients = roots[: len(outputs)], roots[len(outputs) :]
    steps = [node for node in ancestry(outputs) if isinstance(node.op, (Reduce, LibraryCall))]
    positions = {node: at for at, node in enumerate(steps)}
    keys = {}
    for node in ancestry(roots):
        if isinstance(node.op, Output) and node.inputs[0] in positions:
            keys[node] = positions[node.inputs[0]], node.op.number
        elif node in positions and node.size:
            keys[node] = positions[node], 0
    return outputs, gradients, keys


def _is_saved(node: Node, info: Info) -> bool:
    return isinstance(node.op, Output) or _is_costly(node, info)


def _is_costly(node: Node, info: Info) -> bool:
    if isinstance(node.op, Reduce):  # on a GPU, even a short one may take a launch
        return info.asynchronous or node.inputs[0].size > LAUNCH_BOUND_SIZE
    return isinstance(node.op, LibraryCall)
