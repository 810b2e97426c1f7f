"""Networks built layer by layer, with trainers, data and checkpoints, on cudnnwrap."""

from layers import data, init, models
from layers.nn.activation import (
    ELU,
    GELU,
    Activation,
    ClippedReLU,
    LeakyReLU,
    LearnedThreshold,
    LogSoftmax,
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
from layers.nn.containers import Concat, LayerList, Residual, Sequential
from layers.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from layers.nn.dropout import Dropout
from layers.nn.inspection import activations, summary
from layers.nn.layer import Layer
from layers.nn.linear import Embedding, Linear
from layers.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm
from layers.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from layers.nn.shaping import Flatten, Identity, PixelShuffle, Reshape, Upsample
from layers.state import StateMismatchError
from layers.trainers.adagrad import Adadelta, Adagrad
from layers.trainers.adam import Adam, AdamW
from layers.trainers.by_mode import trainer
from layers.trainers.limits import MaxNorm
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
from layers.training.checkpoints import CheckpointError, load, save
from layers.training.evaluation import accuracy, predict
from layers.training.fit import fit
from layers.training.history import History
from layers.training.parallel import DataParallel
from layers.training.progress import DivergedError
from layers.training.stopping import Terminated

__all__ = [
    "ELU",
    "GELU",
    "SGD",
    "Activation",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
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
    "Embedding",
    "Flatten",
    "GroupNorm",
    "History",
    "Identity",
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
    "OneCycleLR",
    "PReLU",
    "PixelShuffle",
    "ReLU",
    "ReLU6",
    "Reshape",
    "Residual",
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
    "Terminated",
    "Threshold",
    "Trainer",
    "Upsample",
    "accuracy",
    "activations",
    "data",
    "fit",
    "init",
    "load",
    "models",
    "predict",
    "save",
    "summary",
    "trainer",
]
