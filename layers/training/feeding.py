"""How a batch of NumPy arrays reaches a network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import DataError, trees
from layers.data.protocol import Batch
from layers.nn.layer import Layer
from layers.training.process_group import ProcessGroup

_MOST_TOTAL_PROBABILITY = 1.05
"""Allows for rounding."""


def batch_converter(net: Layer) -> Callable[[Batch], Batch]:
    """The function that turns a batch's float64 into float32, unless the network is float64."""
    if any(x.dtype is cw.DataType.FLOAT64 for x in net.parameters()):
        return lambda batch: batch
    return partial(trees.mapped, trees.in_single_precision)


def as_tensors(tree: trees.Tree) -> trees.Tree:
    return trees.mapped(lambda x: cw.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def jit_if(jit: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, jitted or plain. Either way, NumPy arrays arrive in it as tensors."""
    if cw.arguments.flag(jit, "jit"):
        return cw.jit(function)
    return lambda *args: function(*as_tensors(args))


def finishes_in_plan(handler: cw.Handler, jit: bool) -> bool:
    """Whether the plan is to crop, flip and normalise. Uncompiled, it is slower than NumPy."""
    return jit and handler.info.cheap_arithmetic


def require_targets(targets: trees.Tree) -> trees.Tree:
    if type(targets) is not np.ndarray and not any(trees.named_leaves(targets, "")):
        raise DataError(
            "the data has no targets: each sample or batch must be (inputs, targets); "
            "for an autoencoder, give the inputs as both"
        )
    return targets


def require_fit_for_loss(loss: object, targets: trees.Tree) -> None:
    """Refuse a regression's targets for the default loss, which would take them without a word."""
    if loss is not cw.cross_entropy or not isinstance(targets, np.ndarray):
        return
    if targets.dtype.kind == "f" and (
        targets.shape[1:2] in ((), (1,))
        or (targets < 0).any()
        or (targets.sum(1, dtype=np.float32) > _MOST_TOTAL_PROBABILITY).any()
    ):
        raise cw.ArgumentError(
            f"the default loss, cross_entropy, takes integer labels or probabilities, and these "
            f"targets of shape {targets.shape} are neither; give another, such as loss=cw.mse_loss"
        )


def require_same_batches(ranks: ProcessGroup, checksum: int) -> None:
    if len(set(ranks.all_gather(checksum))) > 1:
        raise cw.ArgumentError(
            "the ranks got different batches from their data, which they are to divide among them; "
            "so seed all alike, and use no DistributedSampler"
        )
