"""`fit`: the training loop."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Dataset, prefetch
from layers.nn.layer import Layer, require_network
from layers.state import Stateful
from layers.trainers.schedule import Schedule
from layers.trainers.settings import flag
from layers.trainers.trainer import Trainer
from layers.training.evaluation import accuracy, jitted_if, require_dataset
from layers.training.history import History
from layers.training.parallel import DataParallel, forward_on_share
from layers.training.process_group import ProcessGroup
from layers.training.progress import DivergedError, Epoch, Losses, Progress
from layers.training.resuming import Run
from layers.training.stopping import deferred_signals


def fit(
    net: Layer,
    trainer: Trainer,
    train: Dataset,
    epochs: int = 1,
    batch_size: int = 128,
    validation: Dataset | None = None,
    *,
    loss: Callable[[Any, Any], cw.Tensor] = cw.cross_entropy,
    schedule: Schedule | None = None,
    callbacks: Iterable[Callable[[History], object]] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    extra: Mapping[str, Any] | None = None,
    progress: bool = True,
    jit: bool = True,
    sync_batch_norm: bool = True,
) -> History:
    """Train on shuffled batches, each as one jitted step, after which `schedule` steps too.

    With a `DataParallel` trainer, all ranks call it alike, and share each batch.

    Args:
        epochs: in total, with those of a resumed run.
        callbacks: each gets the history after each epoch, and ends the run by returning True.
        checkpoint: is written after each epoch and at Ctrl-C or SIGTERM, with `extra` in it.
        resume: needed where the checkpoint exists; True goes on from it, and False replaces it.
        jit: False runs each step as plain calls, whose tensors a debugger or `print` can read.
        sync_batch_norm: on several ranks, False normalises each rank's share by itself. That
            saves two collectives for each batch norm, and gives another result than one process.
    """
    require_network(net)
    require_dataset(train, "train")
    if validation is not None:
        require_dataset(validation, "validation")
        _require_same_numbering(train.classes, validation.classes)
    cw.arguments.integer(epochs, "epochs", least=1)
    train.batch_count(batch_size)
    if not isinstance(trainer, Trainer) or set(trainer.parameters).isdisjoint(net.parameters()):
        raise cw.ArgumentError("fit needs a trainer made from this network's present parameters()")
    if schedule is not None and not _drives(schedule, trainer):
        raise cw.ArgumentError("fit needs a schedule made from this trainer")
    if not callable(loss):
        raise cw.ArgumentTypeError(f"loss must be a function of outputs and labels; got {loss!r}")
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
        raise cw.ArgumentTypeError("callbacks must be a list of functions of the history")
    flag(sync_batch_norm, "sync_batch_norm")
    parallel = trainer if isinstance(trainer, DataParallel) else None
    process_group = ProcessGroup(parallel.world if parallel else None)
    objects: list[Stateful] = [net, trainer, *filter(None, [schedule])]
    run = Run(objects, train, batch_size, checkpoint, extra, process_group)
    process_group.each(lambda: run.begin(resume))
    process_group.require_same(
        **run.fixed,
        epochs=epochs,
        sync_batch_norm=sync_batch_norm,
        validation_samples=validation and len(validation),
        checkpoint_position=run.position(),
    )
    if parallel:
        parallel.synchronize(*objects)
    if not any(parameter.requires_grad for parameter in trainer.parameters):
        raise cw.StateError("all of this trainer's parameters are frozen; unfreeze() some")
    handler, history = trainer.learning_rate.handler, run.history
    losses = Losses(trainer, train.batch_count(batch_size))
    trained = set(trainer.parameters)
    untrained = tuple(x for x in net.variables().values() if x not in trained)

    # Unsynchronised batch norm needs two samples, so a small last batch goes to fewer ranks.
    share = partial(process_group.share, least=2 if batch_size >= 2 * process_group.size else 1)

    def forward(images: Any, count: int) -> Any:
        if not parallel:
            return net(images)
        return forward_on_share(net, images, share(count), count, parallel.world, sync_batch_norm)

    def learn(images: Any, labels: Any) -> None:
        earlier = cw.undo.values(untrained) if trainer.scales_loss else []
        value = loss(forward(images, len(labels)), labels)
        trainer.backward(cw.undo.note(value, earlier))
        skipped_before = trainer.loss_scale.skipped.detach() if trainer.scales_loss else None
        if parallel:
            parallel.step(weight=len(images))
        else:
            trainer.step()
        if schedule is not None:
            schedule.step()
        losses.add(value, len(images), skipped_before)

    step = jitted_if(jit, learn)
    with deferred_signals(process_group) as stop:
        while len(history.loss) < epochs and not stop.agreed():
            net.train().zero_grad()
            run.epoch = epoch = run.epoch or Epoch(process_group.gather(_shuffle_seed(handler))[0])
            losses.start(epoch if process_group.leads else None)
            shuffle = np.random.default_rng(epoch.shuffle_seed)
            title = f"epoch {len(history.loss) + 1}/{epochs}"
            remaining = train.batches(batch_size, shuffle, epoch.batches, share=share)
            with (
                closing(prefetch(remaining, handler)) as batches,
                closing(Progress(title, epoch, len(train), losses, progress, process_group)) as bar,
            ):
                for images, labels in batches:
                    step(images, labels)
                    bar.advance(len(labels))
                    if stop.agreed():
                        break
                mean_loss = bar.read_loss()
                if parallel:  # buffers may follow each rank's own samples
                    parallel.synchronize(net)
                _require_finite(net, title)
                if stop.agreed():
                    run.save()
                    break
                if validation is not None:
                    try:
                        score = accuracy(net, validation, world=process_group.world, jit=jit)
                    except cw.Error:  # a broken test picture must not cost the epoch
                        run.save()
                        raise
                    unmeasured = len(history.loss) - len(history.accuracy)
                    history.accuracy += [*[math.nan] * unmeasured, score]
                    bar.note(f"accuracy {score:.2%}")
            history.loss.append(mean_loss)
            history.seconds.append(epoch.seconds)
            run.epoch = None
            try:
                stops = process_group.each(lambda: _wants_to_stop(callbacks, history))
            finally:
                run.save()
            if any(stops):
                break
        stop.agreed()
    return history


def _drives(schedule: Schedule, trainer: Trainer) -> bool:
    """A trainer and its DataParallel have the same groups."""
    return isinstance(schedule, Schedule) and schedule.trainer.param_groups is trainer.param_groups


def _wants_to_stop(callbacks: Iterable[Callable[[History], object]], history: History) -> bool:
    answers = [callback(history) for callback in callbacks]
    return any(answer is True or answer is np.True_ for answer in answers)


def _require_same_numbering(train: list[str], validation: list[str]) -> None:
    for label, name in enumerate(validation):
        if name in train and train[label : label + 1] != [name]:
            raise cw.ArgumentError(
                f"the class {name!r} has label {train.index(name)} in train and {label} in "
                "validation; load both with classes=train.classes"
            )


def _require_finite(net: Layer, title: str) -> None:
    """The loss tells nothing of the last update."""
    for name, weight in net.named_parameters():
        if weight.requires_grad and not np.isfinite(weight.numpy()).all():
            raise DivergedError(
                f"{name} is not finite after {title}; "
                "lower the learning rate, or look for NaN in the loss's gradient"
            )


def _shuffle_seed(handler: cw.Handler) -> list[int]:
    """One draw of the handler's random state, which a checkpoint holds."""
    state = cw.random_state(handler)
    seed = [int(state["seed"]), int(state["counter"])]
    state["counter"] += 1
    return seed
