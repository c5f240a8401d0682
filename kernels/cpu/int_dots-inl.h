// Each target's way to the integer sum of one block of weights times inputs.
// That sum is exact, so the way cannot show in the result.
//
// A dot tells IntTile:
//   Code        the type in which it reads activations,
//   kMaxTokens  how many tokens fit its registers,
//   kParts      the steps that it takes for a 32-bit word of weights, each with
//               one 32-bit word of activations,
//   kCentered   whether it counts weights from the middle code, not from zero,
//   kSumBits    the width of the sums that it keeps until Finish,
//   Arrange     the order in which it reads a vector of activations,
//   Unpack      the weights of one step,
//   Add, Finish the sum, which starts at zero.

#ifndef ANYSHARD_KERNELS_CPU_INT_DOTS_INL_H_
#define ANYSHARD_KERNELS_CPU_INT_DOTS_INL_H_

#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Four bytes of weights against four of activations, in each lane and step.
template <int kBits>
struct ByteDot {
  using Code = int8_t;
  static constexpr int kParts = 8 / kBits;
  static constexpr bool kCentered = false;
  static constexpr int kSumBits = 32;

  static HWY_INLINE Ints Arrange(Ints codes) { return codes; }
  static HWY_INLINE Ints Unpack(Ints word, int part) {
    if constexpr (kParts == 1) return word;
    return hn::And(part == 0 ? word : hn::ShiftRight<4>(word),
                   hn::Set(kI, 0x0F0F0F0F));
  }
  static HWY_INLINE Ints Finish(Ints sum) { return sum; }
};

// BaseDot runs on every CPU of a target, and FusedDot on those with an
// instruction for the whole step.
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

#if HWY_TARGET == HWY_AVX3
#define ANYSHARD_X86(name) _mm512_##name
#define ANYSHARD_ENCODING ""
#else
#define ANYSHARD_X86(name) _mm256_##name
#define ANYSHARD_ENCODING "%{vex%} "
#endif

// Leaves registers for the weights, an input, a product and a mask.
inline constexpr int kX86Tokens = HWY_TARGET == HWY_AVX2 ? 5 : kTileTokens;

template <int kBits>
struct FusedDot : ByteDot<kBits> {
  static constexpr int kMaxTokens = kX86Tokens;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    asm(ANYSHARD_ENCODING "vpdpbusd %2, %1, %0"
        : "+v"(sum.raw)
        : "v"(weights.raw), "v"(x.raw));
    return sum;
  }
};

template <int kBits>
struct BaseDot;

// A whole block of 4-bit products fits 16 bits: 16 * 15 * 127 < 2^15.
template <>
struct BaseDot<4> : ByteDot<4> {
  static constexpr int kMaxTokens = kX86Tokens;
  static constexpr int kSumBits = 16;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    return InOrder(Ints{ANYSHARD_X86(add_epi16)(
        sum.raw, ANYSHARD_X86(maddubs_epi16)(weights.raw, x.raw))});
  }
  static HWY_INLINE Ints Finish(Ints sum) {
    return {ANYSHARD_X86(madd_epi16)(sum.raw, ANYSHARD_X86(set1_epi16)(1))};
  }
};

// Two 8-bit products would saturate the byte multiply, so this takes the even
// and then the odd bytes as 16-bit words. That is also faster than moving the
// weights' signs to the activations, which occupies the same multipliers.
template <>
struct BaseDot<8> : ByteDot<8> {
  using Code = int16_t;
  static constexpr int kMaxTokens = kX86Tokens;
  static constexpr int kParts = 2;

  static HWY_INLINE Ints Arrange(Ints codes) {
    return {ANYSHARD_X86(shuffle_epi32)(codes.raw, _MM_PERM_DBCA)};
  }
  static HWY_INLINE Ints Unpack(Ints word, int part) {
    return part == 0 ? hn::And(word, hn::Set(kI, 0x00FF00FF))
                     : Ints{ANYSHARD_X86(srli_epi16)(word.raw, 8)};
  }
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    return InOrder(
        hn::Add(sum, Ints{ANYSHARD_X86(madd_epi16)(weights.raw, x.raw)}));
  }
};

#undef ANYSHARD_ENCODING
#undef ANYSHARD_X86

#elif HWY_TARGET == HWY_NEON

// Arm multiplies signed bytes, which 4-bit codes are already.
template <int kBits>
struct SignedDot : ByteDot<kBits> {
  static constexpr bool kCentered = kBits == 8;
  static HWY_INLINE Ints Unpack(Ints word, int part) {
    word = ByteDot<kBits>::Unpack(word, part);
    if constexpr (!kCentered) return word;
    return hn::Xor(word, hn::BitCast(kI, hn::Set(kU, 0x80808080)));
  }
};

template <int kBits>
struct FusedDot : SignedDot<kBits> {
  static constexpr int kMaxTokens = 5;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    asm(".arch armv8.2-a+crypto+dotprod\n"
        "sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(weights.raw), "w"(x.raw));
    return sum;
  }
};

template <int kBits>
struct BaseDot : SignedDot<kBits> {
  static constexpr int kMaxTokens = 4;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    const int8x16_t w = vreinterpretq_s8_s32(weights.raw);
    const int8x16_t bytes = vreinterpretq_s8_s32(x.raw);
    const int16x8_t pairs = vpaddq_s16(
        vmull_s8(vget_low_s8(w), vget_low_s8(bytes)), vmull_high_s8(w, bytes));
    return Ints(vpadalq_s16(sum.raw, pairs));
  }
};

#else

template <int kBits>
struct BaseDot : ByteDot<kBits> {
  static constexpr int kMaxTokens = 1;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    for (int shift = 0; shift < 32; shift += 8)
      sum.raw += static_cast<uint8_t>(weights.raw >> shift) *
                 static_cast<int8_t>(x.raw >> shift);
    return sum;
  }
};

template <int kBits>
using FusedDot = BaseDot<kBits>;

#endif

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_INT_DOTS_INL_H_
