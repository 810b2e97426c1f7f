// In the place of cuda_fp16.h, which needs the standard headers that the shim does without.
// Only single halves: no __half2.

struct __half {
  unsigned short bits;
  __half() = default;
  template <class T> __half(T value) : bits(cw_narrow_to_float16(float(value))) {}
  operator float() const { return cw_widen_float16(bits); }
};
typedef __half half;

inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half __hfma(__half a, __half b, __half c) { return fmaf(a, b, c); }
inline __half __hneg(__half x) { return -float(x); }
inline __half operator-(__half x) { return -float(x); }

#define CW_HALF_OPERATOR(name, op)                                          \
  inline __half name(__half a, __half b) { return float(a) op float(b); }   \
  inline __half operator op(__half a, __half b) { return name(a, b); }      \
  inline __half& operator op##=(__half& a, __half b) { return a = a op b; }
CW_HALF_OPERATOR(__hadd, +)
CW_HALF_OPERATOR(__hsub, -)
CW_HALF_OPERATOR(__hmul, *)
CW_HALF_OPERATOR(__hdiv, /)
