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
from layers.cli import results, runs
from layers.data import first_release
from layers.files.outputs import CHECKPOINT
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.state import StateMismatchError
from layers.trainers.adam import Adam
from layers.trainers.schedules import OneCycleLR
from layers.training.checkpoints import CheckpointError, load, require_writable
from layers.training.fit import fit
from layers.training.parallel import DataParallel
from layers.training.process_group import ProcessGroup

_DEFAULTS: dict[str, Any] = {
    **{"data": None, "model": "cnn", "weights": None, "freeze": False, "size": None},
    **{"augment": False, "epochs": 8, "batch_size": None, "lr": 3e-3, "seed": 0},
    **{"depth": None, "splits": None},
}
"""The options that a run keeps."""
_PIXELS_IN_A_BATCH = 128 * 128 * 128
"""The most that a default batch has, which bounds the memory for activations."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, lambda text: str(Path(text).expanduser().resolve())
    switch: Any = {"action": "store_true", "default": None}
    add(
        "--data",
        type=path,
        metavar="PATH",
        help="a folder with one folder of pictures for each class; or IDX, CIFAR or .npz files "
        "(default: a sample of Fashion-MNIST)",
    )
    add(
        "--splits",
        nargs="+",
        metavar="NAME",
        help="the training and the test split in --data, or none if its folders are the classes "
        "(default: by their names)",
    )
    add("--model", choices=runs.MODELS, help="default: cnn")
    add("--weights", type=path, metavar="PATH", help="a safetensors file or a run to fine-tune")
    add("--freeze", **switch, help="with --weights, train only the new head")
    add("--size", type=int, metavar="N", help="resize pictures to N x N")
    add("--depth", type=int, choices=(8, 16), help="bits a channel (default: the pictures' own)")
    add("--augment", **switch, help="flip and shift the training pictures at random")
    add("--device", default="auto", metavar="D", help=runs.DEVICES)
    add("--epochs", type=int, metavar="N", help="in total (default: 8)")
    add("--batch-size", type=int, metavar="N", help="default: up to 128, to suit the data")
    add(
        "--lr",
        type=float,
        metavar="X",
        help="the peak rate (default: 0.003, and 0.03 with --freeze)",
    )
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--out", type=Path, metavar="DIR", help="for the results (default: a new folder in runs/)")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")
    earlier(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="DIR",
        help="go on with a run, by default that in --out, with its options",
    )


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    process_group = ProcessGroup(world := cw.distributed.init())
    resumed = _resumed_folder(arguments)
    options, reading = _options(arguments, resumed)
    reading |= {"augment": options.augment, "splits": options.splits, "seed": options.seed}
    with cw.Handler(arguments.device, seed=options.seed) as handler:
        train, test = data.load(options.data, **reading) if options.data else data.sample(**reading)
        shape = train.images.shape[1:]
        if options.batch_size is None:
            options.batch_size = _batch_size(train, bool(options.weights), process_group.size)
        stored = resumed or (Path(options.weights) if options.weights else None)
        net = runs.build(options.model, shape, len(train.classes), stored)
        if options.weights and not resumed:
            _take_weights(net, Path(options.weights), options.freeze, shape)
        out = resumed or process_group.leader(
            lambda: _output_folder(arguments.out, arguments.overwrite, options.weights)
        )
        process_group.leader(lambda: results.adopt_unrecorded(out, test, handler.device))
        checkpoint, half = out / CHECKPOINT, runs.half_type(handler)
        if process_group.leads:
            print(
                f"Training on {handler.device} ({handler.info.name}) in {half or 'float32'}"
                + f", as one of {process_group.size} ranks" * (process_group.size > 1)
                + f": {options.model}, {len(train):,} images of {shape[1]} x {shape[2]}, "
                f"{len(train.classes)} classes",
                flush=True,
            )
        adam = Adam(net.parameters())
        trainer = DataParallel(adam, world) if process_group.size > 1 else adam
        steps = options.epochs * train.batch_count(options.batch_size)
        written_before = _written(checkpoint)
        with cw.autocast(half):
            try:
                history = fit(
                    *(net, trainer, train, options.epochs, options.batch_size, test),
                    schedule=OneCycleLR(trainer, options.lr, steps),
                    callbacks=[lambda _: results.remove(out)] if process_group.leads else [],
                    checkpoint=checkpoint,
                    resume=bool(resumed),
                    extra={"options": vars(options), "shape": shape},
                )
            except KeyboardInterrupt:
                if process_group.leads:
                    _after_interrupt(out, _written(checkpoint) != written_before, bool(resumed))
                raise
            if not process_group.leads:
                return 0
            sheets = {name: draw(net, test) for name, draw in results.SHEETS.items()}

    figures = {
        "test_accuracy": history.accuracy[-1],
        "device": handler.device,
        "device_name": handler.info.name,
        "ranks": process_group.size,
        "seconds": time.perf_counter() - started,
        "train_loss": history.loss,
        **vars(options),
    }
    results.write(
        out, checkpoint, {**sheets, results.METRICS: json.dumps(figures, indent=2) + "\n"}
    )
    print(f"Test accuracy {history.accuracy[-1]:.2%} after {figures['seconds']:.1f} s; see {out}")
    return 0


def _batch_size(train: data.Dataset, fine_tunes: bool, ranks: int) -> int:
    """A small set needs small batches to get enough steps, and large pictures to fit in memory."""
    wanted = 32 if fine_tunes else min(max(len(train) // 16, 16), 128)
    return min(wanted, ranks * max(_PIXELS_IN_A_BATCH // cw.volume(train.images.shape[2:]), 2))


def _written(checkpoint: Path) -> int | None:
    return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None


def _after_interrupt(out: Path, has_saved: bool, resumed: bool) -> None:
    if has_saved:
        results.remove(out)
    if has_saved or resumed:
        print(f"To go on: cudnnwrap train --resume {shlex.quote(str(out))}", file=sys.stderr)


def _resumed_folder(arguments: argparse.Namespace) -> Path | None:
    if arguments.resume is None:
        return None
    folder: Path | None = arguments.out if arguments.resume is True else arguments.resume
    if folder is None or (arguments.out or folder).resolve() != folder.resolve():
        raise cw.ArgumentError("name the run to resume once: --resume DIR, or --resume --out DIR")
    if not (folder / CHECKPOINT).is_file():
        raise cw.ArgumentError(f"there is no run to resume: {folder} holds no {CHECKPOINT}")
    return folder


def _options(
    arguments: argparse.Namespace, resumed: Path | None
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The run's options, and those of `data.load` that its weights expect."""
    given = {name: value for name in _DEFAULTS if (value := getattr(arguments, name)) is not None}
    defaults, preprocessing = _DEFAULTS, {}
    if resumed:
        earlier = runs.description(resumed)
        defaults = _DEFAULTS | earlier["options"]
        if "splits" not in earlier["options"] and (source := given.get("data", defaults["data"])):
            defaults["splits"] = first_release.splits_of(Path(source), earlier["classes"])
        preprocessing = {"depth": 8, **earlier["preprocessing"], "classes": earlier["classes"]}
        # A run may grow, and its data may move. `fit` checks that it is the same data.
        for name in given.keys() - {"epochs", "data", "splits", "depth"}:
            if given[name] != defaults[name]:
                raise cw.ArgumentError(
                    f"the run in {resumed} has --{name.replace('_', '-')} {defaults[name]}, "
                    "which --resume cannot change; fine-tune it with --weights"
                )
        begun = len(earlier["history"]["loss"]) + bool(earlier["epoch"])
        if given.get("epochs", begun) < begun:
            raise cw.ArgumentError(
                f"--epochs counts in total, and the run in {resumed} has reached epoch {begun}"
            )
    elif arguments.weights:
        earlier = load(runs.checkpoint_in(Path(arguments.weights)))
        if not (model := arguments.model or earlier.get("options", {}).get("model")):
            raise cw.ArgumentError("--weights needs --model, since that file does not name one")
        defaults = {**_DEFAULTS, "model": model}
        defaults["lr"] *= 10 if arguments.freeze else 1  # a head alone learns slowly
        preprocessing = earlier.get("preprocessing") or models.imagenet_preprocessing()
        preprocessing["depth"] = "auto"
    elif arguments.freeze:
        raise cw.ArgumentError("--freeze needs --weights")
    options = argparse.Namespace(**defaults | given)
    cw.arguments.integer(options.epochs, "--epochs", least=1)
    if options.batch_size is not None:
        cw.arguments.integer(options.batch_size, "--batch-size", least=1)
    cw.arguments.number(options.lr, "--lr", 1e-30, 1e30)
    if options.size is not None:
        preprocessing["size"] = cw.arguments.integer(options.size, "--size", least=1)
    if options.depth is not None:
        preprocessing["depth"] = options.depth
    return options, preprocessing


