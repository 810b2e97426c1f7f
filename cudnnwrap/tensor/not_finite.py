"""`find_not_finite`: follows a NaN or an infinity back to the op that made it.

The first value that is not finite is often harmless, as in an attention mask. So the search starts
at the loss or a gradient, and goes back. At each op it runs that op again with finite operands, to
see which of them, if any, did the harm.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.graph.composed.basic import elementwise
from cudnnwrap.graph.ops.collective import exchange
from cudnnwrap.graph.scope import Scope
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.call import call, forward_of
from cudnnwrap.tensor.context import TensorContext, current_context
from cudnnwrap.tensor.functions.random import random_state
from cudnnwrap.tensor.impl import Function, Options
from cudnnwrap.tensor.modes import modes, no_grad, setting
from cudnnwrap.tensor.tensor import Tensor, filled, upload
from cudnnwrap.tensor.undo import Snapshot
from cudnnwrap.tensor.variable import Variable

_HARMLESS = 0.5
"""Takes the place of a value that is not finite. It is within the domain of nearly every op."""


@dataclass(frozen=True)
class NotFinite:
    """What `find_not_finite` found. Its `str` is a phrase for a message."""

    what: str
    """Such as "the gradient of sqrt" or "an input"."""
    where: str = ""
    """The op's scope, such as "blocks.0.norm (MyNorm)". Empty outside any."""
    layers: tuple[Any, ...] = ()
    """The layers that were running, innermost first."""
    is_op: bool = True
    """False for an input or a variable, which was not finite to begin with."""
    variable: Variable | None = None
    paths: tuple[str, ...] = ()
    """For each of `layers`, the dotted name under which it was called."""

    def __str__(self) -> str:
        if not self.is_op:
            return f"{self.what} was not finite to begin with"
        return f"{self.what}{f', in {self.where},' if self.where else ''} is not finite"


class _Op(NamedTuple):
    """A call with a result that is not finite."""

    serial: int
    function: Function
    operands: Sequence[Tensor]
    options: Options
    scope: Scope
    in_backward: bool

    def finding(self) -> NotFinite:
        forward = forward_of(self.function, self.options)
        function, options = forward or (self.function, self.options)
        name = dict(options)["name"] if function is elementwise else _name_of(function)
        what = f"the {'gradient' if forward else 'value'} of {name.lstrip('_')}"
        if self.in_backward and not forward:
            what += " in the backward pass"
        around = list(_layers_around(self.scope))
        layers, paths = tuple(x.owner for x in around), tuple(x.path for x in around)
        return NotFinite(what, str(self.scope), layers, paths=paths)


def _name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__.lower())


