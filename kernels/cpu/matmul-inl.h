// Drives tiles over a panel, and turns their sums into outputs.

#ifndef ANYSHARD_KERNELS_CPU_MATMUL_INL_H_
#define ANYSHARD_KERNELS_CPU_MATMUL_INL_H_

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/matmul_float-inl.h"
#include "kernels/cpu/matmul_fp4-inl.h"
#include "kernels/cpu/matmul_int-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

// Instructions that only some CPUs of a Highway target have.
struct Extensions {
  bool dot = false;  // Of bytes: VNNI, or Arm's dot product.
  bool bf16 = false;
};

// How far ahead a panel that is read only once is prefetched.
inline constexpr int64_t kPrefetchBytes = 4096;  // In all its streams.

inline constexpr int64_t kF32Block = quant::kQuantBlock * sizeof(float);

template <typename Kernel, int kTokens = Kernel::kMaxTokens>
auto TileFor(int64_t tokens, int64_t rows) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return TileFor<Kernel, kTokens - 1>(tokens, rows);
  }
  return Kernel::template For<kTokens>(rows);
}

inline void StoreSums(const float* sums, const float* bias, int64_t count,
                      float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats sum = LoadFloats(sums + i);
    if (bias != nullptr) sum = hn::Add(sum, LoadSome(bias + i, count - i));
    StoreSome(sum, count - i, out + i);
  }
}

inline void StoreQuanta(const double* totals, int64_t count, bool add,
                        double* out) {
  int64_t i = 0;
  for (; i + kDoubleLanes <= count; i += kDoubleLanes) {
    const auto sums =
        hn::Mul(hn::Load(kD, totals + i), hn::Set(kD, kSumQuantum));
    hn::StoreU(add ? hn::Add(sums, hn::LoadU(kD, out + i)) : sums, kD, out + i);
  }
  for (; i < count; ++i) out[i] = totals[i] * kSumQuantum + (add ? out[i] : 0);
}

template <typename AnyTile>
void RunTiles(const MatMulTask& task, void (*run)(std::span<AnyTile>),
              std::span<const Operand> operands, std::span<AnyTile> tiles) {
  const int64_t tokens = std::ssize(operands);
  const int64_t width = task.atom == 0 ? sizeof(float) : sizeof(double);
  for (int64_t i = 0; i < std::ssize(tiles); ++i) {
    AnyTile& tile = tiles[i];
    tile.tokens = tokens;
    for (int64_t t = 0; t < tokens; ++t) {
      tile.inputs[t] = task.inputs + operands[t].input;
      // The results' place is in another core's cache by now, or in none.
      const auto* out = static_cast<std::byte*>(task.out) +
                        (operands[t].out + i * task.out_step) * width;
      for (int64_t at = 0; at < tile.panel.rows * width; at += kCacheLine)
        __builtin_prefetch(out + at, 1);
      if (task.atom == 0) continue;
      ANYSHARD_UNROLL
      for (int64_t row = 0; row < kPanelRows; row += kDoubleLanes)
        hn::Store(hn::Zero(kD), kD, &tile.quanta[t][row]);
    }
  }
  run(tiles);
  for (int64_t i = 0; i < std::ssize(tiles); ++i) {
    const AnyTile& tile = tiles[i];
    const float* bias = task.bias;
    if (bias != nullptr) bias += i * task.panel_step * kPanelRows;
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t at = operands[t].out + i * task.out_step;
      if (task.atom > 0) {
        StoreQuanta(tile.quanta[t], tile.panel.rows, task.add,
                    static_cast<double*>(task.out) + at);
      } else {
        float* out = static_cast<float*>(task.out) + at;
        StoreSums(tile.sums[t], task.add ? out : bias, tile.panel.rows, out);
      }
    }
  }
}

