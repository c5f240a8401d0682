// Tiles with int8 activations. Each block's integer sum is multiplied by the
// activations' scale and then by the weights', and blocks are added in order.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_

#include "kernels/cpu/input_blocks-inl.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// For one of the formats in code_formats-inl.h.
template <typename Codes>
class IntTile {
  using Block = typename Codes::template Block<Codes::kColumns>;

 public:
  static constexpr int64_t kBlockBytes =
      quant::kQuantBlock / Codes::kColumns * sizeof(Block);

  static void Prepare(const float* x, int64_t count, std::byte* out) {
    const std::span blocks(reinterpret_cast<Block*>(out),
                           CeilDiv(count, Codes::kColumns));
    QuantizeInputs(x, count, Codes::kMiddle, Codes::kUnit, blocks.data());
    for (Block& block : blocks) Codes::Complete(block);
  }

  static void Run(Range atom, std::span<Tile> tiles, Prefetcher& prefetcher) {
    For(tiles[0].tokens)(atom, tiles, prefetcher);
    if constexpr (Codes::kHasRowScales) {
      for (Tile& tile : tiles) ApplyRowScales(tile);
    }
  }

 private:
  static constexpr int kSteps = Codes::kColumns / 4;
  static constexpr int kStepsInWord = 8 / Codes::kBits;
  // The 32-bit words of one row of a block.
  static constexpr int kWords = kSteps / kStepsInWord;
  static constexpr int kPartTokens = Codes::kPartTokens;
  // Stands for any number of tokens that the registers do not hold.
  static constexpr int kMany = Codes::kMaxTokens + 1;

  // One word of each row of a full panel.
  using Line = int32_t[kPanelRows];
  static_assert(sizeof(Line) == Prefetcher::kBurstBytes);

  // Three sources of a block's weights, each giving a vector of rows. Of many
  // tokens, the first part unpacks 4-bit weights, and leaves them in the
  // first-level cache for the others.
  struct Packed {
    HWY_INLINE Ints Load(int step, int64_t row) const {
      return Codes::Unpack(hn::LoadU(kI, &words[step / kStepsInWord][row]),
                           step % kStepsInWord);
    }
    const Line* words;
  };
  struct Unpacked {
    HWY_INLINE Ints Load(int step, int64_t row) const {
      return hn::Load(kI, &steps[step][row]);
    }
    Line* steps;
  };
  struct Unpacking {
    HWY_INLINE Ints Load(int step, int64_t row) const {
      const Ints weights = from.Load(step, row);
      hn::Store(weights, kI, &to.steps[step][row]);
      return weights;
    }
    Packed from;
    Unpacked to;
  };

