// The formats whose codes are multiplied as integers. Each extends a dot of
// int_dots-inl.h, and further tells IntTile:
//   kColumns       the inputs of a block,
//   kMiddle, kUnit that an unpacked code c stands for (c - kMiddle) * kUnit,
//   kMayHaveZeros  whether rows can have middle codes of their own,
//   kHasRowScales  whether a row scale multiplies the sum of each atom,
//   ReadScales     how to get a group's scales and zeros from its header.

#ifndef ANYSHARD_KERNELS_CPU_CODE_FORMATS_INL_H_
#define ANYSHARD_KERNELS_CPU_CODE_FORMATS_INL_H_

#include <type_traits>

#include "kernels/cpu/fp4-inl.h"
#include "kernels/cpu/int_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

template <typename Dot>
struct IntCodes : Dot {
  static constexpr int kColumns = quant::kQuantBlock;
  static constexpr int kMiddle = MiddleCode(Dot::kBits);
  static constexpr float kUnit = 1;
  static constexpr bool kMayHaveZeros = true;
  static constexpr bool kHasRowScales = false;

  static HWY_INLINE void ReadScales(const std::byte* header, Tile& tile) {
    ReadHeader(header, tile);
  }
};

// Sums of 16 bits hold four steps of the levels of 4-bit floats, as
// 8 * 28 * 127 < 2^15. They hold eight only if they start from minus what the
// middle level will add.
template <typename Dot>
struct CenteredDot : Dot {
  template <int kSize>
  struct Block : InputBlock<kSize> {
    int32_t start;
  };

  template <int kSize>
  static HWY_INLINE void Complete(Block<kSize>& block) {
    Ints sum = hn::Zero(kI);
    ANYSHARD_UNROLL
    for (int step = 0; step < kSize / 4; ++step)
      sum = Dot::Add(sum, hn::Set(kI, kFp4Middle * 0x01010101),
                     Dot::Input(block, step));
    const hn::ScalableTag<int16_t> halves;
    block.start =
        hn::GetLane(hn::BitCast(kI, hn::Neg(hn::BitCast(halves, sum))));
  }
  static HWY_INLINE Ints Start(const auto& block) {
    return hn::Set(kI, block.start);
  }
  static HWY_INLINE float Offset(const auto& /*block*/) { return 0; }
};

// The activations' blocks are the weights' groups, so that any cut between
// groups leaves them the same.
template <quant::WeightFormat kFormat, typename Dot>
struct Fp4Codes : std::conditional_t<Dot::kSumBits == 16 &&
                                         (quant::InputGranule(kFormat) > 16),
                                     CenteredDot<Dot>, Dot> {
  static constexpr int kColumns = quant::InputGranule(kFormat);
  static constexpr int kMiddle = kFp4Middle;
  static constexpr float kUnit = kFp4Unit;
  static constexpr bool kMayHaveZeros = false;
  static constexpr bool kHasRowScales = kFormat == quant::WeightFormat::kNvFp4;

  static HWY_INLINE Ints Unpack(Ints word, int part) {
    return Fp4ToLevels(Dot::Unpack(word, part));
  }
  static HWY_INLINE void ReadScales(const std::byte* header, Tile& tile) {
    ANYSHARD_UNROLL
    for (int64_t row = 0; row < kPanelRows; row += kLanes)
      StoreFloats(LoadFp4Scales<kFormat>(header + row), tile.scales + row);
  }
};

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_CODE_FORMATS_INL_H_
