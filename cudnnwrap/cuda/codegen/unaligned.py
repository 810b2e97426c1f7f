"""Loads a vector from any address, as the two aligned ones that hold its bytes."""

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.code import Code

# The operand's last `rest` bytes fill no aligned pack. They are read in pieces, so that nothing
# beyond its end is touched. The first pack cannot start before the allocation, which is aligned.
SOURCE = """\
template <int N, class T> __device__ __forceinline__ cw_pack<unsigned, N> cw_load_unaligned(
    const T* first, const char* end, unsigned rest) {
  typedef cw_pack<unsigned, N> Pack;
  const unsigned shift = (unsigned long long)first % sizeof(Pack);
  const Pack* const aligned = (const Pack*)((const char*)first - shift);
  const char* const tail = end - rest;
  const bool is_last = (const char*)(aligned + 1) == tail;
  Pack low = aligned[0];
  const Pack high = aligned[!is_last];
  unsigned words[2 * N], part = 0;
  if (sizeof(T) < 4 && is_last && rest & 2) part = *(const unsigned short*)(tail + (rest & ~3));
  if (sizeof(T) < 2 && is_last && rest & 1) part |= (unsigned char)end[-1] << 8 * (rest & 2);
  #pragma unroll
  for (int n = 0; n < N; ++n) {
    words[n] = low.at[n];
    words[N + n] = is_last && n == rest / 4 ? part : high.at[n];
    if (is_last && n < rest / 4) words[N + n] = ((const unsigned*)tail)[n];
  }
  #pragma unroll
  for (int far = N / 2; far; far /= 2) {
    #pragma unroll
    for (int n = 0; n < N + far; ++n) words[n] = shift & 4 * far ? words[n + far] : words[n];
  }
  #pragma unroll
  for (int n = 0; n < N; ++n)
    low.at[n] = sizeof(T) < 4 ? __funnelshift_r(words[n], words[n + 1], 8 * shift) : words[n];
  return low;
}"""


def load_unaligned(code: Code, slot: int, element: str, nbytes: int) -> str:
    """C for the words of 8 or 16 bytes, which start at an element of the operand in `slot`."""
    operand = code.kernel.operands[slot]
    end = f"(const char*)p{slot} + {code.number(operand.nbytes)}"
    if operand.alignment >= nbytes and not isinstance(operand.nbytes, Size):
        rest = str(operand.nbytes % nbytes)
    else:
        rest = f"(unsigned long long)({end}) % {nbytes}"
    return f"cw_load_unaligned<{nbytes // 4}>(&{element}, {end}, {rest})"
