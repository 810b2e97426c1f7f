"""A cache on disk, for compiled code and timed choices. Any number of processes may share it."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MAX_BYTES = 1 << 30
"""For each folder."""
_DIGEST_BYTES = 32
_SUFFIX = ".cached"


class DiskCache:
    """Bytes by key, in the folder `kind`. A damaged or unwritable entry is simply made again."""

    def __init__(self, kind: str, *environment: object) -> None:
        """`environment` is all that entries depend on besides their keys, such as versions."""
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        root = os.environ.get("CUDNNWRAP_CACHE", cache_home / "cudnnwrap")
        self._folder = Path(root, kind) if root else None
        self._environment, self._bytes_since_prune = environment, _MAX_BYTES

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Return the entry for `key`, calling `make` and storing its result on a miss."""
        if self._folder is None or not _is_private(self._folder):
            return make()
        name = hashlib.sha256(f"{self._environment}\n{key}".encode()).hexdigest()
        path = self._folder / (name + _SUFFIX)
        with suppress(OSError):
            entry = path.read_bytes()
            if entry == _with_digest(name, entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
        value = make()
        with suppress(OSError):
            self._write(path, _with_digest(name, value))
        return value

    def _write(self, path: Path, entry: bytes) -> None:
        # Pruning lists the whole folder, so it runs at the first write and seldom after that.
        if self._bytes_since_prune > _MAX_BYTES // 8:
            self._bytes_since_prune = 0
            _prune(path.parent)
        self._bytes_since_prune += len(entry)
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            os.replace(temporary, path)  # others see it whole or not at all
        except BaseException:
            os.unlink(temporary)
            raise


def _with_digest(name: str, value: bytes) -> bytes:
    """Prefix the value with a checksum, which reveals a damaged or misplaced entry."""
    return hashlib.sha256(name.encode() + value).digest() + value


def _is_private(folder: Path) -> bool:
    """Create the folder, and tell whether only this user can write to it, since it holds code."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return not hasattr(os, "getuid") or (status.st_uid, status.st_mode & 0o022) == (os.getuid(), 0)


def _prune(folder: Path) -> None:
    """Delete the oldest entries until the rest fit in `_MAX_BYTES`."""
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
