"""Puts the NumPy backend together."""

import platform

import numpy as np

from cudnnwrap.core.backend import Backend, Info
from cudnnwrap.core.runtime import Options, Runtime
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.cublas import CpuCublas
from cudnnwrap.cpu.cudnn import CpuCudnn
from cudnnwrap.cpu.curand import CpuCurand
from cudnnwrap.cpu.kernels import CpuKernels
from cudnnwrap.cpu.memory import CpuMemory
from cudnnwrap.cpu.stream import CpuStream


def open_cpu(options: Options) -> Backend:
    info = Info(
        device="cpu",
        name=f"NumPy on {threads.count()} {platform.machine()} threads",
        asynchronous=False,
        fast_bfloat16=False,
        cheap_arithmetic=False,
        versions={"numpy": np.__version__},
        paths={"numpy": np.__path__[0]},
    )
    runtime = Runtime(CpuMemory(), CpuStream, options, info.asynchronous)
    handles = CpuCudnn(runtime), CpuCublas(runtime), CpuCurand(runtime), CpuKernels(runtime)
    return Backend(info, runtime, *handles)
