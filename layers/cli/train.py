"""Train a small convolutional network on labelled pictures."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import cudnnwrap as cw
from layers import data, models
from layers.checkpoints import save
from layers.cli import pictures
from layers.fitting import fit
from layers.trainers.adam import Adam
from layers.trainers.schedules import OneCycleLR

_RESULTS = "model.safetensors", "metrics.json", "filters.png", "predictions.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder of IDX files (default: a sample of Fashion-MNIST)",
    )
    add("--device", default="auto", metavar="D", help="auto (default), cpu, cuda or cuda:N")
    add("--epochs", type=int, default=8, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=128, metavar="N", help="default: %(default)s")
    add(
        "--lr",
        type=float,
        default=3e-3,
        metavar="X",
        help="the peak of the one-cycle schedule (default: %(default)s)",
    )
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for the results (default: a new folder in runs/)")
    add("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    cw.arguments.integer(arguments.epochs, "--epochs", least=1)
    cw.arguments.integer(arguments.batch_size, "--batch-size", least=1)
    cw.arguments.number(arguments.lr, "--lr", 1e-30, 1e30)
    train, test = data.load(arguments.data) if arguments.data else data.sample()
    with cw.Handler(arguments.device, seed=arguments.seed) as handler:
        net = models.cnn(train.images.shape[1:], len(train.classes), dropout=0.25)
        out = _output_folder(arguments.out, arguments.overwrite)
        half = cw.DataType.BFLOAT16 if handler.info.fast_bfloat16 else None
        print(
            f"Training on {handler.device} ({handler.info.name}) in {half or 'float32'}: "
            f"{len(train):,} images, {len(train.classes)} classes",
            flush=True,
        )
        trainer = Adam(net.parameters())
        steps = arguments.epochs * train.batch_count(arguments.batch_size)
        schedule = OneCycleLR(trainer, arguments.lr, steps)
        with cw.autocast(half):
            history = fit(
                net, trainer, train, arguments.epochs, arguments.batch_size, test, schedule=schedule
            )
            model, metrics, filters, predictions = (out / name for name in _RESULTS)
            extra = {"classes": train.classes, "mean": train.mean, "std": train.std}
            save(model, net, trainer, schedule, extra=extra)
            pictures.filters(net[0].weight).save(filters)
            pictures.predictions(net, test).save(predictions)

    figures = {
        "test_accuracy": history.accuracy[-1],
        "device": handler.device,
        "device_name": handler.info.name,
        "seconds": time.perf_counter() - started,
        "train_loss": history.loss,
        **{name: getattr(arguments, name) for name in ("epochs", "batch_size", "lr", "seed")},
    }
    metrics.write_text(json.dumps(figures, indent=2) + "\n")
    print(f"Test accuracy {history.accuracy[-1]:.2%} after {figures['seconds']:.1f} s; see {out}")
    return 0


def _output_folder(wanted: Path | None, overwrite: bool) -> Path:
    """Made and tried before training, so that no training is lost for want of a place."""
    fresh = (path for n in itertools.count(1) if not (path := Path("runs", str(n))).exists())
    folder = wanted or next(fresh)
    if not overwrite and (earlier := [name for name in _RESULTS if (folder / name).exists()]):
        raise cw.ArgumentError(
            f"{folder} already holds {earlier[0]}; choose another --out, or add --overwrite"
        )
    try:
        folder.mkdir(parents=True, exist_ok=wanted is not None)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise cw.ArgumentError(f"cannot write to the folder {folder}: {error.strerror}") from error
    return folder
