"""Compiles CUDA C at run time."""

from cudnnwrap.core.errors import LibraryError
from cudnnwrap.cuda.bindings import library
from cudnnwrap.cuda.bindings.driver import Checked


class Compiler:
    def __init__(self, capability: int) -> None:
        self.path = library.open_library("nvrtc")[1]
        self._nvrtc = nvrtc = Checked(library.import_extra("cuda.bindings.nvrtc"))
        self.version = "{}.{}".format(*nvrtc.nvrtcVersion())
        known = nvrtc.nvrtcGetSupportedArchs()
        self._as_ptx = capability not in known  # the driver compiles PTX for a newer card
        older = max((arch for arch in known if arch <= capability), default=capability)
        self._target = f"compute_{older}" if self._as_ptx else f"sm_{capability}"

    def compile(self, source: str) -> bytes:
        nvrtc = self._nvrtc
        # Without fused multiply-adds, a value that two kernels compute has the same bits in both.
        options = [f"--gpu-architecture={self._target}".encode(), b"--std=c++17", b"--fmad=false"]
        if "#include" in source:
            headers = library.import_extra("cuda.pathfinder").find_nvidia_header_directory("cudart")
            options += [f"--include-path={headers}".encode()] * bool(headers)
        program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        try:
            try:
                nvrtc.nvrtcCompileProgram(program, len(options), options)
            except LibraryError as error:
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise LibraryError(f"{error}\n{log}", error.status) from None
            return self._fetch(program, "PTX" if self._as_ptx else "CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _fetch(self, program: object, part: str) -> bytes:
        data = bytearray(getattr(self._nvrtc, f"nvrtcGet{part}Size")(program))
        getattr(self._nvrtc, f"nvrtcGet{part}")(program, data)
        return bytes(data)
