"""Means of a loss and of metrics over batches, and the accuracy where it has a meaning."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw
from layers.data.finishing import IGNORED
from layers.training.feeding import as_tensors, require_fit_for_loss
from layers.training.history import RESERVED_NAMES

Metric = Callable[[Any, Any], Any]
"""From the outputs and the targets to the batch's mean, as a tensor or a number."""


def checked_metrics(loss: Metric | None, metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    """All functions to evaluate by name, with the loss as "loss"."""
    if loss is not None and not callable(loss):
        raise cw.ArgumentTypeError(f"loss must be a function of outputs and targets; got {loss!r}")
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in metrics.items()
    ):
        raise cw.ArgumentTypeError(
            'metrics must be a dict of functions by name, such as {"l1": cw.l1_loss}; '
            f"got {metrics!r:.200}"
        )
    if taken := [name for name in RESERVED_NAMES if name in metrics]:
        raise cw.ArgumentError(f"a metric cannot be named {taken[0]!r}, as the history has that")
    return ({} if loss is None else {"loss": loss}) | dict(metrics)


class Sums(NamedTuple):
    """What one rank has measured."""

    samples: int
    totals: dict[str, float]
    """By the function's name, the sum over the samples."""
    labels: int
    right: dict[int, float]
    """By each axis that could be that of the classes, the labels that have the largest score."""


class Scores:
    """One rank's sums over its batches. They stay on the device until the end, so none waits.

    Args:
        functions: the loss and the metrics. One named "accuracy" replaces the built-in one.
        needs_accuracy: whether outputs that have no accuracy are an error.
        needs_loss: whether a loss that fails is an error, rather than left out with a warning.
    """

    def __init__(
        self, functions: Mapping[str, Metric], needs_accuracy: bool, needs_loss: bool
    ) -> None:
        self._functions, self._needs_loss = dict(functions), needs_loss
        loss = functions.get("loss")
        # A functools.partial has `func` and `keywords`.
        is_cross_entropy = getattr(loss, "func", loss) is cw.cross_entropy
        self._ignored = getattr(loss, "keywords", {}).get("ignore_index", IGNORED)
        self._needs_accuracy, self._are_classes = needs_accuracy, needs_accuracy or is_cross_entropy
        axes = () if "accuracy" in functions else (1,) if is_cross_entropy else (1, -1)
        self._right: dict[int, list[cw.Tensor]] = {axis: [] for axis in axes}
        self._values = defaultdict[str, list[tuple[Any, int]]](list)
        self._samples = self._labels = 0

    def add(self, outputs: Any, targets: Any, count: int) -> None:
        """Score one batch of `count` samples, whose targets are NumPy arrays."""
        require_fit_for_loss(self._functions.get("loss"), targets)
        on_device = as_tensors(targets)
        self._samples += count
        if self._right:
            self._count_right(outputs, targets, on_device)
        for name, function in list(self._functions.items()):
            try:
                value = function(outputs, on_device)
            except Exception as error:
                if self._needs_loss or name != "loss" or self._are_classes:
                    raise
                # A network may return less in evaluation mode than its loss needs.
                warnings.warn(f"no validation_loss, as the loss raised {error!r}", stacklevel=1)
                del self._functions[name]
                continue
            is_number = isinstance(value, (cw.Tensor, np.ndarray, np.number, int, float))
            if not is_number or getattr(value, "size", 1) != 1:
                got = f"shape {value.shape}" if is_number else type(value).__name__
                raise cw.ShapeError(f"{name} must return one number, the batch's mean; got {got}")
            self._values[name].append((value, count))

    def _count_right(self, scores: Any, labels: Any, on_device: cw.Tensor) -> None:
        """Count for each axis that may still be that of the classes, and forget the others."""
        are_labels = isinstance(labels, np.ndarray) and labels.dtype.kind in "iu"
        counted = labels[labels != self._ignored] if are_labels else labels
        fitting = [a for a in self._right if are_labels and _has_classes_on(a, scores, labels)]
        least = 1 if self._are_classes else 2  # one score is more likely a logit or a quantity
        axes = [
            axis
            for axis in fitting
            if counted.min(initial=0) >= 0
            and max(int(counted.max(initial=0)) + 1, least) <= scores.shape[axis]
        ]
        if not axes and (self._needs_accuracy or (fitting and self._are_classes)):
            got = f"shape {scores.shape}" if hasattr(scores, "shape") else type(scores).__name__
            raise cw.ShapeError(
                f"accuracy: labels go up to {labels.max()}, so each sample needs a score for "
                f"each class; the network gives {got}"
                if are_labels
                else "accuracy needs targets that are one array of integer labels"
            )
        self._right = {axis: self._right[axis] for axis in axes}
        for axis, counts in self._right.items():
            is_right = (scores.argmax(axis) == on_device) & ~cw.isnan(scores).any(axis)
            if counted.size < labels.size:
                is_right &= on_device != self._ignored
            counts.append(is_right.sum())
        self._labels += counted.size if axes else 0

    def sums(self) -> Sums:
        totals = {
            name: sum(_number(x) * count for x, count in self._values[name])
            for name in self._functions
        }
        right = {axis: sum(map(_number, counts)) for axis, counts in self._right.items()}
        return Sums(self._samples, totals, self._labels, right)


def means(of_ranks: list[Sums]) -> dict[str, float]:
    """The means over all ranks, of which one may have had no batch."""
    samples, labels = sum(x.samples for x in of_ranks), sum(x.labels for x in of_ranks)
    result = {
        name: sum(x.totals[name] for x in of_ranks) / samples
        for name in of_ranks[0].totals
        if all(name in x.totals for x in of_ranks)
    }
    axes = [axis for axis in of_ranks[0].right if all(axis in x.right for x in of_ranks)]
    if len(axes) == 1:  # with two, the sequences were all as long as there are classes
        right = sum(x.right[axes[0]] for x in of_ranks)
        result["accuracy"] = right / labels if labels else math.nan
    return result


def _has_classes_on(axis: int, scores: Any, labels: Any) -> bool:
    """Whether the shapes fit: with axis 1, as in `cross_entropy`, or -1, as in a sequence model."""
    if not isinstance(scores, cw.Tensor) or not scores.dtype.is_float:
        return False
    if scores.ndim != labels.ndim + 1 or (axis == -1 and scores.ndim == 2):
        return False
    return bool(np.array_equal(np.delete(scores.shape, axis), labels.shape))


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
