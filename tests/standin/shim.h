// As much of CUDA C as the kernels use, for g++. It includes nothing, so that builds are quick.

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static  // blocks run one after another
#define CW_UNCHECKED __attribute__((no_sanitize("thread", "alignment")))

// Constant for as long as a thread can tell: the runtime sets them whenever it switches.
extern "C" const cw_dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Mathematics

#define CW_MATH1(op) extern "C" float op##f(float) noexcept; extern "C" double op(double) noexcept;
#define CW_MATH2(op) \
  extern "C" float op##f(float, float) noexcept; extern "C" double op(double, double) noexcept;
CW_MATH1(exp) CW_MATH1(exp2) CW_MATH1(expm1) CW_MATH1(log) CW_MATH1(log2) CW_MATH1(log10)
CW_MATH1(log1p) CW_MATH1(sqrt) CW_MATH1(cbrt) CW_MATH1(erf) CW_MATH1(erfc) CW_MATH1(lgamma)
CW_MATH1(sin) CW_MATH1(cos) CW_MATH1(tan) CW_MATH1(asin) CW_MATH1(acos) CW_MATH1(atan)
CW_MATH1(sinh) CW_MATH1(cosh) CW_MATH1(tanh) CW_MATH1(asinh) CW_MATH1(acosh) CW_MATH1(atanh)
CW_MATH1(fabs) CW_MATH1(floor) CW_MATH1(ceil) CW_MATH1(trunc) CW_MATH1(round) CW_MATH1(rint)
CW_MATH1(nearbyint) CW_MATH1(tgamma)
CW_MATH2(pow) CW_MATH2(fmod) CW_MATH2(fmin) CW_MATH2(fmax) CW_MATH2(atan2) CW_MATH2(hypot)
CW_MATH2(copysign) CW_MATH2(remainder) CW_MATH2(nextafter)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
extern "C" long long llabs(long long) noexcept;

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
// Like fmin and fmax, these pass over a NaN.
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? +b : +a; }

// Bits

#define CW_CAST(name, To, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
CW_CAST(__int_as_float, float, int)
CW_CAST(__uint_as_float, float, unsigned)
CW_CAST(__float_as_int, int, float)
CW_CAST(__float_as_uint, unsigned, float)
CW_CAST(__longlong_as_double, double, long long)
CW_CAST(__double_as_longlong, long long, double)

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
template <class T> T __ldg(const T* address) { return *address; }

// On the device, kernels define these two with PTX.
inline float cw_from_float16(unsigned short bits) { return cw_widen_float16(bits); }
inline unsigned short cw_to_float16(float value) { return cw_narrow_to_float16(value); }

// Cooperation

inline void __syncthreads() { cw_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { cw_warp_barrier(mask); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline int cw_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}
template <class T> T cw_exchange(unsigned mask, T value, int source) {
  union { unsigned long long bits; T value; } both = {};
  both.value = value;
  both.bits = cw_shuffle(mask, both.bits, source);
  return both.value;
}
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  return cw_exchange(mask, value, (cw_lane() & -width) + (lane & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  int lane = cw_lane(), source = lane ^ flip;
  return cw_exchange(mask, value, source / width > lane / width ? lane : source);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = warpSize) {
  int lane = cw_lane();
  return cw_exchange(mask, value, lane % width + by < width ? lane + by : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = warpSize) {
  int lane = cw_lane();
  return cw_exchange(mask, value, lane % width >= by ? lane - by : lane);
}

// Threads give way only at barriers, so a plain update is atomic.
#define CW_ATOMIC(name, update)                                            \
  template <class T, class U> CW_UNCHECKED T name(T* address, U operand) { \
    cw_check_atomic(address, sizeof(T));                                   \
    T old = *address, value = operand;                                     \
    *address = update;                                                     \
    return old;                                                            \
  }
CW_ATOMIC(atomicAdd, old + value)
CW_ATOMIC(atomicExch, value)
CW_ATOMIC(atomicOr, old | value)
CW_ATOMIC(atomicMin, value < old ? value : old)
CW_ATOMIC(atomicMax, value > old ? value : old)
CW_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

// Calling a kernel through an array of pointers to its parameters

template <auto kernel> struct cw_signature;
template <class... P, void (*kernel)(P...)> struct cw_signature<kernel> {
  static constexpr size_t count = sizeof...(P), sizes[] = {sizeof(P)..., 0};

  template <size_t... i> CW_UNCHECKED static void call(void** parameters) {
    kernel(*(P*)parameters[i]...);
  }
  template <size_t n = count> static constexpr auto entry() { return call<__integer_pack(n)...>; }
};

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

#define CW_EXPORT(name, bound)                                                           \
  extern "C" __attribute__((visibility("default"))) const cw_kernel cw_kernel_##name = { \
      cw_signature<name>::entry(), cw_signature<name>::sizes, cw_signature<name>::count, \
      bound, __ehdr_start, __bss_start, _end};
