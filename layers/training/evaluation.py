"""Running a network over a data set, without changing it."""

import itertools
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Arrays, Data, trees
from layers.data.adapting import as_data, is_arrays
from layers.data.prefetching import StoredPass
from layers.data.stored import Finish
from layers.nn.layer import Layer, evaluating, require_network
from layers.state import Array
from layers.training.feeding import (
    batch_converter,
    finishes_in_plan,
    jit_if,
    require_same_batches,
    require_targets,
)
from layers.training.metrics import Metric, Scores, Sums, checked_metrics, means
from layers.training.process_group import ProcessGroup


def evaluate(
    net: Layer,
    data: Any,
    batch_size: int | None = None,
    *,
    loss: Metric | None = cw.cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    world: cw.distributed.World | None = None,
    jit: bool = True,
) -> dict[str, float]:
    """Compute the mean loss and metrics on a data set. Each batch is weighted by its samples.

    The network runs in evaluation mode, and then gets its earlier mode back. The loss and the
    metrics run as plain calls, so they may read their tensors.

    Args:
        net: the network.
        data: any data that `fit` takes. It is not shuffled or augmented.
        batch_size: the samples in one call; by default 250, and fewer of large ones.
        loss: a function of the outputs and the targets that returns the batch's mean, or None.
        metrics: more such functions, by name.
        world: the ranks that share the work. All must call this on the same data.
        jit: False runs the network as plain calls, for debugging.

    Returns:
        A dict with "loss", each metric by its name, and "accuracy" if the outputs are scores of
        classes and the targets their labels. It is the same on all ranks.

    Example:
        >>> data = layers.data.Arrays([[1.0], [2.0]], targets=[[1.0], [5.0]])
        >>> layers.evaluate(layers.Identity(), data, loss=cw.mse_loss, metrics={"l1": cw.l1_loss})
        {'loss': 4.5, 'l1': 1.5}
    """
    require_network(net)
    data = as_data(data, "data", batch_size)
    functions = checked_metrics(loss, metrics)
    return Evaluator(net, data, batch_size, ProcessGroup(world), jit).scores(functions)


def accuracy(
    net: Layer,
    data: Any,
    batch_size: int | None = None,
    *,
    world: cw.distributed.World | None = None,
    jit: bool = True,
) -> float:
    """Compute the fraction of labels that have the network's largest score.

    The network runs in evaluation mode, and then gets its earlier mode back. A label with NaN
    among its scores counts as wrong, and one of -100 does not count.

    Args:
        net: returns scores (N, classes, ...), or with the classes last, for labels (N, ...).
        data, batch_size, world, jit: as in `evaluate`.

    Returns:
        A number from 0 to 1, the same on all ranks.

    Example:
        >>> images = np.uint8([[9, 0], [0, 9], [9, 0], [0, 9]]).reshape(4, 1, 1, 2)
        >>> data = layers.data.Dataset(images, labels=[0, 1, 0, 0])
        >>> layers.accuracy(layers.Flatten(), data)  # the pixels are the scores
        0.75
    """
    require_network(net)
    data = as_data(data, "data", batch_size)
    evaluator = Evaluator(net, data, batch_size, ProcessGroup(world), jit)
    scores = evaluator.scores({}, needs_accuracy=True)
    if "accuracy" not in scores:
        raise cw.ShapeError(
            "accuracy: the scores' second and last axes could both be that of the classes; "
            "use evaluate with a metric of your own"
        )
    return scores["accuracy"]


def predict(net: Layer, data: Any, batch_size: int | None = None, *, jit: bool = True) -> Any:
    """Compute the network's output for each sample, in order.

    The network runs in evaluation mode, and then gets its earlier mode back.

    Args:
        net: returns a tensor with a row for each sample, or a tuple or dict of those.
        data: bare inputs, as `layers.data.Arrays` takes them; or any data that `fit` takes, whose
            targets it does not use and may be left out. It is not augmented.
        batch_size: the samples in one call; by default 250, and fewer of large ones.
        jit: False runs the network as plain calls, for debugging.

    Returns:
        A NumPy array with a row for each sample, or the network's tuple or dict of those. Half
        types are widened to float32. An output of one number gives its mean over the samples.

    Example:
        >>> layers.predict(layers.Linear(4, 3), np.zeros((5, 4))).shape
        (5, 3)
    """
    require_network(net)
    holds_rows = isinstance(data, list) and not any(isinstance(x, (tuple, Data)) for x in data[:1])
    is_pair_of_sets = isinstance(data, tuple) and any(isinstance(x, Data) for x in data)
    is_bare = holds_rows or (is_arrays(data) and not is_pair_of_sets)
    data = Arrays(data) if is_bare else as_data(data, "data", batch_size)
    evaluator = Evaluator(net, data, batch_size, ProcessGroup(None), jit)
    outputs: list[Any] = []
    counts: list[int] = []
    with evaluating(net), closing(evaluator.outputs()) as batches:
        for output, _, count in batches:
            # Reading lags by a batch, so that a GPU has work while the next one is made.
            outputs[-1:] = [*(trees.mapped(_on_host, y) for y in outputs[-1:]), output]
            counts.append(count)
    outputs[-1] = trees.mapped(_on_host, outputs[-1])
    return trees.mapped(partial(_joined, counts), *outputs)


