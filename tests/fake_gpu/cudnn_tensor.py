"""A tensor of a plain cuDNN call, and the rules that those calls share."""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from tests.fake_gpu.cudnn_graph import BAD_PARAM, MISALIGNED_POINTER, NOT_SUPPORTED, NULL_POINTER
from tests.fake_gpu.ledger import require
from tests.fake_gpu.memory import Memory
from tests.fake_gpu.numerics import BFLOAT16, DOUBLE, FLOAT

IMAGES, ANY_RANK = (4, 5), range(4, 9)


@dataclass(frozen=True)
class Tensor:
    name: str
    pointer: int | None
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scalar_dtype(self) -> np.dtype:
        """Of alpha and beta, and of a batch normalization's parameters."""
        return DOUBLE if self.dtype == DOUBLE else FLOAT

    def packed_from(self, axis: int) -> bool:
        axes = range(axis, len(self.shape))
        return all(
            self.shape[at] == 1 or self.strides[at] == math.prod(self.shape[at + 1 :])
            for at in axes
        )

    def ordered(self, *axes: int) -> bool:
        """Whether the strides fall along these axes."""
        strides = [self.strides[at] for at in axes if self.shape[at] > 1]
        return strides == sorted(strides, reverse=True)

    def overlaps_itself(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def view(self, memory: Memory) -> np.ndarray:
        require(self.pointer, NULL_POINTER, f"{self.name} is null")
        aligned = self.pointer % self.dtype.itemsize == 0
        require(aligned, MISALIGNED_POINTER, f"{self.name} is misaligned")
        return memory.array(self.pointer, self.dtype, self.shape, self.strides, self.name)


def supported(ranks: Container[int], *tensors: Tensor, bfloat16: bool = False) -> None:
    for tensor in tensors:
        name, rank = tensor.name, len(tensor.shape)
        listed = bfloat16 or tensor.dtype != BFLOAT16
        require(listed, NOT_SUPPORTED, f"{name} is bfloat16, which is not listed")
        require(rank in ranks, NOT_SUPPORTED, f"{name} has {rank} dimensions")
        require(min(tensor.strides) >= 0, NOT_SUPPORTED, f"{name} has a negative stride")


def few_samples(x: Tensor) -> None:
    """The real library's limit, for some of the kernels of batch normalization and LRN."""
    require(x.shape[0] <= 65535, NOT_SUPPORTED, f"{x.name} has {x.shape[0]} samples")


def spatially_packed_beyond_five(*tensors: Tensor) -> None:
    for tensor in tensors:
        text = f"{tensor.name} has over 5 dimensions, and its spatial ones are not packed"
        require(len(tensor.shape) <= 5 or tensor.packed_from(2), NOT_SUPPORTED, text)


def agree(what: str, first: Tensor, *others: Tensor, status: int = BAD_PARAM) -> None:
    """`what` lists the fields that must be equal."""
    for other in others:
        for field in what.split():
            mine, theirs = getattr(first, field), getattr(other, field)
            text = f"{first.name} and {other.name} differ in {field}: {mine} and {theirs}"
            require(mine == theirs, status, text)
