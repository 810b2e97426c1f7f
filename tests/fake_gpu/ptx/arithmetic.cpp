// Defines what arithmetic.h declares.

#include <fenv.h>
#include <math.h>

#include <algorithm>

namespace {

// The volatile variables keep the arithmetic between the two changes of mode.
template <class Result, class T, class Function>
Result with_rounding(cw_rounding rounding, Function function, T a, T b = 0, T c = 0) {
  constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  volatile T x = a, y = b, z = c;
  fesetround(modes[rounding]);
  volatile Result result = function(x, y, z);
  fesetround(FE_TONEAREST);
  return result;
}

template <class T> T directed(cw_operation operation, cw_rounding rounding, T a, T b, T c) {
  auto compute = [=](T x, T y, T z) -> T {
    switch (operation) {
      case CW_ADD: return x + y;
      case CW_SUB: return x - y;
      case CW_MUL: return x * y;
      case CW_DIV: return x / y;
      case CW_RCP: return 1 / x;
      case CW_SQRT: return std::sqrt(x);
      default: return std::fma(x, y, z);
    }
  };
  return with_rounding<T>(rounding, compute, a, b, c);
}

// To a 16-bit float that has so many bits of fraction.
template <int FRACTION> u16 narrow(f64 x, cw_rounding rounding) {
  constexpr int BIAS = (1 << (14 - FRACTION)) - 1, INFINITE = 0x7FFF >> FRACTION << FRACTION;
  if (isnan(x)) return 0x7FFF;
  u16 sign = signbit(x) ? 0x8000 : 0;
  if (isinf(x)) return sign | INFINITE;

  int exponent = std::max(int(cw_to_f64(fabs(x)) >> 52) - 1023, 1 - BIAS);
  f64 steps = fabs(x) * cw_from_f64(u64(1023 + FRACTION - exponent) << 52);
  bool away = rounding == (sign ? CW_RM : CW_RP), toward_zero = rounding != CW_RN && !away;
  int whole = toward_zero ? floor(steps) : away ? ceil(steps) : rint(steps);
  int bits = ((exponent + BIAS - 1) << FRACTION) + whole;  // which may carry into the exponent
  return sign | std::min(bits, toward_zero ? INFINITE - 1 : INFINITE);
}

u64 low_bits(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

}  // namespace

f32 cw_from_f16(u16 bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  f32 magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? (1024 + fraction) * f32(1 << exponent) * 0x1p-25f
                                 : fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}

u16 cw_to_f16(f64 x, cw_rounding rounding) { return narrow<10>(x, rounding); }
u16 cw_to_bf16(f64 x, cw_rounding rounding) { return narrow<7>(x, rounding); }

f32 cw_narrow_to_f32(f64 x, cw_rounding rounding) {
  return with_rounding<f32>(rounding, [](f64 wide, f64, f64) { return f32(wide); }, x);
}

u64 cw_flush(u64 bits, u64 exponent_mask, u64 sign_mask) {
  return bits & exponent_mask ? bits : bits & sign_mask;
}

f64 cw_add_to_odd(f64 a, f64 b) {
  f64 sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
  if (!isfinite(sum) || error == 0 || cw_to_f64(sum) & 1) return sum;
  return nextafter(sum, copysign(INFINITY, error));
}

f32 cw_directed_f32(cw_operation operation, cw_rounding rounding, f32 a, f32 b, f32 c) {
  return directed(operation, rounding, a, b, c);
}

f64 cw_directed_f64(cw_operation operation, cw_rounding rounding, f64 a, f64 b, f64 c) {
  return directed(operation, rounding, a, b, c);
}

// a * (1 / b), where the reciprocal of a number beyond 2**126 is 0.
f32 cw_divide_approximately(f32 a, f32 b) {
  if (fabsf(b) > 0x1p126f) return a * copysignf(0, b);
  return fabsf(b) < 0x1p-126f ? a / b : a * (1 / b);
}

f64 cw_min(f64 a, f64 b) { return isnan(a) || b < a || (b == a && signbit(b)) ? b : a; }
f64 cw_max(f64 a, f64 b) { return isnan(a) || b > a || (b == a && signbit(a)) ? b : a; }
f64 cw_min_or_nan(f64 a, f64 b) { return isunordered(a, b) ? NAN : cw_min(a, b); }
f64 cw_max_or_nan(f64 a, f64 b) { return isunordered(a, b) ? NAN : cw_max(a, b); }
f64 cw_saturate(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

u64 cw_clamp_float(f64 whole, s64 low, u64 high) {
  if (whole <= f64(low)) return low;
  if (whole >= f64(high)) return high;
  return whole < 0 ? u64(s64(whole)) : u64(whole);
}

u64 cw_clamp_integer(s128 x, s64 low, u64 high) { return std::clamp<s128>(x, low, high); }

u64 cw_reverse_bits(u64 x) {
  u64 result = 0;
  for (int bit = 0; bit < 64; ++bit) result = result << 1 | (x >> bit & 1);
  return result;
}

// Each selector's low three bits pick a byte, and its top bit replicates that byte's sign.
u32 cw_permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int index = 0; index < 4; ++index, selectors >>= 4) {
    s8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * index;
  }
  return result;
}

u32 cw_look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u64 cw_extract_field(u64 x, u8 start, u8 length, int is_signed) {
  if (!is_signed) return start < 64 ? x >> start & low_bits(length) : 0;
  if (!length) return 0;
  int spare = 64 - std::min<int>(length, 64);
  return s64(u64(s64(x) >> std::min<int>(start, 63)) << spare) >> spare;
}

u64 cw_insert_field(u64 field, u64 into, u8 start, u8 length) {
  if (start >= 64) return into;
  u64 mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}
