// The arithmetic that the product kernels share.

#ifndef ANYSHARD_KERNELS_CUDA_PRODUCT_CUH_
#define ANYSHARD_KERNELS_CUDA_PRODUCT_CUH_

#include <type_traits>

#include "kernels/cuda/intrinsics.cuh"
#include "kernels/cuda/product.h"
#include "kernels/cuda/unpack.cuh"
#include "kernels/operands.h"

namespace anyshard::cuda {

// A warp sums a tile's rows for eight jobs at a time. Of those sums, lane
// 4g + t has row g + 8 * (i / 2) of job 2t + i % 2 as its sum i.
inline constexpr int kLaneSums = 8;
using Sums = float[kLaneSums];

__device__ __forceinline__ int LaneG() {
  return static_cast<int>(threadIdx.x % 32 / 4);
}
__device__ __forceinline__ int LaneT() {
  return static_cast<int>(threadIdx.x % 4);
}

// Gives a value that a whole warp has. The shuffle tells the compiler so, which
// then need not prepare for branches on it to diverge.
__device__ __forceinline__ int WarpUniform(uint32_t value) {
  return __shfl_sync(~0U, static_cast<int>(value), 0);
}

// The nearest multiple of kSumQuantum, ties to even. From kWhole on, every
// float is one.
__device__ __forceinline__ double RoundToQuantum(float sum) {
  constexpr float kWhole = kSumQuantum * 0x1p23F;
  const float shift = fabsf(sum) < kWhole ? copysignf(kWhole, sum) : 0.0F;
  return (sum + shift) - shift;
}

// The jobs of a block, and their matrix.
struct BlockWork {
  __device__ __forceinline__ BlockWork(const Product& product, int size) {
    const Jobs& jobs = product.jobs;
    const int block = static_cast<int>(blockIdx.x);
    if (product.bundles != nullptr) {
      const Bundle bundle = product.bundles[block];
      first = bundle.first;
      count = bundle.count;
      if (count > 0) matrix = jobs.set[bundle.choice];
    } else {
      if (jobs.set != nullptr) size = 1;
      first = block * size;
      count = min(size, jobs.count - first);
      matrix = jobs.MatrixOf(first);
    }
    if (ArithmeticOf(matrix.element, product.plain) == product.arithmetic)
      end_row = min(matrix.rows, static_cast<int>(product.rows.end));
  }

  // Where `rows` has the block's job `i`.
  __device__ __forceinline__ int64_t Offset(const Product& product,
                                            const JobRows& rows, int i) const {
    const int job =
        product.order != nullptr ? product.order[first + i] : first + i;
    return rows.Offset(job, product.jobs.k);
  }

  DeviceMatrix matrix;
  int first = 0;
  int count = 0;
  int end_row = 0;  // Zero if there is nothing to do.
};

// The steps of one share of a matrix's runs.
class Walk {
 public:
  __device__ __forceinline__ Walk(const Product& product, int columns, int part)
      : run_(product.run > 0 ? product.run : RunFor(columns)) {
    const int share = product.share > 0 ? product.share : run_;
    column_ = min(part * share, columns);
    end_ = min(column_ + share, columns);
    run_end_ = min(column_ + run_, end_);
  }

  __device__ __forceinline__ bool done() const { return column_ >= end_; }
  __device__ __forceinline__ uint32_t step() const {
    return static_cast<uint32_t>(column_) / kStep;
  }
  // This lane's first column, and how many from there on belong to the run.
  __device__ __forceinline__ int column() const {
    return column_ + LaneT() * kLaneColumns;
  }
  __device__ __forceinline__ int valid() const { return run_end_ - column(); }

  // Returns whether the step that it leaves was the last of a run.
  __device__ __forceinline__ bool Advance() {
    column_ += kStep;
    if (column_ < run_end_) return false;
    column_ = run_end_;
    run_end_ = min(run_end_ + run_, end_);
    return true;
  }

