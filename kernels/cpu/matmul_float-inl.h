// Tiles with floating-point activations. Each output is one chain of fused
// multiply-adds over its inputs, or over each group of them.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_

#include "kernels/cpu/fp4-inl.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// The most tokens whose sums a kernel keeps in registers.
inline constexpr int kFloatTokens = 6;
// Kernels have a second form for panels of few rows, this many at a time.
inline constexpr int kNarrowRows = 16;

// A reader tells FloatTile how to take one step along the inputs:
//   kColumns   inputs consumed by the step,
//   kTerms     multiply-adds that it makes, each with one 32-bit activation,
//   kBytes     bytes that it reads for each row,
//   Load       the weights of one term, for vector `v` of the rows from `row`.
struct FusedReader {
  static constexpr int kMaxTokens = kFloatTokens;
  static constexpr bool kScaled = false;

  static HWY_INLINE Floats MulAdd(Floats weights, Floats x, Floats sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    // Left to choose among the forms, GCC moves sums between registers, and so
    // runs out of those.
    asm volatile("vfmadd231ps %2, %1, %0"
                 : "+v"(sum.raw)
                 : "v"(weights.raw), "v"(x.raw));
    return sum;
#else
    return Fma(weights, x, sum);
#endif
  }

  template <typename Word>
  HWY_INLINE const Word* At(int64_t line, int64_t row) const {
    return reinterpret_cast<const Word*>(data) + line * rows + row;
  }

  const std::byte* data;
  int64_t rows;
  Tile* tile;
};

template <typename Stored>
struct PlainReader : FusedReader {
  static constexpr int kColumns = 1, kTerms = 1, kBytes = sizeof(Stored);
  HWY_INLINE Floats Load(int64_t step, int /*term*/, int64_t row, int v) const {
    return LoadFloats(At<Stored>(step, row + v * kLanes));
  }
};

struct Bf16Reader : FusedReader {
  static constexpr int kColumns = 2, kTerms = 2, kBytes = 4;
  HWY_INLINE Floats Load(int64_t step, int term, int64_t row, int v) const {
    const Words pairs = hn::LoadU(kU, At<uint32_t>(step, row + v * kLanes));
    return hn::BitCast(kF, term == 0 ? hn::ShiftLeft<16>(pairs)
                                     : hn::And(pairs, hn::Set(kU, 0xFFFF0000)));
  }
};

// Both terms of Bf16Reader in one instruction, on pairs of BF16 activations.
struct NativeBf16Reader : PlainReader<float> {
  static constexpr int kColumns = 2;
#if HWY_TARGET == HWY_AVX3
  static HWY_INLINE Floats MulAdd(Floats weights, Floats x, Floats sum) {
    asm volatile("vdpbf16ps %2, %1, %0"
                 : "+v"(sum.raw)
                 : "v"(weights.raw), "v"(x.raw));
    return sum;
  }
#endif
};

// Integer codes, less their zeros, against activations that must stay F32.
template <int kBits>
struct CodeReader : FusedReader {
  static constexpr int kColumns = 1, kTerms = 1, kBytes = 0;
  static constexpr bool kScaled = true;
  static constexpr float kFactor = 1;
  HWY_INLINE Floats Load(int64_t step, int /*term*/, int64_t row, int v) const {
    row += v * kLanes;
    const Field field = FieldOf(kBits, step);
    const Ints words = hn::LoadU(kI, At<int32_t>(field.word, row));
    const Ints codes = hn::And(hn::ShiftRightSame(words, field.shift),
                               hn::Set(kI, (1 << kBits) - 1));
    return hn::Sub(hn::ConvertTo(kF, codes), LoadFloats(tile->zeros + row));
  }
};

