// Tiles with int8 activations. Each block's integer sum is multiplied by the
// activations' scale and then by the weights', and blocks are added in order.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_

#include "kernels/cpu/input_blocks-inl.h"
#include "kernels/cpu/int_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

template <int kBits, typename Dot>
struct IntTile {
  using Code = typename Dot::Code;
  using Block = InputBlock<Code, quant::kQuantBlock>;
  static constexpr int kMaxTokens = Dot::kMaxTokens;
  static constexpr int kSteps =
      quant::kQuantBlock * sizeof(Code) / sizeof(int32_t);

  static void Prepare(const float* x, int64_t count, std::byte* out) {
    QuantizeInputs<Dot>(x, count, MiddleCode(kBits), 1,
                        reinterpret_cast<Block*>(out));
  }

  template <int kTokens>
  static TileFunction For(int64_t /*rows*/) {
    return Run<kTokens>;
  }

  // One block, for kVectors vectors of rows from `row`.
  template <int kTokens, int kVectors>
  static HWY_INLINE void AddBlock(const std::byte* block, int64_t rows,
                                  int64_t row, const Block* const (&x)[kTokens],
                                  Prefetcher& prefetcher, Tile& tile) {
    Ints dots[kTokens * kVectors];
    ANYSHARD_UNROLL
    for (Ints& dot : dots) dot = hn::Zero(kI);
    const int32_t* words = reinterpret_cast<const int32_t*>(block) + row;
    ANYSHARD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int part = step % Dot::kParts;
      if (part == 0) prefetcher.Advance<kVectors * kLanes * 4>();
      Ints weights[kVectors];
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        weights[v] = Dot::Unpack(hn::LoadU(kI, words + v * kLanes), part);
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Ints input = hn::Set(kI, x[t]->Word(step));
        ANYSHARD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          dots[t * kVectors + v] =
              Dot::Add(dots[t * kVectors + v], weights[v], input);
      }
      if (part + 1 == Dot::kParts) words += rows;
      // Reloading operands is cheaper than the registers to keep them in.
      asm volatile("" : "+r"(words) : : "memory");
    }
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Floats scale = Splat(x[t]->scale);
      const Floats offset = Splat(x[t]->offset);
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = row + v * kLanes;
        const Floats dot =
            hn::ConvertTo(kF, Dot::Finish(dots[t * kVectors + v]));
        StoreFloats(
            Fma(Dot::kCentered ? hn::Mul(dot, scale) : Fma(dot, scale, offset),
                LoadFloats(tile.scales + at), LoadFloats(&tile.sums[t][at])),
            &tile.sums[t][at]);
      }
    }
  }

  // Blocks count codes from the middle one. This makes up for each row's own
  // zero, with one product for all `blocks`.
  template <int kTokens>
  static HWY_INLINE void AddZeros(const Block* const (&x)[kTokens],
                                  int64_t blocks, Tile& tile) {
    constexpr float kMiddle = MiddleCode(kBits);
    Floats totals[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float total = 0;
      for (int64_t i = 0; i < blocks; ++i) total += x[t][i].offset;
      totals[t] = Splat(total * (1 / kMiddle));
    }
    for (int64_t row = 0; row < kPanelRows; row += kLanes) {
      const Floats shifts =
          hn::Mul(hn::Sub(LoadFloats(tile.zeros + row), Splat(kMiddle)),
                  LoadFloats(tile.scales + row));
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t)
        StoreFloats(Fma(shifts, totals[t], LoadFloats(&tile.sums[t][row])),
                    &tile.sums[t][row]);
    }
  }

  // Takes the tiles in turn, a block at a time.
  template <int kTokens>
  static HWY_NOINLINE void Run(std::span<Tile> tiles) {
    constexpr int kVectors = TileVectors(kTokens, std::min(kPanelVectors, 4));
    // With room for one alone, its place in the panel stays in registers.
    constexpr int kRoom = kTokens > kMaxTokensAbreast ? 1 : kPanelsAbreast;
    const int64_t count = kRoom == 1 ? 1 : std::ssize(tiles);
    const Tile& any = tiles[0];
    const Block* x[kTokens];
    ANYSHARD_UNROLL
    for (int t = 0; t < kTokens; ++t)
      x[t] = reinterpret_cast<const Block*>(any.inputs[t]);
    struct {
      Prefetcher prefetcher;
      const std::byte* next;
    } places[kRoom];
    for (int64_t i = 0; i < count; ++i) {
      const Panel& panel = tiles[i].panel;
      places[i] = {tiles[i].prefetcher.For(panel.rows, kVectors * kLanes),
                   panel.data};
      ClearSums(kTokens, tiles[i]);
    }
    int64_t group_end = 0;
    int64_t atom_end = any.AtomEnd(0);
    for (int64_t first = 0, end = 0; first < any.columns;) {
      const bool starts_group = first == group_end;
      const bool starts_run = first == end;
      if (starts_group) group_end += any.panel.group;
      end = std::min(group_end, atom_end);
      for (int64_t i = 0; i < count; ++i) {
        Tile& tile = tiles[i];
        const int64_t rows = tile.panel.rows;
        auto [prefetcher, block] = places[i];
        if (starts_group) {
          ReadHeader(block, tile);
          prefetcher.Advance(tile.panel.header_bytes);
          block += tile.panel.header_bytes;
        }
        if (starts_run && any.panel.scaling.zeros)
          AddZeros(x, (end - first) / quant::kQuantBlock, tile);
        for (int64_t row = 0; row < rows; row += kVectors * kLanes)
          AddBlock<kTokens, kVectors>(block, rows, row, x, prefetcher, tile);
        places[i].next = block + rows * (quant::kQuantBlock * kBits / 8);
        places[i].prefetcher.next = prefetcher.next;
      }
      ANYSHARD_UNROLL
      for (int t = 0; t < kTokens; ++t) ++x[t];
      first += quant::kQuantBlock;
      if (first == atom_end && any.atom > 0) {
        MoveSumsToQuanta(kTokens, tiles);
        atom_end = any.AtomEnd(first);
      }
    }
    for (int64_t i = 0; i < count; ++i)
      tiles[i].prefetcher.next = places[i].prefetcher.next;
  }
};

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_MATMUL_INT_INL_H_
