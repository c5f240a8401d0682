// Tiles of 4-bit floats with int8 activations, whose blocks are the weights'
// groups, so that any cut between groups leaves them the same. Each group's
// integer sum is multiplied by the activations' scale and then by the weights',
// and groups are added in order. A row scale multiplies the sum of each atom.
//
// These codes cost more to unpack than integers do. So a tile takes many
// tokens: the first ones unpack a group, and the others find it in the L1
// cache.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_FP4_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_FP4_INL_H_

#include <type_traits>

#include "kernels/cpu/fp4-inl.h"
#include "kernels/cpu/input_blocks-inl.h"
#include "kernels/cpu/int_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

template <quant::WeightFormat kFormat, typename Dot>
class Fp4Tile {
  static constexpr int kGroup = quant::InputGranule(kFormat);
  static constexpr int kSteps = kGroup / 4;
  // Sums of 16 bits hold four steps of levels, as 8 * 28 * 127 < 2^15. They
  // hold eight only if they start from minus what the middle level will add.
  static constexpr bool kStartsCentered = Dot::kSumBits == 16 && kSteps > 4;

  struct CenteringBlock : InputBlock<int8_t, kGroup> {
    int32_t start;
  };
  using Block = std::conditional_t<kStartsCentered, CenteringBlock,
                                   InputBlock<int8_t, kGroup>>;

 public:
  static constexpr int kMaxTokens = 32;
  static constexpr int64_t kBlockBytes =
      quant::kQuantBlock / kGroup * sizeof(Block);

  static void Prepare(const float* x, int64_t count, std::byte* out) {
    auto* blocks = reinterpret_cast<Block*>(out);
    QuantizeInputs<Dot>(x, count, kFp4Middle, kFp4Unit, blocks);
    if constexpr (kStartsCentered) {
      for (Block& block : std::span(blocks, CeilDiv(count, kGroup))) {
        Ints sum = hn::Zero(kI);
        ANYSHARD_UNROLL
        for (int step = 0; step < kSteps; ++step)
          sum = Dot::Add(sum, hn::Set(kI, kFp4Middle * 0x01010101),
                         hn::Set(kI, block.Word(step)));
        const hn::ScalableTag<int16_t> halves;
        block.start =
            hn::GetLane(hn::BitCast(kI, hn::Neg(hn::BitCast(halves, sum))));
      }
    }
  }

  template <int kTokens>
  static auto For(int64_t /*rows*/) {
    return &Run<(kTokens <= kFewTokens ? kTokens : kManyTokens)>;
  }

 private:
  using WideTile = TileOf<kMaxTokens>;
  // So many fit the registers at once.
  static constexpr int kFewTokens = 4;
  // Stands for any greater number.
  static constexpr int kManyTokens = kFewTokens + 1;

  // Three sources of one group's weights, each giving a vector of rows.
  struct Packed {
    HWY_INLINE Ints Levels(int step, int64_t row) {
      if (step % 2 == 0 && row * 4 % kCacheLine == 0) prefetcher.Advance(1);
      const Ints word = hn::LoadU(kI, words + step / 2 * rows + row);
      return Fp4ToLevels(Dot::Unpack(word, step % 2));
    }
    HWY_INLINE Floats Scales(int64_t row) const {
      return LoadFp4Scales<kFormat>(header + row);
    }

    const std::byte* header;
    const int32_t* words;
    int64_t rows;
    Prefetcher& prefetcher;
  };
  struct Unpacked {
    HWY_INLINE Ints Levels(int step, int64_t row) const {
      return hn::Load(kI, &levels[step][row]);
    }
    HWY_INLINE Floats Scales(int64_t row) const {
      return LoadFloats(scales + row);
    }

    alignas(kCacheLine) int32_t levels[kSteps][kPanelRows];
    alignas(kCacheLine) float scales[kPanelRows];
  };
  struct Unpacking {
    HWY_INLINE Ints Levels(int step, int64_t row) {
      const Ints levels = from.Levels(step, row);
      hn::Store(levels, kI, &to.levels[step][row]);
      return levels;
    }
    HWY_INLINE Floats Scales(int64_t row) {
      const Floats scales = from.Scales(row);
      StoreFloats(scales, to.scales + row);
      return scales;
    }

    Packed& from;
    Unpacked& to;
  };

