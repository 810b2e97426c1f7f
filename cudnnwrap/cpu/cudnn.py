"""The `cudnn` handle of the CPU: convolutions. The other calls run as generated loops."""

from collections.abc import Iterator

from cudnnwrap.cpu.attention import CpuAttention
from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.fused_products import FusedProducts, is_worth_compiling
from cudnnwrap.cpu.llvm.products import NativeConvolution
from cudnnwrap.cpu.llvm.winograd import Winograd, best_side
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.cpu.schedules import CpuSchedules
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.calls.fused_product import FusedProduct
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.cudnn.handle import Cudnn
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime


class CpuCudnn(Cudnn):
    _quick_to_prepare = Convolution, FusedProduct

    def __init__(
        self, runtime: Runtime, kernels: Kernels, cublas: Cublas, compiler: TieredCompiler
    ) -> None:
        super().__init__(runtime, kernels, cublas)
        self._providers += CpuAttention(compiler, kernels, cublas), CpuSchedules(self, compiler)
        self._compiler = compiler
        if compiler.available:
            self.fused_products = FusedProducts(self)
            self._providers.append(self.fused_products)

    @implements(Convolution)
    def _convolutions(self, call: Convolution) -> Iterator[Operation]:
        if call.activation:
            return
        runtime = self._runtime
        if self._compiler.available and is_worth_compiling(call):
            if side := best_side(call):
                yield Winograd(runtime, call, side)
            yield NativeConvolution(runtime, call)
        yield self._compiler.choose(
            large=False,
            on_numpy=lambda: CpuConvolution(runtime, call, by_lines=False),
            compiled=lambda: next(call.request.allowed([NativeConvolution(runtime, call)]), None),
        )
        yield CpuConvolution(runtime, call, by_lines=True)
        if self._compiler.available and not is_worth_compiling(call):
            yield NativeConvolution(runtime, call)  # as a plan has it
