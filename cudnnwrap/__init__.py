"""cuDNN, cuBLAS and cuRAND from Python: handles, tensors and compiled plans, or NumPy instead."""

import typing as _typing

from cudnnwrap import distributed
from cudnnwrap.base import arguments
from cudnnwrap.base.descriptors import FilterDescriptor, TensorDescriptor, volume
from cudnnwrap.base.enums import (
    ActivationMode,
    BatchNormMode,
    ConvolutionMode,
    DataType,
    GeneratorType,
    MathType,
    MemoryKind,
    NanPropagation,
    NumericalNote,
    PoolingMode,
    SoftmaxAlgorithm,
    SoftmaxMode,
    StreamPriority,
    TensorFormat,
    TrainMode,
)
from cudnnwrap.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    BadIndexError,
    DeviceError,
    Error,
    ExchangeError,
    LibraryError,
    MissingLibraryError,
    NoDeviceError,
    OutOfMemoryError,
    ShapeError,
    StateError,
)
from cudnnwrap.base.executor import ThreadExecutor
from cudnnwrap.cuda.survey import survey
from cudnnwrap.graph.defaults import Compiler, defaults
from cudnnwrap.graph.plan import Plan
from cudnnwrap.handler import Handler, current_handler, set_default_handler
from cudnnwrap.images.conversion import from_image, to_image, to_images
from cudnnwrap.images.files import open_image
from cudnnwrap.ir.formulas import updates
from cudnnwrap.library.algorithm import Algorithm
from cudnnwrap.library.backend import Info
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.batch_norm import BatchNormDescriptor
from cudnnwrap.library.calls.convolution import ConvolutionDescriptor
from cudnnwrap.library.calls.dropout import DropoutDescriptor
from cudnnwrap.library.calls.lrn import LRNDescriptor
from cudnnwrap.library.calls.pooling import PoolingDescriptor
from cudnnwrap.library.operation import Operation
from cudnnwrap.linear import LinearContext
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import MemoryStats
from cudnnwrap.runtime.ranks import ReduceMode
from cudnnwrap.runtime.runtime import Graph
from cudnnwrap.runtime.stream import Event, Stream
from cudnnwrap.runtime.worker import Worker
from cudnnwrap.tensor import undo
from cudnnwrap.tensor.custom import custom_op, launch
from cudnnwrap.tensor.functions.activation import (
    activation,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
    threshold,
)
from cudnnwrap.tensor.functions.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from cudnnwrap.tensor.functions.creation import (
    arange,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from cudnnwrap.tensor.functions.elementwise import FROM_TABLE as _FROM_TABLE
from cudnnwrap.tensor.functions.elementwise import (
    clip,
    isfinite,
    isinf,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    reciprocal,
    round,
    rsqrt,
    square,
)
from cudnnwrap.tensor.functions.linear import embedding, linear
from cudnnwrap.tensor.functions.loss import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from cudnnwrap.tensor.functions.normalization import batch_norm, group_norm, layer_norm
from cudnnwrap.tensor.functions.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from cudnnwrap.tensor.functions.random import dropout, normal, randint, random_state, seed, uniform
from cudnnwrap.tensor.functions.resampling import interpolate, pixel_shuffle
from cudnnwrap.tensor.functions.shaping import FROM_METHODS as _FROM_METHODS
from cudnnwrap.tensor.functions.shaping import (
    concatenate,
    matmul,
    pad,
    repeat,
    reshape,
    split,
    stack,
    take,
    tile,
    transpose,
)
from cudnnwrap.tensor.jit.function import jit
from cudnnwrap.tensor.modes import autocast, autocast_dtype, no_grad
from cudnnwrap.tensor.symbolic import compile, evaluate, placeholder
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.transforms import grad, gradients, hessian, jacobian, jvp, value_and_grad, vjp
from cudnnwrap.tensor.variable import Variable, update
from cudnnwrap.tensor.watched import Watched

__version__ = "0.1.0"

__all__ = [
    "ActivationDescriptor",
    "ActivationMode",
    "Algorithm",
    "ArgumentError",
    "ArgumentTypeError",
    "BadIndexError",
    "BatchNormDescriptor",
    "BatchNormMode",
    "Buffer",
    "Compiler",
    "ConvolutionDescriptor",
    "ConvolutionMode",
    "DataType",
    "DeviceError",
    "DropoutDescriptor",
    "Error",
    "Event",
    "ExchangeError",
    "FilterDescriptor",
    "GeneratorType",
    "Graph",
    "Handler",
    "Info",
    "LRNDescriptor",
    "LibraryError",
    "LinearContext",
    "MathType",
    "MemoryKind",
    "MemoryStats",
    "MissingLibraryError",
    "NanPropagation",
    "NoDeviceError",
    "NumericalNote",
    "Operation",
    "OutOfMemoryError",
    "Plan",
    "PoolingDescriptor",
    "PoolingMode",
    "ReduceMode",
    "ShapeError",
    "SoftmaxAlgorithm",
    "SoftmaxMode",
    "StateError",
    "Stream",
    "StreamPriority",
    "Tensor",
    "TensorDescriptor",
    "TensorFormat",
    "ThreadExecutor",
    "TrainMode",
    "Variable",
    "Watched",
    "Worker",
    "activation",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "arange",
    "arguments",
    "autocast",
    "autocast_dtype",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "clip",
    "compile",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "current_handler",
    "custom_op",
    "defaults",
    "distributed",
    "dropout",
    "elu",
    "embedding",
    "evaluate",
    "eye",
    "from_dlpack",
    "from_image",
    "full",
    "full_like",
    "gelu",
    "grad",
    "gradients",
    "group_norm",
    "hessian",
    "huber_loss",
    "interpolate",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "jit",
    "jvp",
    "l1_loss",
    "launch",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linspace",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "nll_loss",
    "no_grad",
    "normal",
    "ones",
    "ones_like",
    "open_image",
    "pad",
    "pixel_shuffle",
    "placeholder",
    "prelu",
    "randint",
    "random_state",
    "reciprocal",
    "relu",
    "relu6",
    "repeat",
    "reshape",
    "round",
    "rsqrt",
    "seed",
    "set_default_handler",
    "silu",
    "softmax",
    "softplus",
    "split",
    "square",
    "stack",
    "survey",
    "take",
    "tensor",
    "threshold",
    "tile",
    "to_image",
    "to_images",
    "transpose",
    "undo",
    "uniform",
    "update",
    "updates",
    "value_and_grad",
    "vjp",
    "volume",
    "zeros",
    "zeros_like",
]

# A function for each row of the elementwise table, and for each of Tensor's array methods.
globals().update(_FROM_TABLE | _FROM_METHODS)
__all__ += [*_FROM_TABLE, *_FROM_METHODS]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., Tensor]: ...
