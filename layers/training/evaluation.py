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

_PIXELS_IN_A_BATCH = 1 << 20


def require_dataset(data: object, argument: str) -> None:
    if not isinstance(data, Dataset):
        raise cw.ArgumentTypeError(
            f"{argument} must be one layers.data.Dataset, such as the first of the pair that "
            f"layers.data.load returns; got {type(data).__name__}"
        )


def jitted_if(jit: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Either way, arrays arrive in `function` as tensors."""
    if flag(jit, "jit"):
        return cw.jit(function)
    return lambda *xs: function(*(cw.tensor(x) if isinstance(x, np.ndarray) else x for x in xs))


def predict(net: Layer, data: Dataset, batch_size: int | None = None) -> Array:
    """The network's output for each sample, in evaluation mode."""
    return np.concatenate(
        [scores for scores, _ in _scored(net, data, batch_size, ProcessGroup(None))]
    )


def accuracy(
    net: Layer,
    data: Dataset,
    batch_size: int | None = None,
    *,
    world: cw.distributed.World | None = None,
    jit: bool = True,
) -> float:
    """The share of samples, from 0 to 1, whose label has the network's largest output.

    With a `world`, all ranks call it on the same data, and share the work. `jit=False` runs
    the network as plain calls, for debugging.
    """
    process_group = ProcessGroup(world)
    counts = process_group.each(
        lambda: _count_right(_scored(net, data, batch_size, process_group, jit), data)
    )
    return sum(counts) / len(data)


def _scored(
    net: Layer, data: Dataset, batch_size: int | None, process_group: ProcessGroup, jit: bool = True
) -> list[tuple[Array, Array]]:
    """The outputs and the labels of this rank's batches."""
    require_network(net)
    require_dataset(data, "data")
    if batch_size is None:
        batch_size = max(min(250, _PIXELS_IN_A_BATCH // cw.volume(data.images.shape[2:])), 1)
    forward, numbers = jitted_if(jit, net), itertools.count()

    def share(count: int) -> slice:
        # Ranks take whole batches in turn, since a layer may use the statistics of its batch.
        return slice(count if next(numbers) % process_group.size == process_group.rank else 0)

    with evaluating(net):
        batches = data.batches(batch_size, share=share)
        outputs = [(forward(images), labels) for images, labels in batches if len(images)]
    return [(y.numpy().astype(y.dtype.widened), labels) for y, labels in outputs]


def _count_right(batches: list[tuple[Array, Array]], data: Dataset) -> int:
    right, highest = 0, data.labels.max()
    for scores, labels in batches:
        if scores.shape[:1] != labels.shape or scores.ndim != 2 or scores.shape[1] <= highest:
            raise cw.ShapeError(
                f"accuracy: labels go up to {highest}, so each sample needs a score for "
                f"each class; the network gives shape {scores.shape}"
            )
        right += int(((scores.argmax(axis=1) == labels) & ~np.isnan(scores).any(axis=1)).sum())
    return right
