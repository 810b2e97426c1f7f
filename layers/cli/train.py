"""Train or fine-tune a network on labelled pictures."""

import argparse
import itertools
import json
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import cudnnwrap as cw
from layers import data, models
from layers.cli import results, runs, train_options
from layers.files.outputs import CHECKPOINT
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.state import StateMismatchError
from layers.trainers.adam import Adam
from layers.trainers.schedules import OneCycleLR
from layers.training.checkpoints import CheckpointError, load, require_writable
from layers.training.fit import fit
from layers.training.history import History
from layers.training.parallel import DataParallel
from layers.training.process_group import ProcessGroup

_PIXELS_IN_A_BATCH = 128 * 128 * 128
"""The most that a default batch has, which bounds the memory for activations."""


add_arguments = train_options.add_arguments


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    ranks = ProcessGroup(cw.distributed.init())
    resumed = _resumed_folder(arguments)
    options, preprocessing = train_options.resolve(arguments, resumed)
    with cw.Handler(arguments.device, seed=options.seed) as handler:
        train, test = _load_data(options, preprocessing)
        shape = train.images.shape[1:]
        if options.batch_size is None:
            fine_tunes = bool(options.weights) or options.model not in runs.MODELS
            options.batch_size = _default_batch_size(train, fine_tunes, ranks.size)
        net = _network(options, shape, len(train.classes), resumed)
        out = resumed or ranks.run_on_leader(
            lambda: _output_folder(arguments.out, arguments.overwrite, options.weights)
        )
        ranks.run_on_leader(lambda: results.adopt_first_release_results(out, test, handler.device))
        if ranks.is_leader:
            _announce(handler, ranks.size, options.model, train)
        with cw.autocast(runs.half_type(handler)):
            history = _fit(net, train, test, options, out, ranks, resumes=bool(resumed))
            if not ranks.is_leader:
                return 0
            sheets = {name: draw(net, test) for name, draw in results.SHEETS.items()}

    figures = {
        "test_accuracy": history.accuracy[-1],
        "device": handler.device,
        "device_name": handler.info.name,
        "ranks": ranks.size,
        "seconds": time.perf_counter() - started,
        "train_loss": history.loss,
        **vars(options),
    }
    files: dict[str, Any] = {**sheets, results.METRICS: json.dumps(figures, indent=2) + "\n"}
    results.write(out, out / CHECKPOINT, files)
    print(f"Test accuracy {history.accuracy[-1]:.2%} after {figures['seconds']:.1f} s; see {out}")
    return 0


def _load_data(
    options: argparse.Namespace, preprocessing: dict[str, Any]
) -> tuple[data.Dataset, data.Dataset]:
    given = preprocessing | {name: getattr(options, name) for name in ("augment", "splits", "seed")}
    if not options.data:
        return data.sample(**given)
    given |= {name: x for name in train_options.TABLE_OPTIONS if (x := getattr(options, name))}
    return data.load(options.data, **given)


def _fit(
    net: Layer,
    train: data.Dataset,
    test: data.Dataset,
    options: argparse.Namespace,
    out: Path,
    ranks: ProcessGroup,
    resumes: bool,
) -> History:
    """Train with Adam and a one-cycle schedule, and keep the checkpoint in `out`."""
    adam, checkpoint = Adam(net.parameters()), out / CHECKPOINT
    trainer = DataParallel(adam, ranks.world) if ranks.world and ranks.size > 1 else adam
    steps = options.epochs * train.batch_count(options.batch_size)
    modified_before = _modified_at(checkpoint)
    try:
        return fit(
            net,
            trainer,
            train,
            options.epochs,
            options.batch_size,
            validation=test,
            schedule=OneCycleLR(trainer, options.lr, steps),
            callbacks=[lambda _: results.remove(out)] if ranks.is_leader else [],
            checkpoint=checkpoint,
            resume=resumes,
            extra={"options": vars(options), "shape": train.images.shape[1:]},
        )
    except KeyboardInterrupt:
        if ranks.is_leader:
            _after_interrupt(out, _modified_at(checkpoint) != modified_before, resumes)
        raise


def _announce(handler: cw.Handler, rank_count: int, model: str, train: data.Dataset) -> None:
    """Print where the run trains, and on what."""
    where = f"{handler.device} ({handler.info.name}) in {runs.half_type(handler) or 'float32'}"
    if rank_count > 1:
        where += f", as one of {rank_count} ranks"
    height, width = train.images.shape[2:]
    what = f"{model}, {len(train):,} images of {height} x {width}, {len(train.classes)} classes"
    print(f"Training on {where}: {what}", flush=True)


