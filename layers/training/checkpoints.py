"""Checkpoints: safetensors files with a format version. Nothing is ever pickled.

The first network's variables have their `state_dict` names. All others stand under a prefix:
`network1/`, `trainer0/`, `schedule0/`, `random/`.
"""

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import cudnnwrap as cw
from layers.files.checkpoint_file import replace
from layers.nn.layer import Layer
from layers.state import Array, Stateful, restore
from layers.trainers.schedule import Schedule
from layers.trainers.trainer import Trainer

FORMAT = 1
_KINDS = {"network": Layer, "trainer": Trainer, "schedule": Schedule}
_DAMAGE = (
    *(OSError, ValueError, TypeError, RecursionError, safetensors.SafetensorError),
    AttributeError,  # for a type that NumPy lacks
)


class CheckpointError(cw.Error, OSError):
    """A checkpoint cannot be read or written."""


def save(
    path: str | os.PathLike[str], *objects: Stateful, extra: Mapping[str, Any] | None = None
) -> None:
    """Write networks, trainers and schedules, and `extra`, which JSON must be able to hold.

    The file is replaced whole or not at all, and never by weights that are not finite.
    """
    path, parts = _path(path).resolve(), _parts(objects)
    variables, networks = _named(parts), _networks(parts)
    metadata = {
        "cudnnwrap.format": str(FORMAT),
        "cudnnwrap.extra": _as_json(extra),
        "cudnnwrap.frozen": json.dumps({prefix: _frozen(net) for prefix, net in networks.items()}),
    }
    parameters = {x for net in networks.values() for x in net.parameters()}
    replaces = os.path.exists(path)

    def check(name: str, values: Array) -> None:
        is_weight = variables[name] in parameters or name.endswith(("running_mean", "running_var"))
        if replaces and is_weight and not np.isfinite(values).all():
            raise CheckpointError(f"{path} was not replaced, since {name} is not finite")

    try:
        replace(path, variables, metadata, check)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error


def require_writable(path: str | os.PathLike[str], extra: Mapping[str, Any] | None) -> None:
    """Raises now what `save` would raise after the training."""
    _as_json(extra)
    if _path(path).is_dir():
        raise CheckpointError(f"{path} is a folder; a checkpoint is one file")
    folder = _path(path).resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CheckpointError(f"cannot write to the folder {folder}: {error.strerror}") from error


def _as_json(extra: Mapping[str, Any] | None) -> str:
    try:
        return json.dumps(extra or {})
    except (TypeError, ValueError) as error:
        raise cw.ArgumentTypeError(f"extra must be plain JSON data: {error}") from error


def load(path: str | os.PathLike[str], *objects: Stateful, skip: Iterable[str] = ()) -> Any:
    """Fill the objects, in the order in which those of each kind were saved; returns `extra`.

    What was frozen is frozen again. With a trainer among them, the rest is unfrozen, and the random
    state comes back too. Names in `skip`, and the names under them, stay as they are. If anything
    does not fit, nothing changes.
    """
    parts = _parts(objects)
    (arrays, extra, frozen), variables = _read(_path(path), parts), _named(parts)
    for prefix, part in parts.items():
        if isinstance(part, (Trainer, Schedule)):
            own = {n.removeprefix(prefix): arrays.pop(n) for n in [*arrays] if n.startswith(prefix)}
            arrays |= {prefix + name: x for name, x in part.adapted(own).items()}
    skipped = [skip] if isinstance(skip, str) else list(skip)

    def is_under(name: str, part: str) -> bool:
        return f"{re.sub(r'^network[0-9]+/', '', name)}.".startswith(f"{part.rstrip('.')}.")

    def wanted(name: str) -> bool:
        return not any(is_under(name, part) for part in skipped)

    for part in skipped:
        if not any(is_under(name, part) for name in (*variables, *arrays)):
            raise cw.ArgumentError(f"load: there is nothing named {part!r} to skip")
    restore(
        {name: x for name, x in variables.items() if wanted(name)},
        {name: x for name, x in arrays.items() if wanted(name)},
    )
    for prefix, net in _networks(parts).items():
        if prefix in frozen:
            _freeze_again(net, frozen[prefix], wanted, unfreezes="random/" in parts)
    for each in objects:
        each.restored()
    return extra


def _path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise cw.ArgumentTypeError(f"the path comes first; got {type(path).__name__}")
    return Path(path).expanduser()


def _parts(objects: Iterable[Stateful]) -> dict[str, Any]:
    """Each object by its prefix in the file. The random state is a dict of variables."""
    parts: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for each in objects:
        kind = next((kind for kind, cls in _KINDS.items() if isinstance(each, cls)), None)
        if kind is None:
            raise cw.ArgumentTypeError(
                f"a checkpoint holds layers, trainers and schedules; got {type(each).__name__}"
            )
        parts[f"{kind}{counts[kind]}/".removeprefix("network0/")] = each
        counts[kind] += 1
        if isinstance(each, Trainer):
            parts["random/"] = cw.random_state(each.learning_rate.handler)
    return parts


def _networks(parts: Mapping[str, Any]) -> dict[str, Layer]:
    return {prefix: part for prefix, part in parts.items() if isinstance(part, Layer)}


def _named(parts: Mapping[str, Any]) -> dict[str, cw.Variable]:
    return {
        prefix + name.replace("/", "%2F"): variable
        for prefix, part in parts.items()
        for name, variable in (part.variables() if isinstance(part, Stateful) else part).items()
    }


def _frozen(net: Layer) -> list[str]:
    layers = [name for name, layer in net.named_layers() if layer.frozen]
    return layers + [name for name, x in net.named_parameters() if not x.requires_grad]


def _freeze_again(
    net: Layer, frozen: Container[str], wanted: Callable[[str], bool], unfreezes: bool
) -> None:
    """Of the `wanted` names, freezes those in `frozen`. If it `unfreezes`, the rest will train."""
    trains = {
        x: name not in frozen and (unfreezes or x.requires_grad)
        for name, x in net.named_parameters()
        if wanted(name)
    }
    # Layers may share a parameter, so the frozen ones come last, and the parameters after them.
    for name, layer in sorted(net.named_layers(), key=lambda item: item[0] in frozen):
        if wanted(name) and layer.frozen != (name in frozen) and (unfreezes or name in frozen):
            (layer.unfreeze if layer.frozen else layer.freeze)(within=False)
    for parameter, requires_grad in trains.items():
        parameter.requires_grad = requires_grad


def _read(path: Path, prefixes: Container[str]) -> tuple[dict[str, Array], Any, Any]:
    """The arrays under `prefixes`, `extra`, and each network's frozen names."""
    try:
        with safetensors.safe_open(path, "np") as file:  # type: ignore[no-untyped-call,unused-ignore]
            metadata, names = file.metadata() or {}, file.keys()
            version = int(metadata.get("cudnnwrap.format", FORMAT))
            if version <= FORMAT:
                names = [name for name in names if name[: name.find("/") + 1] in prefixes]
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    np.dtype(cw.DataType.BFLOAT16)  # NumPy learns of the type on its first use
                extra, frozen = (
                    json.loads(metadata.get(f"cudnnwrap.{key}", "{}"))
                    for key in ("extra", "frozen")
                )
                if type(frozen) is not dict or any(type(x) is not list for x in frozen.values()):
                    raise ValueError("its frozen names are damaged")
                return {name: file.get_tensor(name) for name in names}, extra, frozen
    except _DAMAGE as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error}") from error
    raise CheckpointError(f"{path} has checkpoint format {version}; it needs a newer cudnnwrap")
