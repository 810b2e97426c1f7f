"""The arrays of an .npz archive, never unpickled, and never larger than they are on file."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy

from layers.data.errors import DataError, require_readable_size
from layers.state import Array


class Archive(Mapping[str, Array]):
    """The arrays by name. Unlike `np.load`, it checks an array's header before it allocates."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        require_readable_size(path, sum(member.file_size for member in file.infolist()))
        self._path, self._file = path, file
        self._members = {member.filename.removesuffix(".npy"): member for member in file.infolist()}
        if len(self._members) < len(file.infolist()):
            raise DataError(f"{path} has two arrays of one name")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def shape(self, key: str) -> tuple[int, ...]:
        """An array's shape, from its header alone, and () for a member that is no array."""
        if not self._members[key].filename.endswith(".npy"):
            return ()
        with self._open(key) as stream:
            return tuple(_header(stream)[0])

    def _open(self, key: str) -> IO[bytes]:
        # zipfile unpacks bzip2 and LZMA without a limit, whatever size the archive states.
        if self._members[key].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(
                f"{key} in {self._path} is not packed as np.savez and np.savez_compressed do it"
            )
        return self._file.open(self._members[key])

    def __getitem__(self, key: str) -> Array:
        member, where = self._members[key], f"{key} in {self._path}"
        with self._open(key) as stream:
            shape, _, dtype = _header(stream)
            held = member.file_size - stream.tell()
            if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > held:
                raise DataError(
                    f"{where} claims {dtype} of shape {shape}, and holds {held:,} bytes"
                )
            stream.seek(0)
            array: Array = npy.read_array(stream, allow_pickle=False)
            return array


def _header(stream: IO[bytes]) -> Any:
    """The shape, the Fortran-order flag and the type in an .npy header."""
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    return npy.read_array_header_2_0(stream)
