"""Compiles CUDA C at run time."""

import os
import re

from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings import library
from cudnnwrap.cuda.bindings.driver import Checked

_INCLUDE = re.compile(r"#\s*include")
_HEADERS = "cudart", "cccl", "nvcc"
"""cuda.pathfinder's names. `cooperative_groups.h` needs the second, and `mma.h` the third."""


class Nvrtc:
    """Compiles CUDA C for one compute capability, through the cache on disk."""

    def __init__(self, capability: int) -> None:
        self.path = library.open_library("nvrtc")[1]
        self._nvrtc = nvrtc = Checked(library.import_extra("cuda.bindings.nvrtc"))
        self.version = "{}.{}".format(*nvrtc.nvrtcVersion())
        known = nvrtc.nvrtcGetSupportedArchs()
        self._as_ptx = capability not in known  # the driver compiles PTX for a newer GPU
        older = max((arch for arch in known if arch <= capability), default=capability)
        self._target = f"compute_{older}" if self._as_ptx else f"sm_{capability}"
        self._disk = DiskCache("cubins", self.version, self.path, os.path.getsize(self.path))

    def compile(self, source: str) -> bytes:
        """Return a cubin, or PTX for a GPU that this NVRTC does not know."""
        options = self._options(source)
        if _INCLUDE.search(source):  # a header may have changed
            return self._compile(source, options)[0]
        return self._disk.get(f"{options}\n{source}", lambda: self._compile(source, options)[0])

    def resources(self, source: str) -> str:
        """Return the assembler's report of each kernel's registers and spills."""
        return self._compile(source, [*self._options(source), b"--ptxas-options=-v"])[1]

    def _options(self, source: str) -> list[bytes]:
        # Without fused multiply-adds, a value that two kernels compute has the same bits in both.
        options = [f"--gpu-architecture={self._target}".encode(), b"--std=c++17", b"--fmad=false"]
        if _INCLUDE.search(source):
            find = library.import_extra("cuda.pathfinder").find_nvidia_header_directory
            folders = dict.fromkeys(filter(None, map(find, _HEADERS)))
            options += [os.fsencode(f"--include-path={folder}") for folder in folders]
        return options

    def _compile(self, source: str, options: list[bytes]) -> tuple[bytes, str]:
        """Return the code and the compiler's log."""
        nvrtc = self._nvrtc
        program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        try:
            try:
                nvrtc.nvrtcCompileProgram(program, len(options), options)
            except LibraryError as error:
                raise LibraryError(f"{error}\n{self._log(program)}", error.status) from None
            return self._fetch(program, "PTX" if self._as_ptx else "CUBIN"), self._log(program)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _log(self, program: object) -> str:
        return self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")

    def _fetch(self, program: object, part: str) -> bytes:
        data = bytearray(getattr(self._nvrtc, f"nvrtcGet{part}Size")(program))
        getattr(self._nvrtc, f"nvrtcGet{part}")(program, data)
        return bytes(data)
