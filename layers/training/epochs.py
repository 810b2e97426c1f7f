"""One epoch of `fit`: from the data, through the step, to the progress bar."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

import cudnnwrap as cw
from layers.data import Data, IndexedData, trees
from layers.data.prefetching import StoredPass
from layers.data.protocol import Batch, Batches, Share
from layers.training.divergence import diverged, require_finite_weights, warn_of_low_loss_scale
from layers.training.feeder import Feeder
from layers.training.feeding import (
    batch_converter,
    finishes_in_plan,
    require_fit_for_loss,
    require_same_batches,
    require_targets,
)
from layers.training.parallel import DataParallel
from layers.training.process_group import ProcessGroup
from layers.training.progress import EpochProgress, Progress
from layers.training.step import TrainingStep
from layers.training.stopping import StopRequest


class EpochRunner:
    """Runs the epochs of one call of `fit`, all with the same jitted step."""

    def __init__(
        self,
        step: TrainingStep,
        feeder: Feeder,
        data: Data,
        batch_size: int,
        ranks: ProcessGroup,
        shows_progress: bool,
    ) -> None:
        self._step, self._feeder = step, feeder
        self._data, self._batch_size, self._ranks = data, batch_size, ranks
        self._shows_progress, self._handler = shows_progress, step.trainer.learning_rate.handler
        self._unchecked: dict[int, Batch] = {}
        """Batches that cannot be made again, by number, until their steps are known to be sound."""

    def new_epoch(self) -> EpochProgress:
        """Draw its seed from rank 0's random state, which a checkpoint holds."""
        state = cw.random_state(self._handler)
        seed = [int(state["seed"]), int(state["counter"])]
        state["counter"] += 1
        return EpochProgress(self._ranks.all_gather(seed)[0])

    def progress(self, title: str, epoch: EpochProgress) -> Progress:
        unit = "images" if self._data.holds_pictures else "samples"
        count = self._data.batch_count(self._batch_size)
        return Progress(
            title, epoch, count, unit, self._read_sums, self._shows_progress, self._ranks
        )

    def train(self, title: str, epoch: EpochProgress, bar: Progress, stop: StopRequest) -> float:
        """Train on the rest of the epoch, or until told to stop. Returns its mean loss so far."""
        step, net, schedule = self._step, self._step.net, self._step.schedule
        on_host = None if schedule is None or schedule.runs_on_device else schedule
        net.train().zero_grad()
        step.start_epoch(epoch, self._ranks.is_leader)
        self._unchecked.clear()
        try:
            with closing(self._steps(epoch, stop)) as steps:
                for samples in steps:
                    if on_host:
                        on_host.step()
                    if self._unchecked and not self._handler.info.asynchronous:
                        self._unchecked.pop(epoch.batches, None)
                    bar.advance(samples)
                    if stop.requested():
                        break
            mean_loss = bar.read_loss()
        except cw.NotFiniteError:
            number = step.batches_done()
            batch = self._unchecked.get(number) or self._batch_again(epoch, number)
            raise diverged(net, step.loss, batch, f"step {number + 1} of {title}") from None
        if isinstance(step.trainer, DataParallel):  # buffers may follow each rank's own samples
            step.trainer.synchronize(net, *filter(None, [step.ema]))
        require_finite_weights(net, title)
        if self._ranks.is_leader:
            warn_of_low_loss_scale(step.trainer, title)
        return mean_loss

    def _batches(self, epoch: EpochProgress, skip: int, share: Share | None) -> Batches:
        shuffle = np.random.default_rng(epoch.shuffle_seed)
        return self._data.batches(self._batch_size, shuffle, skip, share=share)

    def _steps(self, epoch: EpochProgress, stop: StopRequest) -> Generator[int, None, None]:
        """Train on this rank's part of each batch that is left, and yield the batch's length."""
        is_divided = self._ranks.size > 1 and isinstance(self._data, IndexedData)
        batches = self._batches(epoch, epoch.batches, self._step.share if is_divided else None)
        in_plan = self._data.is_repeatable and finishes_in_plan(self._handler, self._step.is_jitted)
        if in_plan and (stored := StoredPass.of(batches)):
            return self._feeder.stored_steps(stored)
        converted = batches.map(batch_converter(self._step.net))
        return self._feeder.whole_steps(self._own_batches(converted, epoch.batches, stop))

    def _own_batches(self, batches: Batches, first: int, stop: StopRequest) -> Batches:
        """The batches from number `first` on, checked, and divided unless the data has done so."""
        is_alone = self._ranks.size == 1
        if isinstance(self._data, IndexedData):
            keeps = is_alone and not self._data.is_repeatable
            return replace(batches, remaining=self._checked(batches, first, keeps))
        whole = self._checked(self._until_stopped(batches, stop), first, keeps=True)
        remaining = whole if is_alone else self._divided(whole)
        return replace(batches, remaining=remaining, allows_thread=False)

    def _checked(self, batches: Iterator[Batch], first: int, keeps: bool) -> Iterator[Batch]:
        """The same batches. If it `keeps` them, the search for a fault finds the very same one."""
        for number, batch in enumerate(batches, first):
            require_targets(batch[1])
            if number == first:
                require_fit_for_loss(self._step.loss, batch[1])
            if keeps:
                self._unchecked[number] = batch
            yield batch

    def _until_stopped(self, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Batch]:
        """The same batches. A loader fails if the signal to stop has killed its workers too."""
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                if not stop.signal:
                    raise
                batch = None
            if self._ranks.any(batch is None and bool(stop.signal)) or batch is None:
                return
            yield batch

    def _divided(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for number, (inputs, targets) in enumerate(batches):
            if not number:
                require_same_batches(self._ranks, trees.checksum((inputs, targets)))
            yield trees.rows(inputs, self._step.share(trees.length(inputs))), targets

    def _read_sums(self) -> tuple[float, int]:
        sums = self._step.read_sums()  # which raises if a step has failed its check
        if self._unchecked:
            done = self._step.batches_done()
            for number in [number for number in list(self._unchecked) if number < done]:
                del self._unchecked[number]
        return sums

    def _batch_again(self, epoch: EpochProgress, number: int) -> Batch | None:
        """The whole of one batch of the epoch, if the data can make it again."""
        if not isinstance(self._data, IndexedData):
            return None
        return next(self._batches(epoch, number, None).map(batch_converter(self._step.net)), None)
