"""A trace: what is left of a recording, from which the call can be done again without Python."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.core.collector import collector_paused
from cudnnwrap.core.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentTypeError, StateError
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.guards import PLAIN, Guard, identity
from cudnnwrap.tensor.jit.observer import Observer
from cudnnwrap.tensor.jit.recording import Kind, Recording
from cudnnwrap.tensor.modes import setting
from cudnnwrap.tensor.session import Session
from cudnnwrap.tensor.tape import Backward, Barrier, Gradient
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

_INTO_CALL = Barrier(
    "backward() inside a jitted function reached an argument that has a history outside it; "
    "pass its detach(), or compute it inside the function"
)
_OUT_OF_CALL = Barrier(
    "backward() reached the result of a jitted function, which keeps no history; "
    "call backward() inside the function, or use the result's detach()"
)


def layout_of(value: Tensor | Array) -> TensorDescriptor:
    if isinstance(value, Tensor):
        return value.descriptor
    return dense(value.shape, DataType.of(value.dtype))


def is_data(leaf: object) -> bool:
    """Whether an argument is copied in at each call, rather than built into the plan."""
    return type(leaf) is Tensor or isinstance(leaf, np.ndarray)


class Computed(NamedTuple):
    """Stands for the plan's result `number`."""

    number: int
    differentiable: bool


