"""`fit`: checks its arguments, and builds the parts of the training loop."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import cudnnwrap as cw
from layers.data import Data, Loader
from layers.data.adapting import as_data
from layers.nn.layer import Layer, require_network
from layers.state import Stateful
from layers.trainers.ema import EMA
from layers.trainers.plateau import ReduceLROnPlateau
from layers.trainers.schedule import Schedule
from layers.trainers.trainer import Trainer
from layers.training.callbacks import Callback, Run
from layers.training.epochs import EpochRunner
from layers.training.evaluation import Evaluator
from layers.training.feeder import Feeder
from layers.training.history import History
from layers.training.loop import TrainingLoop
from layers.training.metrics import Metric, Sums, checked_metrics
from layers.training.parallel import DataParallel
from layers.training.process_group import ProcessGroup
from layers.training.resuming import RunState
from layers.training.step import TrainingStep
from layers.training.stopping import deferred_signals

_BATCH_SIZE = 128


def fit(
    net: Layer,
    trainer: Trainer,
    train: Any,
    epochs: int = 1,
    batch_size: int | None = None,
    validation: Any = None,
    *,
    loss: Metric = cw.cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    schedule: Schedule | None = None,
    ema: EMA | None = None,
    precision: Any = None,
    callbacks: Iterable[Callable[[History], object]] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    extra: Mapping[str, Any] | None = None,
    progress: bool = True,
    jit: bool = True,
    sync_batch_norm: bool = True,
    keep_data_on_device: bool = True,
) -> History:
    """Train a network on shuffled batches, each as one jitted step.

    A step is `loss(net(inputs), targets)`, its backward pass, `trainer.step()` and
    `schedule.step()`. With a `DataParallel` trainer, all ranks call `fit` with the same arguments
    and share each batch. Ctrl-C, SIGTERM and SIGHUP stop it between two steps: it saves its
    checkpoint, and raises `KeyboardInterrupt` or `Terminated`.

    Args:
        net: the network. It is left in training mode.
        trainer: one that was made from `net.parameters()`.
        train: a data set of `layers.data`, such as `Arrays`; an object with `__len__` and a
            `__getitem__` that gives `(inputs, targets)`; or an iterable of such batches. Its
            float64 arrays become float32, unless the network is float64.
        epochs: the number of passes over `train`, including those of a resumed run.
        batch_size: the samples in one step, over all ranks; by default 128. An iterable of batches
            has its own.
        validation: data of any of those kinds, which `evaluate` measures after each epoch.
        loss: a function of the network's outputs and the targets, which returns the batch's mean.
        metrics: more such functions by name, which are measured on `validation`.
        schedule: a schedule of `trainer`. It steps after each batch; `ReduceLROnPlateau` does so
            after each epoch.
        ema: an average of the network's weights. Each step updates it, and validation uses it.
        precision: "bfloat16" or "float16" runs under `cw.autocast`, and "float32" without it; a
            `cw.DataType` does the same. None keeps what is set around the call.
        callbacks: each gets the history after each epoch, and ends the run by returning True.
        checkpoint: a file that is written after each epoch, and when a signal stops the run.
        resume: needed where the checkpoint exists; True goes on from it, and False replaces it.
        extra: JSON data to keep in the checkpoint, which `load` returns.
        progress: whether to show a progress bar.
        jit: False runs each step as plain calls, whose tensors a debugger or `print` can read.
        sync_batch_norm: on several ranks, False normalises each rank's share by itself. That
            saves two collectives for each batch norm, and gives another result than one process.
        keep_data_on_device: False uploads each batch to a GPU, even if all of `train` would fit
            there comfortably. The results are the same.

    Returns:
        The `History` of all epochs, including those of a resumed run.

    Raises:
        DivergedError: at a step whose loss, or whose new weights, would not be finite. It names
            the op and the layer that are the cause, and the weights are as before that step.

    Example:
        >>> images = np.uint8([[9, 0], [0, 9]]).reshape(2, 1, 1, 2)
        >>> data = layers.data.Dataset(images, labels=[0, 1])
        >>> net = layers.Sequential(layers.Flatten(), layers.Linear(2, 2))
        >>> trainer = layers.SGD(net.parameters(), lr=1.0)
        >>> history = layers.fit(net, trainer, data, epochs=3, validation=data, progress=False)
        >>> len(history.loss), history.accuracy[-1]
        (3, 1.0)
    """
    _check_parts(net, trainer, schedule, ema)
    epochs = cw.arguments.integer(epochs, "epochs", least=1)
    train, validation = _checked_data(train, validation, batch_size, epochs)
    batch_size = cw.arguments.integer(
        _BATCH_SIZE if batch_size is None else batch_size, "batch_size", least=1
    )
    functions = _checked_functions(loss, metrics, validation)
    callbacks, autocast = _checked_callbacks(callbacks), _autocast(precision)
    parallel = trainer if isinstance(trainer, DataParallel) else None
    ranks = ProcessGroup(parallel.world if parallel else None)
    names = ["loss"]
    if validation is not None:
        names += ["validation_loss", "accuracy", *(metrics or ())]
    run = Run(net, ema, names, checkpoint, resume, ranks.is_leader)
    plateau = schedule if isinstance(schedule, ReduceLROnPlateau) else None
    if plateau:
        run.require_column(plateau.monitor)

    with ExitStack() as stack:
        stack.enter_context(autocast)
        ranks.run_on_all(lambda: _enter_all(stack, callbacks, run))
        objects: list[Stateful] = [net, trainer, *filter(None, [schedule, ema]), *run.saved]
        own_batch_size = None if isinstance(train, Loader) else batch_size
        monitored_data = validation if run.monitored - {"loss"} else None
        state = RunState(objects, train, monitored_data, own_batch_size, checkpoint, extra, ranks)
        ranks.run_on_all(lambda: state.begin(resume))
        ranks.require_same(
            **state.fingerprint,
            epochs=epochs,
            sync_batch_norm=cw.arguments.flag(sync_batch_norm, "sync_batch_norm"),
            validation_batches=validation is not None and validation.batch_count(1),
            metrics=list(functions),
            checkpoint_position=state.progress_so_far(),
        )
        if parallel:
            parallel.synchronize(*objects)
        if not any(parameter.requires_grad for parameter in trainer.parameters):
            raise cw.StateError("all of this trainer's parameters are frozen; unfreeze() some")

        each_batch = None if plateau else schedule
        step = TrainingStep(
            net,
            trainer,
            loss,
            each_batch,
            ema,
            data=train,
            batch_size=batch_size,
            sync_batch_norm=sync_batch_norm,
            jit=jit,
        )
        feeder = Feeder(step, cw.arguments.flag(keep_data_on_device, "keep_data_on_device"))
        stack.callback(feeder.close)
        runner = EpochRunner(step, feeder, train, batch_size, ranks, progress)
        validate = _validator(run, validation, functions, batch_size, jit, feeder, ranks)
        loop = TrainingLoop(
            runner, feeder, state, validate, metrics or (), plateau, callbacks, ranks
        )
        loop.run(epochs, stack.enter_context(deferred_signals(ranks)))
    return state.history


def _validator(
    run: Run,
    data: Data | None,
    functions: Mapping[str, Metric],
    batch_size: int,
    jit: bool,
    feeder: Feeder,
    ranks: ProcessGroup,
) -> Callable[[], dict[str, float]]:
    """The function that gives an epoch's scores, which without validation data are none."""
    if data is None:
        return lambda: {}
    # Other data than pictures may be large for each sample, so it takes the training's batches.
    evaluator = Evaluator(run.net, data, None if data.holds_pictures else batch_size, ranks, jit)
    needs_loss = "validation_loss" in run.monitored or not data.holds_pictures

    def own_sums() -> Sums:
        with run.validated_weights():
            return evaluator.own_sums(functions, needs_loss=needs_loss)

    return lambda: evaluator.means(feeder.run_with_retry(own_sums, ranks))


