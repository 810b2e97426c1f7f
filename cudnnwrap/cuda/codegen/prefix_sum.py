"""The CUDA C for running sums along the middle one of three axes."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.combine import with_combine

_CUMSUM = """extern "C" __global__ void cumsum(
    const unsigned char* x_bytes, unsigned char* y_bytes,
    long long lines, long long length, long long inner) {
  const T* x = (const T*)x_bytes;
  T* y = (T*)y_bytes;
  const long long line = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= lines) return;
  long long at = line / inner * length * inner + line % inner;
  T total = y[at] = x[at];
  for (long long n = 1; n < length; ++n) {
    at += inner;
    y[at] = total = combine(total, x[at]);
  }
}"""


def render(dtype: DataType) -> str:
    """The source of the function `cumsum`, in which one thread adds up each line."""
    return with_combine("sum", dtype, _CUMSUM)
