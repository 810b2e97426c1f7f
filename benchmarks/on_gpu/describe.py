"""Prints the device and the versions in use or, given a path, saves cuDNN's view of the GPU."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

import cudnnwrap as cw

OPENED, GPU_COUNT = "Opened: ", "GPUs: "


def main(device: str, properties: str | None = None) -> None:
    with cw.Handler(device) as handler:
        if properties:
            Path(properties).write_text(handler.cudnn.device_properties())  # type: ignore[attr-defined]
            return
        print(f"{OPENED}{handler.info.name}")
        for name, version in handler.info.versions.items():
            print(name, version, handler.info.paths.get(name, ""))
    found = cw.survey()
    print(f"Driver: {found.driver}", f"{GPU_COUNT}{len(found.devices)}", *found.devices, sep="\n")
    print(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    for package in ("numpy", "torch", "jax"):
        for installed in importlib.metadata.distributions(name=package):
            print(package, installed.version)


if __name__ == "__main__":
    main(*sys.argv[1:])
