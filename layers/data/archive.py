"""The arrays of an .npz archive, never unpickled, and never larger than they are on file."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from numpy.lib import format as npy

from layers.data.errors import DataError, require_readable_size
from layers.state import Array


class Archive(Mapping[str, Array]):
    """Unlike `np.load`, it checks an array's header before it takes the memory."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        require_readable_size(path, sum(member.file_size for member in file.infolist()))
        self._path, self._file = path, file
        self._members = {member.filename.removesuffix(".npy"): member for member in file.infolist()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, key: str) -> Array:
        member, where = self._members[key], f"{key} in {self._path}"
        # zipfile unpacks the other methods with no regard for the stated size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{where} is not packed as np.savez and np.savez_compressed do it")
        with self._file.open(member) as stream:
            is_first = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
            held = member.file_size - stream.tell()
            if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > held:
                raise DataError(
                    f"{where} claims {dtype} of shape {shape}, and holds {held:,} bytes"
                )
            stream.seek(0)
            array: Array = npy.read_array(stream, allow_pickle=False)
            return array