  // Only the shorter side of the tile waits in registers.
  template <int kTokens, int kVectors, typename Weights>
  static HWY_INLINE void AddStep(const Weights& weights, int step, int64_t row,
                                 const Block* const (&x)[kTokens],
                                 Ints (&dots)[kTokens][kVectors]) {
    if constexpr (kTokens < kVectors) {
      decltype(Codes::Input(*x[0], step)) inputs[kTokens];
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t) inputs[t] = Codes::Input(*x[t], step);
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Ints weight = weights.Load(step, row + v * kLanes);
        if constexpr (kTokens > 1) weight = InOrder(weight);
        ANYSHARD_UNROLL
        for (int t = 0; t < kTokens; ++t)
          dots[t][v] = Codes::Add(dots[t][v], weight, inputs[t]);
      }
    } else {
      Ints weight[kVectors];
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        weight[v] = InOrder(weights.Load(step, row + v * kLanes));
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto input = Codes::Input(*x[t], step);
        ANYSHARD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          dots[t][v] = Codes::Add(dots[t][v], weight[v], input);
      }
    }
    // Reloading operands is cheaper than the registers to keep them in.
    asm volatile("" : : : "memory");
  }

  // Adds a block to the sums of kTokens tokens from `first` on. If they are all
  // that the tile has, it also drives the prefetcher.
  template <int kTokens, bool kAll = false, typename Weights>
  static HWY_INLINE void AddBlock(const Weights& weights, int64_t block,
                                  int64_t first, Tile& tile,
                                  Prefetcher& prefetcher) {
    // Unpacking and multiplying take two of the accumulators' registers.
    constexpr int kVectors = std::bit_floor<unsigned>(
        std::min({kPanelVectors, 8, (kAccumulators - 2) / kTokens}));
    constexpr int64_t kRows = kVectors * kLanes;
    constexpr int64_t kStepsInBurst =
        Prefetcher::kBurstBytes * kStepsInWord / (kRows * sizeof(int32_t));
    const Block* x[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      x[t] = reinterpret_cast<const Block*>(tile.inputs[first + t]) + block;
      // Many tokens are more streams than the hardware follows.
      if (!kAll) __builtin_prefetch(x[t] + 2);
    }
    const int64_t rows = kRows == kPanelRows ? kRows : tile.panel.rows;
    int64_t row = 0;
    do {
      Ints dots[kTokens][kVectors];
      ANYSHARD_UNROLL
      for (int i = 0; i < kTokens * kVectors; ++i)
        dots[i / kVectors][i % kVectors] = Codes::Start(*x[i / kVectors]);
      ANYSHARD_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (kAll && step % kStepsInBurst == 0) prefetcher.Burst();
        AddStep(weights, step, row, x, dots);
      }
      Floats scales[kVectors];
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Floats scale = Splat(x[t]->scale);
        const Floats offset = Splat(Codes::Offset(*x[t]));
        ANYSHARD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (t == 0) scales[v] = LoadFloats(tile.scales + row + v * kLanes);
          float* sums = &tile.sums[first + t][row + v * kLanes];
          const Floats dot = hn::ConvertTo(kF, Codes::Finish(dots[t][v]));
          StoreFloats(Fma(Fma(dot, scale, offset), scales[v], LoadFloats(sums)),
                      sums);
        }
      }
    } while ((row += kRows) < rows);
  }

  // Takes the `count` tokens at the start of the tile, which are up to kTokens.
  template <int kTokens, typename Weights>
  static HWY_INLINE void AddFirstPart(const Weights& weights, int64_t block,
                                      int64_t count, Tile& tile,
                                      Prefetcher& prefetcher) {
    if constexpr (kTokens > 0) {
      if (count == kTokens)
        return AddBlock<kTokens>(weights, block, 0, tile, prefetcher);
      AddFirstPart<kTokens - 1>(weights, block, count, tile, prefetcher);
    }
  }

  // Takes the tokens in parts, the first of which may be short. Memory works on
  // the next block meanwhile, with up to `share` bursts for each part.
  static HWY_INLINE void AddMany(Packed packed, int64_t block, int64_t share,
                                 Tile& tile, Prefetcher& prefetcher) {
    const int64_t tokens = tile.tokens;
    int64_t bursts = kWords;
    const auto prefetch = [&] {
      if (HWY_LIKELY(bursts <= 0)) return;
      for (int64_t i = 0; i < share; ++i) prefetcher.Burst();
      bursts -= share;
    };
    if constexpr (kStepsInWord == 1) {
      int64_t t = tokens % kPartTokens;
      AddFirstPart<kPartTokens - 1>(packed, block, t, tile, prefetcher);
      for (; t < tokens; t += kPartTokens) {
        prefetch();
        AddBlock<kPartTokens>(packed, block, t, tile, prefetcher);
      }
    } else {
      alignas(kCacheLine) Line room[kSteps];
      const Unpacked unpacked = {room};
      int64_t t = (tokens - 1) % kPartTokens + 1;
      AddFirstPart<kPartTokens>(Unpacking{packed, unpacked}, block, t, tile,
                                prefetcher);
      for (; t < tokens; t += kPartTokens) {
        prefetch();
        AddBlock<kPartTokens>(unpacked, block, t, tile, prefetcher);
      }
    }
  }

  // Gives a narrow panel's block the layout of a full one's.
  static HWY_NOINLINE void Widen(const std::byte* words, int64_t rows,
                                 Line* out) {
    for (int i = 0; i < kWords; ++i, words += rows * sizeof(int32_t)) {
      for (int64_t row = 0; row < kPanelRows; row += kLanes)
        hn::Store(hn::LoadU(kI, reinterpret_cast<const int32_t*>(words) + row),
                  kI, &out[i][row]);
    }
  }

  // Blocks count codes from the middle one. This makes up for each row's own
  // zero, with one product for all `blocks`.
  static HWY_NOINLINE void AddZeros(Range blocks, Tile& tile) {
    constexpr float kMiddle = Codes::kMiddle;
    Floats shifts[kPanelVectors];
    ANYSHARD_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      shifts[v] =
          hn::Mul(hn::Sub(LoadFloats(tile.zeros + v * kLanes), Splat(kMiddle)),
                  LoadFloats(tile.scales + v * kLanes));
    for (int64_t t = 0; t < tile.tokens; ++t) {
      const auto* x = reinterpret_cast<const Block*>(tile.inputs[t]);
      float total = 0;
      for (int64_t i = blocks.begin; i < blocks.end; ++i) total += x[i].offset;
      ANYSHARD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* sums = &tile.sums[t][v * kLanes];
        StoreFloats(
            Fma(shifts[v], Splat(total * (1 / kMiddle)), LoadFloats(sums)),
            sums);
      }
    }
  }

  static void ApplyRowScales(Tile& tile) {
    const float* scales = tile.panel.row_scales();
    for (int64_t t = 0; t < tile.tokens; ++t) {
      ANYSHARD_UNROLL
      for (int64_t row = 0; row < kPanelRows; row += kLanes)
        StoreFloats(
            hn::Mul(LoadFloats(&tile.sums[t][row]), LoadFloats(scales + row)),
            &tile.sums[t][row]);
    }
  }

  // Takes the tiles in turns of one block.
  template <int kTokens>
  static HWY_NOINLINE void Sum(Range atom, std::span<Tile> tiles,
                               Prefetcher& shared) {
    const int64_t share =
        kTokens == kMany
            ? CeilDiv(kWords, CeilDiv(tiles[0].tokens, kPartTokens) - 1)
            : 0;
    // A copy can stay in registers, and each turn starts it afresh.
    Prefetcher prefetcher = shared;
    alignas(kCacheLine) Line widened[kWords];
    int64_t block = atom.begin / Codes::kColumns;
    for (int64_t first = atom.begin; first < atom.end;
         first += Codes::kColumns, ++block) {
      StartTurn({first, first + Codes::kColumns}, tiles, prefetcher);
      for (Tile& tile : tiles) {
        const Panel& panel = tile.panel;
        const bool starts_group = first == tile.group_end;
        if (starts_group) {
          Codes::ReadScales(tile.unread, tile);
          prefetcher.Burst();
          tile.unread += panel.header_bytes;
          tile.group_end += panel.group;
        }
        if constexpr (Codes::kMayHaveZeros) {
          if (panel.scaling.zeros && (starts_group || first == atom.begin))
            AddZeros(
                {block, std::min(atom.end, tile.group_end) / Codes::kColumns},
                tile);
        }
        Packed packed = {reinterpret_cast<const Line*>(tile.unread)};
        if (HWY_UNLIKELY(panel.rows < kPanelRows)) {
          Widen(tile.unread, panel.rows, widened);
          packed.words = widened;
        }
        tile.unread += panel.rows * kWords * sizeof(int32_t);
        if constexpr (kTokens == kMany) {
          AddMany(packed, block, share, tile, prefetcher);
        } else {
          AddBlock<kTokens, true>(packed, block, 0, tile, prefetcher);
        }
      }
    }
  }

  template <int kTokens = kMany>
  static TileFunction For(int64_t tokens) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return For<kTokens - 1>(tokens);
    }
    return Sum<kTokens>;
  }
};

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_
