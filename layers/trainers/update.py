"""One parameter's update: decay and rule in a single pass, then the projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cudnnwrap as cw
from layers.trainers.group import ParamGroup
from layers.trainers.settings import Projection, widened


class Rule(NamedTuple):
    """A formula of `cw.updates`, and what it takes after the gradient."""

    formula: Callable[..., tuple[Any, ...]]
    rates: tuple[cw.Tensor, ...]
    """Each is one number, or one for each parameter of the group."""
    settings: tuple[str, ...] = ()
    """The names of the group's settings that the formula takes as keywords."""
    decoupled: bool = False
    """Whether weight decay shrinks the weight, rather than adding to the gradient."""


def update(
    group: ParamGroup, index: int, rule: Rule, gradient: cw.Tensor, mask: cw.Tensor | None
) -> None:
    """Updates the group's parameter at `index`, unless `mask` is false on the device."""
    parameter, master = group.parameters[index], group.masters[index]
    weights = (parameter,) if master is None else (parameter, master)
    variables = *weights, *group.moments[index]
    operands = [gradient, group.learning_rate]
    operands += [rate[index] if rate.ndim else rate for rate in rule.rates]
    if mask is not None:
        operands.append(mask)
    cw.update(
        _new_values if mask is None else _masked_values,
        variables,
        *operands,
        count=len(variables),
        rule=rule.formula,
        decoupled=rule.decoupled,
        **{name: group[name] for name in ("maximize", "l1_decay", "weight_decay", *rule.settings)},
    )
    if group.project is not None:
        projected = _projected(group.project, weights[-1])
        for weight in weights:
            weight.assign(projected if mask is None else cw.where(mask, projected, weight))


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


def _masked_values(*values: Any, **options: Any) -> tuple[Any, ...]:
    """As `_new_values`, but keeps the old values if the last of `values`, the mask, is false."""
    changes = zip(_new_values(*values[:-1], **options), values)
    return tuple(cw.where(values[-1], new, old) for new, old in changes)


def _projected(project: Projection, parameter: cw.Variable) -> cw.Tensor:
    """The result of the user's `project`, once it is known to fit the parameter."""
    result = project(parameter.detach())
    if not isinstance(result, cw.Tensor) or result.shape != parameter.shape:
        got = f"shape {result.shape}" if isinstance(result, cw.Tensor) else type(result).__name__
        raise cw.ShapeError(f"project must return a tensor of shape {parameter.shape}; got {got}")
    return result
