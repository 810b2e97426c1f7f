"""Running a network over a data set, without changing it."""

import numpy as np

import cudnnwrap as cw
from layers.data import Dataset
from layers.layer import Layer, evaluating
from layers.state import Array

_PIXELS_IN_A_BATCH = 1 << 20


def require_dataset(data: object, argument: str) -> None:
    if not isinstance(data, Dataset):
        raise cw.ArgumentTypeError(
            f"{argument} must be one layers.data.Dataset, such as the first of the pair that "
            f"layers.data.load returns; got {type(data).__name__}"
        )


def predict(net: Layer, data: Dataset, batch_size: int | None = None) -> Array:
    """The network's output for each sample, in evaluation mode."""
    require_dataset(data, "data")
    if batch_size is None:
        batch_size = max(min(250, _PIXELS_IN_A_BATCH // cw.volume(data.images.shape[2:])), 1)
    forward = cw.jit(net)
    with evaluating(net):
        outputs = [forward(images) for images, _ in data.batches(batch_size)]
    return np.concatenate([output.numpy() for output in outputs]).astype(outputs[0].dtype.widened)


def accuracy(net: Layer, data: Dataset, batch_size: int | None = None) -> float:
    """The share of samples, from 0 to 1, whose label has the network's largest output."""
    scores = predict(net, data, batch_size)
    if scores.ndim != 2 or scores.shape[1] <= data.labels.max():
        raise cw.ShapeError(
            f"accuracy: labels go up to {data.labels.max()}, so each sample needs a score for "
            f"each class; the network gives shape {scores.shape}"
        )
    right = (scores.argmax(axis=1) == data.labels) & ~np.isnan(scores).any(axis=1)
    return float(right.mean())
