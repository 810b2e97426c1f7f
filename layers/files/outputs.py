"""The files that a run writes beside its checkpoint, and the record that shows them to be its."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from layers.files.checkpoint_file import replacing

CHECKPOINT = "model.safetensors"
RECORD = ".cudnnwrap-outputs.json"
"""In a run's folder. For each checkpoint there, it maps the paths of its files to their SHA-256."""


class Outputs:
    """The files that the run of `checkpoint` wrote, and that nobody has changed since.

    No other file is ever removed or replaced.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._folder, self._name = checkpoint.parent.resolve(), checkpoint.name
        self._digests = _read(self._folder).get(self._name, {})

    def write(self, wanted: Path, content: bytes) -> Path:
        """Where the file went: NAME.png becomes NAME-2.png if another file has that name."""
        wanted.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(content).hexdigest()
        numbered = (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2))
        path = next(
            path
            for path in itertools.chain([wanted], numbered)
            if not os.path.lexists(path) or self._owns(path) or _digest(path) == digest
        )
        if _digest(path) != digest:
            with replacing(path) as file:
                file.write(content)
            self.adopt([path])
        return path

    def adopt(self, paths: Iterable[Path]) -> None:
        """Records files that the caller has shown to be this run's."""
        self._digests |= {self._key(path): digest for path in paths if (digest := _digest(path))}
        self._store()

    def remove(self, is_outdated: Callable[[Path], bool]) -> None:
        """Of the files within the run's folder, whose paths `is_outdated` gets relative to it."""
        for key in list(self._digests):
            if not os.path.isabs(key) and is_outdated(Path(key)):
                if self._owns(path := self._folder / key):
                    path.unlink()
                del self._digests[key]
        self._store()

    def _key(self, path: Path) -> str:
        """Relative within the run's folder, so that a run can be moved."""
        real = path.parent.resolve() / path.name
        return str(real.relative_to(self._folder) if real.is_relative_to(self._folder) else real)

    def _owns(self, path: Path) -> bool:
        return (key := self._key(path)) in self._digests and self._digests[key] == _digest(path)

    def _store(self) -> None:
        record = _read(self._folder) | {self._name: self._digests}
        with suppress(OSError):  # a run that is read-only can still be inspected, with --out
            if any(record.values()):
                with replacing(self._folder / RECORD) as file:
                    file.write(json.dumps(record).encode())
            else:
                (self._folder / RECORD).unlink(missing_ok=True)


def recorded_in(folder: Path) -> set[Path]:
    """The files that are still what a run in `folder` wrote."""
    entries = (entry for digests in _read(folder).values() for entry in digests.items())
    return {folder / key for key, digest in entries if _digest(folder / key) == digest}


def _digest(path: Path) -> str | None:
    """None for all but a plain file that can be read. A run writes no links."""
    if path.is_file() and not path.is_symlink():
        with suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _read(folder: Path) -> dict[str, dict[str, str]]:
    """A missing or damaged record claims no file."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return {name: {key: str(x) for key, x in files.items()} for name, files in record.items()}
    except (OSError, ValueError, AttributeError):
        return {}