def _default_batch_size(train: data.Dataset, fine_tunes: bool, rank_count: int) -> int:
    """A size that gives a small set enough steps, and lets large pictures fit in memory."""
    wanted = 32 if fine_tunes else min(max(len(train) // 16, 16), 128)
    fitting = _PIXELS_IN_A_BATCH // cw.volume(train.images.shape[2:])
    return min(wanted, rank_count * max(fitting, 2))  # batch norm needs two samples


def _modified_at(checkpoint: Path) -> int | None:
    return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None


def _after_interrupt(out: Path, has_saved: bool, resumed: bool) -> None:
    """Remove the results that a new checkpoint has outdated, and say how to resume."""
    if has_saved:
        results.remove(out)
    if has_saved or resumed:
        print(f"To go on: cudnnwrap train --resume {shlex.quote(str(out))}", file=sys.stderr)


def _resumed_folder(arguments: argparse.Namespace) -> Path | None:
    """The folder of the run to resume, or None for a new run."""
    if arguments.resume is None:
        return None
    folder: Path | None = arguments.out if arguments.resume is True else arguments.resume
    if folder is None or (arguments.out or folder).resolve() != folder.resolve():
        raise cw.ArgumentError("name the run to resume once: --resume DIR, or --resume --out DIR")
    if not (folder / CHECKPOINT).is_file():
        raise cw.ArgumentError(f"there is no run to resume: {folder} holds no {CHECKPOINT}")
    return folder


def _network(
    options: argparse.Namespace, shape: tuple[int, ...], classes: int, resumed: Path | None
) -> Layer:
    """The run's network. Unless it is resumed, it has any weights that it starts from."""
    weights = Path(options.weights) if options.weights else None
    if resumed or (options.model in runs.MODELS and not weights):
        return runs.build(options.model, shape, classes, resumed)
    net = (
        runs.build(options.model, shape, classes, weights)
        if weights
        else models.pretrained(options.model, classes)
    )
    name, head = [(name, x) for name, x in net.named_layers() if isinstance(x, Linear)][-1]
    if weights:
        _load_all_but(name, net, weights, shape)
    if options.freeze:
        net.freeze()
    else:
        net.unfreeze()
    head.unfreeze()
    return net.train()


def _load_all_but(head: str, net: Layer, path: Path, shape: tuple[int, ...]) -> None:
    try:
        load(runs.checkpoint_in(path), net, skip=[head])
    except StateMismatchError as error:
        earlier = load(runs.checkpoint_in(path))
        size = tuple(earlier.get("shape", shape)[1:])
        if size == shape[1:] or earlier.get("options", {}).get("model") != "cnn":
            raise
        raise cw.ArgumentError(
            f"the cnn in {path} fits only pictures of {size[0]} x {size[1]}, and --size makes them "
            f"{shape[1]} x {shape[2]}; leave out --size"
        ) from error


def _output_folder(wanted: Path | None, overwrite: bool, weights: str | None) -> Path:
    """Choose and make the run's folder now, so that no training is lost to an unwritable one."""
    numbered = (Path("runs", str(n)) for n in itertools.count(1))
    folder = wanted or next(path for path in numbered if not path.exists())
    if weights and runs.checkpoint_in(Path(weights)).resolve() == (folder / CHECKPOINT).resolve():
        raise cw.ArgumentError(
            f"a run in {folder} would replace the --weights that it starts from; "
            "choose another --out"
        )
    names = CHECKPOINT, results.METRICS, *results.SHEETS
    earlier = [name for name in names if (folder / name).exists()]
    if earlier and not overwrite:
        raise cw.ArgumentError(
            f"{folder} already holds {earlier[0]}; choose another --out, "
            "or add --resume or --overwrite"
        )
    if (folder / CHECKPOINT).exists():
        _require_replaceable(folder / CHECKPOINT)
    if wanted is None:
        folder.mkdir(parents=True)  # fails if another run has just taken it
    require_writable(folder / CHECKPOINT, None)
    return folder


def _require_replaceable(checkpoint: Path) -> None:
    """Raise unless the file is a checkpoint that `train` wrote, and no link."""
    remedy = "so --overwrite leaves it alone; move it, or choose another --out"
    if checkpoint.is_symlink():
        raise cw.ArgumentError(f"{checkpoint} is a link to {checkpoint.resolve()}, {remedy}")
    try:
        runs.read_extra(checkpoint)
    except CheckpointError as error:
        raise cw.ArgumentError(f"{error}, {remedy}") from error