def _layers_around(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None:
        if scope.owner is not None:
            yield scope
        scope = scope.outer


class _Suspect(NamedTuple):
    """The elements of one operand that are NaN, or that are one of the infinities."""

    position: int
    elements: Array
    is_minus_infinity: bool


class _Monitor:
    """Sees each plain op. It keeps those whose results are not finite, and variables' values."""

    def __init__(self) -> None:
        self.makers: dict[Hashable, tuple[_Op, int]] = {}
        """For each tensor that is not finite, its op and which of the results it is."""
        self.in_backward = False
        self._snapshots: dict[TensorContext, list[Snapshot]] = {}
        self._serials = itertools.count()

    def __call__(
        self,
        function: Function,
        operands: Sequence[Tensor],
        options: Options,
        results: list[Tensor],
    ) -> None:
        op = _Op(next(self._serials), function, operands, options, modes.scope, self.in_backward)
        for number, result in enumerate(results):
            self.take_snapshots(result._context)
            # An op may give back its operand, and is then not that value's maker.
            if not _is_finite(result) and _key(result) not in map(_key, operands):
                self.makers.setdefault(_key(result), (op, number))

    def take_snapshots(self, context: TensorContext) -> None:
        """A snapshot shares its variable's memory, and is copied only if that is written."""
        if context not in self._snapshots:
            random_state(context.handler)
            self._snapshots[context] = [
                Snapshot(x, x.detach(), None, 0) for x in list(context.variables)
            ]

    def restore_variables(self) -> None:
        for snapshot in itertools.chain(*self._snapshots.values()):
            if snapshot.is_outdated():
                snapshot.variable.assign(snapshot.value)


def _key(x: Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`."""
    return x._content, x._descriptor


def _is_finite(x: Tensor) -> bool:
    return not x.dtype.is_inexact or x.is_symbolic or bool(np.isfinite(x.numpy()).all())


def find_not_finite(compute_loss: Callable[[], Tensor]) -> NotFinite | None:
    """Finds the op at which a loss, or its gradient by a variable, first became NaN or infinite.

    It runs the forward and the backward pass op by op, jitted functions too, and reads each result.
    So it is slow: call it once a step has gone wrong. Values that do no harm are not blamed, such
    as the `-inf` of a mask, or a NaN that `where` discards. Variables, their `grad` and the random
    state are left as they were.

    Args:
        compute_loss: a function without arguments that returns the loss. It must not call
            `backward()`, nor a trainer.

    Returns:
        None if the loss and all its gradients are finite. Otherwise an object whose `str` names the
        op and its layer, or the input or variable that was not finite to begin with.

    Example:
        >>> w = cw.Variable([0.0, 4.0])
        >>> print(cw.find_not_finite(lambda: cw.sqrt(w).sum()))
        the gradient of sqrt is not finite
    """
    if modes.tracer is not None:
        raise StateError(
            "find_not_finite reads values, so it cannot be called while jit records, nor inside "
            "vmap, scan, cond or checkpoint; call it outside"
        )
    if not callable(compute_loss):
        raise ArgumentTypeError(
            "find_not_finite takes a function that computes the loss, such as "
            f"lambda: loss(net(x), y); got {type(compute_loss).__name__}"
        )
    monitor = _Monitor()
    monitor.take_snapshots(current_context())
    try:
        with setting("monitor", monitor), setting("scope", Scope("")):
            not_finite = _first_not_finite(compute_loss, monitor)
        with no_grad():
            return None if not_finite is None else _origin(not_finite, monitor)
    finally:
        monitor.restore_variables()


def _first_not_finite(compute_loss: Callable[[], Tensor], monitor: _Monitor) -> Tensor | None:
    """The loss if it is not finite, or else the gradient that was the first not to be."""
    # `transforming` makes a jitted function run its Python.
    with setting("gradients", True), setting("transforming", True):
        loss = compute_loss()
        if not isinstance(loss, Tensor) or loss.is_symbolic:
            raise ArgumentTypeError(f"find_not_finite: the loss must be a tensor; got {loss!r:.80}")
        loss = loss._current()
    if not _is_finite(loss):
        return loss
    monitor.in_backward = True
    with no_grad(), setting("transforming", True):
        gradients = tape.gradients(loss, filled(loss._context, loss.shape, 1, loss.dtype), None)
    not_finite = {_key(g): g for g in gradients.values() if not _is_finite(g)}
    in_order = (not_finite[key] for key in (*monitor.makers, *not_finite) if key in not_finite)
    return next(in_order, None)


def _origin(value: Tensor, monitor: _Monitor) -> NotFinite:
    """Goes back from `value`, through the operands that made each result not finite."""
    elements, is_minus_infinity = ~np.isfinite(value.numpy()), False
    op: _Op | None = None
    unmasking: _Op | None = None  # the earliest op so far that turned -inf into anything else
    while _key(value) in monitor.makers:
        op, number = monitor.makers[_key(value)]
        if (suspect := _cause(op, number, elements)) is None:
            return op.finding()
        if suspect.is_minus_infinity and not is_minus_infinity:
            unmasking = op
        value, is_minus_infinity = op.operands[suspect.position], suspect.is_minus_infinity
        # An elementwise op tells which of the operand's elements matter.
        is_aligned = op.function is elementwise and value.shape == elements.shape
        elements = suspect.elements & elements if is_aligned else suspect.elements

    variable = value._variable
    is_number = value._content.storage.number is not None  # type: ignore[union-attr]
    is_mask = not value.requires_grad and np.isin(value.numpy(), [0, -np.inf]).all()
    if unmasking and is_mask:  # as for a softmax whose whole row is masked
        return unmasking.finding()
    if op and is_number:
        return op.finding()
    if variable is None:
        return NotFinite(f"the input {value.name!r}" if value.name else "an input", is_op=False)
    name = f"the variable {variable.name!r}" if variable.name else "a variable"
    return NotFinite(name, is_op=False, variable=variable)


def _cause(op: _Op, number: int, elements: Array) -> _Suspect | None:
    """What made these elements of a result not finite. None if it was the op itself."""
    arrays = {at: x.numpy() for at, x in enumerate(op.operands) if not _is_finite(x)}
    suspects = _suspects(arrays)
    if not suspects or op.function is exchange:  # the other ranks would not repeat a collective
        return next(iter(suspects), None)

    def harm(kept: _Suspect | None) -> Array:
        """Which of the elements are not finite, once all other suspects are replaced."""
        operands = list(op.operands)
        for at, array in arrays.items():
            replaced = array.copy()
            for suspect in suspects:
                if suspect.position == at and suspect is not kept:
                    replaced[suspect.elements] = _HARMLESS
            operands[at] = upload(operands[at]._context, replaced)
        result = call(Tensor, operands[0]._context, op.function, operands, op.options)[number]
        return np.asarray(~np.isfinite(result.numpy()) & elements)

    own = harm(None)
    for suspect in suspects:
        if (harm(suspect) & ~own).any():
            return suspect
    return None if own.any() else suspects[0]  # it may take two, as in inf - inf


def _suspects(arrays: dict[int, Array]) -> list[_Suspect]:
    """NaN comes first and `-inf` last, since that is most often meant."""
    nans, above, below = [], [], []
    for at, array in arrays.items():
        is_minus_infinity = np.asarray(array == -np.inf)
        nans.append(_Suspect(at, np.asarray(np.isnan(array)), False))
        above.append(_Suspect(at, np.asarray(np.isinf(array) & ~is_minus_infinity), False))
        below.append(_Suspect(at, is_minus_infinity, True))
    return [x for x in (*nans, *above, *below) if x.elements.any()]
