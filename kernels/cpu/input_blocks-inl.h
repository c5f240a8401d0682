// Activations rounded to int8, in blocks that share a scale.

#ifndef ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_
#define ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_

#include <type_traits>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

template <typename Code, int kSize>
struct InputBlock {
  HWY_INLINE int32_t Word(int index) const {
    int32_t word = 0;
    std::memcpy(&word, codes + index * (sizeof(word) / sizeof(Code)),
                sizeof(word));
    return word;
  }

  Code codes[kSize];  // From -127 to 127.
  // With 12 significant bits, as the sum of the codes has at most.
  float scale;
  // Minus the middle weight code, times that sum and the scale. It is exact, so
  // one fused multiply-add both centers a dot and scales it.
  float offset;
};

HWY_INLINE float RoundToTwelveBits(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x800) & ~0xFFFU);
}

// Fills blocks for weights whose code c stands for (c - middle) * unit. Both
// are powers of two.
template <typename Dot, typename Block>
HWY_INLINE void QuantizeInputs(const float* x, int64_t count, int middle,
                               float unit, Block* block) {
  constexpr int kSize = std::extent_v<decltype(Block::codes)>;
  constexpr int kVectors = kSize / kLanes;
  const hn::Rebind<typename Dot::Code, hn::ScalableTag<int32_t>> narrow;
  for (int64_t first = 0; first < count; first += kSize, ++block) {
    Floats values[kVectors];
    Ints peaks = hn::Zero(kI);  // Compared as integers, so that a NaN wins.
    ANYSHARD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t i = std::min(count, first + v * kLanes);
      values[v] = LoadSome(x + i, count - i);
      peaks = hn::Max(
          peaks, hn::And(hn::BitCast(kI, values[v]), hn::Set(kI, 0x7FFFFFFF)));
    }
    const auto peak =
        std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI, peaks)));
    // Within these bounds neither the scale nor the offset leaves F32's range.
    if (HWY_UNLIKELY(!(peak > 0x1p-100F && peak < 0x1p115F))) {
      *block = {};
      block->scale = peak < 1 ? 0 : std::numeric_limits<float>::quiet_NaN();
      continue;
    }
    const float scale = RoundToTwelveBits(peak / 127);
    const Floats inverse = Splat(1 / scale);
    Ints total = hn::Zero(kI);
    ANYSHARD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints codes =
          hn::ConvertTo(kI, RoundEven(hn::Mul(values[v], inverse)));
      hn::StoreU(hn::DemoteTo(narrow, Dot::Arrange(codes)), narrow,
                 block->codes + v * kLanes);
      total = hn::Add(total, codes);
    }
    block->scale = scale * unit;
    block->offset =
        block->scale *
        static_cast<float>(-middle * hn::GetLane(hn::SumOfLanes(kI, total)));
  }
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_
