// The arithmetic for which C has no operator. It is in the runtime, so that kernels build quickly.

enum cw_rounding { CW_RN, CW_RZ, CW_RM, CW_RP };
enum cw_operation { CW_ADD, CW_SUB, CW_MUL, CW_DIV, CW_RCP, CW_SQRT, CW_FMA };

// Between a float and its bits. A cast to or from a vector keeps the bits.
typedef f32 cw_one_f32 __attribute__((vector_size(4)));
typedef f64 cw_one_f64 __attribute__((vector_size(8)));
#define cw_from_f32(bits) (((cw_one_f32)(u32)(bits))[0])
#define cw_from_f64(bits) (((cw_one_f64)(u64)(bits))[0])
#define cw_from_bf16(bits) cw_from_f32((u32)(bits) << 16)
#define cw_to_f32(x) ((u32)(cw_one_f32){(f32)(x)})
#define cw_to_f64(x) ((u64)(cw_one_f64){(f64)(x)})
#define cw_upper_half(x) cw_from_f64(cw_to_f64(x) >> 32 << 32)

#define CW_PURE __attribute__((const))

CW_PURE f32 cw_from_f16(u16 bits);
CW_PURE u16 cw_to_f16(f64 x, enum cw_rounding);
CW_PURE u16 cw_to_bf16(f64 x, enum cw_rounding);
CW_PURE f32 cw_narrow_to_f32(f64 x, enum cw_rounding);

// A subnormal number becomes a zero of its sign.
CW_PURE u64 cw_flush(u64 bits, u64 exponent_mask, u64 sign_mask);
// An inexact sum gets an odd last bit, so that it rounds to a narrower type as the exact one would.
CW_PURE f64 cw_add_to_odd(f64 a, f64 b);
CW_PURE f32 cw_directed_f32(enum cw_operation, enum cw_rounding, f32 a, f32 b, f32 c);
CW_PURE f64 cw_directed_f64(enum cw_operation, enum cw_rounding, f64 a, f64 b, f64 c);
CW_PURE f32 cw_divide_approximately(f32 a, f32 b);

// -0 is less than +0. The first two pass over a NaN.
CW_PURE f64 cw_min(f64 a, f64 b);
CW_PURE f64 cw_max(f64 a, f64 b);
CW_PURE f64 cw_min_or_nan(f64 a, f64 b);
CW_PURE f64 cw_max_or_nan(f64 a, f64 b);
// To [0, 1]; a NaN becomes 0.
CW_PURE f64 cw_saturate(f64 x);
CW_PURE u64 cw_clamp_float(f64 whole, s64 low, u64 high);
CW_PURE u64 cw_clamp_integer(s128 x, s64 low, u64 high);

CW_PURE u64 cw_reverse_bits(u64 x);
CW_PURE u32 cw_permute(u32 low, u32 high, u32 selectors);
CW_PURE u32 cw_look_up(u32 a, u32 b, u32 c, u32 table);
// A signed `x` comes extended to 64 bits.
CW_PURE u64 cw_extract_field(u64 x, u8 start, u8 length, int is_signed);
CW_PURE u64 cw_insert_field(u64 field, u64 into, u8 start, u8 length);
