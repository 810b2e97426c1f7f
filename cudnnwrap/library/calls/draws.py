"""Filling a buffer with random numbers."""

from dataclasses import dataclass

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, require_dense
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.library.calls.call import CallSpec, Operands

_LARGEST_MOMENT = 1e38
"""cuRAND takes the mean and the deviation as float32."""


@dataclass(frozen=True)
class DrawCall(CallSpec):
    output: TensorDescriptor

    default_beta = None

    def __post_init__(self) -> None:
        dtype = require_dense(self.name, output=self.output)
        if dtype.is_half:
            raise ArgumentTypeError(f"h.curand draws float32 or float64; got {dtype}")

    @property
    def operands(self) -> Operands:
        return {"output": self.output}


class UniformDraw(DrawCall):
    name = "uniform"


@dataclass(frozen=True)
class GaussianDraw(DrawCall):
    """A distribution that is made from normal values with this mean and deviation."""

    mean: float
    std: float

    def __post_init__(self) -> None:
        vars(self).update(
            mean=number(self.mean, "mean", -_LARGEST_MOMENT, _LARGEST_MOMENT),
            std=number(self.std, "std", 0, _LARGEST_MOMENT),
        )
        super().__post_init__()


class NormalDraw(GaussianDraw):
    name = "normal"


class LogNormalDraw(GaussianDraw):
    name = "log_normal"
