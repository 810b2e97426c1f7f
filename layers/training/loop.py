"""The loop of `fit` over its epochs: train, validate, call the callbacks, and save."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from layers.trainers.plateau import ReduceLROnPlateau
from layers.training.callbacks import Callback, monitored
from layers.training.epochs import EpochRunner
from layers.training.feeder import Feeder
from layers.training.history import History
from layers.training.process_group import ProcessGroup
from layers.training.resuming import RunState
from layers.training.stopping import StopRequest


@dataclass
class TrainingLoop:
    """The parts of one call of `fit`. All ranks run their loops together."""

    runner: EpochRunner
    feeder: Feeder
    state: RunState
    validate: Callable[[], dict[str, float]]
    metric_names: Collection[str]
    plateau: ReduceLROnPlateau | None
    callbacks: list[Callable[[History], object]]
    ranks: ProcessGroup

    def run(self, epochs: int, stop: StopRequest) -> None:
        """Go on until the history has `epochs`, or a callback or a signal ends the run."""
        while len(self.state.history.loss) < epochs and not stop.requested():
            if any(self.ranks.run_on_all(self._is_done)):
                break
            if not self._train_and_validate(epochs, stop) or self._after_epoch():
                break
        stop.requested()  # passes a late signal on to all ranks, so that all raise

    def _is_done(self) -> bool:
        return any(x.is_done(self.state.history) for x in self.callbacks if isinstance(x, Callback))

    def _train_and_validate(self, epochs: int, stop: StopRequest) -> bool:
        """Add an epoch to the history. Returns False if a signal has cut it short."""
        state, number = self.state, len(self.state.history.loss) + 1
        epoch = state.epoch = state.epoch or self.runner.new_epoch()
        title = f"epoch {number}/{epochs}"
        with closing(self.runner.progress(title, epoch)) as bar:
            mean_loss = self.runner.train(title, epoch, bar, stop)
            if stop.requested():
                state.save()
                return False
            if number == epochs:
                self.feeder.close()  # so this validation, perhaps a generator, never runs twice
            try:
                scores = self.validate()
            except Exception:  # a broken test picture or metric must not cost the epoch
                state.save()
                raise
            bar.note(scores)
        state.history._add_epoch(mean_loss, epoch.seconds, scores, self.metric_names)
        state.epoch = None
        return True

    def _after_epoch(self) -> bool:
        """Step the schedule, call the callbacks and save. Returns whether one ends the run."""
        history = self.state.history
        try:
            if self.plateau:
                self.plateau.step(monitored(history, self.plateau.monitor)[-1])
            self.feeder.release_if_short()
            return any(self.ranks.run_on_all(lambda: _wants_to_stop(self.callbacks, history)))
        finally:
            self.state.save()


def _wants_to_stop(callbacks: list[Callable[[History], object]], history: History) -> bool:
    """Call all callbacks, and tell whether any returned True itself, not just a true value."""
    answers: list[object] = []
    with ExitStack() as calls:  # which goes on after an error, so that no callback misses an epoch
        for callback in reversed(callbacks):
            calls.callback(lambda call: answers.append(call(history)), callback)
    return any(answer is True or answer is np.True_ for answer in answers)
