"""What is installed for CUDA, and what about it is wrong. It needs no working handler."""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cudnnwrap.base.errors import DeviceError, NoDeviceError
from cudnnwrap.cuda.bindings import cublaslt, cudnn, curand
from cudnnwrap.cuda.bindings.library import INSTALL_HINT, Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.nvrtc import Nvrtc


def _dotted(version: int, major: int, minor: int) -> str:
    return f"{version // major}.{version % major // minor}.{version % minor}"


def driver_version(context: Context) -> str:
    """The newest CUDA that the driver can run."""
    return _dotted(context.driver.cuDriverGetVersion(), 1000, 10).rpartition(".")[0]


def version_of(library: Library) -> str:
    if hasattr(library, "cudnnGetVersion"):
        version = library.cudnnGetVersion()
        return _dotted(version, 10000 if version >= 90000 else 1000, 100)
    if hasattr(library, "cublasLtGetVersion"):
        return _dotted(library.cublasLtGetVersion(), 10000, 100)
    library.curandGetVersion(value := ctypes.c_int())
    return _dotted(value.value, 1000, 100)


@dataclass
class Survey:
    """What `survey` found."""

    driver: str = ""
    """The newest CUDA that it can run, or why there is none."""
    devices: list[str] = field(default_factory=list)
    libraries: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The version and the path of each one that was found."""
    problems: list[str] = field(default_factory=list)
    """Each names its fix. A machine with no NVIDIA card has none."""


def survey() -> Survey:
    """Look at the driver, the cards and the libraries, as `cudnnwrap doctor` does."""
    found, majors = Survey(), {}
    has_card = _survey_cards(found)
    with suppress(ImportError):
        version = _metadata().version("cuda-bindings")
        found.libraries["cuda-bindings"], majors["cuda-bindings"] = (version, ""), version
    for name, describe in _LIBRARIES.items():
        try:
            version, path, built_for = describe()
        except (DeviceError, OSError, AttributeError) as error:
            found.problems += [str(error)] * has_card
            continue
        found.libraries[name] = version, path
        majors |= {name: built_for} if built_for else {}
    if has_card:
        found.problems += _mismatches(found, {n: int(v.split(".")[0]) for n, v in majors.items()})
    found.problems = list(dict.fromkeys(found.problems))
    return found


def _survey_cards(found: Survey) -> bool:
    try:
        first = Context(0)
        found.driver = f"CUDA {driver_version(first)}"
        for index in range(first.driver.cuDeviceGetCount()):
            found.devices.append(f"cuda:{index}: {first.describe(index)}")
    except NoDeviceError as error:
        found.driver = str(error)
        return False
    except DeviceError as error:
        found.driver = "present, but it could not be asked"
        found.problems.append(str(error))
    return True


def _nvrtc() -> tuple[str, str, str]:
    compiler = Nvrtc(0)
    return compiler.version, compiler.path, compiler.version


def _cublas() -> tuple[str, str, str]:
    library = Library(cublaslt.TABLE)
    return version_of(library), library.path, version_of(library)


def _cudnn() -> tuple[str, str, str]:
    library = Library(cudnn.TABLE)
    return version_of(library), library.path, str(library.cudnnGetCudartVersion() // 1000)


def _curand() -> tuple[str, str, str]:
    library = Library(curand.TABLE)
    return version_of(library), library.path, ""


_LIBRARIES: dict[str, Callable[[], tuple[str, str, str]]] = {
    "nvrtc": _nvrtc,
    "cublas": _cublas,
    "cudnn": _cudnn,
    "curand": _curand,
}
"""Each gives the version, the path, and the version of CUDA that it was built for."""


def _mismatches(found: Survey, majors: dict[str, int]) -> Iterator[str]:
    if len(set(majors.values())) > 1:
        listed = ", ".join(f"{name} {major}" for name, major in majors.items())
        yield (
            f"the libraries are for different CUDA versions ({listed}); "
            f"in a new environment, {INSTALL_HINT}"
        )
    if found.devices and (newest := max(majors.values(), default=0)) > float(
        found.driver.split()[1]
    ):
        yield (
            f"the driver runs {found.driver}, and the libraries need CUDA {newest}; "
            "update the driver, or use the cuda12 extra in a new environment"
        )
    installed = {each.name for each in _metadata().distributions()}
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= installed:
        yield (
            "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 overwrite each other's files; "
            "uninstall both, and install one again"
        )
    if "cudnn" in found.libraries and int(found.libraries["cudnn"][0].split(".")[0]) < 9:
        yield f"cuDNN {found.libraries['cudnn'][0]} is older than 9; {INSTALL_HINT}"


def _metadata() -> Any:
    """Slow to import, and seldom needed."""
    return importlib.import_module("importlib.metadata")
