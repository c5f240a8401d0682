// Activations rounded to int8, in blocks that share a scale.

#ifndef ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_
#define ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_

#include <span>
#include <type_traits>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Four bytes of a block.
HWY_INLINE int32_t WordOf(const int8_t* bytes, int index) {
  int32_t word = 0;
  std::memcpy(&word, bytes + index * sizeof(word), sizeof(word));
  return word;
}

template <int kSize>
struct InputBlock {
  int8_t codes[kSize];  // From -127 to 127.
  // With 12 significant bits, as the sum of the codes has at most.
  float scale;
  // Minus the middle weight code, times that sum and the scale. It is exact, so
  // one fused multiply-add both centers a dot and scales it.
  float offset;
};

HWY_INLINE Floats RoundToTwelveBits(Floats x) {
  return hn::BitCast(kF,
                     hn::And(hn::Add(hn::BitCast(kU, x), hn::Set(kU, 0x800)),
                             hn::Set(kU, ~0xFFFU)));
}

// The greatest magnitude of kSize values, or a NaN if there is one.
template <int kSize>
HWY_INLINE float PeakOf(const float* x) {
  Ints peaks = hn::Zero(kI);  // Compared as integers, so that a NaN wins.
  ANYSHARD_UNROLL
  for (int i = 0; i < kSize; i += kLanes)
    peaks = hn::Max(peaks, hn::And(hn::BitCast(kI, LoadFloats(x + i)),
                                   hn::Set(kI, 0x7FFFFFFF)));
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI, peaks)));
}

// Stores the nearest integers to x * factor, and returns their sum.
template <int kSize>
HWY_INLINE int32_t StoreCodes(const float* x, float factor, int8_t* out) {
  // Adding this leaves the nearest integer in the low bits, ties to even.
  const Floats rounder = Splat(0x1.8p23F);
  const hn::Rebind<int8_t, hn::ScalableTag<int32_t>> narrow;
  Ints total = hn::Zero(kI);
  ANYSHARD_UNROLL
  for (int i = 0; i < kSize; i += kLanes) {
    const Floats shifted =
        hn::Add(hn::Mul(LoadFloats(x + i), Splat(factor)), rounder);
    const Ints codes =
        hn::Sub(hn::BitCast(kI, shifted), hn::BitCast(kI, rounder));
    hn::StoreU(hn::DemoteTo(narrow, codes), narrow, out + i);
    total = hn::Add(total, codes);
  }
  return hn::GetLane(hn::SumOfLanes(kI, total));
}

// Up to this many blocks go through each stage together, since one alone would
// mostly wait for its own results.
inline constexpr int64_t kBlocksAbreast = 16;

template <int kSize, typename Block>
HWY_NOINLINE void QuantizeBlocks(const float* x, int middle, float unit,
                                 std::span<Block> blocks) {
  const int64_t count = std::ssize(blocks);
  float peaks[kBlocksAbreast] = {};
  for (int64_t i = 0; i < count; ++i) peaks[i] = PeakOf<kSize>(x + i * kSize);
  float scales[kBlocksAbreast], inverses[kBlocksAbreast];
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats scale =
        RoundToTwelveBits(hn::Div(LoadFloats(peaks + i), Splat(127)));
    StoreFloats(scale, scales + i);
    StoreFloats(hn::Div(Splat(1), scale), inverses + i);
  }
  for (int64_t i = 0; i < count; ++i) {
    Block& block = blocks[i];
    // Within these bounds neither the scale nor the offset leaves F32's range.
    if (HWY_UNLIKELY(!(peaks[i] > 0x1p-100F && peaks[i] < 0x1p115F))) {
      block = {};
      block.scale = peaks[i] < 1 ? 0 : std::numeric_limits<float>::quiet_NaN();
      continue;
    }
    const int32_t total =
        StoreCodes<kSize>(x + i * kSize, inverses[i], block.codes);
    block.scale = scales[i] * unit;
    block.offset = block.scale * static_cast<float>(-middle * total);
  }
}

// Fills blocks for weights whose code c stands for (c - middle) * unit. Both
// are powers of two.
template <typename Block>
HWY_INLINE void QuantizeInputs(const float* x, int64_t count, int middle,
                               float unit, Block* out) {
  constexpr int kSize = std::extent_v<decltype(Block::codes)>;
  const int64_t whole = count / kSize;
  for (int64_t first = 0; first < whole; first += kBlocksAbreast)
    QuantizeBlocks<kSize>(
        x + first * kSize, middle, unit,
        std::span(out + first, std::min(kBlocksAbreast, whole - first)));
  if (count % kSize == 0) return;
  float padded[kSize] = {};
  std::copy(x + whole * kSize, x + count, padded);
  QuantizeBlocks<kSize>(padded, middle, unit, std::span(out + whole, 1));
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_INPUT_BLOCKS_INL_H_
