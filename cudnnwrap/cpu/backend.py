"""Puts the CPU backend together."""

import platform

import numpy as np

from cudnnwrap.cpu import threads
from cudnnwrap.cpu.communicator import CpuCommunicator
from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.cublas import CpuCublas
from cudnnwrap.cpu.cudnn import CpuCudnn
from cudnnwrap.cpu.cufft import CpuCufft
from cudnnwrap.cpu.curand import CpuCurand
from cudnnwrap.cpu.kernels import CpuKernels
from cudnnwrap.cpu.memory import CpuMemory
from cudnnwrap.cpu.stream import CpuStreams
from cudnnwrap.library.backend import Backend, Info
from cudnnwrap.runtime.runtime import HandlerOptions, Runtime


def open_cpu(options: HandlerOptions) -> Backend:
    compiler = TieredCompiler()
    engine = "NumPy and LLVM" if compiler.available else "NumPy"
    info = Info(
        device="cpu",
        name=f"{engine} on {threads.count()} {platform.machine()} threads",
        asynchronous=False,
        fast_bfloat16=False,
        cuda_c=False,
        cheap_arithmetic=compiler.available,
        cheap_functions=False,
        parallel_scans=False,
        tensor_cores=frozenset(),
        branches=False,
        versions={"numpy": np.__version__},
        paths={"numpy": np.__path__[0]},
    )
    runtime = Runtime(CpuMemory(), CpuStreams(), options, info.asynchronous)
    kernels = CpuKernels(runtime, compiler)
    cublas = CpuCublas(runtime, kernels.loop, compiler)
    return Backend(
        info,
        runtime,
        CpuCudnn(runtime, kernels, cublas, compiler),
        cublas,
        CpuCufft(runtime, kernels.loop),
        CpuCurand(runtime, kernels.loop),
        kernels,
        CpuCommunicator(runtime),
        tuner=compiler,
    )