// Likewise for 4-bit floats.
struct Fp4Reader : FusedReader {
  static constexpr int kColumns = 1, kTerms = 1, kBytes = 0;
  static constexpr bool kScaled = true;
  static constexpr float kFactor = 1;
  HWY_INLINE Floats Load(int64_t step, int /*term*/, int64_t row, int v) const {
    const Field field = FieldOf(4, step);
    const Ints words = hn::LoadU(kI, At<int32_t>(field.word, row + v * kLanes));
    return Fp4ToFloats(hn::ShiftRightSame(words, field.shift));
  }
};

// By way of F16, whose conversion does not flush denormals.
struct Fp8Reader : FusedReader {
  static constexpr int kColumns = 2, kTerms = 2, kBytes = 2;
  static constexpr bool kScaled = true;
  static constexpr float kFactor = kFp8OverF16;
  // Decoding needs registers of its own.
  static constexpr int kMaxTokens =
      std::min(kFloatTokens, kAccumulators / 2 - 1);

  // One vector of F16 serves two of rows. It goes through memory, from where
  // x86 converts twice as fast.
  HWY_INLINE Floats Load(int64_t step, int term, int64_t row, int v) const {
    const hn::ScalableTag<int16_t> d;
    constexpr int kParts = hn::MaxLanes(d) / kLanes;
    if (v % kParts == 0) {
      const auto pairs = hn::LoadU(d, At<int16_t>(step, row + v * kLanes));
      const auto high = term == 0 ? hn::ShiftLeft<8>(pairs) : pairs;
      hn::Store(hn::And(hn::ShiftRight<1>(high),
                        hn::Set(d, static_cast<int16_t>(0xBF80))),
                d, reinterpret_cast<int16_t*>(tile->halves));
      asm("" : "+m"(tile->halves));
    }
    return LoadFloats(tile->halves + v % kParts * kLanes);
  }
};

using Sums = float[kPanelRows];

// One turn of one tile.
struct Turn {
  Tile& tile;
  const std::byte* weights;  // Where column zero would lie.
  Range columns;
  Sums* sums;
  Prefetcher& prefetcher;
  // So many parts of the tokens share the prefetching. A power of two.
  int64_t sharers;
};

// Goes on with the chains of multiply-adds of kTokens tokens from `first` on.
template <typename Reader, int kTokens, int kVectors>
HWY_NOINLINE void AddProducts(const Turn& turn, int64_t first) {
  constexpr int64_t kStepBytes = kVectors * kLanes * Reader::kBytes;
  constexpr int64_t kStepsInBurst = std::max<int64_t>(
      1, Prefetcher::kBurstBytes / std::max<int64_t>(1, kStepBytes));
  const int64_t burst_mask = kStepsInBurst * turn.sharers - 1;
  Prefetcher& prefetcher = turn.prefetcher;
  Sums* const sums = turn.sums + first;
  Reader reader;
  static_cast<FusedReader&>(reader) = {turn.weights, turn.tile.panel.rows,
                                       &turn.tile};
  const Range steps = {turn.columns.begin / Reader::kColumns,
                       turn.columns.end / Reader::kColumns};
  const float* x[kTokens];
  ANYSHARD_UNROLL
  for (int t = 0; t < kTokens; ++t)
    x[t] = reinterpret_cast<const float*>(turn.tile.inputs[first + t]);

  for (int64_t row = 0; row < reader.rows; row += kVectors * kLanes) {
    Floats chains[kTokens * kVectors];
    ANYSHARD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i)
      chains[i] = LoadFloats(&sums[i / kVectors][row + i % kVectors * kLanes]);
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      if (kTokens == 1 ? step % kStepsInBurst == 0
                       : HWY_UNLIKELY((step & burst_mask) == 0))
        prefetcher.Burst();
      // The odd input of a pair comes first, as it does in vdpbf16ps.
      ANYSHARD_UNROLL
      for (int term = Reader::kTerms - 1; term >= 0; --term) {
        // Only the shorter side of the tile waits in registers.
        if constexpr (kTokens < kVectors) {
          Floats input[kTokens];
          ANYSHARD_UNROLL
          for (int t = 0; t < kTokens; ++t)
            input[t] = Splat(x[t][step * Reader::kTerms + term]);
          ANYSHARD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats weight = reader.Load(step, term, row, v);
            ANYSHARD_UNROLL
            for (int t = 0; t < kTokens; ++t)
              chains[t * kVectors + v] =
                  Reader::MulAdd(weight, input[t], chains[t * kVectors + v]);
          }
        } else {
          Floats weight[kVectors];
          ANYSHARD_UNROLL
          for (int v = 0; v < kVectors; ++v)
            weight[v] = reader.Load(step, term, row, v);
          ANYSHARD_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            const Floats input = Splat(x[t][step * Reader::kTerms + term]);
            ANYSHARD_UNROLL
            for (int v = 0; v < kVectors; ++v)
              chains[t * kVectors + v] =
                  Reader::MulAdd(weight[v], input, chains[t * kVectors + v]);
          }
        }
        // Reloading weights is cheaper than the registers to keep them in.
        if constexpr (Reader::kTerms > 1) asm("" : "+r"(reader.data));
      }
    }
    ANYSHARD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i)
      StoreFloats(chains[i], &sums[i / kVectors][row + i % kVectors * kLanes]);
  }
}

