// Tiles with floating-point activations. Each output is one chain of fused
// multiply-adds over its inputs, or over each group of them.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_FLOAT_INL_H_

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

// By way of F16, whose conversion does not flush denormals.
struct Fp8Reader : FusedReader {
  static constexpr int kColumns = 2, kTerms = 2, kBytes = 2;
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

template <typename Reader>
struct FloatTile {
  static constexpr int kMaxTokens = Reader::kMaxTokens;

  template <int kTokens>
  static TileFunction For(int64_t rows) {
    if (rows > 2 * kNarrowRows) return Run<Sum<kTokens>>;
    return Run<Sum<kTokens, TileVectors(kTokens, kNarrowRows / kLanes)>>;
  }

  // Sums `columns` of the weights at `data`, to the tile's sums or its quanta.
  template <int kTokens, int kVectors = TileVectors(kTokens, kPanelVectors)>
  static HWY_NOINLINE void Sum(const std::byte* data, Range columns,
                               bool to_quanta, Tile& tile) {
    Reader reader;
    static_cast<FusedReader&>(reader) = {data, tile.panel.rows, &tile};
    const Range steps = {columns.begin / Reader::kColumns,
                         columns.end / Reader::kColumns};
    Prefetcher prefetcher = tile.prefetcher.For(reader.rows, kVectors * kLanes);
    const float* x[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t)
      x[t] = reinterpret_cast<const float*>(tile.inputs[t]);

    for (int64_t row = 0; row < reader.rows; row += kVectors * kLanes) {
      Floats sums[kTokens * kVectors];
      ANYSHARD_UNROLL
      for (Floats& sum : sums) sum = hn::Zero(kF);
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
      if (to_quanta) {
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

  template <auto kSum>
  static void Run(Tile& tile) {
    Range atom;
    do {
      atom = {atom.end, tile.AtomEnd(atom.end)};
      kSum(tile.panel.data, atom, tile.atom > 0, tile);
    } while (atom.end < tile.columns);
  }
};

using SumFunction = void (*)(const std::byte*, Range, bool, Tile&);

// Runs `sum_codes` on each group, and adds up its sums times their scales.
inline HWY_NOINLINE void SumGroups(SumFunction sum_codes, int tokens,
                                   float factor, Tile& tile) {
  const Panel& panel = tile.panel;
  alignas(kCacheLine) float totals[kTileTokens][kPanelRows];
  std::fill_n(&totals[0][0], tokens * kPanelRows, 0.0F);
  std::fill_n(tile.zeros, kPanelRows,
              static_cast<float>(MiddleCode(panel.bits)));
  int64_t atom_end = 0;
  for (Range part; part.end < tile.columns;) {
    if (part.end == atom_end) atom_end = tile.AtomEnd(part.end);
    const int64_t group = part.end / panel.group;
    part = {part.end, std::min(atom_end, (group + 1) * panel.group)};
    ReadHeader(panel.Header(group), tile);
    tile.prefetcher.Advance(panel.header_bytes);
    sum_codes(panel.Codes(group), part, false, tile);
    for (int64_t row = 0; row < panel.rows; row += kLanes) {
      const Floats scales =
          hn::Mul(LoadFloats(tile.scales + row), Splat(factor));
      for (int t = 0; t < tokens; ++t) {
        Floats total = Fma(LoadFloats(&tile.sums[t][row]), scales,
                           LoadFloats(&totals[t][row]));
        if (tile.atom > 0 && part.end == atom_end) {
          AddQuanta(total, &tile.quanta[t][row]);
          total = hn::Zero(kF);
        }
        StoreFloats(total, &totals[t][row]);
      }
    }
  }
  std::memcpy(tile.sums, totals, tokens * sizeof(totals[0]));
}

template <typename Reader>
struct ScaledFloatTile {
  static constexpr int kMaxTokens = Reader::kMaxTokens;

  template <int kTokens>
  static TileFunction For(int64_t /*rows*/) {
    return Run<kTokens>;
  }

  template <int kTokens>
  static void Run(Tile& tile) {
    SumGroups(FloatTile<Reader>::template Sum<kTokens>, kTokens,
              Reader::kFactor, tile);
  }
};

inline void PrepareF32(const float* x, int64_t count, std::byte* out) {
  std::fill(std::copy_n(x, count, reinterpret_cast<float*>(out)),
            reinterpret_cast<float*>(out) + RoundUp(count, kQuantBlock), 0.0F);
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
