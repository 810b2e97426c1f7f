"""The update of a group's parameters: decay and rule in one `cw.update`, then the projection."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cudnnwrap as cw
from layers.trainers.accumulation import UpdateMask
from layers.trainers.group import ParamGroup
from layers.trainers.limits import Gradients
from layers.trainers.settings import Projection, widened

_SHARED_SETTINGS = "maximize", "l1_decay", "weight_decay"


def _only_lr(steps: Any, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return (settings["lr"],)


class Rule(NamedTuple):
    """A formula of `cw.updates`, and what it takes after the gradient."""

    formula: Callable[..., tuple[Any, ...]]
    rates: Callable[[Any, Mapping[str, Any]], tuple[Any, ...]] = _only_lr
    """A formula of the step counts, which include this step, and the group's settings by name.

    Each of its results is one number, or one for each parameter of the group.
    """
    settings: tuple[str, ...] = ()
    """The names of the group's settings that the formula takes as keywords."""
    decoupled: bool = False
    """Whether weight decay shrinks the weight, rather than adding to the gradient."""


def update(
    group: ParamGroup,
    indices: Sequence[int],
    rule: Rule,
    gradients: Gradients,
    mask: UpdateMask,
    counts_step: bool = False,
) -> None:
    """Updates the group's parameters at `indices`, but none whose `mask` is false on the device.

    With `counts_step`, it first adds 1 to all of the group's step counts.
    """
    variables: list[cw.Variable] = []
    operands, members = [], []
    for index in indices:
        parameter, state = group.parameters[index], group.written[index]
        variables += state
        operands.append(gradients[parameter])
        if parameter in mask:
            operands.append(mask[parameter])
        members.append((index, len(state), parameter in mask))
    # The counts come between the two lists, whichever of them they are in.
    if counts_step:
        variables.append(group.steps)
    else:
        operands.insert(0, group.steps)
    cw.update(
        _group_values,
        variables,
        *operands,
        *group.on_device.values(),
        members=tuple(members),
        counts_step=counts_step,
        rule=rule,
        on_device=tuple(group.on_device),
        constants=group.constants,
    )
    if group.project is not None:
        for index in indices:
            _apply_projection(group, index, mask.get(group.parameters[index]))


def _group_values(
    *values: Any,
    members: tuple[tuple[int, int, bool], ...],
    counts_step: bool,
    rule: Rule,
    on_device: tuple[str, ...],
    constants: tuple[tuple[str, float], ...],
) -> list[Any]:
    """The formula of `update`.

    Args:
        *values: each member's variables; the step counts; each member's gradient and mask; and
            the settings that `on_device` names.
        members: for each parameter its index, its number of variables, and whether it has a mask.
        counts_step: whether the step counts are to be raised, and returned as the last value.
        rule: the trainer's.
        on_device: the names of the settings that are read from their variables.
        constants: the other settings, each with its name.
    """
    given = iter(values)
    states = [[next(given) for _ in range(count)] for _, count, _ in members]
    steps = next(given) + 1 if counts_step else next(given)
    settings = dict(constants) | dict(zip(on_device, values[-len(on_device) :]))
    rates = rule.rates(steps, settings)
    options = {name: settings[name] for name in (*_SHARED_SETTINGS, *rule.settings)}
    results: list[Any] = []
    for (index, count, has_mask), state in zip(members, states):
        own_rates = [cw.take(rate, index) if rate.ndim else rate for rate in rates]
        new = _new_values(
            *state,
            next(given),
            settings["lr"],
            *own_rates,
            count=count,
            rule=rule.formula,
            decoupled=rule.decoupled,
            **options,
        )
        if has_mask:
            is_due = next(given)
            new = tuple(cw.where(is_due, value, old) for value, old in zip(new, state))
        results += new
    return [*results, steps] if counts_step else results


def _new_values(*values: Any, count: int, **options: Any) -> tuple[Any, ...]:
    """The new values of the `count` variables with which `values` begin.

    These are the parameter, its master copy if it has a half type, and its moments. The gradient,
    the learning rate and the rule's rates follow.
    """
    if not values[0].dtype.is_half:
        return _decayed_rule(*values, count=count, **options)
    half, master, *others = values
    # Where the two disagree, the parameter has been assigned or loaded since the last update.
    weight = cw.where(cw.equal(master.astype(half.dtype), half), master, widened(half))
    weight, *moments = _decayed_rule(weight, *others, count=count - 1, **options)
    return weight, weight, *moments


def _decayed_rule(
    *values: Any,
    count: int,
    rule: Callable[..., tuple[Any, ...]],
    decoupled: bool,
    maximize: bool,
    l1_decay: float,
    weight_decay: float,
    **settings: float,
) -> tuple[Any, ...]:
    """The new weight and moments: `rule` applied after `maximize` and the two decays."""
    weight, (gradient, lr, *rates) = values[0], values[count:]
    gradient = gradient.astype(weight.dtype)
    gradient = cw.updates.decayed(
        -gradient if maximize else gradient, weight, l1_decay, 0 if decoupled else weight_decay
    )
    if decoupled:
        weight = cw.updates.shrunk(weight, lr, weight_decay)
    return rule(weight, *values[1:count], gradient, *rates, **settings)


def _apply_projection(group: ParamGroup, index: int, is_due: cw.Tensor | None) -> None:
    assert group.project is not None
    parameter, master = group.parameters[index], group.masters[index]
    weights = (parameter,) if master is None else (parameter, master)
    projected = _projected(group.project, weights[-1])
    for weight in weights:
        weight.assign(projected if is_due is None else cw.where(is_due, projected, weight))


def _projected(project: Projection, parameter: cw.Variable) -> cw.Tensor:
    """The result of the user's `project`, once it is known to fit the parameter."""
    result = project(parameter.detach())
    if not isinstance(result, cw.Tensor) or result.shape != parameter.shape:
        got = f"shape {result.shape}" if isinstance(result, cw.Tensor) else type(result).__name__
        raise cw.ShapeError(f"project must return a tensor of shape {parameter.shape}; got {got}")
    return result
