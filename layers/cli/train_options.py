"""The options of `train`: as given, or else those of the run or the weights that it starts from."""

import argparse
from pathlib import Path
from typing import Any

import cudnnwrap as cw
from layers import models
from layers.cli import runs
from layers.data import first_release
from layers.models.published import pretrained as published
from layers.models.published.architectures import architecture_of
from layers.training.checkpoints import load

Options = dict[str, Any]

_DEFAULTS: dict[str, Any] = {
    "data": None,
    "model": "cnn",
    "weights": None,
    "freeze": False,
    "size": None,
    "augment": False,
    "epochs": 8,
    "batch_size": None,
    "lr": 3e-3,
    "seed": 0,
    "depth": None,
    "splits": None,
    "columns": None,
    "root": None,
    "encoding": None,
}
"""The options that a run keeps in its checkpoint, with their defaults.

That of a published model also keeps the model's "config".
"""
TABLE_OPTIONS = "columns", "root", "encoding"
_TRANSFORMER_LR = 1e-4
"""At the usual rate, a transformer would lose what it has learned."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, lambda text: str(Path(text).expanduser().resolve())
    # The options in _DEFAULTS are None unless given, so that `resolve` can tell which were.
    switch: Any = {"action": "store_true", "default": None}
    add(
        "--data",
        type=path,
        metavar="PATH",
        help="a folder with one folder of pictures for each class; a CSV of file names and labels; "
        "or IDX, CIFAR or .npz files (default: a sample of Fashion-MNIST)",
    )
    add("--columns", nargs=2, metavar=("FILE", "LABEL"), help="the two columns of a CSV to use")
    add("--root", type=path, metavar="DIR", help="where a CSV's pictures are (default: beside it)")
    add("--encoding", metavar="NAME", help="that of a CSV, such as cp1252 (default: UTF-8)")
    add(
        "--splits",
        nargs="+",
        metavar="NAME",
        help="the training and the test split in --data, or none if its folders are the classes "
        "(default: by their names)",
    )
    add(
        "--model",
        metavar="NAME",
        help=f"{', '.join(runs.MODELS)} (default: cnn); or a published classifier to fine-tune, "
        "as a folder or a name such as timm/resnet18.a1_in1k",
    )
    add("--weights", type=path, metavar="PATH", help="a safetensors file or a run to fine-tune")
    add("--freeze", **switch, help="in fine-tuning, train only the new head")
    add("--size", type=int, metavar="N", help="resize pictures to N x N")
    add("--depth", type=int, choices=(8, 16), help="bits a channel (default: the pictures' own)")
    add("--augment", **switch, help="flip and shift the training pictures at random")
    add("--device", default="auto", metavar="D", help=runs.DEVICE_HELP)
    add("--epochs", type=int, metavar="N", help="in total (default: 8)")
    add("--batch-size", type=int, metavar="N", help="default: up to 128, to suit the data")
    add(
        "--lr",
        type=float,
        metavar="X",
        help="the peak rate (default: 0.003; 0.03 with --freeze; 0.0001 for a whole ViT)",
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


def resolve(
    arguments: argparse.Namespace, resumed: Path | None
) -> tuple[argparse.Namespace, Options]:
    """The run's options, and those of `data.load` that its weights expect."""
    given = {name: value for name in _DEFAULTS if (value := getattr(arguments, name)) is not None}
    if resumed:
        defaults, preprocessing = _of_resumed_run(resumed, given)
    elif arguments.weights or arguments.model not in (None, *runs.MODELS):
        defaults, preprocessing = _for_fine_tuning(arguments)
    elif arguments.freeze:
        raise cw.ArgumentError("--freeze needs --weights, or a published --model")
    else:
        defaults, preprocessing = _DEFAULTS, {}
    options = argparse.Namespace(**defaults | given)
    cw.arguments.integer(options.epochs, "--epochs", least=1)
    if options.batch_size is not None:
        cw.arguments.integer(options.batch_size, "--batch-size", least=1)
    cw.arguments.number(options.lr, "--lr", 1e-30, 1e30)
    if options.size is not None:
        preprocessing["size"] = cw.arguments.integer(options.size, "--size", least=1)
    if options.depth is not None:
        preprocessing["depth"] = options.depth
    if not options.data and (name := next(filter(vars(options).get, TABLE_OPTIONS), None)):
        raise cw.ArgumentError(f"--{name} needs a CSV file as --data")
    return options, preprocessing


def _of_resumed_run(folder: Path, given: Options) -> tuple[Options, Options]:
    """The run's own options and preprocessing. It raises if the `given` ones contradict them."""
    earlier = runs.read_extra(folder)
    defaults = _DEFAULTS | earlier["options"]
    source = given.get("data", defaults["data"])
    if source and "splits" not in earlier["options"]:  # a run of the first release
        defaults["splits"] = first_release.splits_of(Path(source), earlier["classes"])
    # A run may grow, and its data may move. `fit` checks that it is the same data.
    for name in given.keys() - {"epochs", "data", "splits", "depth", *TABLE_OPTIONS}:
        if given[name] != defaults[name]:
            raise cw.ArgumentError(
                f"the run in {folder} has --{name.replace('_', '-')} {defaults[name]}, "
                "which --resume cannot change; fine-tune it with --weights"
            )
    reached = len(earlier["history"]["loss"])
    if earlier["epoch"]:  # an unfinished one
        reached += 1
    if given.get("epochs", reached) < reached:
        raise cw.ArgumentError(
            f"--epochs counts in total, and the run in {folder} has reached epoch {reached}"
        )
    return defaults, {"depth": 8, **earlier["preprocessing"], "classes": earlier["classes"]}


def _for_fine_tuning(arguments: argparse.Namespace) -> tuple[Options, Options]:
    """The defaults and the preprocessing that suit --weights, or a published --model."""
    model = arguments.model
    if arguments.weights:
        model, config, preprocessing = _stored_classifier(Path(arguments.weights), model)
    else:
        config, preprocessing = _published_classifier(model)
    defaults = {**_DEFAULTS, "model": model, **({"config": config} if config else {})}
    if arguments.freeze:  # a head alone learns slowly
        defaults["lr"] *= 10
    elif config and config.get("model_type") == "vit":
        defaults["lr"] = _TRANSFORMER_LR
    return defaults, preprocessing | {"depth": "auto"}


def _stored_classifier(weights: Path, model: str | None) -> tuple[str, Options | None, Options]:
    """The name of its model, its config if that is a published one, and its preprocessing."""
    earlier = load(runs.checkpoint_in(weights))
    own = earlier.get("options", {})
    model = model or own.get("model")
    if not model:
        raise cw.ArgumentError("--weights needs --model, since that file does not name one")
    if model not in runs.MODELS and (model != own.get("model") or "config" not in own):
        raise cw.ArgumentError(f"with --weights, --model is one of {', '.join(runs.MODELS)}")
    config = None if model in runs.MODELS else own["config"]
    return model, config, earlier.get("preprocessing") or models.imagenet_preprocessing()


def _published_classifier(model: str) -> tuple[Options, Options]:
    """Its config, without the class names that a new head makes void, and its preprocessing."""
    if "/" not in model and not Path(model).is_dir():  # more likely a typing error than a name
        raise cw.ArgumentError(
            f"--model is one of {', '.join(runs.MODELS)}; a folder; or a published name such as "
            f"timm/resnet18.a1_in1k; got {model!r}"
        )
    config, preprocessing = published.settings(model)
    if not architecture_of(config).head:
        raise cw.ArgumentError(f"{model} does not classify pictures, which `train` needs")
    return {key: x for key, x in config.items() if "label" not in key}, preprocessing
