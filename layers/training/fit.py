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
from layers.training.evaluation import accuracy, jit_if, require_dataset
from layers.training.history import History
from layers.training.parallel import DataParallel, forward_on_share
from layers.training.process_group import ProcessGroup
from layers.training.progress import DivergedError, EpochProgress, LossSum, Progress
from layers.training.resuming import RunState
from layers.training.stopping import deferred_signals

Loss = Callable[[Any, Any], cw.Tensor]


def fit(
    net: Layer,
    trainer: Trainer,
    train: Dataset,
    epochs: int = 1,
    batch_size: int = 128,
    validation: Dataset | None = None,
    *,
    loss: Loss = cw.cross_entropy,
    schedule: Schedule | None = None,
    callbacks: Iterable[Callable[[History], object]] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    extra: Mapping[str, Any] | None = None,
    progress: bool = True,
    jit: bool = True,
    sync_batch_norm: bool = True,
) -> History:
    """Train a network on shuffled batches, each as one jitted step.

    A step is `loss(net(images), labels)`, its backward pass, `trainer.step()` and
    `schedule.step()`. With a `DataParallel` trainer, all ranks call `fit` with the same arguments
    and share each batch. Ctrl-C, SIGTERM and SIGHUP stop it between two steps: it saves its
    checkpoint, and raises `KeyboardInterrupt` or `Terminated`.

    Args:
        net: the network. It is left in training mode.
        trainer: one that was made from `net.parameters()`.
        train: the training set.
        epochs: the number of passes over `train`, including those of a resumed run.
        batch_size: the samples in one step, over all ranks.
        validation: a data set whose accuracy is measured after each epoch.
        loss: a function of the network's output and the labels, which returns the batch's mean.
        schedule: a schedule of `trainer`, which steps after each batch.
        callbacks: each gets the history after each epoch, and ends the run by returning True.
        checkpoint: a file that is written after each epoch, and when a signal stops the run.
        resume: needed where the checkpoint exists; True goes on from it, and False replaces it.
        extra: JSON data to keep in the checkpoint, which `load` returns.
        progress: whether to show a progress bar.
        jit: False runs each step as plain calls, whose tensors a debugger or `print` can read.
        sync_batch_norm: on several ranks, False normalises each rank's share by itself. That
            saves two collectives for each batch norm, and gives another result than one process.

    Returns:
        The `History` of all epochs, including those of a resumed run.

    Raises:
        DivergedError: if the loss or a weight is no longer finite.

    Example:
        >>> images = np.uint8([[9, 0], [0, 9]]).reshape(2, 1, 1, 2)
        >>> data = layers.data.Dataset(images, labels=[0, 1])
        >>> net = layers.Sequential(layers.Flatten(), layers.Linear(2, 2))
        >>> trainer = layers.SGD(net.parameters(), lr=1.0)
        >>> history = layers.fit(net, trainer, data, epochs=3, validation=data, progress=False)
        >>> len(history.loss), history.accuracy[-1]
        (3, 1.0)
    """
    _check_arguments(net, trainer, train, epochs, batch_size, validation, loss, schedule)
    if isinstance(callbacks, Iterable):
        callbacks = list(callbacks)
    if not isinstance(callbacks, list) or not all(map(callable, callbacks)):
        raise cw.ArgumentTypeError("callbacks must be a list of functions of the history")
    flag(sync_batch_norm, "sync_batch_norm")
    parallel = trainer if isinstance(trainer, DataParallel) else None
    ranks = ProcessGroup(parallel.world if parallel else None)
    objects: list[Stateful] = [net, trainer]
    if schedule is not None:
        objects.append(schedule)
    run = RunState(objects, train, batch_size, checkpoint, extra, ranks)
    ranks.run_on_all(lambda: run.begin(resume))
    ranks.require_same(
        **run.fingerprint,
        epochs=epochs,
        sync_batch_norm=sync_batch_norm,
        validation_samples=validation and len(validation),
        checkpoint_position=run.progress_so_far(),
    )
    if parallel:
        parallel.synchronize(*objects)
    if not any(parameter.requires_grad for parameter in trainer.parameters):
        raise cw.StateError("all of this trainer's parameters are frozen; unfreeze() some")
    handler, history = trainer.learning_rate.handler, run.history
    loss_sum = LossSum(trainer, train.batch_count(batch_size))
    # Unsynchronised batch norm needs two samples, so a small last batch goes to fewer ranks.
    share = partial(ranks.share, least=2 if batch_size >= 2 * ranks.size else 1)
    plain_step = _training_step(net, trainer, loss, schedule, loss_sum, share, sync_batch_norm)
    step = jit_if(jit, plain_step)
    with deferred_signals(ranks) as stop:
        while len(history.loss) < epochs and not stop.requested():
            net.train().zero_grad()
            if run.epoch is None:  # all ranks shuffle with rank 0's seed
                run.epoch = EpochProgress(ranks.all_gather(_shuffle_seed(handler))[0])
            epoch = run.epoch
            loss_sum.start(epoch if ranks.is_leader else None)
            shuffle = np.random.default_rng(epoch.shuffle_seed)
            title = f"epoch {len(history.loss) + 1}/{epochs}"
            remaining = train.batches(batch_size, shuffle, epoch.batches, share=share)
            with (
                closing(prefetch(remaining, handler)) as batches,
                closing(Progress(title, epoch, len(train), loss_sum, progress, ranks)) as bar,
            ):
                for images, labels in batches:
                    step(images, labels)
                    bar.advance(len(labels))
                    if stop.requested():
                        break
                mean_loss = bar.read_loss()
                if parallel:  # buffers may follow each rank's own samples
                    parallel.synchronize(net)
                _require_finite(net, title)
                if stop.requested():
                    run.save()
                    break
                if validation is not None:
                    try:
                        score = accuracy(net, validation, world=ranks.world, jit=jit)
                    except cw.Error:  # a broken test picture must not cost the epoch
                        run.save()
                        raise
                    epochs_without_score = len(history.loss) - len(history.accuracy)
                    history.accuracy += [math.nan] * epochs_without_score + [score]
                    bar.note(f"accuracy {score:.2%}")
            history.loss.append(mean_loss)
            history.seconds.append(epoch.seconds)
            run.epoch = None
            try:
                stops = ranks.run_on_all(lambda: _wants_to_stop(callbacks, history))
            finally:
                run.save()
            if any(stops):
                break
        stop.requested()  # passes a late signal on to all ranks, so that all raise
    return history


