"""The update rules and weight decay, in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, dense, require_dense
from cudnnwrap.base.enums import DataType, TrainMode
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.ir.expr.scalar import constant
from cudnnwrap.ir.formulas import updates as formulas
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder


class _Rule(NamedTuple):
    formula: Callable[..., tuple[Any, ...]]
    state: tuple[str, ...]
    defaults: dict[str, float]


_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_RULES = {
    TrainMode.SGD: _Rule(
        formulas.momentum_sgd, ("velocity",), {"momentum": 0, "dampening": 0, "nesterov": False}
    ),
    TrainMode.ADAM: _Rule(formulas.adam, ("mean", "square"), _ADAM),
    TrainMode.ADAMW: _Rule(formulas.adam, ("mean", "square"), _ADAM | {"weight_decay": 0.01}),
    TrainMode.ADAGRAD: _Rule(formulas.adagrad, ("square",), {"eps": 1e-10}),
    TrainMode.ADADELTA: _Rule(
        formulas.adadelta, ("square", "delta_square"), {"rho": 0.9, "eps": 1e-6}
    ),
}
_WITHOUT_MOMENTUM = _Rule(formulas.sgd, (), {})
_Settings = tuple[Callable[..., tuple[Any, ...]], tuple[str, ...], tuple[tuple[str, float], ...]]


def update(mode: TrainMode, weight: TensorDescriptor, given: dict[str, float]) -> CallSpec:
    rule = _RULES[TrainMode.require(mode, "mode")]
    require_dense("update", weight=weight)
    if unknown := given.keys() - rule.defaults.keys():
        raise ArgumentTypeError(f"{mode!r} takes {', '.join(rule.defaults)}; got {min(unknown)}")
    settings = {
        name: number(x, name, 0, 1e30 if name == "weight_decay" else 1)
        for name, x in (rule.defaults | given).items()
    }
    if 1 in (settings.get("beta1"), settings.get("beta2")):
        raise ArgumentError("beta1 and beta2 must be below 1")
    if settings.get("nesterov") and (settings["dampening"] or not settings["momentum"]):
        raise ArgumentError("nesterov needs a momentum, and no dampening")
    if settings.get("momentum") == 0:
        rule, settings = _WITHOUT_MOMENTUM, {}
    wide = weight.dtype.widened
    state = dict.fromkeys(rule.state, dense(weight.shape, wide, weight.order))
    if rule.formula in (formulas.adam, formulas.momentum_sgd):
        state["step"] = dense((), DataType.INT64)
    operands = {"gradient": weight, "lr": dense((), wide), "weight": weight, **state}
    frozen = rule.formula, rule.state, tuple(settings.items())
    return CallSpec.of("update", _update, frozen, operands, outputs=1 + len(state), beta=None)


def _update(loops: KernelBuilder, settings: _Settings) -> None:
    formula, names, options = settings[0], ("weight", *settings[1]), dict(settings[2])
    single = dense((), DataType.FLOAT64)
    moving = [name for name in ("momentum", "beta1", "beta2") if name in options]
    betas = [constant(options.pop(name), single.dtype) for name in moving]
    if "step" in loops.layouts:
        loop = loops.over(single)
        loop.store("step", step := loop.load("step") + 1)
        if formula is formulas.adam:
            scales = formulas.adam_scales(step, loop.load("lr"), *betas)
            for name, scale in zip(("mean scale", "square scale"), scales):
                loops.temporary(name, single)
                loop.store(name, scale)
    loop = loops.over(loops.layouts["weight"])
    weight, *others = (widened(loop.load(name)) for name in (*names, "gradient"))
    if "weight_decay" in options:
        weight = formulas.shrunk(weight, loop.load("lr", ()), options.pop("weight_decay"))
    if formula is formulas.adam:
        rates = [loop.load("mean scale", ()), loop.load("square scale", ()), *betas]
    else:
        rates = [loop.load("lr", ()), *([*betas, loop.load("step", ())] if betas else [])]
    for name, value in zip(names, formula(weight, *others, *rates, **options)):
        loop.store(name, value)


def decay(weight: TensorDescriptor, l1: float, l2: float) -> CallSpec:
    require_dense("decay", weight=weight)
    penalty = dense((), weight.dtype.widened)
    operands = {"weight": weight, "gradient": weight, "l1_penalty": penalty, "l2_penalty": penalty}
    settings = number(l1, "l1", 0, 1e30), number(l2, "l2", 0, 1e30)
    return CallSpec.of("decay", _decay, settings, operands, outputs=3, beta=None)


def _decay(loops: KernelBuilder, settings: tuple[float, float]) -> None:
    loop = loops.over(loops.layouts["weight"])
    weight, axes = loop.load("weight"), loop.axes(range(len(loop.index)))
    loop.store("gradient", formulas.decayed(loop.load("gradient"), weight, *settings))
    for name, penalty in zip(
        ("l1_penalty", "l2_penalty"), formulas.penalties(weight, *settings, axes)
    ):
        loop.store(name, penalty, ())
