// Each target's way to the integer sum of one block of weights times inputs.
// That sum is exact, so the way cannot show in the result.
//
// A dot tells IntTile:
//   kBits        the width of a weight,
//   kMaxTokens   how many tokens fit its registers,
//   kPartTokens  how many it takes at a time if there are more,
//   kSumBits     the width of the sums that it keeps until Finish,
//   Block        the form in which it reads activations,
//   Complete     how to fill what that has beyond an InputBlock,
//   Input        the four activations of one step,
//   Unpack       the weights of one step, from a part of a 32-bit word,
//   Start, Add, Finish  the sum,
//   Offset       what the sum times the block's scale lacks, exactly, to count
//                weights from the middle code.

#ifndef ANYSHARD_KERNELS_CPU_INT_DOTS_INL_H_
#define ANYSHARD_KERNELS_CPU_INT_DOTS_INL_H_

#include "kernels/cpu/input_blocks-inl.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Four bytes of weights against four of activations, in each lane and step.
template <int kWeightBits>
struct ByteDot {
  static constexpr int kBits = kWeightBits;
  static constexpr int kMaxTokens = 5;
  static constexpr int kPartTokens = kAccumulators / 6;
  static constexpr int kSumBits = 32;
  template <int kSize>
  using Block = InputBlock<kSize>;

  static HWY_INLINE void Complete(auto& /*block*/) {}
  static HWY_INLINE Ints Input(const auto& block, int step) {
    return hn::Set(kI, WordOf(block.codes, step));
  }
  static HWY_INLINE Ints Unpack(Ints word, int part) {
    if constexpr (kBits == 8) return word;
    return hn::And(part == 0 ? word : hn::ShiftRight<4>(word),
                   hn::Set(kI, 0x0F0F0F0F));
  }
  static HWY_INLINE Ints Start(const auto& /*block*/) { return hn::Zero(kI); }
  static HWY_INLINE Ints Finish(Ints sum) { return sum; }
  static HWY_INLINE float Offset(const auto& block) { return block.offset; }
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

template <int kBits>
struct FusedDot : ByteDot<kBits> {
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
  static constexpr int kSumBits = 16;
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Ints x) {
    return InOrder(Ints{ANYSHARD_X86(add_epi16)(
        sum.raw, ANYSHARD_X86(maddubs_epi16)(weights.raw, x.raw))});
  }
  static HWY_INLINE Ints Finish(Ints sum) {
    return {ANYSHARD_X86(madd_epi16)(sum.raw, ANYSHARD_X86(set1_epi16)(1))};
  }
};

// The byte multiply adds two products, which would saturate with unsigned 8-bit
// weights. So the activations are made the unsigned side, as magnitudes, and
// their signs move to the weights. One XOR does that, and also centers them: it
// gives w or ~w, which is -w - 1, and the block makes up for those ones. A true
// negation would fail for -128, and would compete for the multipliers.
template <>
struct BaseDot<8> : ByteDot<8> {
  // Tokens share only the load of the weights, which one alone can fold away.
  static constexpr int kMaxTokens = 2;
  static constexpr int kPartTokens = 1;

  template <int kSize>
  struct Block : InputBlock<kSize> {
    int8_t flips[kSize];
    float shortfall;  // The negative codes' magnitudes, times the scale.
  };
  struct Signed {
    Ints magnitudes;
    Ints flips;
  };

  static HWY_INLINE void Complete(Block<quant::kQuantBlock>& block) {
    const hn::FixedTag<int8_t, quant::kQuantBlock> bytes;
    const hn::RebindToUnsigned<decltype(bytes)> magnitudes;
    const hn::Repartition<uint64_t, decltype(bytes)> totals;
    const auto codes = hn::LoadU(bytes, block.codes);
    const auto signs = hn::VecFromMask(bytes, hn::Lt(codes, hn::Zero(bytes)));
    const auto missing =
        hn::SumsOf8(hn::BitCast(magnitudes, hn::And(hn::Abs(codes), signs)));
    hn::StoreU(hn::Abs(codes), bytes, block.codes);
    hn::StoreU(hn::Xor(signs, hn::Set(bytes, -128)), bytes, block.flips);
    block.shortfall =
        block.scale * static_cast<float>(static_cast<int32_t>(
                          hn::GetLane(hn::SumOfLanes(totals, missing))));
  }
  static HWY_INLINE Signed Input(const auto& block, int step) {
    return {hn::Set(kI, WordOf(block.codes, step)),
            hn::Set(kI, WordOf(block.flips, step))};
  }
  static HWY_INLINE Ints Add(Ints sum, Ints weights, Signed x) {
    const auto pairs = ANYSHARD_X86(maddubs_epi16)(
        x.magnitudes.raw, hn::Xor(weights, x.flips).raw);
    return InOrder(hn::Add(sum, Ints{ANYSHARD_X86(madd_epi16)(
                                    pairs, ANYSHARD_X86(set1_epi16)(1))}));
  }
  static HWY_INLINE float Offset(const auto& block) { return block.shortfall; }
};

#undef ANYSHARD_ENCODING
#undef ANYSHARD_X86

#elif HWY_TARGET == HWY_NEON

// Arm multiplies signed bytes, which 4-bit codes are already.
template <int kBits>
struct SignedDot : ByteDot<kBits> {
  static HWY_INLINE Ints Unpack(Ints word, int part) {
    if constexpr (kBits == 4) return ByteDot<kBits>::Unpack(word, part);
    return hn::Xor(word, hn::BitCast(kI, hn::Set(kU, 0x80808080)));
  }
  static HWY_INLINE float Offset(const auto& block) {
    return kBits == 4 ? block.offset : 0;
  }
};

template <int kBits>
struct FusedDot : SignedDot<kBits> {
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
  static constexpr int kPartTokens = 1;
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
