"""Gets the next batches ready while a step runs."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import trees
from layers.data.protocol import Batch, Batches, IndexedPass
from layers.data.stored import StoredBatchMaker, StoredRows, take_rows
from layers.data.threads import made_ahead
from layers.data.uploading import LEAST_BYTES_TO_OVERLAP, Uploader

_BATCHES_AHEAD = 2
"""Of any iterable, which one thread goes through."""
_STORED_BATCHES_AHEAD = 4
"""Of a data set of ours, which makes each on a thread of its own."""


def prefetch(
    batches: Iterable[tuple[Any, ...]], handler: cw.Handler
) -> Generator[tuple[Any, ...], None, None]:
    """Yield the same batches, while threads make the next few.

    An error is raised at the batch that caused it. Closing the generator ends the threads. A data
    set that is in memory gets none on the CPU.

    Args:
        batches: tuples of NumPy arrays, such as `Dataset.batches` gives. A part may also be a tuple
            or a dict of arrays.
        handler: the handler that will compute on them.

    Yields:
        For a GPU, tuples of tensors. Large ones are sent on a second stream, pictures as the
        integers that are stored. For the CPU, the arrays themselves.

    Example:
        >>> data = layers.data.Dataset(np.zeros((4, 1, 2, 2), np.uint8), [0, 1, 0, 1])
        >>> for images, labels in layers.data.prefetch(data.batches(2), cw.current_handler()):
        ...     print(images.shape)
        (2, 1, 2, 2)
        (2, 1, 2, 2)
    """
    if not handler.info.asynchronous:
        yield from whole_batches(batches, None)
        return
    with closing(Uploader(handler, sends_all=True)) as uploader:
        stored = StoredPass.of(batches)
        # Mixup in stored form needs a share without gaps, which a user's need not be.
        if not (stored and stored.is_large) or (stored.source.share and stored.maker.finish.mixes):
            yield from whole_batches(batches, uploader)
            return
        with closing(stored.batches(uploader)) as sent:
            for inputs, targets in sent:
                yield stored.maker.finish.inputs(inputs), stored.maker.finish.targets(targets)


def whole_batches(batches: Iterable[Any], uploader: Uploader | None) -> Generator[Any, None, None]:
    """The same batches, made ahead by one thread if that helps, and sent by the uploader."""
    # On the CPU, a thread would only take a core from the step.
    in_a_thread = not isinstance(batches, Batches) or (
        batches.allows_thread and (batches.streamed or uploader is not None)
    )
    remaining: Iterator[Any] = iter(batches) if uploader is None else map(_as_arrays, batches)
    if in_a_thread:
        # An error would end a user's generator, which they may go on with.
        jobs = repeat(partial(next, remaining, None))
        yield from _in_threads(jobs, uploader, 1, _BATCHES_AHEAD, may_abandon=False)
    else:
        yield from remaining if uploader is None else map(uploader.send, remaining)


def _as_arrays(batch: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        np.asarray(x) if isinstance(x, list) else trees.mapped(np.asarray, x) for x in batch
    )


class StoredPass:
    """What is left of a pass over a data set of ours, whose batches can be had unfinished."""

    def __init__(self, source: IndexedPass, maker: StoredBatchMaker, batches: Batches) -> None:
        self.source, self.maker = source, maker
        self._streamed, self._allows_thread = batches.streamed, batches.allows_thread
        self.is_large = maker.sample_bytes() * source.batch_size >= LEAST_BYTES_TO_OVERLAP

    @classmethod
    def of(cls, batches: object) -> "StoredPass | None":
        """None if anything, such as a subclass, has changed how the batches are made."""
        if not (isinstance(batches, Batches) and type(source := batches.remaining) is IndexedPass):
            return None
        return (
            cls(source, source.make, batches) if isinstance(source.make, StoredBatchMaker) else None
        )

    def batches(
        self, uploader: Uploader | None, convert: Callable[[Batch], Batch] | None = None
    ) -> Generator[Batch, None, None]:
        """The stored form of each batch, after `convert`, and sent by the uploader."""
        maker, is_pinned = self.maker, uploader is not None and self.is_large
        is_slow = self._streamed or is_pinned or (uploader is not None and not maker.in_memory)
        if uploader and not (is_pinned or uploader.sends_all):
            uploader = None
        take = StoredRows.of if is_pinned else take_rows

        def make(samples: Any, own: slice) -> Batch:
            batch = maker.stored(maker.finish.rows_needed(samples, own), samples, take)
            return convert(batch) if convert else batch

        chosen = iter(self.source.next_samples, None)
        if uploader and is_pinned and not uploader.knows_size and (first := next(chosen, None)):
            yield uploader.send(make(*first))
        if is_slow and self._allows_thread:
            jobs = (partial(make, *each) for each in chosen)
            # On small pictures in memory, threads would only contend for the interpreter's lock.
            threads = _STORED_BATCHES_AHEAD if self._streamed or self.is_large else 1
            yield from _in_threads(jobs, uploader, threads, _STORED_BATCHES_AHEAD, may_abandon=True)
        else:
            for samples, own in chosen:
                yield uploader.send(make(samples, own)) if uploader else make(samples, own)


def _in_threads(
    jobs: Iterator[Callable[[], Any]],
    uploader: Uploader | None,
    threads: int,
    ahead: int,
    may_abandon: bool,
) -> Generator[Any, None, None]:
    """The jobs' batches, up to the first None. The threads also copy them to pinned memory."""
    if uploader is not None:
        jobs = map(uploader.packing, jobs)
    with closing(made_ahead(jobs, threads, ahead, may_abandon)) as made:
        for batch in made:
            if batch is None:
                return
            yield batch if uploader is None else uploader.send(batch)
