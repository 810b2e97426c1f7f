"""Running a network over a data set, without changing it."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Dataset
from layers.nn.layer import Layer, evaluating, require_network
from layers.state import Array
from layers.trainers.settings import flag
from layers.training.process_group import ProcessGroup

_SAMPLES_IN_A_BATCH, _PIXELS_IN_A_BATCH = 250, 1 << 20
"""The most that a default batch has. The second bounds the memory for large pictures."""


def require_dataset(data: object, argument: str) -> None:
    if not isinstance(data, Dataset):
        raise cw.ArgumentTypeError(
            f"{argument} must be one layers.data.Dataset, such as the first of the pair that "
            f"layers.data.load returns; got {type(data).__name__}"
        )


def jit_if(jit: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, jitted or plain. Either way, NumPy arrays arrive in it as tensors."""
    if flag(jit, "jit"):
        return cw.jit(function)
    return lambda *xs: function(*(cw.tensor(x) if isinstance(x, np.ndarray) else x for x in xs))


def predict(net: Layer, data: Dataset, batch_size: int | None = None) -> Array:
    """Compute the network's output for each sample of a data set, in order.

    The network runs jitted and in evaluation mode, and then gets its earlier mode back.

    Args:
        net: takes images (N, C, H, W) and returns one tensor with a row for each.
        data: the samples. They are not augmented.
        batch_size: the samples in one call; by default 250, and fewer of large pictures.

    Returns:
        A NumPy array of shape (len(data), ...). Half types are widened to float32.

    Example:
        >>> data = layers.data.Dataset(np.zeros((5, 1, 2, 2), np.uint8), [0, 1, 2, 0, 1])
        >>> net = layers.Sequential(layers.Flatten(), layers.Linear(4, 3))
        >>> layers.predict(net, data).shape
        (5, 3)
    """
    batches = _scores_and_labels(net, data, batch_size, ProcessGroup(None))
    return np.concatenate([scores for scores, _ in batches])


def accuracy(
    net: Layer,
    data: Dataset,
    batch_size: int | None = None,
    *,
    world: cw.distributed.World | None = None,
    jit: bool = True,
) -> float:
    """Compute the fraction of samples whose label has the network's largest output.

    The network runs in evaluation mode, and then gets its earlier mode back. A sample with NaN
    among its scores counts as wrong.

    Args:
        net: takes images (N, C, H, W) and returns scores (N, classes).
        data: the samples and their labels. They are not augmented.
        batch_size: the samples in one call; by default 250, and fewer of large pictures.
        world: the ranks that share the work. All must call this on the same data.
        jit: False runs the network as plain calls, for debugging.

    Returns:
        A number from 0 to 1, the same on all ranks.

    Example:
        >>> images = np.uint8([[9, 0], [0, 9], [9, 0], [0, 9]]).reshape(4, 1, 1, 2)
        >>> data = layers.data.Dataset(images, labels=[0, 1, 0, 0])
        >>> layers.accuracy(layers.Flatten(), data)  # the pixels are the scores
        0.75
    """
    ranks = ProcessGroup(world)
    counts = ranks.run_on_all(
        lambda: _count_correct(_scores_and_labels(net, data, batch_size, ranks, jit), data)
    )
    return sum(counts) / len(data)


def _scores_and_labels(
    net: Layer, data: Dataset, batch_size: int | None, ranks: ProcessGroup, jit: bool = True
) -> list[tuple[Array, Array]]:
    """The outputs and the labels of this rank's batches."""
    require_network(net)
    require_dataset(data, "data")
    if batch_size is None:
        pixels = cw.volume(data.images.shape[2:])
        batch_size = max(min(_SAMPLES_IN_A_BATCH, _PIXELS_IN_A_BATCH // pixels), 1)
    forward, batch_numbers = jit_if(jit, net), itertools.count()

    def share(count: int) -> slice:
        # Ranks take whole batches round-robin, since a layer may use the statistics of its batch.
        is_own = next(batch_numbers) % ranks.size == ranks.rank
        return slice(0, count if is_own else 0)

    with evaluating(net):
        batches = data.batches(batch_size, share=share)
        outputs = [(forward(images), labels) for images, labels in batches if len(images)]
    return [(y.numpy().astype(y.dtype.widened), labels) for y, labels in outputs]


def _count_correct(batches: list[tuple[Array, Array]], data: Dataset) -> int:
    """The number of samples in `batches` whose label has the largest score."""
    correct, highest = 0, data.labels.max()
    for scores, labels in batches:
        if scores.shape[:1] != labels.shape or scores.ndim != 2 or scores.shape[1] <= highest:
            raise cw.ShapeError(
                f"accuracy: labels go up to {highest}, so each sample needs a score for "
                f"each class; the network gives shape {scores.shape}"
            )
        correct += int(((scores.argmax(axis=1) == labels) & ~np.isnan(scores).any(axis=1)).sum())
    return correct
