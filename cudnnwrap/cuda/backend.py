"""Puts the CUDA backend together."""

import ctypes
from functools import partial

from cudnnwrap.core.backend import Backend, Info
from cudnnwrap.core.errors import MissingLibraryError
from cudnnwrap.core.runtime import Options, Runtime
from cudnnwrap.cuda.bindings import cublaslt, cudnn, curand
from cudnnwrap.cuda.bindings.library import INSTALL_HINT, Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cublas import CudaCublas
from cudnnwrap.cuda.cudnn import CudaCudnn
from cudnnwrap.cuda.curand import CudaCurand
from cudnnwrap.cuda.kernels import CudaKernels
from cudnnwrap.cuda.memory import CudaMemory
from cudnnwrap.cuda.nvrtc import Compiler
from cudnnwrap.cuda.stream import CudaStream


def _dotted(version: int, major: int, minor: int) -> str:
    return f"{version // major}.{version % major // minor}.{version % minor}"


def open_cuda(index: int, options: Options) -> Backend:
    context = Context(index)
    # cuDNN looks for NVRTC and cuBLASLt among the libraries that are already loaded.
    compiler = Compiler(context.capability)
    lt, dnn, rand = (Library(module.TABLE) for module in (cublaslt, cudnn, curand))
    if dnn.cudnnGetVersion() < 90000:
        raise MissingLibraryError(f"{dnn.path} is older than cuDNN 9; {INSTALL_HINT}")
    rand.curandGetVersion(rand_version := ctypes.c_int())
    info = Info(
        device=f"cuda:{index}",
        name=context.name,
        asynchronous=True,
        fast_bfloat16=context.capability >= 80,
        cheap_arithmetic=True,
        versions={
            "driver": _dotted(context.driver.cuDriverGetVersion(), 1000, 10),
            "cudnn": _dotted(dnn.cudnnGetVersion(), 10000, 100),
            "cublas": _dotted(lt.cublasLtGetVersion(), 10000, 100),
            "curand": _dotted(rand_version.value, 1000, 100),
            "nvrtc": compiler.version,
        },
        paths={"cudnn": dnn.path, "cublas": lt.path, "curand": rand.path, "nvrtc": compiler.path},
    )
    runtime = Runtime(CudaMemory(context), partial(CudaStream, context), options, info.asynchronous)
    return Backend(
        info,
        runtime,
        CudaCudnn(runtime, context, dnn),
        CudaCublas(runtime, context, lt),
        CudaCurand(runtime, context, rand),
        CudaKernels(runtime, context, compiler),
    )
