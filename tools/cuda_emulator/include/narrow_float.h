// What the stand-ins for __half and __nv_bfloat16 have in common.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_NARROW_FLOAT_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_NARROW_FLOAT_H_

#include <cuda_runtime.h>

#include <bit>
#include <cstdint>
#include <type_traits>

namespace anyshard::emulator {

// The NaN that the hardware produces, in both formats.
inline constexpr uint16_t kNarrowNan = 0x7fff;

// Rounding this again to fewer bits gives what one rounding would.
inline float RoundToOdd(double x) {
  const float nearest = static_cast<float>(x);
  if (nearest == x || x != x) return nearest;
  const uint32_t bits = std::bit_cast<uint32_t>(nearest);
  return std::bit_cast<float>((bits - (fabs(double{nearest}) > fabs(x))) | 1);
}

// `Format` has Encode and Decode, from and to float.
template <typename Format>
class Narrow {
 public:
  static constexpr bool kIsNarrow = true;

  Narrow() = default;
  Narrow(float x) : bits_(Format::Encode(x)) {}
  Narrow(double x) : Narrow(RoundToOdd(x)) {}
  Narrow(int x) : Narrow(static_cast<double>(x)) {}
  operator float() const { return Format::Decode(bits_); }

 private:
  uint16_t bits_;
};

template <typename Format>
struct alignas(4) NarrowPair {
  static constexpr bool kIsNarrow = true;

  Narrow<Format> x;
  Narrow<Format> y;
};

}  // namespace anyshard::emulator

#define ANYSHARD_ONE anyshard::emulator::Narrow<F>
#define ANYSHARD_TWO anyshard::emulator::NarrowPair<F>
// F32 is wide enough that rounding such a result twice changes nothing.
#define ANYSHARD_BINARY(name, result)                          \
  template <typename F>                                        \
  ANYSHARD_ONE name(ANYSHARD_ONE first, ANYSHARD_ONE second) { \
    const float a = first, b = second;                         \
    return result;                                             \
  }                                                            \
  template <typename F>                                        \
  ANYSHARD_TWO name##2(ANYSHARD_TWO a, ANYSHARD_TWO b) {       \
    return {name(a.x, b.x), name(a.y, b.y)};                   \
  }
#define ANYSHARD_ARITHMETIC(name, op)                        \
  ANYSHARD_BINARY(name, a op b)                              \
  template <typename F>                                      \
  ANYSHARD_TWO name##2_rn(ANYSHARD_TWO a, ANYSHARD_TWO b) {  \
    return name##2(a, b);                                    \
  }                                                          \
  template <typename F>                                      \
  ANYSHARD_ONE operator op(ANYSHARD_ONE a, ANYSHARD_ONE b) { \
    return name(a, b);                                       \
  }                                                          \
  template <typename F>                                      \
  ANYSHARD_TWO operator op(ANYSHARD_TWO a, ANYSHARD_TWO b) { \
    return name##2(a, b);                                    \
  }

ANYSHARD_ARITHMETIC(__hadd, +)
ANYSHARD_ARITHMETIC(__hsub, -)
ANYSHARD_ARITHMETIC(__hmul, *)
ANYSHARD_BINARY(__hmax, fmaxf(a, b))
ANYSHARD_BINARY(__hmin, fminf(a, b))

template <typename F>
ANYSHARD_ONE __hfma(ANYSHARD_ONE a, ANYSHARD_ONE b, ANYSHARD_ONE c) {
  return double{a} * double{b} + double{c};
}
template <typename F>
ANYSHARD_TWO __hfma2(ANYSHARD_TWO a, ANYSHARD_TWO b, ANYSHARD_TWO c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
template <typename F>
ANYSHARD_ONE __hneg(ANYSHARD_ONE a) {
  return -float{a};
}
template <typename F>
ANYSHARD_TWO __hneg2(ANYSHARD_TWO a) {
  return {__hneg(a.x), __hneg(a.y)};
}
template <typename F>
ANYSHARD_ONE __habs(ANYSHARD_ONE a) {
  return fabsf(a);
}
template <typename F>
ANYSHARD_TWO __habs2(ANYSHARD_TWO a) {
  return {__habs(a.x), __habs(a.y)};
}
template <typename F>
float __low2float(ANYSHARD_TWO a) {
  return a.x;
}
template <typename F>
float __high2float(ANYSHARD_TWO a) {
  return a.y;
}

#undef ANYSHARD_ARITHMETIC
#undef ANYSHARD_BINARY
#undef ANYSHARD_TWO
#undef ANYSHARD_ONE

// The conversions, whose names differ only in `name`: half or bfloat16.
#define ANYSHARD_NARROW_CONVERSIONS(name, One, Two)                     \
  inline One __float2##name(float x) { return x; }                      \
  inline One __float2##name##_rn(float x) { return x; }                 \
  inline One __double2##name(double x) { return x; }                    \
  inline One __int2##name##_rn(int x) { return x; }                     \
  inline float __##name##2float(One x) { return x; }                    \
  inline Two __float2##name##2_rn(float x) { return {x, x}; }           \
  inline Two __floats2##name##2_rn(float x, float y) { return {x, y}; } \
  inline Two __float22##name##2_rn(float2 v) { return {v.x, v.y}; }     \
  inline float2 __##name##22float2(Two v) { return {v.x, v.y}; }        \
  inline Two __##name##2##name##2(One x) { return {x, x}; }             \
  inline Two __halves2##name##2(One x, One y) { return {x, y}; }        \
  inline Two make_##name##2(One x, One y) { return {x, y}; }            \
  inline One __low2##name(Two v) { return v.x; }                        \
  inline One __high2##name(Two v) { return v.y; }                       \
  inline Two __low2##name##2(Two v) { return {v.x, v.x}; }              \
  inline Two __high2##name##2(Two v) { return {v.y, v.y}; }             \
  inline unsigned short __##name##_as_ushort(One x) {                   \
    return std::bit_cast<unsigned short>(x);                            \
  }                                                                     \
  inline One __ushort_as_##name(unsigned short x) {                     \
    return std::bit_cast<One>(x);                                       \
  }

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_NARROW_FLOAT_H_