  // Gives one group's products, for kVectors vectors of rows from `row`,
  // without the weights' scales.
  template <int kTokens, int kVectors, typename Weights>
  static HWY_INLINE void Multiply(Weights& weights, int64_t row,
                                  const Block* const (&x)[kTokens],
                                  Floats (&products)[kTokens * kVectors]) {
    Ints dots[kTokens * kVectors];
    ANYSHARD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      dots[i] = hn::Zero(kI);
      if constexpr (kStartsCentered)
        dots[i] = hn::Set(kI, x[i / kVectors]->start);
    }
    ANYSHARD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Ints inputs[kTokens];
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t)
        inputs[t] = hn::Set(kI, x[t]->Word(step));
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints levels = InOrder(weights.Levels(step, row + v * kLanes));
        ANYSHARD_UNROLL
        for (int t = 0; t < kTokens; ++t)
          dots[t * kVectors + v] =
              Dot::Add(dots[t * kVectors + v], levels, inputs[t]);
      }
      // Reloading operands is cheaper than the registers to keep them in.
      asm volatile("" : : : "memory");
    }
    // A stage at a time, so that few instructions wait for the one before.
    ANYSHARD_UNROLL
    for (Ints& dot : dots) dot = InOrder(Dot::Finish(dot));
    ANYSHARD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i)
      products[i] = InOrder(hn::ConvertTo(kF, dots[i]));
    ANYSHARD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const Floats scale = Splat(x[i / kVectors]->scale);
      products[i] =
          InOrder(kStartsCentered ? hn::Mul(products[i], scale)
                                  : Fma(products[i], scale,
                                        Splat(x[i / kVectors]->offset)));
    }
  }

  // Adds one group to the sums of kTokens tokens from `first` on.
  template <int kTokens, typename Weights>
  static HWY_INLINE void AddGroup(Weights& weights, int64_t group,
                                  int64_t first, WideTile& tile) {
    // Unpacking needs a third of the accumulators' registers.
    constexpr int kVectors = TileVectors(CeilDiv(3 * kTokens, 2), 4);
    const int64_t rows = tile.panel.rows;
    const Block* x[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t)
      x[t] = reinterpret_cast<const Block*>(tile.inputs[first + t]) + group;
    for (int64_t row = 0; row < rows; row += kVectors * kLanes) {
      Floats products[kTokens * kVectors];
      Multiply<kTokens, kVectors>(weights, row, x, products);
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats scales = weights.Scales(row + v * kLanes);
        ANYSHARD_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          float* sums = &tile.sums[first + t][row + v * kLanes];
          StoreFloats(Fma(products[t * kVectors + v], scales, LoadFloats(sums)),
                      sums);
        }
      }
    }
  }

  template <int kTokens>
  static HWY_INLINE void AddGroups(Range groups, WideTile& tile) {
    const int64_t rows = tile.panel.rows;
    const int64_t header_bytes = tile.panel.header_bytes;
    const int64_t group_bytes = header_bytes + rows * (kGroup / 2);
    const std::byte* header = tile.panel.Header(0) + groups.begin * group_bytes;
    Prefetcher prefetcher = tile.prefetcher;
    for (int64_t group = groups.begin; group < groups.end;
         ++group, header += group_bytes) {
      prefetcher.Advance<kPanelRows>();
      Packed packed = {header,
                       reinterpret_cast<const int32_t*>(header + header_bytes),
                       rows, prefetcher};
      if constexpr (kTokens != kManyTokens) {
        AddGroup<kTokens>(packed, group, 0, tile);
      } else {
        Unpacked unpacked;
        Unpacking unpacking = {packed, unpacked};
        const int64_t tokens = tile.tokens;
        if (tokens % 2 == 1) {
          AddGroup<1>(unpacking, group, 0, tile);
        } else {
          AddGroup<2>(unpacking, group, 0, tile);
        }
        for (int64_t t = 2 - tokens % 2; t < tokens; t += 2)
          AddGroup<2>(unpacked, group, t, tile);
      }
    }
    tile.prefetcher.next = prefetcher.next;
  }

  static HWY_NOINLINE void EndAtom(WideTile& tile) {
    const float* row_scales = tile.panel.row_scales();
    const bool rounds = tile.atom > 0;
    for (int64_t t = 0; t < tile.tokens; ++t) {
      ANYSHARD_UNROLL
      for (int64_t row = 0; row < kPanelRows; row += kLanes) {
        Floats sum = LoadFloats(&tile.sums[t][row]);
        if constexpr (kFormat == quant::WeightFormat::kNvFp4)
          sum = hn::Mul(sum, LoadFloats(row_scales + row));
        if (rounds) AddQuanta(sum, &tile.quanta[t][row]);
        StoreFloats(rounds ? hn::Zero(kF) : sum, &tile.sums[t][row]);
      }
    }
  }

  // Takes the tiles in turn, 1 KiB of a full panel's codes at a time.
  template <int kTokens>
  static HWY_NOINLINE void Run(std::span<WideTile> tiles) {
    constexpr int64_t kTurn = quant::kQuantBlock / kGroup;
    const WideTile& any = tiles[0];
    for (WideTile& tile : tiles) ClearSums(tile.tokens, tile);
    for (Range atom; atom.end < any.columns;) {
      atom = {atom.end, any.AtomEnd(atom.end)};
      const int64_t end = atom.end / kGroup;
      for (int64_t first = atom.begin / kGroup; first < end; first += kTurn) {
        for (WideTile& tile : tiles)
          AddGroups<kTokens>({first, std::min(end, first + kTurn)}, tile);
      }
      for (WideTile& tile : tiles) EndAtom(tile);
    }
  }
};

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_MATMUL_FP4_INL_H_