 private:
  int run_;
  int column_;
  int run_end_;
  int end_;
};

// One step of a lane's weights as memory has them.
template <Element kElement>
struct PackedStep {
  static constexpr int kPieces = BitsOf(kElement) / 4;
  static constexpr uint32_t kMiddleZeros =
      kElement == Element::kCode4 ? 0x08080808 : 0x80808080;

  uint4 pieces[kPieces];
  uint4 scales;
  uint32_t bytes;  // Zeros or block scales.
};

// A lane's view of one tile.
template <Element kElement>
class TileReader {
 public:
  __device__ __forceinline__ TileReader(const DeviceMatrix& matrix, int tile)
      : matrix_(matrix) {
    const int row = tile * kTileRows + LaneG();
    if constexpr (IsFloat(kElement)) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const int64_t line = min(row + 8 * r, matrix.rows - 1);
        values_[r] = static_cast<const uint4*>(matrix.values) +
                     line * (matrix.stride() / kLaneColumns);
      }
    } else {
      values_[0] = static_cast<const uint4*>(matrix.values) +
                   matrix.WordOf(row, 0, LaneT()) / 4;
      first_scales_ = static_cast<uint32_t>(matrix.ScaleOf(row, 0) / kLaneRows);
      if constexpr (IsFp4(kElement))
        first_block_scales_ =
            static_cast<uint32_t>(matrix.BlockScaleOf(row, 0) / kLaneRows);
    }
  }

  __device__ __forceinline__ const uint4* Piece(const Walk& walk, int i) const {
    if constexpr (IsFloat(kElement)) {
      return values_[i] + static_cast<uint32_t>(walk.column()) / kLaneColumns;
    } else if constexpr (kElement == Element::kNvFp4) {
      // A run may start in the middle of a step as memory has it.
      const uint32_t piece =
          static_cast<uint32_t>(walk.column()) / kLaneColumns;
      return values_[0] - LaneT() + (piece / 4 * 32 + piece % 4);
    } else {
      return values_[0] + walk.step() * (PackedStep<kElement>::kPieces * 32U) +
             int64_t{i} * 32;
    }
  }
  // Whether the pieces and block scales may be read. If not, they count as
  // zeros.
  __device__ __forceinline__ static bool Valid(const Walk& walk) {
    return GranuleOf(kElement) == kStep || walk.valid() > 0;
  }

  // The scales or zeros of the lane's four rows, as one `Four`.
  template <typename Four>
  __device__ __forceinline__ const Four* Of(const void* scales_or_zeros,
                                            const Walk& walk) const {
    return static_cast<const Four*>(scales_or_zeros) +
           (first_scales_ + matrix_.GroupOf(walk.step()) * 8);
  }
  // Likewise, for the lane's own columns.
  __device__ __forceinline__ const uint32_t* BlockScales(
      const Walk& walk) const {
    const uint32_t block =
        static_cast<uint32_t>(walk.column()) / GranuleOf(kElement);
    return reinterpret_cast<const uint32_t*>(matrix_.block_scales) +
           (first_block_scales_ + block * 8);
  }

 private:
  const DeviceMatrix& matrix_;
  const uint4* values_[kLaneRows] = {};
  // In fours.
  uint32_t first_scales_ = 0;
  uint32_t first_block_scales_ = 0;
};

