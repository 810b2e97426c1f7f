"""Dropout. The forward call leaves a mask, whose form is the backend's own, for the backward."""

from dataclasses import dataclass

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, dense, require_dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.ir.expr.scalar import ZERO, constant
from cudnnwrap.ir.formulas import random as formulas
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder

STATE = dense((2,), DataType.INT64)
"""The seed and the number of the draw, on the device, so that a replayed graph draws afresh."""


@dataclass(frozen=True)
class DropoutDescriptor:
    """`p` is the probability of dropping a value."""

    p: float = 0.5

    def __post_init__(self) -> None:
        vars(self)["p"] = number(self.p, "p", 0, 1)


def _mask(call: str, settings: DropoutDescriptor, x: TensorDescriptor) -> TensorDescriptor:
    if not isinstance(settings, DropoutDescriptor):
        raise ArgumentTypeError(f"{call} takes a DropoutDescriptor first; got {settings!r}")
    require_dense(call, x=x)
    return dense(x.shape, DataType.BOOL, x.order)


def forward(settings: DropoutDescriptor, x: TensorDescriptor) -> CallSpec:
    operands = {"x": x, "y": x, "mask": _mask("dropout_forward", settings, x)}
    return CallSpec.of("dropout_forward", _forward, settings, operands, outputs=2, beta=None)


def backward(settings: DropoutDescriptor, x: TensorDescriptor) -> CallSpec:
    operands = {"dy": x, "mask": _mask("dropout_backward", settings, x), "dx": x}
    return CallSpec.of("dropout_backward", _backward, settings, operands, beta=None)


def _forward(loops: KernelBuilder, settings: DropoutDescriptor) -> None:
    loops.temporary("state", STATE)
    x, one = loops.layouts["x"], constant(1, DataType.INT32)
    loop, position = loops.over(x), constant(0, DataType.INT64)
    for axis in x.order:
        position = position * x.shape[axis] + loop.index[axis]
    kept = formulas.kept(
        loop.load("state", (ZERO,)), loop.load("state", (one,)), position, settings.p
    )
    loop.store("y", formulas.masked(loop.load("x"), kept, settings.p))
    loop.store("mask", kept)
    loop = loops.over(STATE)
    loop.store("state", loop.load("state") + loop.index[0])


def _backward(loops: KernelBuilder, settings: DropoutDescriptor) -> None:
    loop = loops.over(loops.layouts["dy"])
    loop.store("dx", formulas.masked(loop.load("dy"), loop.load("mask"), settings.p))
