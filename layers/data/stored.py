"""Batches in two stages: the rows as a data set stores them, and the arithmetic that finishes them.

The second stage takes arrays or tensors. So it can run inside a jitted step, and only the stored
form has to reach the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layers.data import trees
from layers.state import Array

Take = Callable[[Any, Any], Any]
"""From an array and indices to those rows of it."""


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def take_rows(array: Array, indices: Array) -> Array:
    # `take` is the quicker, but would copy the whole of an array that is not contiguous.
    rows: Array = array.take(indices, 0) if array.flags.c_contiguous else array[indices]
    return rows if rows.dtype.isnative else rows.astype(native(rows.dtype))


@dataclass(frozen=True)
class StoredRows:
    """Rows of an array that are yet to be copied, so that they can go straight to pinned memory."""

    array: Array
    indices: Array
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Array, indices: Array) -> "StoredRows":
        return cls(array, indices, native(array.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.array.shape[1:]

    def astype(self, dtype: Any) -> "StoredRows":
        return replace(self, dtype=np.dtype(dtype))

    def copy_to(self, target: Array) -> None:
        is_plain = self.array.flags.c_contiguous and self.array.dtype == target.dtype
        if is_plain and self.indices.max(initial=0) < len(self.array):
            self.array.take(self.indices, 0, target, "clip")  # "raise" would go through a buffer
        else:
            with np.errstate(over="ignore"):  # training names an input that is not finite
                target[...] = self.array[self.indices]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self.copy_to(result := np.empty(self.shape, self.dtype))
        return result


@dataclass(frozen=True)
class Finish:
    """The second stage, which by default changes nothing. Equal ones do the same."""

    mixes: bool = field(default=False, kw_only=True)
    """Whether a sample's inputs also depend on the sample before it."""

    def inputs(self, stored: trees.Tree) -> trees.Tree:
        return stored

    def targets(self, stored: trees.Tree) -> trees.Tree:
        return stored

    def rows_needed(self, samples: Any, own: slice) -> Any:
        """The samples whose stored inputs make those of `samples[own]`."""
        start, stop, _ = own.indices(len(samples))
        # The sample before a batch's first is its last.
        return samples[np.arange(start - 1, stop)] if self.mixes and start < stop else samples[own]


class StoredBatchMaker:
    """A `BatchMaker` whose two stages can also be run apart. Several threads may use it at once.

    Args:
        tables: the stored inputs and targets, as trees of arrays with a row for each sample.
        finish: the second stage.
        in_memory: whether `tables` hold all that a batch needs, and may be copied whole.
    """

    def __init__(
        self, tables: tuple[trees.Tree, trees.Tree], finish: Finish, in_memory: bool
    ) -> None:
        self.tables, self.finish, self.in_memory = tables, finish, in_memory

    def sample_bytes(self) -> int:
        """About what one sample takes in stored form."""
        return sum(x[:1].nbytes for _, x in trees.named_leaves(self.tables, ""))

    def stored(self, needed: Array, samples: Array, take: Take = take_rows) -> tuple[Any, Any]:
        """The stored inputs of the samples in `needed`, and the stored targets of all `samples`."""
        return select(self.tables, needed, samples, take)

    def __call__(self, own: Array, samples: Array) -> tuple[Any, Any]:
        return self.stored(own, samples)


def select(tables: tuple[Any, Any], needed: Any, samples: Any, take: Take) -> tuple[Any, Any]:
    """Rows of the inputs and of the targets, on the host or on the device."""
    return (
        trees.mapped(lambda x: take(x, needed), tables[0]),
        trees.mapped(lambda x: take(x, samples), tables[1]),
    )
