// What the float and the integer matmul kernels have in common.

#ifndef ANYSHARD_KERNELS_CPU_TILE_INL_H_
#define ANYSHARD_KERNELS_CPU_TILE_INL_H_

#include <cstddef>
#include <span>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/packing.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd-inl.h"
#include "kernels/operands.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

inline constexpr int kTileTokens = 6;
inline constexpr int kPanelVectors = kPanelRows / kLanes;
// Float tiles have a second form for panels of few rows, this many at a time.
inline constexpr int kNarrowRows = 16;

// Keeps the compiler from putting off or regrouping the steps of a sum, which
// would hold all their operands at once and spill them.
template <typename Vector>
HWY_INLINE Vector InOrder(Vector sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

// Walks ahead of a kernel's reads, so that memory stays busy while it computes.
struct Prefetcher {
  const std::byte* next;
  int64_t step;  // Bytes to advance for each cache line that the kernel reads.

  HWY_INLINE void Advance(int64_t bytes_read) {
    for (int64_t i = 0; i < bytes_read; i += kCacheLine) {
      __builtin_prefetch(next, 0, 2);
      next += step;
    }
  }

  template <int kBytesRead>
  HWY_INLINE void Advance() {
    ANYSHARD_UNROLL
    for (int i = 0; i < kBytesRead; i += kCacheLine) Advance(kCacheLine);
  }

  // For a kernel that takes `rows` rows `at_once`, and so reads some twice.
  HWY_INLINE Prefetcher For(int64_t rows, int64_t at_once) const {
    if (HWY_LIKELY(rows % at_once == 0)) return *this;
    return {next, CeilDiv(step * rows, RoundUp(rows, at_once))};
  }
};

// Up to kCapacity tokens against one panel. Lanes beyond a narrow panel's rows
// hold whatever follows in memory, and are never stored.
template <int kCapacity>
struct TileOf {
  HWY_INLINE int64_t AtomEnd(int64_t first) const {
    return atom > 0 ? std::min(columns, first + atom) : columns;
  }

  Panel panel;
  int64_t tokens;
  const std::byte* inputs[kCapacity];  // Prepared rows.
  int64_t columns;                     // A multiple of the format's granule.
  // Unless it is zero, the sum of each run of so many inputs is added to
  // `quanta`, which start at zero, and `sums` is no result.
  int64_t atom;
  Prefetcher prefetcher;
  // Of the group at hand.
  alignas(kCacheLine) float scales[kPanelRows];
  alignas(kCacheLine) float zeros[kPanelRows];
  alignas(kCacheLine) uint16_t halves[2 * kLanes];  // For decoding FP8.
  alignas(kCacheLine) float sums[kCapacity][kPanelRows];
  alignas(kCacheLine) double quanta[kCapacity][kPanelRows];
};
// For kernels that keep all their tokens' sums in registers.
using Tile = TileOf<kTileTokens>;

// The tiles have the same tokens, and panels of the same matrix. There is only
// one if the tokens are more than kMaxTokensAbreast.
using TileFunction = void (*)(std::span<Tile>);

// Adds one atom's sums to `totals`, in whole quanta.
HWY_INLINE void AddQuanta(Floats sums, double* totals) {
  const Floats quanta = RoundEven(hn::Mul(sums, Splat(1 / kSumQuantum)));
  const auto add = [](auto part, double* to) HWY_ATTR {
    hn::Store(hn::Add(hn::Load(kD, to), hn::PromoteTo(kD, part)), kD, to);
  };
#if HWY_TARGET == HWY_SCALAR
  add(quanta, totals);
#else
  const hn::Half<hn::ScalableTag<float>> half;
  add(hn::LowerHalf(half, quanta), totals);
  add(hn::UpperHalf(half, quanta), totals + kDoubleLanes);
#endif
}

template <int kCapacity>
HWY_INLINE void ClearSums(int64_t tokens, TileOf<kCapacity>& tile) {
  for (int64_t t = 0; t < tokens; ++t) {
    ANYSHARD_UNROLL
    for (int64_t row = 0; row < kPanelRows; row += kLanes)
      StoreFloats(hn::Zero(kF), &tile.sums[t][row]);
  }
}

inline HWY_NOINLINE void MoveSumsToQuanta(int tokens, std::span<Tile> tiles) {
  for (Tile& tile : tiles) {
    for (int t = 0; t < tokens; ++t) {
      ANYSHARD_UNROLL
      for (int64_t row = 0; row < kPanelRows; row += kLanes) {
        AddQuanta(LoadFloats(&tile.sums[t][row]), &tile.quanta[t][row]);
        StoreFloats(hn::Zero(kF), &tile.sums[t][row]);
      }
    }
  }
}

// Fills the scales, and the zeros if the panel has them.
HWY_INLINE void ReadHeader(const std::byte* header, Tile& tile) {
  const quant::Scaling scaling = tile.panel.scaling;
  const auto* halves = reinterpret_cast<const uint16_t*>(header);
  if (scaling.dtype == DType::kF16) {
    ANYSHARD_UNROLL
    for (int64_t i = 0; i < kPanelRows; i += kLanes)
      StoreFloats(LoadFloats(halves + i), tile.scales + i);
  } else if (scaling.dtype == DType::kBF16) {
    const hn::Rebind<uint16_t, hn::ScalableTag<float>> narrow;
    ANYSHARD_UNROLL
    for (int64_t i = 0; i < kPanelRows; i += kLanes)
      StoreFloats(hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(
                                      kU, hn::LoadU(narrow, halves + i)))),
                  tile.scales + i);
  } else {
    ANYSHARD_UNROLL
    for (int64_t i = 0; i < kPanelRows; i += kLanes)
      StoreFloats(LoadFloats(reinterpret_cast<const float*>(header) + i),
                  tile.scales + i);
  }
  if (!scaling.zeros) return;
  const auto* zeros = reinterpret_cast<const uint8_t*>(header) +
                      tile.panel.rows * SizeOf(scaling.dtype);
  const hn::Rebind<uint8_t, hn::ScalableTag<float>> bytes;
  ANYSHARD_UNROLL
  for (int64_t i = 0; i < kPanelRows; i += kLanes)
    StoreFloats(
        hn::ConvertTo(kF, hn::PromoteTo(kI, hn::LoadU(bytes, zeros + i))),
        tile.zeros + i);
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_TILE_INL_H_
