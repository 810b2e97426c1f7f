"""Gets the next batches ready while a step runs."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data.dataset import Batches
from layers.state import Array

_BATCHES_AHEAD = 2


def prefetch(
    batches: Iterable[tuple[Array, ...]], handler: cw.Handler
) -> Generator[tuple[Any, ...], None, None]:
    """The same batches, made ahead in a thread. Closing the generator ends that thread.

    For a GPU they are tensors, sent through pinned memory on a second stream; otherwise arrays.
    """
    if handler.info.asynchronous:
        with closing(handler.create_stream()) as copies, closing(_ahead(iter(batches))) as ready:
            uploaders: dict[int, _Uploader] = {}

            def upload(place: int, array: Array) -> cw.Tensor | Array:
                if not array.size:  # a rank's share may be empty
                    return array
                if place not in uploaders or not uploaders[place].fits(array):
                    uploaders[place] = _Uploader(handler, copies, array)
                return uploaders[place](array)

            for batch in ready:
                yield tuple(upload(place, np.asarray(part)) for place, part in enumerate(batch))
    elif isinstance(batches, Batches) and not batches.streamed:
        yield from batches  # a thread would only take a core from the step
    else:
        yield from _ahead(iter(batches))


def _ahead(batches: Iterator[tuple[Array, ...]]) -> Generator[tuple[Array, ...], None, None]:
    thread = cw.ThreadExecutor(1, "layers-prefetch")

    def following() -> tuple[Array, ...] | None:
        return next(batches, None)

    try:
        pending = deque(thread.submit(following) for _ in range(_BATCHES_AHEAD))
        while (batch := pending.popleft().result()) is not None:
            pending.append(thread.submit(following))
            yield batch
    finally:
        thread.shutdown(cancel_futures=True)


class _Uploader:
    """Sends arrays of one shape to a fixed place on the device, and copies them from there.

    That copy is enqueued before the step, so the next transfer can run beside the step.
    """

    def __init__(self, handler: cw.Handler, copies: cw.Stream, like: Array) -> None:
        self._handler, self._copies = handler, copies
        self._layout = cw.TensorDescriptor(like.shape, cw.DataType.of(like.dtype))
        self._pinned = handler.allocate(self._layout.nbytes, memory=cw.MemoryKind.PINNED)
        self._landing = handler.allocate(self._layout.nbytes)
        self._landed = _shared_tensor(handler, self._landing.view(self._layout))
        self._landing_is_free = handler.stream.record()

    def fits(self, array: Array) -> bool:
        return (array.shape, array.dtype) == (self._layout.shape, self._layout.dtype.dtype)

    def __call__(self, array: Array) -> cw.Tensor:
        # The tensor only borrows the buffer, so the handler does not order their uses.
        self._pinned.write(array, self._layout)
        self._copies.wait(self._landing_is_free)
        self._landing.copy_from(self._pinned, stream=self._copies)
        self._handler.stream.wait(self._copies)
        own: cw.Tensor = self._landed * True  # a copy, in the same type
        self._landing_is_free = self._handler.stream.record()
        return own


def _shared_tensor(handler: cw.Handler, view: Any) -> cw.Tensor:
    """`from_dlpack` serves the current handler, and each is current on its own worker."""
    if handler is cw.current_handler():
        return cw.from_dlpack(view)
    return handler.worker.submit(cw.from_dlpack, view).result()