// The same step as BF16 operands of tensor cores. No weight is rounded: codes
// are scaled after they are summed, an NVFP4 code times its block scale has six
// significant bits, and an F16 is the sum of two BF16s. BF16
// activations have the range of F32, so they cannot overflow.
template <Element kElement>
class TensorStep {
 public:
  __device__ __forceinline__ TensorStep(const PackedStep<kElement>& packed,
                                        DType scale_type) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int pair = 0; pair < kLaneColumns / 2; ++pair)
        Unpack(packed, r, pair);
      if constexpr (kElement == Element::kMxFp4) {
        scales_[r] = DecodeE8m0(packed.bytes, r);
      } else if constexpr (kElement == Element::kNvFp4) {
        scales_[r] = __uint_as_float(WordAt(packed.scales, r));
      } else if constexpr (!IsFloat(kElement)) {
        const uint32_t two = WordAt(packed.scales, r / 2);
        const float narrow = scale_type == DType::kF16
                                 ? FromF16Pair(two, r % 2)
                                 : FromBf16Pair(two, r % 2);
        scales_[r] = scale_type == DType::kF32
                         ? __uint_as_float(WordAt(packed.scales, r))
                         : narrow;
      }
    }
  }

  // In lane 4g + t, `x` has that lane's columns of job g.
  __device__ __forceinline__ void Multiply(const uint4& x, Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float d[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        d[i] = IsFloat(kElement) ? sums[4 * half + i] : 0.0F;
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        Mma<__nv_bfloat16>(d, a_[term][half][0], x.x, x.y);
        Mma<__nv_bfloat16>(d, a_[term][half][1], x.z, x.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[4 * half + i];
        sum = IsFloat(kElement) ? d[i]
                                : fmaf(d[i], scales_[2 * half + i / 2], sum);
      }
    }
  }

 private:
  static constexpr int kTerms = kElement == Element::kF16 ? 2 : 1;

  __device__ __forceinline__ uint32_t& At(int term, int r, int pair) {
    return a_[term][r / 2][pair / 2][r % 2 + pair % 2 * 2];
  }

  __device__ __forceinline__ void Unpack(const PackedStep<kElement>& packed,
                                         int r, int pair) {
    if constexpr (kElement == Element::kBF16) {
      At(0, r, pair) = WordAt(packed.pieces[r], pair);
    } else if constexpr (kElement == Element::kF16) {
      const float first = FromF16Pair(WordAt(packed.pieces[r], pair), 0);
      const float second = FromF16Pair(WordAt(packed.pieces[r], pair), 1);
      const uint32_t high = TruncateToPair(first, second);
      At(0, r, pair) = high;
      At(1, r, pair) = TruncateToPair(first - FromBf16Pair(high, 0),
                                      second - FromBf16Pair(high, 1));
    } else {
      constexpr int kBits = BitsOf(kElement);
      const CodePlace place = PlaceOf(kBits, 2 * pair);
      const int word = r * kBits / 4 + place.word;
      At(0, r, pair) = DecodePair<kElement>(
          WordAt(packed.pieces[word / 4], word % 4) >> place.shift,
          RowPair<kElement>(packed.bytes, r));
    }
  }

  uint32_t a_[kTerms][2][2][4];  // [term][16 rows][16 columns]
  float scales_[kLaneRows] = {};
};

// Delivers a block's total for `row` of the job whose outputs are at `offset`.
template <typename Total>
__device__ __forceinline__ void Deliver(const Product& product, int64_t offset,
                                        int row, Total total) {
  Total* out = static_cast<Total*>(product.out.address) +
               blockIdx.z * product.slice_stride + offset +
               (row - product.rows.begin);
  if constexpr (std::is_same_v<Total, double>) {
    if (product.adds) {
      atomicAdd(out, total);
    } else {
      *out = total;
    }
  } else {
    if (product.bias != nullptr) total += product.bias[row];
    *out = product.adds ? *out + total : total;
  }
}

// Calls `launch` with the arithmetic, which is not kF32, as a constant.
template <typename Launcher>
cudaError_t ForTensorCores(Arithmetic arithmetic, Launcher launch) {
  switch (arithmetic) {
    case Element::kF16:
      return launch(std::integral_constant<Element, Element::kF16>());
    case Element::kBF16:
      return launch(std::integral_constant<Element, Element::kBF16>());
    case Element::kCode4:
      return launch(std::integral_constant<Element, Element::kCode4>());
    case Element::kCode8:
      return launch(std::integral_constant<Element, Element::kCode8>());
    case Element::kFp8:
      return launch(std::integral_constant<Element, Element::kFp8>());
    case Element::kMxFp4:
      return launch(std::integral_constant<Element, Element::kMxFp4>());
    case Element::kNvFp4:
      return launch(std::integral_constant<Element, Element::kNvFp4>());
    case Element::kF32:
      break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_PRODUCT_CUH_
