// Tiles with floating-point activations. Each output is one chain of fused
// multiply-adds over its inputs, or over each group of them.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_

#include "kernels/cpu/fp4-inl.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// A reader tells FloatTile how to take one step along the inputs:
//   kColumns   inputs consumed by the step,
//   kTerms     multiply-adds that it makes, each with one 32-bit activation,
//   kBytes     bytes that it reads for each row,
//   Load       the weights of one term, for vector `v` of the rows from `row`.
struct FusedReader {
  static constexpr int kMaxTokens = kTileTokens;
  static constexpr bool kScaled = false;

  static HWY_INLINE Floats MulAdd(Floats weights, Floats x, Floats sum) {
    return Fma(weights, x, sum);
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
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(x.raw));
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
      std::min(kTileTokens, kAccumulators / 2 - 1);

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

// A stretch of one chain of multiply-adds.
struct Stretch {
  int64_t group;  // Whose header precedes it, in a format that has them.
  Range columns;
  bool resumes;    // From the tile's sums, and not from zero.
  bool to_quanta;  // And not to the sums.
};

using SumFunction = void (*)(const Stretch&, Tile&);

// Takes the tiles in turn, 1 KiB of a full panel at a time.
HWY_INLINE void SumAbreast(SumFunction sum, const Stretch& whole,
                           std::span<Tile> tiles) {
  if (tiles.size() == 1 || whole.columns.empty()) {
    for (Tile& tile : tiles) sum(whole, tile);
    return;
  }
  const int64_t step = 1024 * 8 / kPanelRows / tiles[0].panel.bits;
  const auto [begin, end] = whole.columns;
  for (int64_t first = begin; first < end; first += step) {
    const Stretch part = {whole.group,
                          {first, std::min(end, first + step)},
                          first > begin,
                          whole.to_quanta && first + step >= end};
    for (Tile& tile : tiles) sum(part, tile);
  }
}

template <typename Reader>
struct FloatTile {
  static constexpr int kMaxTokens = Reader::kMaxTokens;

  template <int kTokens>
  static TileFunction For(int64_t rows) {
    if (rows > 2 * kNarrowRows) return Run<Sum<kTokens>>;
    return Run<Sum<kTokens, TileVectors(kTokens, kNarrowRows / kLanes)>>;
  }

  template <int kTokens, int kVectors = TileVectors(kTokens, kPanelVectors)>
  static HWY_NOINLINE void Sum(const Stretch& stretch, Tile& tile) {
    Reader reader;
    static_cast<FusedReader&>(reader) = {
        Reader::kScaled ? tile.panel.Codes(stretch.group) : tile.panel.data,
        tile.panel.rows, &tile};
    const Range steps = {stretch.columns.begin / Reader::kColumns,
                         stretch.columns.end / Reader::kColumns};
    Prefetcher prefetcher = tile.prefetcher.For(reader.rows, kVectors * kLanes);
    const float* x[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t)
      x[t] = reinterpret_cast<const float*>(tile.inputs[t]);

    for (int64_t row = 0; row < reader.rows; row += kVectors * kLanes) {
      Floats sums[kTokens * kVectors];
      ANYSHARD_UNROLL
      for (int i = 0; i < kTokens * kVectors; ++i)
        sums[i] =
            kTokens <= kMaxTokensAbreast && stretch.resumes
                ? LoadFloats(
                      &tile.sums[i / kVectors][row + i % kVectors * kLanes])
                : hn::Zero(kF);
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        prefetcher.Advance<kVectors * kLanes * Reader::kBytes>();
        // The odd input of a pair comes first, as it does in vdpbf16ps.
        ANYSHARD_UNROLL
        for (int term = Reader::kTerms - 1; term >= 0; --term) {
          if constexpr (kTokens == 1) {
            const Floats input = Splat(x[0][step * Reader::kTerms + term]);
            ANYSHARD_UNROLL
            for (int v = 0; v < kVectors; ++v)
              sums[v] = InOrder(Reader::MulAdd(reader.Load(step, term, row, v),
                                               input, sums[v]));
            continue;
          }
          Floats weights[kVectors];
          ANYSHARD_UNROLL
          for (int v = 0; v < kVectors; ++v)
            weights[v] = reader.Load(step, term, row, v);
          ANYSHARD_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            const Floats input = Splat(x[t][step * Reader::kTerms + term]);
            ANYSHARD_UNROLL
            for (int v = 0; v < kVectors; ++v)
              sums[t * kVectors + v] =
                  Reader::MulAdd(weights[v], input, sums[t * kVectors + v]);
          }
        }
      }
      if (stretch.to_quanta) {
        ANYSHARD_UNROLL
        for (int i = 0; i < kTokens * kVectors; ++i)
          AddQuanta(sums[i],
                    &tile.quanta[i / kVectors][row + i % kVectors * kLanes]);
        continue;
      }
      ANYSHARD_UNROLL
      for (int i = 0; i < kTokens * kVectors; ++i)
        StoreFloats(sums[i],
                    &tile.sums[i / kVectors][row + i % kVectors * kLanes]);
    }
    tile.prefetcher.next = prefetcher.next;
  }

  template <SumFunction kSum>
  static void Run(std::span<Tile> tiles) {
    const Tile& any = tiles[0];
    Range atom;
    do {
      atom = {atom.end, any.AtomEnd(atom.end)};
      SumAbreast(kSum, {0, atom, false, any.atom > 0}, tiles);
    } while (atom.end < any.columns);
  }
};

