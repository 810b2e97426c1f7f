"""What `fit` keeps in a checkpoint, and whether a run may go on from one."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Dataset
from layers.data.images import checksum, sample_indices
from layers.state import Stateful, StateMismatchError
from layers.trainers.schedule import Schedule
from layers.training import checkpoints
from layers.training.history import History
from layers.training.process_group import ProcessGroup
from layers.training.progress import EpochProgress

_FIRST_RELEASE_SUMMED_BYTES = 512 << 20
"""The largest set of which the first release took the checksum of all images."""


class RunState:
    """The history and the unfinished epoch of a run, and its checkpoint, if it has one."""

    def __init__(
        self,
        objects: list[Stateful],
        train: Dataset,
        batch_size: int,
        path: str | os.PathLike[str] | None,
        extra: Mapping[str, Any] | None,
        ranks: ProcessGroup,
    ) -> None:
        self.history = History()
        self.epoch: EpochProgress | None = None
        self._objects, self._extra, self._ranks = objects, extra or {}, ranks
        self._train = train
        self._path = None if path is None else os.path.expanduser(path)
        self.fingerprint: dict[str, Any] = {
            "classes": train.classes,
            "preprocessing": train.preprocessing,
            "samples": len(train),
            "labels_checksum": zlib.crc32(train.labels.tobytes()),
            "batch_size": int(batch_size),
            "scheduled": any(isinstance(each, Schedule) for each in objects),
        }
        """What must be the same on all ranks and on resuming. Checkpoints store it by name."""
        if path is not None or ranks.size > 1:
            self.fingerprint["pictures_checksum"] = train.checksum()
            self.fingerprint["checksum_is_whole"] = True

    def begin(self, resume: bool | None) -> None:
        """Load the checkpoint if the run resumes, or else check that it can be written."""
        if self._path is None:
            if resume:
                raise cw.ArgumentError("fit: resume=True needs checkpoint=")
        elif resume is False or not os.path.exists(self._path):
            if self._ranks.is_leader:
                checkpoints.require_writable(self._path, self._extra)
        elif resume:
            self._resume(self._path)
        else:
            raise checkpoints.CheckpointError(
                f"{self._path} exists; pass resume=True to go on from it, "
                "or resume=False to replace it"
            )

    def _resume(self, path: str | os.PathLike[str]) -> None:
        """Load the checkpoint, unless its fingerprint shows it to be of another run."""
        saved = checkpoints.load(path)
        if not {"history", "epoch", "batch_size"} <= set(saved):
            raise checkpoints.CheckpointError(
                f"{path} was not written by fit, so it cannot be resumed; use layers.load"
            )
        fingerprint = self.fingerprint
        if not saved.get("checksum_is_whole") and not _first_release_summed_all(self._train):
            sample = sample_indices(len(self._train))
            fingerprint = fingerprint | {"pictures_checksum": checksum(self._train.images, sample)}
        differences = [
            f"{name} was {saved[name]!s:.200}, and is {now!s:.200}"
            for name, now in fingerprint.items()
            if saved.get(name, now) != now
        ]
        if differences:
            if (
                "depth"
                in fingerprint["preprocessing"].keys() - saved.get("preprocessing", {}).keys()
            ):
                differences.append("it had 8 bits a channel, so load its data with depth=8")
            if saved.get("classes", fingerprint["classes"]) != fingerprint["classes"]:
                differences.append('to keep its classes, load with classes=extra["classes"]')
            raise StateMismatchError(f"{path} is of another run:\n  " + "\n  ".join(differences))
        checkpoints.load(path, *self._objects)
        self.history = History(**saved["history"])
        self.epoch = saved["epoch"] and EpochProgress(**saved["epoch"])

    def progress_so_far(self) -> dict[str, Any]:
        """The history and the unfinished epoch as JSON data."""
        return {"history": asdict(self.history), "epoch": self.epoch and asdict(self.epoch)}

    def save(self) -> None:
        """Write the checkpoint, if there is one. All ranks call it, and rank 0 writes."""

        def write() -> None:
            if self._path is not None:
                extra = {**self._extra, **self.fingerprint, **self.progress_so_far()}
                checkpoints.save(self._path, *self._objects, extra=extra)

        self._ranks.run_on_leader(write)


def _first_release_summed_all(train: Dataset) -> bool:
    """False for a large or streamed set, whose checksum the first release took from a sample."""
    images = train.images
    return isinstance(images, np.ndarray) and images.nbytes <= _FIRST_RELEASE_SUMMED_BYTES