class Trace:
    """One recorded call of `function`, whose flattened arguments are `structure` and `leaves`."""

    @collector_paused()
    def __init__(
        self,
        session: Session,
        function: Callable[..., Any],
        structure: tree.Structure,
        leaves: Sequence[Any],
        names: Sequence[str],
    ) -> None:
        observer = Observer()
        recording = Recording(session, observer)
        returned = _record(recording, observer, function, structure, leaves, names)
        self.guards, self.calls = observer.guards, 1
        self._arguments = [leaf for leaf in leaves if not is_data(leaf)]  # their ids are keys
        self._writes, self.changed_by_call = self.guards.changes()
        returns: list[Any] = []
        self._structure = tree.flatten(returned, returns)
        # A returned array is built in too, and may have been computed from a guarded one.
        if not (recording.fixed_an_array or any(isinstance(x, np.ndarray) for x in returns)):
            observer.trust_arrays()

        results: list[Node] = []

        def computed(tensor: Tensor) -> Computed:
            results.append(recording.node_of(tensor))
            return Computed(len(results) - 1, tensor.requires_grad)

        self._returns = [computed(x) if type(x) is Tensor else _static(x) for x in returns]
        self._note_gradients(recording, computed)

        targets = list(map(recording.initial, recording.assigned))
        roots = simplify([*results, *recording.assigned.values()])
        self.assignments = list(zip(targets, roots[len(results) :]))
        # A result that is only a view of an input must be set aside before variables are written.
        self.results = [
            copy(x) if x.base in recording.sources else x for x in roots[: len(results)]
        ]
        nodes = ancestry([*self.results, *itertools.chain(*self.assignments)])
        self.sources = {x: recording.sources[x] for x in nodes if x in recording.sources}
        self.inputs = list(self.sources.values())
        self.written = list(recording.assigned)
        self._describe(nodes)

    def _note_gradients(self, recording: Recording, computed: Callable[[Tensor], Computed]) -> None:
        """Keeps the net effect on gradients, and on the record of which have been stepped on."""
        carriers = dict(recording.stand_ins.values())
        self._stepped_on = [real for source, real in carriers.items() if source.applied]
        self._gradients: list[tuple[Gradient, Computed | None, list[Gradient | Backward]]] = []
        for real, first, last in recording.gradients.values():
            guard = Guard("which gradients exist", real.signature, real.signature(), operator.eq)
            self.guards.always.append(guard)
            if last.tensor is not first:
                result = None if last.tensor is None else computed(last.tensor)
                self._gradients.append((real, result, [carriers.get(s, s) for s in last.sources]))

    def _describe(self, nodes: Sequence[Node]) -> None:
        number = {node: position for position, node in enumerate(nodes)}
        self._lines: list[tuple[Hashable, str | Node]] = []
        for node in nodes:
            if source := self.sources.get(node):
                key: Hashable = source.kind, source.key, node.descriptor
                self._lines.append((key, f"{source.kind.value}, of shape {node.shape}"))
            else:
                inputs = tuple(number[x] for x in node.inputs)
                self._lines.append(((node.op, node.descriptor, inputs), node))
        outputs = (*self.results, *itertools.chain(*self.assignments))
        self._lines.append((tuple(number[x] for x in outputs), "what is returned or assigned"))
        self.fingerprint = tuple(key for key, _ in self._lines)
        """Equal for traces that one plan can serve."""

    def difference(self, earlier: "Trace") -> str | None:
        """What this call did that an earlier one did not."""
        for (key, now), (earlier_key, then) in zip(self._lines, earlier._lines):
            if key != earlier_key:
                return f"{now} changed" if str(now) == str(then) else f"{then} became {now}"
        if self._structure != earlier._structure:
            return "the structure of the result changed"
        for leaf, earlier_leaf in zip(self._returns, earlier._returns):
            if _comparable(leaf) != _comparable(earlier_leaf):
                return f"the returned {earlier_leaf!r} became {leaf!r}"
        return None

    def finish(self, results: Sequence[Tensor]) -> Any:
        """Leave the gradients as the plain call would have, and build what it returns."""
        if self._gradients or self._stepped_on:
            self._update_gradients(results)
        for write in self._writes:
            write()
        leaves: list[Any] = []
        for leaf in self._returns:
            if type(leaf) is Computed:
                results[leaf.number].origin = (_OUT_OF_CALL, 0) if leaf.differentiable else None
                leaves.append(results[leaf.number])
            else:
                leaves.append(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        return tree.rebuild(self._structure, iter(leaves))

    def _update_gradients(self, results: Sequence[Tensor]) -> None:
        for gradient in self._stepped_on:
            for source in gradient.sources:
                source.applied = True
                source.release()
        models = {model for _, _, models in self._gradients for model in models}
        sources = {
            model: model.sources if isinstance(model, Gradient) else (Backward(model.applied),)
            for model in models
        }
        for gradient, result, its_models in self._gradients:
            gradient.tensor = None if result is None else results[result.number]
            gradient.sources = tuple({s: None for model in its_models for s in sources[model]})


def _record(
    recording: Recording,
    observer: Observer,
    function: Callable[..., Any],
    structure: tree.Structure,
    leaves: Sequence[Any],
    names: Sequence[str],
) -> Any:
    stand_ins = list(leaves)
    for position, (leaf, name) in enumerate(zip(leaves, names)):
        if is_data(leaf):
            node = recording.input(Kind.ARGUMENT, position, position, layout_of(leaf), name)
            stand_ins[position] = tensor = recording.tensor(node)
            tensor.origin = (_INTO_CALL, 0) if getattr(leaf, "origin", None) else None
        else:
            observer.walk(leaf, name)
    observer.walk(function, getattr(function, "__name__", type(function).__name__))
    arguments = args, kwargs = tree.rebuild(structure, iter(stand_ins))
    with setting("recording", recording), observer.following():
        returned = function(*args, **kwargs)
    after: list[Any] = []
    if tree.flatten(arguments, after) != structure or any(map(operator.is_not, after, stand_ins)):
        raise StateError(
            "a jitted function changed a list or dict among its arguments, which the caller "
            "would never see; return the new one"
        )
    recording.settle_arrays()
    return returned


def _static(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not isinstance(leaf, (Variable, *PLAIN)):
        raise ArgumentTypeError(
            "a jitted function returns tensors, arrays and plain values, in tuples, lists and "
            f"dicts; got {type(leaf).__name__}"
        )
    return leaf


def _comparable(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    return leaf if type(leaf) is Computed else identity(leaf)
