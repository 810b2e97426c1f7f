"""Networks built layer by layer, with trainers, data and checkpoints, on cudnnwrap."""

from layers import data, models
from layers.activation import Activation, ReLU
from layers.checkpoints import CheckpointError, load, save
from layers.containers import Sequential
from layers.convolution import Conv2d
from layers.dropout import Dropout
from layers.evaluation import accuracy, predict
from layers.fitting import DivergedError, History, fit
from layers.layer import Layer
from layers.linear import Linear
from layers.normalization import BatchNorm2d
from layers.pooling import MaxPool2d
from layers.shaping import Flatten
from layers.state import StateMismatchError
from layers.trainers.adam import Adam
from layers.trainers.by_mode import trainer
from layers.trainers.schedules import OneCycleLR, Schedule
from layers.trainers.trainer import Trainer

__all__ = [
    "Activation",
    "Adam",
    "BatchNorm2d",
    "CheckpointError",
    "Conv2d",
    "DivergedError",
    "Dropout",
    "Flatten",
    "History",
    "Layer",
    "Linear",
    "MaxPool2d",
    "OneCycleLR",
    "ReLU",
    "Schedule",
    "Sequential",
    "StateMismatchError",
    "Trainer",
    "accuracy",
    "data",
    "fit",
    "load",
    "models",
    "predict",
    "save",
    "trainer",
]
