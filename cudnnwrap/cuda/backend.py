"""Puts the CUDA backend together."""

from cudnnwrap.base.enums import DataType, MathType
from cudnnwrap.base.errors import MissingLibraryError
from cudnnwrap.cuda.bindings import cublas, cublaslt, cudnn, curand
from cudnnwrap.cuda.bindings.library import INSTALL_HINT, Library
from cudnnwrap.cuda.communicator import CudaCommunicator, local_gpu_index
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cublas.handle import CudaCublas
from cudnnwrap.cuda.cudnn.handle import CudaCudnn
from cudnnwrap.cuda.cufft import CudaCufft
from cudnnwrap.cuda.curand import CudaCurand
from cudnnwrap.cuda.kernels import CudaKernels
from cudnnwrap.cuda.memory import CudaMemory
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.cuda.stream import CudaStreams
from cudnnwrap.cuda.survey import driver_version, version_of
from cudnnwrap.library.autotune import Autotuner
from cudnnwrap.library.backend import Backend, Info
from cudnnwrap.runtime.runtime import HandlerOptions, Runtime

_VOLTA = 70
"""The first compute capability with tensor cores."""
_AMPERE = 80
"""The first with arithmetic in bfloat16."""


def open_cuda(index: int | None, options: HandlerOptions) -> Backend:
    """Open the GPU with this index; without one, that of this rank."""
    index = local_gpu_index() if index is None else index
    context = Context(index)
    # cuDNN looks for NVRTC and cuBLASLt among the libraries that are already loaded.
    compiler = Nvrtc(context.capability)
    lt, blas, dnn, rand = (Library(module.TABLE) for module in (cublaslt, cublas, cudnn, curand))
    if dnn.cudnnGetVersion() < 90000:
        raise MissingLibraryError(f"{dnn.path} is older than cuDNN 9; {INSTALL_HINT}")
    tensor_core_types = {DataType.FLOAT16, DataType.BFLOAT16}
    if options.math is MathType.TF32:
        tensor_core_types.add(DataType.FLOAT32)
    info = Info(
        device=f"cuda:{index}",
        name=context.name,
        asynchronous=True,
        fast_bfloat16=context.capability >= _AMPERE,
        cuda_c=True,
        cheap_arithmetic=True,
        cheap_functions=True,
        parallel_scans=True,
        tensor_cores=frozenset(tensor_core_types if context.capability >= _VOLTA else ()),
        branches=True,
        versions={
            "driver": driver_version(context),
            "cudnn": version_of(dnn),
            "cublas": version_of(lt),
            "curand": version_of(rand),
            "nvrtc": compiler.version,
        },
        paths={"cudnn": dnn.path, "cublas": lt.path, "curand": rand.path, "nvrtc": compiler.path},
    )
    runtime = Runtime(CudaMemory(context), CudaStreams(context), options, info.asynchronous)
    kernels = CudaKernels(runtime, context, compiler)
    products = CudaCublas(runtime, kernels, context, lt, blas)
    return Backend(
        info,
        runtime,
        CudaCudnn(runtime, kernels, products, context, dnn),
        products,
        CudaCufft(runtime, kernels, context),
        CudaCurand(runtime, kernels.loop, context, rand),
        kernels,
        CudaCommunicator(runtime, context),
        # Timings vary from run to run, and so would the chosen algorithm and its rounding.
        None if options.deterministic else Autotuner(info.name, info.versions, options.math),
    )