def _training_step(
    net: Layer,
    trainer: Trainer,
    loss: Loss,
    schedule: Schedule | None,
    loss_sum: LossSum,
    share: Callable[[int], slice],
    sync_batch_norm: bool,
) -> Callable[[Any, Any], None]:
    """The function that trains on one batch: this rank's share of the images, and all labels."""
    parallel = trainer if isinstance(trainer, DataParallel) else None
    trained = set(trainer.parameters)
    untrained = tuple(x for x in net.variables().values() if x not in trained)

    def forward(images: Any, count: int) -> Any:
        if not parallel:
            return net(images)
        return forward_on_share(net, images, share(count), count, parallel.world, sync_batch_norm)

    def learn(images: Any, labels: Any) -> None:
        # A step that loss scaling skips must also undo what its forward pass wrote to buffers.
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
        loss_sum.add(value, len(images), skipped_before)

    return learn


def _check_arguments(
    net: Layer,
    trainer: Trainer,
    train: Dataset,
    epochs: int,
    batch_size: int,
    validation: Dataset | None,
    loss: Loss,
    schedule: Schedule | None,
) -> None:
    require_network(net)
    require_dataset(train, "train")
    if validation is not None:
        require_dataset(validation, "validation")
        _require_same_numbering(train.classes, validation.classes)
    cw.arguments.integer(epochs, "epochs", least=1)
    train.batch_count(batch_size)  # which checks batch_size
    if not isinstance(trainer, Trainer) or set(trainer.parameters).isdisjoint(net.parameters()):
        raise cw.ArgumentError("fit needs a trainer made from this network's present parameters()")
    if schedule is not None and not _belongs_to(schedule, trainer):
        raise cw.ArgumentError("fit needs a schedule made from this trainer")
    if not callable(loss):
        raise cw.ArgumentTypeError(f"loss must be a function of outputs and labels; got {loss!r}")


def _belongs_to(schedule: Schedule, trainer: Trainer) -> bool:
    """Whether it sets this trainer's rates. A trainer and its DataParallel share their groups."""
    return isinstance(schedule, Schedule) and schedule.trainer.param_groups is trainer.param_groups


def _wants_to_stop(callbacks: Iterable[Callable[[History], object]], history: History) -> bool:
    """Call all callbacks, and tell whether any returned True itself, not just a true value."""
    answers = [callback(history) for callback in callbacks]
    return any(answer is True or answer is np.True_ for answer in answers)


def _require_same_numbering(train: list[str], validation: list[str]) -> None:
    """Raise if a class has one label in the training set and another in the validation set."""
    for label, name in enumerate(validation):
        if name in train and train[label : label + 1] != [name]:
            raise cw.ArgumentError(
                f"the class {name!r} has label {train.index(name)} in train and {label} in "
                "validation; load both with classes=train.classes"
            )


def _require_finite(net: Layer, title: str) -> None:
    """Check the weights, since no loss has been computed from the epoch's last update."""
    for name, weight in net.named_parameters():
        if weight.requires_grad and not np.isfinite(weight.numpy()).all():
            raise DivergedError(
                f"{name} is not finite after {title}; "
                "lower the learning rate, or look for NaN in the loss's gradient"
            )


def _shuffle_seed(handler: cw.Handler) -> list[int]:
    """Draw a seed from the handler's random state, which a checkpoint holds."""
    state = cw.random_state(handler)
    seed = [int(state["seed"]), int(state["counter"])]
    state["counter"] += 1
    return seed
