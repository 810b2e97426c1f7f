"""Samples: a data set of any object with `__len__` and `__getitem__`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import trees
from layers.data.errors import DataError
from layers.data.iterables import as_batch, as_pair
from layers.data.protocol import Batch, BatchMaker, IndexedData
from layers.data.threads import core_count
from layers.state import Array

_SECONDS_WORTH_THREADS = 1e-3
"""After a batch that loaded faster than this, starting threads would cost more than it saves."""


class Samples(IndexedData):
    """A data set whose samples come from `dataset[number]`, loaded by several threads.

    `fit`, `evaluate` and `predict` wrap such an object in this by themselves. Do it yourself to
    give an option. On several ranks each loads only its own samples, unless there is a `collate`.

    Args:
        dataset: has `__len__`, and a `__getitem__` that gives `(inputs, targets)` of one sample.
            Each is an array or a number, or a tuple or dict of those.
        workers: the threads that call `__getitem__` at once; by default one for each core.
            With 0 the thread that trains calls it, as an object that is not thread-safe needs.
        collate: a function from a list of samples to a batch, `(inputs, targets)`, which may pad
            them to one shape. By default they are stacked.

    Example:
        >>> squares = layers.data.Samples([([x], x * x) for x in range(4)])
        >>> next(squares.batches(2, skip=1))
        (array([[2],
               [3]]), array([4, 9]))
    """

    has_all_targets = is_repeatable = False

    def __init__(
        self,
        dataset: Any,
        *,
        workers: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not has_samples(dataset):
            raise cw.ArgumentTypeError(
                f"a data set needs __len__ and __getitem__; got {type(dataset).__name__}"
            )
        if not len(dataset):
            raise DataError(f"this {type(dataset).__name__} has no samples")
        if collate is not None and not callable(collate):
            raise cw.ArgumentTypeError(f"collate must be a function of a list; got {collate!r}")
        workers = core_count() if workers is None else workers
        self.dataset, self._collate = dataset, collate
        self._workers = cw.arguments.integer(workers, "workers", least=0)
        self.streamed, self.allows_thread = True, bool(self._workers)
        self._is_quick = False

    def __len__(self) -> int:
        return len(self.dataset)

    def batch_maker(self, shuffle: np.random.Generator | None) -> BatchMaker:
        def batch(own: Array, samples: Array) -> Batch:
            if len(own) == len(samples):
                return self._collated(samples)
            is_own = np.isin(samples, own, assume_unique=True)
            if self._collate and len(own):  # the padding may depend on all samples
                inputs, targets = self._collated(samples)
                return trees.rows(inputs, is_own), targets
            # A rank without samples still needs their shapes and types.
            loaded = own if len(own) else samples if self._collate else samples[:1]
            inputs, targets = self._collated(loaded)
            return (
                trees.rows(inputs, slice(len(own))),
                trees.mapped(lambda x: _among_zeros(x[: len(own)], is_own), targets),
            )

        return batch

    def fingerprint(self) -> dict[str, Any]:
        return {"data_kind": "Samples", "samples": len(self)}

    def _collated(self, numbers: Array) -> Batch:
        items = self._load(numbers)
        if self._collate is None:
            return _stacked(items, numbers)
        batch = as_batch(self._collate(items), "the result of collate")
        if (count := trees.length(batch[0])) != len(items):
            raise DataError(f"collate made a batch of {count} from {len(items)} samples")
        return batch

    def _load(self, numbers: Array) -> list[Any]:
        started = time.perf_counter()
        if self._workers <= 1 or self._is_quick:
            items = self._load_in_turn(numbers.tolist())
        else:
            # One job for each thread, since a job costs more than a cheap sample does.
            parts = [part.tolist() for part in np.array_split(numbers, self._workers) if len(part)]
            with cw.ThreadExecutor(len(parts), "layers-samples") as pool:
                items = [x for some in pool.map(self._load_in_turn, parts) for x in some]
        self._is_quick = time.perf_counter() - started < _SECONDS_WORTH_THREADS
        return items

    def _load_in_turn(self, numbers: Iterable[int]) -> list[Any]:
        items = []
        for number in numbers:
            try:
                items.append(self.dataset[number])
            except StopIteration as error:  # it would end the epoch without a word
                raise DataError(f"loading sample {number} raised StopIteration") from error
            except Exception as error:
                error.add_note(f"This happened in loading sample {number}.")
                raise
        return items

    def __repr__(self) -> str:
        return f"<Samples of {len(self)} from a {type(self.dataset).__name__}>"


def has_samples(value: object) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _stacked(items: list[Any], numbers: Array) -> Batch:
    """One batch of the samples, which must have the same parts and shapes."""
    pairs = [as_pair(item, f"sample {number}") for number, item in zip(numbers.tolist(), items)]
    try:
        inputs, targets = _columns_stacked(pairs)
        return trees.as_arrays(inputs, "inputs"), trees.as_arrays(targets, "targets")
    except (TypeError, ValueError, LookupError, RuntimeError):
        _require_alike(pairs, numbers)
        raise


def _columns_stacked(rows: Sequence[Any]) -> trees.Tree:
    first = rows[0]
    if first is None or isinstance(first, (tuple, Mapping)):
        if len({(type(row), len(row or ())) for row in rows}) > 1:
            raise ValueError("the samples have different parts")
        if isinstance(first, Mapping):
            return {key: _columns_stacked([row[key] for row in rows]) for key in first}
        return first and getattr(first, "_make", tuple)(map(_columns_stacked, zip(*rows)))
    if all(type(row) is np.ndarray or np.isscalar(row) for row in rows):
        return np.array(rows)
    return np.array([trees.as_arrays(row, "a sample") for row in rows])


def _require_alike(pairs: list[Batch], numbers: Array) -> None:
    """Name the sample that cannot be stacked with the first."""
    first, *others = (
        trees.mapped(np.shape, trees.as_arrays(pair, f"sample {number}"))
        for number, pair in zip(numbers, pairs)
    )
    for number, shapes in zip(numbers[1:], others):
        if shapes != first:
            raise DataError(
                f"sample {numbers[0]} has the shapes {first}, and sample {number} has {shapes}; "
                "to pad them, use layers.data.Samples(dataset, collate=...)"
            ) from None


def _among_zeros(rows: Array, is_own: Array) -> Array:
    whole = np.zeros((len(is_own), *rows.shape[1:]), rows.dtype)
    whole[is_own] = rows
    return whole
