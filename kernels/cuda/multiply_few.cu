#include "kernels/cuda/launch.h"
#include "kernels/cuda/product.cuh"

namespace anyshard::cuda {
namespace {

// A warp's totals in shared memory are [job][row], padded to spread the banks.
constexpr int kJobStride = kTileRows + 4;
constexpr int kWarpTotals = kFewJobs * kJobStride;

// A launch has totals of one type, and uses the shared memory as that alone.
template <typename Total>
__device__ __forceinline__ Total* TotalAt(int index) {
  return DynamicShared<Total>() + index;
}

// Where the sums of a warp's runs go. F32 totals have one run to a warp.
class RunSums {
 public:
  __device__ __forceinline__ RunSums(DType total, int warp_totals)
      : rounds_(total == DType::kF64),
        first_(warp_totals + 2 * LaneT() * kJobStride + LaneG()) {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      if (rounds_) {
        At<double>(i) = 0;
      } else {
        At<float>(i) = 0;
      }
    }
  }

  // Takes the sums, and leaves zeros.
  __device__ __forceinline__ void EndRun(Sums& sums) const {
    if (rounds_) {
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i)
        At<double>(i) += RoundToQuantum(sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) At<float>(i) = sums[i];
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

 private:
  template <typename Total>
  __device__ __forceinline__ Total& At(int i) const {
    return *TotalAt<Total>(first_ + i % 2 * kJobStride + i / 2 * 8);
  }

  bool rounds_;
  int first_;
};

template <Element kElement>
__device__ __forceinline__ void StartLoads(const DeviceMatrix& matrix,
                                           const TileReader<kElement>& reader,
                                           const Walk& walk,
                                           PackedStep<kElement>& step) {
#pragma unroll
  for (int i = 0; i < PackedStep<kElement>::kPieces; ++i)
    step.pieces[i] = reader.Valid(walk) ? LoadStreaming(reader.Piece(walk, i))
                                        : make_uint4(0, 0, 0, 0);
  if constexpr (HasGroups(kElement)) {
    if (matrix.scale_type == DType::kF32) {
      step.scales = __ldg(reader.template Of<uint4>(matrix.scales, walk));
    } else {
      const uint2 pairs = __ldg(reader.template Of<uint2>(matrix.scales, walk));
      step.scales.x = pairs.x;
      step.scales.y = pairs.y;
    }
  }
  if constexpr (IsFp4(kElement)) {
    step.bytes = reader.Valid(walk) ? __ldg(reader.BlockScales(walk)) : 0;
  } else if constexpr (!IsFloat(kElement)) {
    step.bytes = matrix.zeros != nullptr
                     ? __ldg(reader.template Of<uint32_t>(matrix.zeros, walk))
                     : PackedStep<kElement>::kMiddleZeros;
  }
}

// Loads kDepth steps ahead, which is 2 to 4 KiB of weights for each warp.
template <Element kElement>
__device__ __forceinline__ void SumOnTensorCores(const Product& product,
                                                 const BlockWork& work,
                                                 int tile, Walk walk,
                                                 const RunSums& runs) {
  constexpr int kDepth = BitsOf(kElement) == 4 ? 4 : IsFloat(kElement) ? 2 : 3;
  // Lanes without a job repeat the last one, whose loads they share.
  const float* x =
      static_cast<const float*>(product.x.address) +
      work.Offset(product, product.x, min(LaneG(), work.count - 1));
  const TileReader<kElement> reader(work.matrix, tile);
  PackedStep<kElement> weights[kDepth] = {};
  Eight inputs[kDepth] = {};
  Walk ahead = walk;
  const auto fetch = [&](int slot) {
    if (ahead.done()) return;
    StartLoads(work.matrix, reader, ahead, weights[slot]);
    LoadEight(x + ahead.column(), ahead.valid(), inputs[slot]);
    ahead.Advance();
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) fetch(slot);

  Sums sums = {};
  while (!walk.done()) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      if (walk.done()) break;
      TensorStep<kElement>(weights[slot], work.matrix.scale_type)
          .Multiply(RoundToBf16(inputs[slot]), sums);
      fetch(slot);
      if (walk.Advance()) runs.EndRun(sums);
    }
  }
}

