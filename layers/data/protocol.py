"""What `fit`, `evaluate` and `predict` ask of their data."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.state import Array

Batch = tuple[Any, Any]
"""Inputs and targets. Each is an array with a row for each sample, or a tuple or dict of such."""
Share = Callable[[int], slice]
"""From the length of a batch to the slice of it that one rank takes."""
BatchMaker = Callable[[Array, Array], Batch]
"""From the indices of one rank's samples, and those of the whole batch, to that rank's batch."""

MOST_SAMPLES_TO_EVALUATE = 250
"""The largest batch that `evaluate` and `predict` take by default."""


class IndexedPass(Iterator[Batch]):
    """The batches that `make` gives for the parts of `order` between each two `bounds`."""

    def __init__(
        self, make: BatchMaker, order: Array, bounds: list[int], share: Share | None
    ) -> None:
        self.batch_size = bounds[1] - bounds[0] if len(bounds) > 1 else 0
        self.make, self.order, self.share = make, order, share
        self.spans = deque(pairwise(bounds))
        """Where each batch that is left starts and stops in `order`."""

    def next_samples(self) -> tuple[Array, slice]:
        """Move on by a batch without making it. Gives its samples, and this rank's part of them."""
        if not self.spans:
            raise StopIteration
        samples = self.order[slice(*self.spans.popleft())]
        return samples, slice(None) if self.share is None else self.share(len(samples))

    def __next__(self) -> Batch:
        samples, own = self.next_samples()
        return self.make(samples[own], samples)


@dataclass
class Batches(Iterator[Batch]):
    """One pass over a data set, which tells `prefetch` whether to make its batches in a thread."""

    remaining: Iterator[Batch]
    streamed: bool
    allows_thread: bool = True

    def __next__(self) -> Batch:
        return next(self.remaining)

    def map(self, change: Callable[[Batch], Batch]) -> "Batches":
        return replace(self, remaining=map(change, self.remaining))


class Data:
    """The base of all data sets: a source of batches, which can be gone through many times.

    Attributes:
        has_all_targets: whether a rank's batch has the targets of the other ranks' samples too. If
            not, it may have zeros for those, and `fit` exchanges them.
        is_repeatable: whether a batch is the same each time that it is made, given one `shuffle`.
        holds_pictures: whether the samples are pictures of one size.
    """

    has_all_targets = True
    is_repeatable = False
    holds_pictures = False

    def batches(
        self,
        batch_size: int,
        shuffle: np.random.Generator | None = None,
        skip: int = 0,
        *,
        share: Share | None = None,
    ) -> Batches:
        """Iterate once over all samples, in batches.

        Args:
            batch_size: the samples in a full batch; see `batch_count` for the last one.
            shuffle: a generator with which to shuffle and augment, such as
                `np.random.default_rng(0)`. This call draws all that it needs from it. With None,
                the samples come in order and are not augmented.
            skip: how many batches to leave out at the start, without decoding them. The others
                are what they would have been.
            share: a function, such as `world.share`, from a batch's length to the slice that this
                rank takes. Only those inputs are made; the targets are those of the whole batch.

        Returns:
            An iterator of `(inputs, targets)`, as NumPy arrays.

        Example:
            >>> data = layers.data.Dataset(np.zeros((5, 1, 2, 2), np.uint8), [0, 1, 2, 3, 4])
            >>> for images, labels in data.batches(2):
            ...     print(images.shape, labels)
            (2, 1, 2, 2) [0 1]
            (3, 1, 2, 2) [2 3 4]
        """
        raise NotImplementedError

    def batch_count(self, batch_size: int) -> int | None:
        """Count the batches in one pass, or give None if that is not known before the pass.

        Args:
            batch_size: the samples in a full batch.
        """
        raise NotImplementedError

    def default_batch_size(self) -> int:
        """The samples that `evaluate` and `predict` take at once, unless they are told."""
        return MOST_SAMPLES_TO_EVALUATE

    def fingerprint(self) -> dict[str, Any]:
        """JSON data by which `fit` tells that it resumes on the same data, as do all ranks.

        A checkpoint holds it among its `extra`. It may take a pass over the data.
        """
        return {}


class IndexedData(Data):
    """A data set of which any sample can be had by its number, so that it can be shuffled here.

    A subclass writes `__len__` and `batch_maker`.

    Attributes:
        streamed: whether batches are slow to make, so that a thread should make them ahead.
        allows_thread: whether another thread than the caller's may make them.
    """

    is_repeatable = True
    streamed = False
    allows_thread = True

    def __len__(self) -> int:
        raise NotImplementedError

    def batch_maker(self, shuffle: np.random.Generator | None) -> BatchMaker:
        """Return the function that makes the batches of one pass.

        That gets two arrays of indices: of this rank's samples, which may be none, and of the whole
        batch. It returns the inputs of the first and the targets of the second. Its result must
        not depend on which batches it has made before.

        Args:
            shuffle: the generator from which to draw now all that augmentation needs, or None for
                a pass without augmentation.
        """
        raise NotImplementedError

    def batch_count(self, batch_size: int) -> int:
        """Count the batches in one pass over the set.

        The last batch may be smaller. A single leftover sample joins the batch before it, since
        batch norm needs two.

        Args:
            batch_size: the samples in a full batch.
        """
        whole, left = divmod(len(self), cw.arguments.integer(batch_size, "batch_size", least=1))
        return max(whole + 1 if left > 1 else whole, 1)

    def batches(
        self,
        batch_size: int,
        shuffle: np.random.Generator | None = None,
        skip: int = 0,
        *,
        share: Share | None = None,
    ) -> Batches:
        count = self.batch_count(batch_size)
        skip = cw.arguments.integer(skip, "skip", least=0, below=count + 1)
        if not isinstance(shuffle, np.random.Generator | None):
            raise cw.ArgumentTypeError(
                f"shuffle must be None or a generator, np.random.default_rng(seed); got {shuffle!r}"
            )
        order = np.arange(len(self)) if shuffle is None else shuffle.permutation(len(self))
        bounds = [*range(skip * batch_size, count * batch_size, batch_size), len(order)]
        remaining = IndexedPass(self.batch_maker(shuffle), order, bounds, share)
        return Batches(remaining, self.streamed, self.allows_thread)

    def fingerprint(self) -> dict[str, Any]:
        return {"samples": len(self)}