using AddFunction = void (*)(const Turn&, int64_t first);

// A tile's tokens, in nearly equal parts that fit the registers. The first
// `longer_parts` have one token more than the others.
struct TokenParts {
  int64_t count;
  int64_t tokens;
  int64_t longer_parts;
  AddFunction add;
  AddFunction add_longer;
};

// Takes `columns` of the tiles in turns. All tokens go through a turn's weights
// while those are in the first-level cache.
template <typename WeightsOf, typename SumsOf>
HWY_INLINE void AddInTurns(const TokenParts& parts, Range columns,
                           std::span<Tile> tiles, WeightsOf weights_of,
                           SumsOf sums_of, Prefetcher& prefetcher) {
  // Every turn loads and stores all sums, so it is longer with more tokens, and
  // with codes that are slow to read. It fills at most half of the cache.
  const Tile& any = tiles[0];
  const int64_t bytes =
      std::min<int64_t>(16384, std::bit_ceil<uint64_t>(any.tokens) *
                                   (any.panel.bits < 16 ? 2048 : 1024));
  const int64_t step = std::max<int64_t>(1, bytes / any.panel.BytesOf(8)) * 8;
  const int64_t sharers = parts.count < 2 ? 1 : parts.count < 4 ? 2 : 4;
  for (Range some = {0, columns.begin}; some.end < columns.end;) {
    some = {some.end, std::min(columns.end, some.end + step)};
    StartTurn(some, tiles, prefetcher);
    for (Tile& tile : tiles) {
      const Turn turn = {tile,          weights_of(tile), some,
                         sums_of(tile), prefetcher,       sharers};
      for (int64_t i = 0, t = 0; i < parts.count; ++i) {
        const bool longer = i < parts.longer_parts;
        (longer ? parts.add_longer : parts.add)(turn, t);
        t += parts.tokens + (longer ? 1 : 0);
      }
    }
  }
}

inline HWY_NOINLINE void SumUnscaled(const TokenParts& parts, Range atom,
                                     std::span<Tile> tiles,
                                     Prefetcher& prefetcher) {
  AddInTurns(
      parts, atom, tiles, [](Tile& tile) { return tile.panel.data; },
      [](Tile& tile) { return tile.sums; }, prefetcher);
}