def _take_weights(net: Layer, path: Path, only_train_head: bool, shape: tuple[int, ...]) -> None:
    """All but those of the head, which is the last dense layer."""
    *_, (name, head) = ((name, x) for name, x in net.named_layers() if isinstance(x, Linear))
    try:
        load(runs.checkpoint_in(path), net, skip=[name])
    except StateMismatchError as error:
        earlier = load(runs.checkpoint_in(path))
        size = tuple(earlier.get("shape", shape)[1:])
        if size == shape[1:] or earlier.get("options", {}).get("model") != "cnn":
            raise
        raise cw.ArgumentError(
            f"the cnn in {path} fits only pictures of {size[0]} x {size[1]}, and --size makes them "
            f"{shape[1]} x {shape[2]}; leave out --size"
        ) from error
    (net.freeze if only_train_head else net.unfreeze)()
    head.unfreeze()


def _output_folder(wanted: Path | None, overwrite: bool, weights: str | None) -> Path:
    """Made and tried before training, so that no training is lost for want of a place."""
    fresh = (path for n in itertools.count(1) if not (path := Path("runs", str(n))).exists())
    folder = wanted or next(fresh)
    if weights and runs.checkpoint_in(Path(weights)).resolve() == (folder / CHECKPOINT).resolve():
        raise cw.ArgumentError(
            f"a run in {folder} would replace the --weights that it starts from; "
            "choose another --out"
        )
    names = CHECKPOINT, results.METRICS, *results.SHEETS
    if not overwrite and (earlier := [name for name in names if (folder / name).exists()]):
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
    remedy = "so --overwrite leaves it alone; move it, or choose another --out"
    if checkpoint.is_symlink():
        raise cw.ArgumentError(f"{checkpoint} is a link to {checkpoint.resolve()}, {remedy}")
    try:
        runs.description(checkpoint)
    except CheckpointError as error:
        raise cw.ArgumentError(f"{error}, {remedy}") from error
