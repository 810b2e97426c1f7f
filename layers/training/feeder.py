"""Chooses how an epoch's batches reach the step: gathered on the device, uploaded, or as arrays."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import TypeVar

import cudnnwrap as cw
from layers.data import trees
from layers.data.prefetching import StoredPass, whole_batches
from layers.data.protocol import Batch, Batches, IndexedPass
from layers.data.resident import ResidentData, layouts_of
from layers.data.stored import Finish
from layers.data.uploading import Uploader
from layers.training.feeding import batch_converter, require_fit_for_loss, require_targets
from layers.training.process_group import ProcessGroup
from layers.training.step import TrainingStep

T = TypeVar("T")

_FREE_PER_RESIDENT_BYTE = 4
"""Data stays on the device if it takes at most a quarter of the memory that is free at first."""
_LEAST_FREE_PER_RESIDENT_BYTE = 2
"""With less free than this it is released, to leave room for what cannot be tried again: a user's
callback, or a library that allocates outside the pool."""


class Feeder:
    """Runs the steps of each epoch.

    Args:
        step: what to feed.
        keeps_data: whether the data may be kept on the device.
    """

    def __init__(self, step: TrainingStep, keeps_data: bool) -> None:
        self._step = step
        self._handler = handler = step.trainer.learning_rate.handler
        is_gpu, is_current = handler.info.asynchronous, handler is cw.current_handler()
        # A jitted call uploads arrays by itself, but only to the current handler.
        self._uploader = Uploader(handler, sends_all=not is_current) if is_gpu else None
        # A plain step that runs out of memory is half done, and so could not be tried again.
        self._may_be_resident = keeps_data and is_gpu and is_current and step.is_jitted
        self._resident: ResidentData | None = None
        self._run_resident: Callable[[int], None] | None = None

    def whole_steps(self, batches: Batches) -> Generator[int, None, None]:
        """Train on each finished batch, and yield its number of samples."""
        self.release()
        self._step.finish_with(Finish())
        yield from self._steps(whole_batches(batches, self._uploader))

    def stored_steps(self, stored: StoredPass) -> Generator[int, None, None]:
        """As `whole_steps`, where the step finishes the batches itself."""
        source, maker = stored.source, stored.maker
        if not source.spans:
            return
        first = source.spans[0]
        if type(maker.finish) is Finish:  # the targets are the user's own
            targets = require_targets(maker.tables[1])
            require_fit_for_loss(self._step.loss, trees.rows(targets, source.order[slice(*first)]))
        self._step.finish_with(maker.finish)
        is_new = self._resident is None
        if self._start_resident(stored, first[0]):
            yield from self._resident_steps(source, is_new)
            if not source.spans:
                return
        self.release()
        convert = batch_converter(self._step.net) if type(maker.finish) is Finish else None
        yield from self._steps(stored.batches(self._uploader, convert))

    def _resident_steps(self, source: IndexedPass, is_new: bool) -> Iterator[int]:
        """Train until the epoch ends, or the data has to leave the device."""
        while source.spans and self._run_resident:
            start, stop = source.spans[0]
            try:
                self._run_resident(stop - start)
            except MemoryError:  # which comes before the step has changed anything
                return
            source.spans.popleft()
            yield stop - start
            if is_new:  # now that the step has its memory
                self.release_if_short()
            is_new = False

    def _steps(self, batches: Generator[Batch, None, None]) -> Iterator[int]:
        with closing(batches):
            for inputs, targets in batches:
                self._step.run(inputs, targets)
                yield trees.length(targets)

    def _start_resident(self, stored: StoredPass, position: int) -> bool:
        """Have the data on the device for this epoch, if it fits comfortably."""
        if not (self._may_be_resident and stored.maker.in_memory):
            return False
        tables, order = stored.maker.tables, stored.source.order
        convert = batch_converter(self._step.net)
        layouts = layouts_of(tables, order, convert)
        if self._resident and self._resident.layouts != layouts:
            self.release()
            self._may_be_resident = True
        try:
            if self._resident is None:
                if not (all(x.size for x in layouts.values()) and self._has_room(layouts)):
                    return False
                self._resident = ResidentData(tables, order, convert)
                self._run_resident = _resident_step(self._step, self._resident)
            self._resident.start(tables, order, position)
        except MemoryError:
            return False
        return True

    def _has_room(
        self, layouts: dict[str, cw.TensorDescriptor], factor: int = _FREE_PER_RESIDENT_BYTE
    ) -> bool:
        free = self._handler.free_memory()
        return free is not None and factor * sum(x.nbytes for x in layouts.values()) <= free

    def run_with_retry(self, action: Callable[[], T], ranks: ProcessGroup) -> list[T]:
        """As `ranks.run_on_all`. If a rank runs out of memory, all free the data and try again."""

        def attempt() -> T | None:
            with suppress(MemoryError):
                return action()
            return None

        if ranks.any(self._resident is not None):
            results = [x for x in ranks.run_on_all(attempt) if x is not None]
            if len(results) == ranks.size:
                return results
            self.release()
        return ranks.run_on_all(action)

    def release_if_short(self) -> None:
        least = _LEAST_FREE_PER_RESIDENT_BYTE
        if self._resident and not self._has_room(self._resident.layouts, least):
            self.release()

    def release(self) -> None:
        """Take the data off the device for the rest of the run."""
        was_resident = self._resident is not None
        self._resident, self._run_resident, self._may_be_resident = None, None, False
        if was_resident:
            gc.collect()  # a trace that has failed is in a cycle with its error

    def close(self) -> None:
        self._resident = self._run_resident = None
        if self._uploader:
            self._uploader.close()


def _resident_step(step: TrainingStep, data: ResidentData) -> Callable[[int], None]:
    """A jitted function that trains on the next so many samples, and uploads nothing."""

    def learn(count: int) -> None:
        samples = data.next_samples(count)
        step.learn(*data.stored(step.finish.rows_needed(samples, step.share(count)), samples))

    return cw.jit(learn)
