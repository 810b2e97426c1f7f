"""A cache on disk, for compiled code and timed choices. Any number of processes may share it."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 1 << 30
_SUFFIX = ".cached"


class DiskCache:
    """An entry that is damaged or cannot be written is only made again."""

    def __init__(self, kind: str, *setting: object) -> None:
        """`setting` is all that entries depend on besides their keys, such as versions."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        root = os.environ.get("CUDNNWRAP_CACHE", usual / "cudnnwrap")
        self._folder = Path(root, kind) if root else None
        self._setting, self._unpruned = setting, _MOST_BYTES

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        if self._folder is None or not _is_ours(self._folder):
            return make()
        name = hashlib.sha256(f"{self._setting}\n{key}".encode()).hexdigest()
        path = self._folder / (name + _SUFFIX)
        with suppress(OSError):
            entry = path.read_bytes()
            if entry == _sealed(name, entry[32:]):
                return entry[32:]
        value = make()
        with suppress(OSError):
            self._write(path, _sealed(name, value))
        return value

    def _write(self, path: Path, entry: bytes) -> None:
        if self._unpruned > _MOST_BYTES // 8:
            self._unpruned = 0
            _prune(path.parent)
        self._unpruned += len(entry)
        descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            os.replace(draft, path)  # others see it whole or not at all
        except BaseException:
            os.unlink(draft)
            raise


def _sealed(name: str, value: bytes) -> bytes:
    return hashlib.sha256(name.encode() + value).digest() + value


def _is_ours(folder: Path) -> bool:
    """Code is loaded from it, so nobody else may write there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return not hasattr(os, "getuid") or (status.st_uid, status.st_mode & 0o022) == (os.getuid(), 0)


def _prune(folder: Path) -> None:
    """Keeps the newest entries that fit."""
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
