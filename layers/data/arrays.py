"""Arrays: a data set of whatever is already in arrays."""

from typing import Any

import numpy as np

from layers.data import trees
from layers.data.protocol import MOST_SAMPLES_TO_EVALUATE, BatchMaker, IndexedData
from layers.data.stored import Finish, StoredBatchMaker
from layers.state import Array

_MOST_BYTES_TO_EVALUATE = 4 << 20
"""Bounds the memory that a default batch of large samples takes."""


class Arrays(IndexedData):
    """A data set of arrays of any shape and type, with a row for each sample.

    The arrays are not copied. Of a memory-mapped one, only the rows of each batch are read.

    Args:
        inputs: an array; a tuple of arrays, which become the network's positional arguments; or a
            dict of arrays, which become its keywords.
        targets: what the loss gets beside the outputs: an array, or a tuple or dict of arrays.
            `predict` needs none.

    Example:
        >>> data = layers.data.Arrays((np.zeros((6, 4)), np.arange(6)), targets=np.ones((6, 1)))
        >>> (features, ids), targets = next(data.batches(2))
        >>> features.shape, ids, targets.shape
        ((2, 4), array([0, 1]), (2, 1))
    """

    def __init__(self, inputs: Any, targets: Any = None) -> None:
        self.inputs = trees.as_arrays(inputs, "inputs")
        self.targets = trees.as_arrays(targets, "targets")
        self._count = trees.common_length(self.inputs, self.targets)
        self.streamed = any(isinstance(x.base, np.memmap) for x in self._arrays().values())

    def __len__(self) -> int:
        return self._count

    def batch_maker(self, shuffle: np.random.Generator | None) -> BatchMaker:
        return StoredBatchMaker((self.inputs, self.targets), Finish(), in_memory=not self.streamed)

    def default_batch_size(self) -> int:
        row_bytes = sum(x[:1].nbytes for _, x in trees.named_leaves(self.inputs, ""))
        fitting = _MOST_BYTES_TO_EVALUATE // max(row_bytes, 1)
        return max(min(MOST_SAMPLES_TO_EVALUATE, fitting), 1)

    def fingerprint(self) -> dict[str, Any]:
        arrays = {
            name: f"{x.dtype.name} {x.shape} with checksum {trees.checksum(x)}"
            for name, x in self._arrays().items()
        }
        return {"data_kind": "Arrays", "samples": len(self), "arrays": arrays}

    def _arrays(self) -> dict[str, Array]:
        inputs = trees.named_leaves(self.inputs, "inputs")
        return dict([*inputs, *trees.named_leaves(self.targets, "targets")])

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {x.shape[1:]}" for name, x in self._arrays().items())
        return f"<Arrays of {len(self)} samples: {shapes}>"
