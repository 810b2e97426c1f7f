"""The typed options of the library."""

import enum
import functools
import importlib
import string
from typing import Any, Self

import numpy as np

from cudnnwrap.base.errors import ArgumentTypeError


class Option(enum.Enum):
    """An enum that can insist on being given one of its own members."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are cache keys

    @classmethod
    def require(cls, value: object, argument: str) -> Self:
        """The value if it is a member; otherwise an error that names `argument` and lists them."""
        if isinstance(value, cls):
            return value
        members = ", ".join(map(repr, cls))
        raise ArgumentTypeError(f"{argument} must be one of {members}; got {value!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class DataType(Option):
    """The type of an element. NumPy accepts a member wherever it accepts a dtype."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    def __init__(self, name: str) -> None:
        self.itemsize = 1 if name == "bool" else int(name.lstrip(string.ascii_lowercase)) // 8
        self.is_integer = "int" in name
        self.is_float = "float" in name
        self.is_complex = "complex" in name
        self.is_inexact = self.is_float or self.is_complex
        self.is_half = self.is_float and self.itemsize == 2

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if self is DataType.BFLOAT16:  # takes longer to import than all the rest together
            importlib.import_module("ml_dtypes")
        return np.dtype(self.value)

    @classmethod
    def of(cls, dtype: Any) -> "DataType":
        """The member for a member, or for anything that NumPy takes as a dtype."""
        try:
            return dtype if isinstance(dtype, cls) else _member(dtype)
        except (TypeError, ValueError):
            names = ", ".join(member.value for member in cls)
            raise ArgumentTypeError(f"the data type {dtype} is not one of {names}") from None

    @property
    def widened(self) -> "DataType":
        """The type in which arithmetic on this type is done."""
        return DataType.FLOAT32 if self.is_half else self

    @property
    def real(self) -> "DataType":
        """The type of a complex number's parts; any other type itself."""
        return DataType(f"float{4 * self.itemsize}") if self.is_complex else self

    def __eq__(self, other: object) -> bool:
        # So that `tensor.dtype == np.float32` is not quietly false.
        return self is other or (isinstance(other, (type, np.dtype)) and self.dtype == other)

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value


@functools.lru_cache(maxsize=64)
def _member(dtype: Any) -> DataType:
    return DataType("bfloat16" if str(dtype) == "bfloat16" else np.dtype(dtype).name)


class TensorFormat(Option):
    """How a tensor lies in memory. Its shape is given as N, C, H, W either way."""

    NCHW = enum.auto()
    NHWC = enum.auto()


class MemoryKind(Option):
    """The device's own memory, page-locked host memory for fast copies, or managed memory."""

    DEVICE = enum.auto()
    PINNED = enum.auto()
    UNIFIED = enum.auto()


class StreamPriority(Option):
    """On a GPU, waiting work of a HIGH stream starts first. Running work is not interrupted."""

    NORMAL = enum.auto()
    HIGH = enum.auto()


class MathType(Option):
    """Whether float32 convolutions and matrix products may round their inputs to TF32."""

    DEFAULT = enum.auto()
    TF32 = enum.auto()


class ConvolutionMode(Option):
    """`CONVOLUTION` flips the filter; `CROSS_CORRELATION`, which networks use, does not."""

    CROSS_CORRELATION = enum.auto()
    CONVOLUTION = enum.auto()


class ActivationMode(Option):
    """By default CLIPPED_RELU stops at 6, ELU's alpha is 1, and SWISH is `x * sigmoid(x)`."""

    IDENTITY = enum.auto()
    RELU = enum.auto()
    SIGMOID = enum.auto()
    TANH = enum.auto()
    CLIPPED_RELU = enum.auto()
    ELU = enum.auto()
    SWISH = enum.auto()
    GELU_TANH = enum.auto()


class NanPropagation(Option):
    """`NOT_PROPAGATE` lets ReLU and max pooling pass over NaN, which fused library calls do."""

    PROPAGATE = enum.auto()
    NOT_PROPAGATE = enum.auto()


class PoolingMode(Option):
    """The averages differ in whether padding counts towards the divisor."""

    MAX = enum.auto()
    AVERAGE_INCLUDE_PADDING = enum.auto()
    AVERAGE_EXCLUDE_PADDING = enum.auto()


class SoftmaxMode(Option):
    """Over the channels at each position, or over all of each sample."""

    CHANNEL = enum.auto()
    INSTANCE = enum.auto()


class SoftmaxAlgorithm(Option):
    """LOG gives the logarithm of the softmax. Both subtract the maximum first."""

    ACCURATE = enum.auto()
    LOG = enum.auto()


class BatchNormMode(Option):
    """Statistics for each channel, or for each channel and position."""

    SPATIAL = enum.auto()
    PER_ACTIVATION = enum.auto()


class NumericalNote(Option):
    """What cuDNN says of an algorithm's arithmetic.

    `FULL_PRECISION_MATH` reaches float32's accuracy on tensor cores, by several TF32 products.
    """

    TENSOR_CORE = enum.auto()
    FFT = enum.auto()
    WINOGRAD = enum.auto()
    NONDETERMINISTIC = enum.auto()
    STRICT_NAN_PROP = enum.auto()
    FULL_PRECISION_MATH = enum.auto()


class GeneratorType(Option):
    """cuRAND's generators. On the CPU each is another sequence of NumPy's PCG64."""

    PHILOX4_32_10 = enum.auto()
    XORWOW = enum.auto()
    MRG32K3A = enum.auto()
    MTGP32 = enum.auto()
    MT19937 = enum.auto()


class TrainMode(Option):
    """The update rules, by which `layers.trainer` picks a trainer."""

    ADAM = enum.auto()
    ADAGRAD = enum.auto()
    ADADELTA = enum.auto()
    SGD = enum.auto()
    ADAMW = enum.auto()
