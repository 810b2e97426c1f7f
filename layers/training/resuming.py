"""What `fit` keeps in a checkpoint, and whether a run may go on from one."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Dataset
from layers.data.images import checksum, sample_of
from layers.state import Stateful, StateMismatchError
from layers.trainers.schedule import Schedule
from layers.training import checkpoints
from layers.training.history import History
from layers.training.process_group import ProcessGroup
from layers.training.progress import Epoch

_FIRST_RELEASE_SUMMED_BYTES = 512 << 20


class Run:
    """What a run needs to go on, and its checkpoint, if it has one."""

    def __init__(
        self,
        objects: list[Stateful],
        train: Dataset,
        batch_size: int,
        path: str | os.PathLike[str] | None,
        extra: Mapping[str, Any] | None,
        process_group: ProcessGroup,
    ) -> None:
        self.history = History()
        self.epoch: Epoch | None = None
        self._objects, self._extra, self._process_group = objects, extra or {}, process_group
        self._train = train
        self._path = None if path is None else os.path.expanduser(path)
        self.fixed: dict[str, Any] = {
            "classes": train.classes,
            "preprocessing": train.preprocessing,
            "samples": len(train),
            "labels_checksum": zlib.crc32(train.labels.tobytes()),
            "batch_size": int(batch_size),
            "scheduled": any(isinstance(each, Schedule) for each in objects),
        }
        if path is not None or process_group.size > 1:
            self.fixed["pictures_checksum"] = train.checksum()
            self.fixed["checksum_is_whole"] = True

    def begin(self, resume: bool | None) -> None:
        if self._path is None:
            if resume:
                raise cw.ArgumentError("fit: resume=True needs checkpoint=")
        elif resume is False or not os.path.exists(self._path):
            if self._process_group.leads:
                checkpoints.require_writable(self._path, self._extra)
        elif resume:
            self._resume(self._path)
        else:
            raise checkpoints.CheckpointError(
                f"{self._path} exists; pass resume=True to go on from it, "
                "or resume=False to replace it"
            )

    def _resume(self, path: str | os.PathLike[str]) -> None:
        saved = checkpoints.load(path)
        if not {"history", "epoch", "batch_size"} <= set(saved):
            raise checkpoints.CheckpointError(
                f"{path} was not written by fit, so it cannot be resumed; use layers.load"
            )
        fixed = self.fixed
        if not saved.get("checksum_is_whole") and not _was_summed_whole(self._train):
            sample = sample_of(len(self._train))
            fixed = fixed | {"pictures_checksum": checksum(self._train.images, sample)}
        if differences := [
            f"{name} was {saved[name]!s:.200}, and is {now!s:.200}"
            for name, now in fixed.items()
            if saved.get(name, now) != now
        ]:
            if "depth" in fixed["preprocessing"].keys() - saved.get("preprocessing", {}).keys():
                differences.append("it had 8 bits a channel, so load its data with depth=8")
            if saved.get("classes", fixed["classes"]) != fixed["classes"]:
                differences.append('to keep its classes, load with classes=extra["classes"]')
            raise StateMismatchError(f"{path} is of another run:\n  " + "\n  ".join(differences))
        checkpoints.load(path, *self._objects)
        self.history = History(**saved["history"])
        self.epoch = saved["epoch"] and Epoch(**saved["epoch"])

    def position(self) -> dict[str, Any]:
        return {"history": asdict(self.history), "epoch": self.epoch and asdict(self.epoch)}

    def save(self) -> None:
        def write() -> None:
            if self._path is not None:
                extra = {**self._extra, **self.fixed, **self.position()}
                checkpoints.save(self._path, *self._objects, extra=extra)

        self._process_group.leader(write)


def _was_summed_whole(train: Dataset) -> bool:
    """The first release took the checksum of a large or streamed set from a sample."""
    images = train.images
    return isinstance(images, np.ndarray) and images.nbytes <= _FIRST_RELEASE_SUMMED_BYTES
