"""Checkpoints: safetensors files with a format version. Nothing is ever pickled.

The first network's variables have their `state_dict` names. All others stand under a prefix:
`network1/`, `trainer0/`, `schedule0/`, `random/`.
"""

import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import cudnnwrap as cw
from layers.layer import Layer
from layers.state import Array, Stateful, restore
from layers.trainers.schedules import Schedule
from layers.trainers.trainer import Trainer

FORMAT = 1
_KINDS = {"network": Layer, "trainer": Trainer, "schedule": Schedule}


class CheckpointError(cw.Error, OSError):
    """A checkpoint cannot be read or written."""


def save(
    path: str | os.PathLike[str], *objects: Stateful, extra: Mapping[str, Any] | None = None
) -> None:
    """Write networks, trainers and schedules, and `extra`, which JSON must be able to hold.

    The file is replaced whole or not at all, and never by parameters that are not finite.
    """
    path, (_, variables) = _path(path).resolve(), _named(objects)
    try:
        metadata = {"cudnnwrap.format": str(FORMAT), "cudnnwrap.extra": json.dumps(extra or {})}
    except (TypeError, ValueError) as error:
        raise cw.ArgumentTypeError(f"save: extra must be plain JSON data: {error}") from error
    arrays = {name: variable.numpy() for name, variable in variables.items()}
    parameters = {x for net in objects if isinstance(net, Layer) for x in net.parameters()}
    for name in arrays if path.exists() else ():
        if variables[name] in parameters and not np.isfinite(arrays[name]).all():
            raise CheckpointError(f"{path} was not replaced, since {name} is not finite")

    unfinished = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(unfinished, "xb") as file:
                file.write(safetensors.numpy.save(arrays, metadata))
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error


def load(path: str | os.PathLike[str], *objects: Stateful, skip: Iterable[str] = ()) -> Any:
    """Fill the objects, in the order in which those of each kind were saved; returns `extra`.

    With a trainer among them, the random state comes back too. Names in `skip`, and the names
    under them, keep their values. If anything does not fit, nothing changes.
    """
    arrays, extra = _read(_path(path))
    prefixes, variables = _named(objects)
    skipped = [skip] if isinstance(skip, str) else list(skip)

    def is_under(name: str, part: str) -> bool:
        return f"{re.sub(r'^network[0-9]+/', '', name)}.".startswith(f"{part.rstrip('.')}.")

    def wanted(name: str) -> bool:
        return name[: name.find("/") + 1] in prefixes and not any(
            is_under(name, s) for s in skipped
        )

    for part in skipped:
        if not any(is_under(name, part) for name in (*variables, *arrays)):
            raise cw.ArgumentError(f"load: there is nothing named {part!r} to skip")
    restore(
        {name: x for name, x in variables.items() if wanted(name)},
        {name: x for name, x in arrays.items() if wanted(name)},
    )
    for each in objects:
        each.restored()
    return extra


def _path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise cw.ArgumentTypeError(f"the path comes first; got {type(path).__name__}")
    return Path(path)


def _named(objects: Iterable[Stateful]) -> tuple[set[str], dict[str, cw.Variable]]:
    """The prefixes in use, and the variables by their names in the file."""
    parts: dict[str, Mapping[str, cw.Variable]] = {}
    counts: Counter[str] = Counter()
    for each in objects:
        kind = next((kind for kind, cls in _KINDS.items() if isinstance(each, cls)), None)
        if kind is None:
            raise cw.ArgumentTypeError(
                f"a checkpoint holds layers, trainers and schedules; got {type(each).__name__}"
            )
        parts[f"{kind}{counts[kind]}/".removeprefix("network0/")] = each.variables()
        counts[kind] += 1
        if isinstance(each, Trainer):
            parts["random/"] = cw.random_state(each.learning_rate.handler)
    named = {
        prefix + name.replace("/", "%2F"): variable
        for prefix, variables in parts.items()
        for name, variable in variables.items()
    }
    return set(parts), named


def _read(path: Path) -> tuple[dict[str, Array], Any]:
    try:
        with safetensors.safe_open(path, "np") as file:  # type: ignore[no-untyped-call,unused-ignore]
            metadata, names = file.metadata() or {}, file.keys()
            version = int(metadata.get("cudnnwrap.format", FORMAT))
            if version <= FORMAT:
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    np.dtype(cw.DataType.BFLOAT16)  # NumPy learns of the type on its first use
                extra = json.loads(metadata.get("cudnnwrap.extra", "{}"))
                return {name: file.get_tensor(name) for name in names}, extra
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error}") from error
    raise CheckpointError(f"{path} has checkpoint format {version}; it needs a newer cudnnwrap")
