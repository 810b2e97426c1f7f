"""What `fit` keeps in a checkpoint, and whether a run may go on from one."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Data, Dataset
from layers.data.images import checksum, sample_indices
from layers.nn.layer import Layer
from layers.state import Stateful, StateMismatchError
from layers.trainers.schedule import Schedule
from layers.training import checkpoints
from layers.training.history import History
from layers.training.process_group import ProcessGroup
from layers.training.progress import EpochProgress

_FIRST_RELEASE_SUMMED_BYTES = 512 << 20
"""The largest set of which the first release took the checksum of all images."""
_WHERE_ABSENT = {"data_kind": "Dataset", "also_saved": []}
"""What a fingerprint means by having no such entry."""


class RunState:
    """The history and the unfinished epoch of a run, and its checkpoint, if it has one.

    `objects` begin with the network and the trainer. `monitored_data` is the validation set if
    something monitors its figures, which are comparable only while it stays the same.
    """

    def __init__(
        self,
        objects: list[Stateful],
        train: Data,
        monitored_data: Data | None,
        batch_size: int | None,
        path: str | os.PathLike[str] | None,
        extra: Mapping[str, Any] | None,
        ranks: ProcessGroup,
    ) -> None:
        self.history = History()
        self.epoch: EpochProgress | None = None
        self._objects, self._extra, self._ranks = objects, extra or {}, ranks
        self._outside = _outside_parameters(objects[0], objects[1])
        self._train = train
        self._path = None if path is None else os.path.expanduser(path)
        self.fingerprint: dict[str, Any] = {
            **(train.fingerprint() if path is not None or ranks.size > 1 else {}),
            "batch_size": batch_size,
            "scheduled": any(isinstance(each, Schedule) for each in objects),
        }
        """What must be the same on all ranks and on resuming. Checkpoints store it by name."""
        if others := [type(x).__name__ for x in objects[2:] if not isinstance(x, Schedule)]:
            self.fingerprint["also_saved"] = others
        if monitored_data is not None and path is not None:
            text = json.dumps(monitored_data.fingerprint())
            self.fingerprint["validation_checksum"] = zlib.crc32(text.encode())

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
        if differences := self._differences(saved):
            raise StateMismatchError(f"{path} is of another run:\n  " + "\n  ".join(differences))
        outside = self._outside if saved.get("has_outside_parameters") else []
        checkpoints.load(path, *self._objects, *outside)
        self.history = History(**saved["history"])
        self.epoch = saved["epoch"] and EpochProgress(**saved["epoch"])

    def _differences(self, saved: Mapping[str, Any]) -> list[str]:
        """A phrase for each way in which the saved fingerprint is not this run's."""
        train, saved = self._train, {**_WHERE_ABSENT, **saved}
        now = {**_WHERE_ABSENT, **self.fingerprint}
        if (
            type(train) is Dataset
            and not saved.get("checksum_is_whole")
            and not _first_release_summed_all(train)
        ):
            now["pictures_checksum"] = checksum(train.images, sample_indices(len(train)))
        changed = [name for name in now if saved.get(name, now[name]) != now[name]]
        found = [f"{name} was {saved[name]!s:.200}, and is {now[name]!s:.200}" for name in changed]
        if "depth" in now.get("preprocessing", {}).keys() - saved.get("preprocessing", {}).keys():
            found.append("it had 8 bits a channel, so load its data with depth=8")
        if "classes" in changed:
            found.append('to keep its classes, load with classes=extra["classes"]')
        return found

    def progress_so_far(self) -> dict[str, Any]:
        """The history and the unfinished epoch as JSON data."""
        return {"history": asdict(self.history), "epoch": self.epoch and asdict(self.epoch)}

    def save(self) -> None:
        """Write the checkpoint, if there is one. All ranks call it, and rank 0 writes."""

        def write() -> None:
            if self._path is not None:
                extra = {**self._extra, **self.fingerprint, **self.progress_so_far()}
                if self._outside:
                    extra["has_outside_parameters"] = True
                checkpoints.save(self._path, *self._objects, *self._outside, extra=extra)

        self._ranks.run_on_leader(write)


def _outside_parameters(net: Any, trainer: Any) -> list[Layer]:
    """A layer that holds what the trainer trains beside the network, such as a loss's own scale."""
    own, holder = set(net.variables().values()), Layer()
    holder.outside = [x for x in trainer.parameters if x not in own]
    return [holder] if holder.parameters() else []


def _first_release_summed_all(train: Dataset) -> bool:
    """False for a large or streamed set, whose checksum the first release took from a sample."""
    images = train.images
    return isinstance(images, np.ndarray) and images.nbytes <= _FIRST_RELEASE_SUMMED_BYTES