def _on_host(y: Any) -> Array:
    if not isinstance(y, cw.Tensor):
        raise cw.ArgumentTypeError(f"predict: the network returned a {type(y).__name__}")
    return y.numpy().astype(y.dtype.widened, copy=False)


def _joined(counts: list[int], *parts: Array) -> Array:
    """One output for all samples, from its value for each batch."""
    if not parts[0].ndim:
        return np.array(np.average(parts, weights=counts), parts[0].dtype)
    for count, part in zip(counts, parts):
        if part.shape != (count, *parts[0].shape[1:]):
            raise cw.ShapeError(
                "predict: each output needs a row of one shape for each sample; got "
                f"{part.shape} for {count} samples, and {parts[0].shape} for the first "
                f"{counts[0]}. Pad all batches to one length, or call the network on each"
            )
    return np.concatenate(parts)


class _Forward:
    """Calls a network on inputs that are yet to be finished."""

    def __init__(self, net: Layer) -> None:
        self.net, self.finish = net, Finish()

    def forward(self, inputs: trees.Tree) -> Any:
        return trees.call_on(self.net, self.finish.inputs(inputs))


class Evaluator:
    """Runs a network on one data set, any number of times, with the same plans."""

    def __init__(
        self, net: Layer, data: Data, batch_size: int | None, ranks: ProcessGroup, jit: bool
    ) -> None:
        self._net, self._data, self._ranks = net, data, ranks
        self._checksum = 0
        """That of all targets of the latest pass, if there are other ranks to compare it with."""
        self._batch_size = data.default_batch_size() if batch_size is None else batch_size
        self._jit, self._call = jit, _Forward(net)
        self._forward = jit_if(jit, self._call.forward)

    def outputs(self) -> Generator[tuple[Any, Any, int], None, None]:
        """The outputs, the targets and the length of each of this rank's batches."""
        numbers, ranks = itertools.count(), self._ranks

        def share(count: int) -> slice:
            # Ranks take whole batches in turn, since a layer may use the statistics of its batch.
            return slice(0, count if next(numbers) % ranks.size == ranks.rank else 0)

        self._checksum = 0
        batches = self._data.batches(self._batch_size, share=share)
        convert, finish = batch_converter(self._net), Finish()
        in_plan = finishes_in_plan(cw.current_handler(), self._jit)
        if in_plan and (stored := StoredPass.of(batches)):
            made, finish = stored.batches(None, convert), stored.maker.finish
        else:
            made = (convert(batch) for batch in batches)
        if finish != self._call.finish:  # jit would trace again for an equal one
            self._call.finish = finish
        with closing(made):
            for inputs, stored_targets in made:
                targets = finish.targets(stored_targets)
                if ranks.size > 1 and self._data.has_all_targets:
                    self._checksum = trees.checksum(targets, self._checksum)
                if count := trees.length(inputs):
                    yield self._forward(inputs), targets, count

    def own_sums(
        self, functions: Mapping[str, Metric], needs_accuracy: bool = False, needs_loss: bool = True
    ) -> Sums:
        """Score this rank's batches, as `Scores` does. It makes no collective."""
        scores = Scores(functions, needs_accuracy, needs_loss)
        with evaluating(self._net), closing(self.outputs()) as batches:
            for outputs, targets, count in batches:
                scores.add(outputs, require_targets(targets), count)
        return scores.sums()

    def means(self, of_ranks: list[Sums]) -> dict[str, float]:
        """The scores, from each rank's `own_sums`. All ranks call it."""
        require_same_batches(self._ranks, self._checksum)
        return means(of_ranks)

    def scores(
        self, functions: Mapping[str, Metric], needs_accuracy: bool = False
    ) -> dict[str, float]:
        """The mean of each function over all ranks' samples, and the accuracy if there is one."""
        return self.means(self._ranks.run_on_all(lambda: self.own_sums(functions, needs_accuracy)))
