"""A data set that stays in a GPU's memory, from which each step gathers its own batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import trees
from layers.data.stored import native, select
from layers.data.threads import in_threads
from layers.state import Array

Convert = Callable[[Any], Any]


class _Table:
    """A copy of an array on the current handler, at an address that stays the same."""

    def __init__(self, like: Array, convert: Convert) -> None:
        self._convert = convert
        self._source: Array | None = None
        self._checksums: list[int] = []
        layout = _layout(like, convert)
        self._buffer = cw.current_handler().allocate(layout.nbytes)
        self.tensor = cw.from_dlpack(self._buffer.view(layout))

    def update(self, array: Array) -> None:
        """Upload the array, unless it is there already and nothing has written to it since."""
        chunks = trees.row_chunks(array)
        each: Any = in_threads if len(chunks) > 1 else map
        checksums = list(each(trees.checksum, chunks))
        if array is self._source and checksums == self._checksums:
            return
        offset = 0
        for chunk in chunks:
            layout = _layout(chunk, self._convert)
            self._buffer.slice(offset).write(self._convert(chunk), layout)
            offset += layout.nbytes
        self._source, self._checksums = array, checksums


class ResidentData:
    """The stored form of all samples, an epoch's order, and how far that has come.

    Args:
        tables: the stored inputs and targets, as trees of arrays with a row for each sample.
        order: the samples of an epoch.
        convert: gives an array the type that it has on the device.
    """

    def __init__(self, tables: trees.Tree, order: Array, convert: Convert) -> None:
        self.layouts = layouts_of(tables, order, convert)
        self._copies = trees.mapped(lambda x: _Table(x, convert), tables)
        self._tables = trees.mapped(lambda x: x.tensor, self._copies)
        self._order = _Table(order, convert)
        self._position = cw.Variable(0, cw.DataType.INT64)

    def start(self, tables: trees.Tree, order: Array, position: int) -> None:
        """Upload the arrays that are new or have changed."""
        trees.mapped(_Table.update, self._copies, tables)
        self._order.update(order)
        self._position.assign(np.array(position))

    def next_samples(self, count: int) -> cw.Tensor:
        """Move on by `count` samples, and give their indices."""
        samples = self._order.tensor[self._position + cw.arange(count)]
        self._position.assign(self._position + count)
        return samples

    def stored(self, needed: cw.Tensor, samples: cw.Tensor) -> tuple[Any, Any]:
        """As `StoredBatchMaker.stored`."""
        # With the barrier, the step's sums have the bits that they have on an uploaded batch.
        return select(self._tables, needed, samples, lambda x, rows: cw.fusion_barrier(x[rows]))


def layouts_of(
    tables: trees.Tree, order: Array, convert: Convert
) -> dict[str, cw.TensorDescriptor]:
    """The layout that each array has on the device."""
    return {name: _layout(x, convert) for name, x in trees.named_leaves((tables, order), "")}


def _layout(array: Array, convert: Convert) -> cw.TensorDescriptor:
    dtype = native(convert(array[:0]).dtype)
    return cw.TensorDescriptor(array.shape, cw.DataType.of(dtype))
