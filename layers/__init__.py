"""Networks built layer by layer, with trainers, data and checkpoints, on cudnnwrap."""

import typing as _typing

from layers import data, init, models
from layers.export import export_onnx
from layers.nn.activation import (
    ELU,
    GELU,
    GLU,
    Activation,
    ClippedReLU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    LearnedThreshold,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    Threshold,
)
from layers.nn.adaptive_pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
)
from layers.nn.attention import MultiheadAttention
from layers.nn.cells import GRUCell, LSTMCell, RNNCell
from layers.nn.containers import Concat, Lambda, LayerList, Residual, Sequential
from layers.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from layers.nn.dropout import Dropout, Dropout2d
from layers.nn.grad_cam import grad_cam
from layers.nn.inspection import activation_gradient, activations
from layers.nn.instance_norm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from layers.nn.layer import Layer
from layers.nn.linear import Embedding, Linear
from layers.nn.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    LayerNorm,
    RMSNorm,
)
from layers.nn.pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from layers.nn.recurrent import GRU, LSTM, RNN
from layers.nn.rotary import RotaryEmbedding
from layers.nn.shaping import Flatten, Identity, PixelShuffle, PixelUnshuffle, Reshape, Upsample
from layers.nn.summary import summary
from layers.nn.transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from layers.state import StateMismatchError
from layers.trainers.adagrad import Adadelta, Adagrad
from layers.trainers.adam import Adam, AdamW
from layers.trainers.by_mode import trainer
from layers.trainers.ema import EMA
from layers.trainers.geometric import ExponentialLR, MultiStepLR
from layers.trainers.lambda_lr import LambdaLR
from layers.trainers.limits import MaxNorm
from layers.trainers.plateau import ReduceLROnPlateau
from layers.trainers.rmsprop import RMSprop
from layers.trainers.schedule import Schedule
from layers.trainers.schedules import (
    CosineAnnealingLR,
    LinearLR,
    OneCycleLR,
    SequentialLR,
    StepLR,
)
from layers.trainers.sgd import SGD
from layers.trainers.trainer import Trainer
from layers.training.callbacks import Callback, EarlyStopping, KeepBest
from layers.training.checkpoints import CheckpointError, load, save, save_weights
from layers.training.divergence import DivergedError
from layers.training.evaluation import accuracy, evaluate, predict
from layers.training.fit import fit
from layers.training.history import History
from layers.training.logs import CSVLog, TensorBoardLog
from layers.training.parallel import DataParallel
from layers.training.stopping import Terminated

if not _typing.TYPE_CHECKING:  # a type checker would take any name for valid
    from layers.spellings import refuse_name as __getattr__  # noqa: F401

__all__ = [
    "ELU",
    "EMA",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Activation",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CSVLog",
    "Callback",
    "CheckpointError",
    "ClippedReLU",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineAnnealingLR",
    "DataParallel",
    "DivergedError",
    "Dropout",
    "Dropout2d",
    "EarlyStopping",
    "Embedding",
    "ExponentialLR",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "History",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "KeepBest",
    "LSTMCell",
    "Lambda",
    "LambdaLR",
    "Layer",
    "LayerList",
    "LayerNorm",
    "LeakyReLU",
    "LearnedThreshold",
    "Linear",
    "LinearLR",
    "LogSoftmax",
    "MaxNorm",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "MultiStepLR",
    "MultiheadAttention",
    "OneCycleLR",
    "PReLU",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
    "RMSprop",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "ReduceLROnPlateau",
    "Reshape",
    "Residual",
    "RotaryEmbedding",
    "Schedule",
    "Sequential",
    "SequentialLR",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "StateMismatchError",
    "StepLR",
    "Tanh",
    "TensorBoardLog",
    "Terminated",
    "Threshold",
    "Trainer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Upsample",
    "accuracy",
    "activation_gradient",
    "activations",
    "data",
    "evaluate",
    "export_onnx",
    "fit",
    "grad_cam",
    "init",
    "load",
    "models",
    "predict",
    "save",
    "save_weights",
    "summary",
    "trainer",
]