// Runs `sum_codes` on each group, and adds up its sums times their scales.
inline HWY_NOINLINE void SumGroups(SumFunction sum_codes, int tokens,
                                   float factor, std::span<Tile> tiles) {
  const Tile& any = tiles[0];
  alignas(kCacheLine) float totals[kPanelsAbreast][kTileTokens][kPanelRows];
  for (size_t i = 0; i < tiles.size(); ++i) {
    std::fill_n(&totals[i][0][0], tokens * kPanelRows, 0.0F);
    std::fill_n(tiles[i].zeros, kPanelRows,
                static_cast<float>(MiddleCode(any.panel.bits)));
  }
  int64_t atom_end = 0;
  for (Range part; part.end < any.columns;) {
    if (part.end == atom_end) atom_end = any.AtomEnd(part.end);
    const int64_t group = part.end / any.panel.group;
    part = {part.end, std::min(atom_end, (group + 1) * any.panel.group)};
    for (Tile& tile : tiles) {
      if (quant::IsFp4(tile.panel.format)) {
        ReadFp4Scales(tile.panel, group, tile.scales);
      } else {
        ReadHeader(tile.panel.Header(group), tile);
      }
      tile.prefetcher.Advance(tile.panel.header_bytes);
    }
    SumAbreast(sum_codes, {group, part, false, false}, tiles);
    for (size_t i = 0; i < tiles.size(); ++i) {
      Tile& tile = tiles[i];
      for (int64_t row = 0; row < tile.panel.rows; row += kLanes) {
        const Floats scales =
            hn::Mul(LoadFloats(tile.scales + row), Splat(factor));
        for (int t = 0; t < tokens; ++t) {
          Floats total = Fma(LoadFloats(&tile.sums[t][row]), scales,
                             LoadFloats(&totals[i][t][row]));
          if (any.atom > 0 && part.end == atom_end) {
            AddQuanta(total, &tile.quanta[t][row]);
            total = hn::Zero(kF);
          }
          StoreFloats(total, &totals[i][t][row]);
        }
      }
    }
  }
  for (size_t i = 0; i < tiles.size(); ++i)
    std::memcpy(tiles[i].sums, totals[i], tokens * sizeof(totals[i][0]));
}

template <typename Reader>
struct ScaledFloatTile {
  static constexpr int kMaxTokens = Reader::kMaxTokens;

  template <int kTokens>
  static TileFunction For(int64_t /*rows*/) {
    return Run<kTokens>;
  }

  template <int kTokens>
  static void Run(std::span<Tile> tiles) {
    SumGroups(FloatTile<Reader>::template Sum<kTokens>, kTokens,
              Reader::kFactor, tiles);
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