// Sums the codes of each group, and adds up those sums times their scales.
inline HWY_NOINLINE void SumScaled(const TokenParts& parts, float factor,
                                   Range atom, std::span<Tile> tiles,
                                   Prefetcher& prefetcher) {
  const Panel& any = tiles[0].panel;
  const int64_t tokens = tiles[0].tokens;
  alignas(kCacheLine) Sums room[kPanelsAbreast][kTileTokens];
  const auto dots_of = [&](Tile& tile) { return room[&tile - tiles.data()]; };
  for (Tile& tile : tiles)
    std::fill_n(tile.zeros, kPanelRows,
                static_cast<float>(MiddleCode(any.bits)));
  for (Range part = {0, atom.begin}; part.end < atom.end;) {
    const int64_t group = part.end / any.group;
    part = {part.end, std::min(atom.end, (group + 1) * any.group)};
    for (Tile& tile : tiles) {
      if (quant::IsFp4(any.format)) {
        ReadFp4Scales(tile.panel, group, tile.scales);
      } else {
        ReadHeader(tile.panel.Header(group), tile);
      }
      std::memset(dots_of(tile), 0, tokens * sizeof(Sums));
    }
    AddInTurns(
        parts, part, tiles, [&](Tile& tile) { return tile.panel.Codes(group); },
        dots_of, prefetcher);
    for (Tile& tile : tiles) {
      const Sums* dots = dots_of(tile);
      for (int64_t row = 0; row < tile.panel.rows; row += kLanes) {
        const Floats scales =
            hn::Mul(LoadFloats(tile.scales + row), Splat(factor));
        for (int64_t t = 0; t < tokens; ++t)
          StoreFloats(Fma(LoadFloats(&dots[t][row]), scales,
                          LoadFloats(&tile.sums[t][row])),
                      &tile.sums[t][row]);
      }
    }
  }
}

template <typename Reader>
class FloatTile {
 public:
  static void Run(Range atom, std::span<Tile> tiles, Prefetcher& prefetcher) {
    const int64_t tokens = tiles[0].tokens;
    const int64_t rows = tiles[0].panel.rows;
    const int64_t count = CeilDiv(tokens, Reader::kMaxTokens);
    const int64_t least = tokens / count;
    const TokenParts parts = {count, least, tokens % count, For(least, rows),
                              For(least + 1, rows)};
    if constexpr (Reader::kScaled) {
      SumScaled(parts, Reader::kFactor, atom, tiles, prefetcher);
    } else {
      SumUnscaled(parts, atom, tiles, prefetcher);
    }
  }

 private:
  template <int kTokens = Reader::kMaxTokens>
  static AddFunction For(int64_t tokens, int64_t rows) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return For<kTokens - 1>(tokens, rows);
    }
    if constexpr (!Reader::kScaled) {
      if (rows <= 2 * kNarrowRows)
        return AddProducts<Reader, kTokens,
                           TileVectors(kTokens, kNarrowRows / kLanes)>;
    }
    return AddProducts<Reader, kTokens, TileVectors(kTokens, kPanelVectors)>;
  }
};

inline void PrepareF32(const float* x, int64_t count, std::byte* out) {
  std::fill(std::copy_n(x, count, reinterpret_cast<float*>(out)),
            reinterpret_cast<float*>(out) + RoundUp(count, quant::kQuantBlock),
            0.0F);
}

// Rounds to BF16, which is then stored as `Stored`: packed, or as floats.
template <typename Stored>
void PrepareBf16(const float* x, int64_t count, std::byte* out) {
  Stored* to = reinterpret_cast<Stored*>(out);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = LoadSome(x + i, count - i);
    const Words bits = hn::BitCast(kU, value);
    const Words bias = hn::Add(
        hn::And(hn::ShiftRight<16>(bits), hn::Set(kU, 1)), hn::Set(kU, 0x7FFF));
    const Words high = hn::IfThenElse(hn::RebindMask(kU, hn::IsNaN(value)),
                                      hn::Set(kU, 0x7FC0),
                                      hn::ShiftRight<16>(hn::Add(bits, bias)));
    if constexpr (sizeof(Stored) == 2) {
      const hn::Rebind<Stored, hn::ScalableTag<float>> narrow;
      hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(kI, high)), narrow, to + i);
    } else {
      StoreFloats(hn::BitCast(kF, hn::ShiftLeft<16>(high)), to + i);
    }
  }
  if (count % 2 != 0) to[count] = 0;
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_
