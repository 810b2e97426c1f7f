"""A run's folder, and the networks that the command knows by name."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

import cudnnwrap as cw
from layers import data, models
from layers.files.outputs import CHECKPOINT
from layers.nn.layer import Layer
from layers.state import Array
from layers.training.checkpoints import CheckpointError, load

MAPS, HIDDEN_MAPS = "maps", ".maps"
_BY_CHANNELS: dict[str, Callable[[int, int], Layer]] = {
    model.__name__: model
    for model in (
        *(models.resnet18, models.resnet34, models.resnet50),
        *(models.vgg16, models.vgg19, models.wide_resnet),
    )
}
MODELS = ["cnn", *_BY_CHANNELS]


def build(model: str, shape: tuple[int, ...], classes: int, stored: Path | None = None) -> Layer:
    """The network called `model`, for pictures of `shape`, (C, H, W), and any `stored` weights."""
    if model == "cnn":
        pool = stored is None or not _is_unpooled_cnn(checkpoint_in(stored), shape)
        return models.cnn(shape, classes, dropout=0.25, pool=pool)
    return _BY_CHANNELS[model](classes, shape[0])


def _is_unpooled_cnn(checkpoint: Path, shape: tuple[int, ...]) -> bool:
    """As all of the first release were, whatever the size of their pictures."""
    dense, unpooled = "9.weight", [128, 64 * (shape[1] // 4) * (shape[2] // 4)]
    with safetensors.safe_open(checkpoint, "np") as file:  # type: ignore[no-untyped-call,unused-ignore]
        names = file.keys()
        return dense in names and file.get_slice(dense).get_shape() == unpooled


def half_type(handler: cw.Handler) -> cw.DataType | None:
    return cw.DataType.BFLOAT16 if handler.info.fast_bfloat16 else None


def checkpoint_in(run: Path) -> Path:
    """A run is named by its folder or by its checkpoint."""
    return run / CHECKPOINT if run.is_dir() else run


def description(run: Path) -> dict[str, Any]:
    """The `extra` of a checkpoint that the command wrote."""
    extra: dict[str, Any] = load(checkpoint_in(run))
    if extra.get("options", {}).get("model") not in MODELS:
        raise CheckpointError(f"{checkpoint_in(run)} was not written by `cudnnwrap train`")
    return extra


def maps_folder(run: Path) -> Path:
    """Hidden if the run lies among its data, where a folder of pictures would be a class."""
    folder, extra = checkpoint_in(run).parent, description(run)
    source = extra["options"]["data"]
    is_data = source and (
        Path(source) == folder.resolve() or Path(source).is_relative_to((folder / MAPS).resolve())
    )
    has_classes = all((folder / name).is_dir() for name in extra["classes"])
    return folder / (HIDDEN_MAPS if is_data or has_classes else MAPS)


@dataclass
class Trained:
    net: Layer
    classes: list[str]
    preprocessing: dict[str, Any]

    @classmethod
    def open(cls, run: Path) -> "Trained":
        extra = description(run)
        net = build(extra["options"]["model"], tuple(extra["shape"]), len(extra["classes"]), run)
        load(checkpoint_in(run), net)
        return cls(net.eval(), extra["classes"], extra["preprocessing"])

    def batch_of(self, image: Path) -> Array:
        return data.preprocess(image, **self.preprocessing)[None]


def add_run_and_device(parser: Any) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a folder that `train` wrote")
    parser.add_argument("--device", default="auto", metavar="D", help=DEVICES)


DEVICES = "auto (default), cpu, cuda or cuda:N"


def report(problem: Exception | str) -> None:
    print(f"cudnnwrap: {problem}", file=sys.stderr)
