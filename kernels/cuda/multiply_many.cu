#include "kernels/cuda/launch.h"
#include "kernels/cuda/product.cuh"

namespace anyshard::cuda {
namespace {

constexpr int kThreads = kManyRows / kTileRows * 32;
// Two blocks fit the 100 KiB of the smallest multiprocessor.
constexpr int kStageBytes = 47 * 1024;

template <typename Total>
constexpr int kJobs = ManyJobs(std::is_same_v<Total, double> ? DType::kF64
                                                             : DType::kF32);

// One step of a block in shared memory. A warp reads any array here as
// consecutive bytes, so no two lanes meet in a bank.
template <Element kElement, int kJobCount>
struct Stage {
  using Packed = PackedStep<kElement>;

  __device__ __forceinline__ void CopyWeights(
      const DeviceMatrix& matrix, const TileReader<kElement>& reader,
      const Walk& walk) {
    const bool valid = reader.Valid(walk);
#pragma unroll
    for (int i = 0; i < Packed::kPieces; ++i)
      CopyAsync(&pieces[i][threadIdx.x],
                valid ? reader.Piece(walk, i) : matrix.values, valid);
    if constexpr (IsFp4(kElement))
      CopyAsync<4>(&bytes[threadIdx.x],
                   valid ? reader.BlockScales(walk) : matrix.values, valid);
    if (!HasGroups(kElement) || LaneT() != 0) return;
    if (matrix.scale_type == DType::kF32) {
      CopyAsync(&scales[threadIdx.x / 4],
                reader.template Of<uint4>(matrix.scales, walk));
    } else {
      CopyAsync<8>(&scales[threadIdx.x / 4],
                   reader.template Of<uint2>(matrix.scales, walk));
    }
    if (matrix.zeros != nullptr)
      CopyAsync<4>(&bytes[threadIdx.x / 4],
                   reader.template Of<uint32_t>(matrix.zeros, walk));
  }

  __device__ __forceinline__ TensorStep<kElement> Weights(
      const DeviceMatrix& matrix) const {
    Packed step = {};
#pragma unroll
    for (int i = 0; i < Packed::kPieces; ++i)
      step.pieces[i] = pieces[i][threadIdx.x];
    if constexpr (HasGroups(kElement)) step.scales = scales[threadIdx.x / 4];
    if constexpr (IsFp4(kElement)) {
      step.bytes = bytes[threadIdx.x];
    } else if constexpr (!IsFloat(kElement)) {
      step.bytes = matrix.zeros != nullptr ? bytes[threadIdx.x / 4]
                                           : Packed::kMiddleZeros;
    }
    return {step, matrix.scale_type};
  }

  uint4 x[kJobCount * 4];  // [job][t]
  uint4 pieces[Packed::kPieces][kThreads];
  uint4 scales[kThreads / 4];
  // The zeros of four lanes, or the block scales of one.
  uint32_t bytes[IsFp4(kElement) ? kThreads : kThreads / 4];
};

// Each warp has a tile of its own, and all share the activations. The grid is
// [jobs, rows, slices].
template <Element kElement, typename Total>
__global__ void __launch_bounds__(kThreads, 2)
    MultiplyManyKernel(const Product product) {
  using BlockStage = Stage<kElement, kJobs<Total>>;
  constexpr int kOctets = kJobs<Total> / 8;
  constexpr int kCopies = kJobs<Total> * 4 / kThreads;
  constexpr int kStages = kStageBytes / sizeof(BlockStage);

  const BlockWork work(product, kJobs<Total>);
  const int thread = static_cast<int>(threadIdx.x);
  const int first_row =
      static_cast<int>(product.rows.begin + blockIdx.y * kManyRows);
  if (first_row >= work.end_row) return;
  const int tile = first_row / kTileRows + WarpUniform(threadIdx.x / 32);
  const bool has_rows = tile * kTileRows < work.end_row;

  auto& stages = StaticShared<BlockStage[kStages]>();
  auto& out_offsets = StaticShared<int64_t[kJobs<Total>]>();
  if (thread < work.count)
    out_offsets[thread] = work.Offset(product, product.out, thread);
  const uint4* x[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int job = min((i * kThreads + thread) / 4, work.count - 1);
    x[i] = static_cast<const uint4*>(product.x.address) +
           work.Offset(product, product.x, job) / kLaneColumns;
  }

  Walk walk(product, work.matrix.columns, static_cast<int>(blockIdx.z));
  Walk ahead = walk;
  const TileReader<kElement> reader(work.matrix, has_rows ? tile : 0);
  const auto fetch = [&](BlockStage& stage) {
    if (!ahead.done()) {
      if (has_rows) stage.CopyWeights(work.matrix, reader, ahead);
      const bool valid = ahead.valid() > 0;
      const uint32_t piece =
          valid ? static_cast<uint32_t>(ahead.column()) / kLaneColumns : 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        CopyAsync(&stage.x[i * kThreads + thread], x[i] + piece, valid);
      ahead.Advance();
    }
    CommitCopies();
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) fetch(stages[i]);

  Sums sums[kOctets] = {};
  Total totals[kOctets][kLaneSums] = {};
  for (int now = 0; !walk.done(); now = now == kStages - 1 ? 0 : now + 1) {
    // After this the stage has arrived, and no warp reads the one before.
    WaitForCopies<kStages - 2>();
    __syncthreads();
    fetch(stages[now == 0 ? kStages - 1 : now - 1]);
    const bool ends_run = walk.Advance();
    if (!has_rows) continue;

    const TensorStep<kElement> step = stages[now].Weights(work.matrix);
    const uint4* inputs = &stages[now].x[thread % 32];
    if (work.count > kJobs<Total> - 16) {
      // A full block has no branch between its instructions.
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        step.Multiply(inputs[octet * 32], sums[octet]);
    } else {
#pragma unroll
      for (int octet = 0; octet < kOctets - 2; octet += 2) {
        if (octet * 8 >= work.count) break;
        step.Multiply(inputs[octet * 32], sums[octet]);
        step.Multiply(inputs[octet * 32 + 32], sums[octet + 1]);
      }
    }
    if (!ends_run) continue;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet * 8 >= work.count) break;
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) {
        if constexpr (std::is_same_v<Total, double>) {
          totals[octet][i] += RoundToQuantum(sums[octet][i]);
        } else {
          totals[octet][i] += sums[octet][i];
        }
        sums[octet][i] = 0;
      }
    }
  }

  __syncthreads();  // For out_offsets, if there was no step.
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int job = octet * 8 + 2 * LaneT() + i % 2;
      const int row = tile * kTileRows + LaneG() + i / 2 * 8;
      if (job < work.count && row < work.end_row)
        Deliver(product, out_offsets[job], row, totals[octet][i]);
    }
  }
}

}  // namespace

cudaError_t MultiplyMany(const Product& product, int blocks,
                         cudaStream_t stream) {
  const LaunchShape shape = {
      dim3(blocks, CeilDiv(product.rows.size(), kManyRows), product.slices),
      dim3(kThreads)};
  return ForTensorCores(product.arithmetic, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    return Launch(product.total == DType::kF64
                      ? MultiplyManyKernel<kElement, double>
                      : MultiplyManyKernel<kElement, float>,
                  shape, stream, product);
  });
}

}  // namespace anyshard::cuda