template <typename Kernel>
void RunPanel(const MatMulTask& task) {
  const int64_t tokens = std::ssize(task.operands);
  const int64_t passes = CeilDiv(tokens, Kernel::kMaxTokens);
  using AnyTile = TileOf<std::max(kTileTokens, Kernel::kMaxTokens)>;
  AnyTile room[kPanelsAbreast];
  const std::span<AnyTile> tiles(room, task.panel_count);
  for (int64_t i = 0; i < task.panel_count; ++i) {
    AnyTile& tile = tiles[i];
    tile.panel = task.weights->At(task.panel + i * task.panel_step);
    tile.columns = task.weights->padded_columns;
    tile.atom = task.atom;
    const std::byte* data = tile.panel.data;
    if (passes == 1) {
      const int64_t ahead = data != nullptr ? kPrefetchBytes : 0;
      tile.prefetcher = {data + ahead / task.panel_count, kCacheLine};
    } else {
      // With several passes over this panel, each fetches a share of the next.
      tile.prefetcher = {task.next != nullptr ? task.next : data,
                         CeilDiv(kCacheLine, passes)};
    }
  }
  for (int64_t i = 0; i < passes; ++i) {
    const Range part = {tokens * i / passes, tokens * (i + 1) / passes};
    RunTiles(task, TileFor<Kernel>(part.size(), tiles[0].panel.rows),
             task.operands.subspan(part.begin, part.size()), tiles);
  }
}

template <int kBits, bool kFused>
MatMulKernel SelectInteger(bool narrow) {
  if (!narrow)
    return {kF32Block, PrepareF32,
            RunPanel<ScaledFloatTile<CodeReader<kBits>>>};
  using Kernel =
      IntTile<kBits,
              std::conditional_t<kFused, FusedDot<kBits>, BaseDot<kBits>>>;
  return {sizeof(typename Kernel::Block), Kernel::Prepare, RunPanel<Kernel>};
}

template <quant::WeightFormat kFormat, bool kFused>
MatMulKernel SelectFp4(bool narrow) {
  if (!narrow)
    return {kF32Block, PrepareF32, RunPanel<ScaledFloatTile<Fp4Reader>>};
  using Kernel =
      Fp4Tile<kFormat, std::conditional_t<kFused, FusedDot<4>, BaseDot<4>>>;
  return {Kernel::kBlockBytes, Kernel::Prepare, RunPanel<Kernel>};
}

template <Extensions kExtensions>
MatMulKernel SelectMatMul(quant::WeightFormat format, bool narrow) {
  switch (format) {
    case quant::WeightFormat::kF32:
      return {kF32Block, PrepareF32, RunPanel<FloatTile<PlainReader<float>>>};
    case quant::WeightFormat::kF16:
      return {kF32Block, PrepareF32,
              RunPanel<FloatTile<PlainReader<uint16_t>>>};
    case quant::WeightFormat::kInt8:
    case quant::WeightFormat::kCoded8:
      return SelectInteger<8, kExtensions.dot>(narrow);
    case quant::WeightFormat::kInt4:
    case quant::WeightFormat::kCoded4:
      return SelectInteger<4, kExtensions.dot>(narrow);
    case quant::WeightFormat::kMxFp4:
      return SelectFp4<quant::WeightFormat::kMxFp4, kExtensions.dot>(narrow);
    case quant::WeightFormat::kNvFp4:
      return SelectFp4<quant::WeightFormat::kNvFp4, kExtensions.dot>(narrow);
    case quant::WeightFormat::kFp8:
      return {kF32Block, PrepareF32, RunPanel<ScaledFloatTile<Fp8Reader>>};
    case quant::WeightFormat::kBF16:
      break;
  }
  if constexpr (kExtensions.bf16) {
    if (narrow)
      return {kF32Block / 2, PrepareBf16<uint16_t>,
              RunPanel<FloatTile<NativeBf16Reader>>};
  }
  return {kF32Block, narrow ? PrepareBf16<float> : PrepareF32,
          RunPanel<FloatTile<Bf16Reader>>};
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_MATMUL_INL_H_
