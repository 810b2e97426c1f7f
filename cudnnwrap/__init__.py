"""cuDNN, cuBLAS and cuRAND from Python: handles, tensors and compiled plans, or NumPy instead."""

from cudnnwrap.core import arguments
from cudnnwrap.core.algorithm import Algorithm
from cudnnwrap.core.backend import Info
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.calls.activation import ActivationDescriptor
from cudnnwrap.core.calls.batch_norm import BatchNormDescriptor
from cudnnwrap.core.calls.convolution import ConvolutionDescriptor
from cudnnwrap.core.calls.dropout import DropoutDescriptor
from cudnnwrap.core.calls.lrn import LRNDescriptor
from cudnnwrap.core.calls.pooling import PoolingDescriptor
from cudnnwrap.core.descriptors import FilterDescriptor, TensorDescriptor, volume
from cudnnwrap.core.enums import (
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
from cudnnwrap.core.errors import (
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
from cudnnwrap.core.formulas import updates
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.pool import MemoryStats
from cudnnwrap.core.runtime import Graph
from cudnnwrap.core.stream import Event, Stream
from cudnnwrap.core.worker import Worker
from cudnnwrap.cuda.survey import survey
from cudnnwrap.graph.plan import Plan
from cudnnwrap.handler import Handler, current_handler, set_default_handler
from cudnnwrap.images import from_image, to_image, to_images
from cudnnwrap.linear import LinearContext
from cudnnwrap.tensor.functions.activation import activation, log_softmax, relu, softmax
from cudnnwrap.tensor.functions.array import (
    cos,
    equal,
    exp,
    from_dlpack,
    full,
    log,
    matmul,
    maximum,
    minimum,
    ones,
    sigmoid,
    sin,
    sqrt,
    tanh,
    tensor,
    where,
    zeros,
)
from cudnnwrap.tensor.functions.linear import conv2d, linear
from cudnnwrap.tensor.functions.loss import cross_entropy, mse_loss
from cudnnwrap.tensor.functions.normalization import batch_norm
from cudnnwrap.tensor.functions.pooling import max_pool2d
from cudnnwrap.tensor.functions.random import dropout, normal, random_state, seed, uniform
from cudnnwrap.tensor.jit.function import jit
from cudnnwrap.tensor.modes import autocast, no_grad
from cudnnwrap.tensor.tensor import Tensor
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
    "ShapeError",
    "SoftmaxAlgorithm",
    "SoftmaxMode",
    "StateError",
    "Stream",
    "StreamPriority",
    "Tensor",
    "TensorDescriptor",
    "TensorFormat",
    "TrainMode",
    "Variable",
    "Watched",
    "Worker",
    "activation",
    "arguments",
    "autocast",
    "batch_norm",
    "conv2d",
    "cos",
    "cross_entropy",
    "current_handler",
    "dropout",
    "equal",
    "exp",
    "from_dlpack",
    "from_image",
    "full",
    "jit",
    "linear",
    "log",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "maximum",
    "minimum",
    "mse_loss",
    "no_grad",
    "normal",
    "ones",
    "random_state",
    "relu",
    "seed",
    "set_default_handler",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "survey",
    "tanh",
    "tensor",
    "to_image",
    "to_images",
    "uniform",
    "update",
    "updates",
    "volume",
    "where",
    "zeros",
]
