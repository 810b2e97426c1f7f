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
    decoupled: bool = False
    """Whether weight decay shrinks the weight, rather than adding to the gradient."""


def update(
    group: ParamGroup, index: int, rule: Rule, gradient: cw.Tensor, wanted: cw.Tensor | None
) -> None:
    """If `wanted` is given, the device decides by it whether anything changes."""
    parameter, master = group.parameters[index], group.masters[index]
    weights = (parameter,) if master is None else (parameter, master)
    variables = *weights, *group.moments[index]
    cw.update(
        _new_values if wanted is None else _if_wanted,
        variables,
        gradient,
        group.learning_rate,
        *(rate[index] if rate.ndim else rate for rate in rule.rates),
        *(() if wanted is None else (wanted,)),
        count=len(variables),
        rule=rule.formula,
        decoupled=rule.decoupled,
        **{name: group[name] for name in ("maximize", "l1_decay", "weight_decay", *rule.settings)},
    )
    if group.project is not None:
        projected = _projected(group.project, weights[-1])
        for weight in weights:
            weight.assign(projected if wanted is None else cw.where(wanted, projected, weight))


def _new_values(*values: Any, count: int, **options: Any) -> tuple[Any, ...]:
    """`values` begin with the `count` variables. A half parameter is followed by its master."""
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
    weight, (gradient, lr, *rates) = values[0], values[count:]
    gradient = gradient.astype(weight.dtype)
    gradient = cw.updates.decayed(
        -gradient if maximize else gradient, weight, l1_decay, 0 if decoupled else weight_decay
    )
    if decoupled:
        weight = cw.updates.shrunk(weight, lr, weight_decay)
    return rule(weight, *values[1:count], gradient, *rates, **settings)


def _if_wanted(*values: Any, **options: Any) -> tuple[Any, ...]:
    changes = zip(_new_values(*values[:-1], **options), values)
    return tuple(cw.where(values[-1], new, old) for new, old in changes)


def _projected(project: Projection, parameter: cw.Variable) -> cw.Tensor:
    result = project(parameter.detach())
    if not isinstance(result, cw.Tensor) or result.shape != parameter.shape:
        got = f"shape {result.shape}" if isinstance(result, cw.Tensor) else type(result).__name__
        raise cw.ShapeError(f"project must return a tensor of shape {parameter.shape}; got {got}")
    return result