def _check_parts(net: Layer, trainer: Trainer, schedule: Schedule | None, ema: EMA | None) -> None:
    require_network(net)
    if not isinstance(trainer, Trainer) or set(trainer.parameters).isdisjoint(net.parameters()):
        raise cw.ArgumentError("fit needs a trainer made from this network's present parameters()")
    if schedule is not None and not _belongs_to(schedule, trainer):
        raise cw.ArgumentError("fit needs a schedule made from this trainer")
    if ema is not None and not (isinstance(ema, EMA) and ema.net is net):
        raise cw.ArgumentError("fit needs an ema made from this network: layers.EMA(net, decay)")


def _checked_data(
    train: Any, validation: Any, batch_size: int | None, epochs: int
) -> tuple[Data, Data | None]:
    train = as_data(train, "train", batch_size)
    if validation is not None:
        validation = as_data(validation, "validation", batch_size)
        _require_same_numbering(getattr(train, "classes", []), getattr(validation, "classes", []))
    for name, data in {"train": train, "validation": validation}.items():
        if isinstance(data, Loader) and epochs > 1:
            data.require_repeatable(name)
    return train, validation


def _checked_functions(
    loss: Metric, metrics: Mapping[str, Metric] | None, validation: Data | None
) -> dict[str, Metric]:
    if loss is None:
        raise cw.ArgumentTypeError("loss must be a function of outputs and targets; got None")
    functions = checked_metrics(loss, metrics)
    if metrics and validation is None:
        raise cw.ArgumentError("fit measures metrics on validation=, which was not given")
    return functions


def _checked_callbacks(callbacks: Any) -> list[Callable[[History], object]]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else None
    if listed is None or not all(callable(x) and not isinstance(x, type) for x in listed):
        raise cw.ArgumentTypeError("callbacks must be a list of functions of the history")
    return listed


def _enter_all(stack: ExitStack, callbacks: Iterable[object], run: Run) -> None:
    for callback in callbacks:
        if isinstance(callback, Callback):
            stack.enter_context(callback.during(run))


def _autocast(precision: Any) -> AbstractContextManager[object]:
    if precision is None:
        return nullcontext()
    for dtype in (cw.DataType.BFLOAT16, cw.DataType.FLOAT16, cw.DataType.FLOAT32):
        if str(getattr(precision, "__name__", precision)) == str(dtype):
            return cw.autocast(dtype if dtype.is_half else None)
    raise cw.ArgumentError(
        f'precision must be "bfloat16", "float16", "float32" or None; got {precision!r}'
    )


def _belongs_to(schedule: Schedule, trainer: Trainer) -> bool:
    """Whether it sets this trainer's rates. A trainer and its DataParallel share their groups."""
    return isinstance(schedule, Schedule) and schedule.trainer.param_groups is trainer.param_groups


def _require_same_numbering(train: list[str], validation: list[str]) -> None:
    """Raise if a class has one label in the training set and another in the validation set."""
    for label, name in enumerate(validation):
        if name in train and train[label : label + 1] != [name]:
            raise cw.ArgumentError(
                f"the class {name!r} has label {train.index(name)} in train and {label} in "
                "validation; load both with classes=train.classes"
            )
