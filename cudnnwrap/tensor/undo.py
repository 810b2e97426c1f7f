"""For trainers: takes back what a forward pass wrote, such as running statistics.

A trainer learns only after the backward pass that it must skip a step. So a layer notes the
earlier `values` of its variables in its output's history, and the trainer finds them from the loss.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.handler import Handler
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.context import TensorContext, context_for
from cudnnwrap.tensor.modes import modes, setting
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

__all__ = ["back_up", "enable", "is_enabled", "note", "values"]

T = TypeVar("T")
_enabled = weakref.WeakSet[TensorContext]()
_serials = itertools.count()


class _Earlier(NamedTuple):
    variable: Variable
    value: Tensor
    recorded: Any
    """What the open recording, if any, had assigned to it by then."""
    serial: int

    def is_outdated(self) -> bool:
        if modes.tracer is not None:
            return bool(modes.tracer.assigned.get(self.variable) != self.recorded)
        return self.variable._current()._buffer() is not self.value._buffer()


@dataclass(frozen=True, eq=False)
class _Note:
    """The derivative of a copy, which carries earlier values along in the tape."""

    earlier: Sequence[_Earlier]

    def __call__(self, inputs: Any, cotangents: Any, wanted: Any) -> Any:
        return cotangents


def enable(handler: Handler) -> None:
    """Keep earlier values on `handler` from now on. In a plain call each costs a copy."""
    _enabled.add(context := context_for(handler))
    context.keeps_earlier_values = True


def is_enabled() -> bool:
    """Whether `values` may give any: after `enable`, and within an `autocast` to float16."""
    return modes.gradients and (modes.autocast is DataType.FLOAT16 or bool(_enabled))


def values(variables: Iterable[object]) -> list[_Earlier]:
    """The present values of those of `variables` that are Variables, for a later `note`."""
    if not is_enabled():
        return []
    assigned = {} if modes.tracer is None else modes.tracer.assigned
    return [
        _Earlier(x, x.detach(), assigned.get(x), next(_serials))
        for x in variables
        if isinstance(x, Variable)
        and (modes.autocast is DataType.FLOAT16 or x._context.keeps_earlier_values)
    ]


def note(output: T, earlier: Sequence[_Earlier]) -> T:
    """`output`, whose tensors' history now holds those `earlier` values that were overwritten."""
    if not (outdated := [each for each in earlier if each.is_outdated()]):
        return output

    def noted(leaf: Any) -> Any:
        if type(leaf) is not Tensor or not leaf.dtype.is_inexact or leaf.is_symbolic:
            return leaf
        result = leaf.detach()
        result._grad_edge = tape.TapeEntry([leaf], 1, _Note(outdated), (lambda same: same, ())), 0
        result._versions = leaf._versions
        return result

    result: T = tree.mapped(noted, output)
    return result


def back_up(loss: Tensor, done: Iterable[Variable] = ()) -> tuple[Variable, ...]:
    """The variables that were written on the way to `loss`, except for those that are `done`.

    The `backup` of each is then a Variable with its value before the first of these writes.
    """
    pulls = [call.pull for call in tape.entries_behind(loss._current())]
    earlier = [each for pull in pulls if isinstance(pull, _Note) for each in pull.earlier]
    seen, found = set(done), []
    for variable, value, _, _ in sorted(earlier, key=lambda each: each.serial):
        if variable not in seen:
            if variable.backup is None:
                with setting("tracer", None):
                    zeros = np.zeros(variable.shape, variable.dtype)
                    variable.backup = Variable(zeros, None, False, handler=variable.handler)
            variable.backup.assign(value)
            seen.add(variable)
            found.append(variable)
    return tuple(found)
