"""Puts the NumPy backend together."""

import platform

import numpy as np

from cudnnwrap.cpu import threads
from cudnnwrap.cpu.communicator import CpuCommunicator
from cudnnwrap.cpu.compiling import Compiling
from cudnnwrap.cpu.cublas import CpuCublas
from cudnnwrap.cpu.cudnn import CpuCudnn
from cudnnwrap.cpu.curand import CpuCurand
from cudnnwrap.cpu.kernels import CpuKernels
from cudnnwrap.cpu.memory import CpuMemory
from cudnnwrap.cpu.stream import CpuStreams
from cudnnwrap.library.backend import Backend, Info
from cudnnwrap.runtime.runtime import Options, Runtime


def open_cpu(options: Options) -> Backend:
    compiling = Compiling()
    engine = "NumPy and LLVM" if compiling.available else "NumPy"
    info = Info(
        device="cpu",
        name=f"{engine} on {threads.count()} {platform.machine()} threads",
        asynchronous=False,
        fast_bfloat16=False,
        cuda_c=False,
        cheap_arithmetic=compiling.available,
        cheap_functions=False,
        tensor_cores=frozenset(),
        branches=False,
        versions={"numpy": np.__version__},
        paths={"numpy": np.__path__[0]},
    )
    runtime = Runtime(CpuMemory(), CpuStreams(), options, info.asynchronous)
    kernels = CpuKernels(runtime, compiling)
    cudnn, cublas = (
        CpuCudnn(runtime, kernels.loop, compiling),
        CpuCublas(runtime, kernels.loop, compiling),
    )
    return Backend(
        info,
        runtime,
        cudnn,
        cublas,
        CpuCurand(runtime),
        kernels,
        CpuCommunicator(runtime),
        compiling,
    )
