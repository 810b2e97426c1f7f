"""Schedules on a GPU, where the recursion of the CTC loss is one launch."""

from collections.abc import Iterator

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.cudnn.ctc import around_cudnn, cudnn_takes
from cudnnwrap.library.calls.ctc import CUDNN_CTC, MARGIN, CTCLoss, SumPaths
from cudnnwrap.library.calls.schedule import ScheduleBuilder
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.scheduled import Schedules

# A block takes one row of the trellis through all steps. fmax drops a NaN, which the sum keeps.
_SUM_PATHS = f"""extern "C" __global__ void sum_paths(
    const unsigned char* __restrict__ jumps, double* trellis, long long steps, long long states) {{
  const double impossible = __longlong_as_double(0xfff0000000000000LL);
  const long long width = {MARGIN} + states, stride = gridDim.x * width;
  double* before = trellis + blockIdx.x * width + {MARGIN};
  jumps += blockIdx.x * states;
  for (long long step = 0; step < steps; ++step, before += stride) {{
    for (long long state = threadIdx.x; state < states; state += blockDim.x) {{
      const double stay = before[state], advance = before[state - 1];
      const double jump = jumps[state] ? before[state - 2] : impossible;
      const double top = fmax(fmax(stay, advance), jump), shift = top > impossible ? top : 0;
      const T sum = exp(T(stay - shift)) + exp(T(advance - shift)) + exp(T(jump - shift));
      before[stride + state] += shift + log(sum);
    }}
    __syncthreads();
  }}
}}"""


class CudaSchedules(Schedules):
    @implements(SumPaths)
    def _sum_paths(self, call: SumPaths) -> Iterator[Operation]:
        pointers = dense((0,), DataType.UINT8), dense((0,), DataType.FLOAT64)
        precision = "double" if call.precision is DataType.FLOAT64 else "float"
        source = f"using T = {precision};\n{_SUM_PATHS}"
        kernel = self._cudnn._kernels.raw(source, "sum_paths", [*pointers, *[DataType.INT64] * 2])
        yield kernel.prepare(call.steps, call.states, grid=call.rows, block=THREADS)

    @implements(CTCLoss)
    def _ctc_by_cudnn(self, call: CTCLoss) -> Iterator[Operation]:
        if call.by_cudnn and cudnn_takes(call):
            around_cudnn(call, schedule := ScheduleBuilder(call.operands))
            yield self._pipeline(call, schedule, CUDNN_CTC, self._add_loop)