// Each lane sums its own columns for every job. At the end of a run the four
// lanes of a row add up as (0 + 2) + (1 + 3), each keeping two jobs.
template <Element kElement>
__device__ __forceinline__ void SumInF32(const Product& product,
                                         const BlockWork& work, int tile,
                                         Walk walk, const RunSums& runs,
                                         const int64_t* x_offsets) {
  float own[kFewJobs][kLaneRows] = {};
  while (!walk.done()) {
    // Two rows at a time, which is what registers allow.
#pragma unroll
    for (int r = 0; r < kLaneRows; r += 2) {
      const int first_row = tile * kTileRows + 8 * r;
      if (walk.valid() <= 0 || first_row >= work.end_row) break;
      Eight w[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = min(first_row + 8 * i + LaneG(), work.end_row - 1);
        UnpackEight<kElement>(work.matrix, row, walk.column(), walk.valid(),
                              w[i]);
      }
#pragma unroll
      for (int job = 0; job < kFewJobs; ++job) {
        if (job >= work.count) break;
        Eight x;
        LoadEight(static_cast<const float*>(product.x.address) +
                      x_offsets[job] + walk.column(),
                  walk.valid(), x);
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          own[job][r] = fmaf(w[0][i], x[i], own[job][r]);
          own[job][r + 1] = fmaf(w[1][i], x[i], own[job][r + 1]);
        }
      }
    }
    if (!walk.Advance()) continue;

    const auto trade = [](float low, float high, int bit) {
      const bool keeps_high = (LaneT() & bit) != 0;
      return (keeps_high ? high : low) +
             __shfl_xor_sync(~0U, keeps_high ? low : high, bit);
    };
    Sums sums;
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int job = i % 2;
      const int r = i / 2;
      const float low = trade(own[job][r], own[job + 4][r], 2);
      const float high = trade(own[job + 2][r], own[job + 6][r], 2);
      sums[i] = trade(low, high, 1);
      own[job][r] = own[job + 2][r] = own[job + 4][r] = own[job + 6][r] = 0;
    }
    runs.EndRun(sums);
  }
}

template <typename Total>
__device__ __forceinline__ Total AddSplits(int first, int splits) {
  Total total = 0;
  for (int split = 0; split < splits; ++split)
    total += *TotalAt<Total>(first + split * kWarpTotals);
  return total;
}

// The grid is [jobs, tiles, slices], and a block [lanes, splits, tiles].
template <Arithmetic kArithmetic>
__global__ void __launch_bounds__(kMaxSplits * 32, 1)
    MultiplyFewKernel(const Product product) {
  const BlockWork work(product, kFewJobs);
  const int first_tile = static_cast<int>(product.rows.begin / kTileRows +
                                          blockIdx.y * blockDim.z);
  if (first_tile * kTileRows >= work.end_row) return;

  const int lane = static_cast<int>(threadIdx.x);
  const int splits = static_cast<int>(blockDim.y);
  const int split = WarpUniform(threadIdx.y);
  const int tile = first_tile + WarpUniform(threadIdx.z);
  const bool has_rows = tile * kTileRows < work.end_row;
  const int totals = static_cast<int>(threadIdx.z) * splits * kWarpTotals;
  const RunSums runs(product.total, totals + split * kWarpTotals);
  const Walk walk(product, work.matrix.columns,
                  static_cast<int>(blockIdx.z) * splits + split);
  if constexpr (kArithmetic == Arithmetic::kF32) {
    auto& x_offsets = StaticShared<int64_t[kFewJobs]>();
    if (tile == first_tile && split == 0 && lane < work.count)
      x_offsets[lane] = work.Offset(product, product.x, lane);
    __syncthreads();
    if (has_rows) {
      WithElement(work.matrix.element, [&](auto element) {
        SumInF32<decltype(element)::value>(product, work, tile, walk, runs,
                                           x_offsets);
      });
    }
  } else {
    if (has_rows)
      SumOnTensorCores<kArithmetic>(product, work, tile, walk, runs);
  }
  __syncthreads();

  // A warp for each job, and a lane for each row.
  const int row = tile * kTileRows + lane;
  for (int job = split; job < work.count && row < work.end_row; job += splits) {
    const int first = totals + job * kJobStride + lane;
    const int64_t offset = work.Offset(product, product.out, job);
    if (product.total == DType::kF64) {
      Deliver(product, offset, row, AddSplits<double>(first, splits));
    } else {
      Deliver(product, offset, row, AddSplits<float>(first, splits));
    }
  }
}

}  // namespace

cudaError_t MultiplyFew(const Product& product, int blocks, int splits,
                        int block_warps, cudaStream_t stream) {
  const int64_t all_tiles = CeilDiv(product.rows.size(), kTileRows);
  const int64_t tiles =
      std::clamp<int64_t>(all_tiles, 1, CeilDiv(block_warps, splits));
  const LaunchShape shape = {
      dim3(blocks, CeilDiv(all_tiles, tiles), product.slices),
      dim3(32, splits, tiles),
      static_cast<size_t>(tiles * splits * kWarpTotals *
                          SizeOf(product.total))};
  const auto launch = [&](auto arithmetic) {
    return Launch(MultiplyFewKernel<decltype(arithmetic)::value>, shape, stream,
                  product);
  };
  if (product.arithmetic != Arithmetic::kF32)
    return ForTensorCores(product.arithmetic, launch);
  return launch(std::integral_constant<Arithmetic, Arithmetic::kF32>());
}

}  // namespace anyshard::cuda
