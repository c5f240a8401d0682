// The kernels of a matrix product. All pointers are to device memory.
//
// A job is one token's product with one matrix. Job token * k + j is that
// token's choice j; in a plain product k is 1.
//
// The columns are cut into runs. Each run is summed from zero, a step at a
// time from its own first column, and the runs' sums are then added: in F32 and
// in order, or rounded and in F64. Both product kernels do just that, so their
// choice and their grids change no bit. For F32 totals this leans on a tensor
// core giving an element the same bits wherever it lies in the fragment.

#ifndef ANYSHARD_KERNELS_CUDA_PRODUCT_H_
#define ANYSHARD_KERNELS_CUDA_PRODUCT_H_

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/device_matrix.h"
#include "kernels/view.h"

namespace anyshard::cuda {

// The most jobs of one block, in each kernel.
inline constexpr int kFewJobs = 8;
constexpr int ManyJobs(DType total) { return total == DType::kF64 ? 32 : 64; }
// The rows of one block of MultiplyMany.
inline constexpr int kManyRows = 4 * kTileRows;

inline constexpr int kMaxSplits = 16;
inline constexpr int kShortestRun = 256;
// BundleJobs has a counter in shared memory for each matrix.
inline constexpr int kMaxBundledSet = 24000;

// The run that cuts `columns` into at most `parts`.
constexpr int RunFor(int columns, int parts = kMaxSplits) {
  const int runs = std::max(1, std::min(columns / kShortestRun, parts));
  return static_cast<int>(RoundUp(CeilDiv(std::max(columns, 1), runs), kStep));
}

// The share that deals the runs to at most `parts` warps.
constexpr int ShareFor(int columns, int run, int parts) {
  return static_cast<int>(CeilDiv(CeilDiv(columns, run), parts) * run);
}

// An atom may be longer than any matrix.
constexpr int RunOfAtom(int64_t atom, int columns) {
  return static_cast<int>(std::min<int64_t>(atom, std::max(columns, 1)));
}

// Tensor cores multiply the element that it names by BF16 activations. kF32 is
// for plain F32 arithmetic on weights of any kind.
using Arithmetic = Element;

// Whether a product is `plain`. The tensor cores' loads need runs to start at
// multiples of kLaneColumns.
constexpr bool NeedsF32(bool float32, DType total, int64_t atom) {
  return float32 || (total == DType::kF64 && atom % kLaneColumns != 0);
}

constexpr Arithmetic ArithmeticOf(Element element, bool plain) {
  return plain ? Arithmetic::kF32 : element;
}

// A row of numbers for each job.
struct JobRows {
  void* address = nullptr;
  int64_t token_stride = 0;  // In elements.
  int64_t choice_stride = 0;

  constexpr int64_t Offset(int job, int k) const {
    if (k == 1) return job * token_stride;  // Division is slow.
    return job / k * token_stride + job % k * choice_stride;
  }
};

// Which matrix each job has.
struct Jobs {
  int count = 0;
  int k = 1;
  DeviceMatrix matrix;  // Of all jobs, unless there is a set.
  const DeviceMatrix* set = nullptr;
  int set_size = 0;
  const int32_t* choices = nullptr;
  int64_t choices_stride = 0;

  // A place in the set, or -1.
  constexpr int ChoiceOf(int job) const {
    const int choice = choices[job / k * choices_stride + job % k];
    return choice >= 0 && choice < set_size ? choice : -1;
  }
  constexpr DeviceMatrix MatrixOf(int job) const {
    if (set == nullptr) return matrix;
    const int choice = ChoiceOf(job);
    return choice < 0 ? DeviceMatrix() : set[choice];
  }
};

// Jobs order[first] to order[first + count - 1], which chose the same matrix.
struct Bundle {
  int choice;
  int first;
  int count;
};

struct Product {
  Jobs jobs;
  // From BundleJobs. Without them, each job of a set has a block to itself.
  const Bundle* bundles = nullptr;
  const int32_t* order = nullptr;

  // Matrices whose ArithmeticOf is another are left for another launch.
  Arithmetic arithmetic = Arithmetic::kF32;
  bool plain = false;
  JobRows x;
  int run = 0;    // Zero: RunFor each matrix's columns.
  int share = 0;  // The columns of one warp, in whole runs. Zero: one run.

  // Only these rows are computed, and the first goes to column 0 of `out`. They
  // start at a multiple of kTileRows.
  Range rows;
  DType total = DType::kF32;
  JobRows out;
  const float* bias = nullptr;
  bool adds = false;  // Atomically, if `total` is F64.

  // The runs are dealt to `slices` blocks, whose totals go `slice_stride`
  // elements apart.
  int slices = 1;
  int64_t slice_stride = 0;
};

// For products that wait for memory: weights go straight to registers, and
// `splits` warps of a block share a tile's runs. With F32 totals there must be
// a warp for each run. `x` is F32. `blocks` counts those that differ in jobs.
// A block takes tiles until it has `block_warps`.
cudaError_t MultiplyFew(const Product& product, int blocks, int splits,
                        int block_warps, cudaStream_t stream);

// For products that wait for tensor cores. `x` is from PrepareInputs, in BF16.
cudaError_t MultiplyMany(const Product& product, int blocks,
                         cudaStream_t stream);

// Writes each job's activations, as F32 or BF16, to a row of `out`, through its
// matrix's transform if `transforms`. Zeros follow, up to the matrix's stride.
// `stride` is that of `out`, and no less than any matrix's.
cudaError_t PrepareInputs(const Jobs& jobs, JobRows x, bool transforms,
                          DType dtype, void* out, int stride,
                          cudaStream_t stream);

// Likewise in F16, for one matrix without a transform. A token that is too
// large or too small for F16 is divided by a power of two, which `factors` get.
cudaError_t PrepareF16Inputs(View x, void* out, int stride, float* factors,
                             cudaStream_t stream);

// Groups jobs by their choice, at most `size` to a bundle. There is room for
// `room` bundles, and those that remain have no jobs.
cudaError_t BundleJobs(const Jobs& jobs, int size, Bundle* bundles, int room,
                       int32_t* order, cudaStream_t stream);

// out = the sum, in order, of `slices` dense arrays of its shape, + bias. The
// bias is optional.
cudaError_t AddSlices(const float* parts, int slices, const float* bias,
                      View out, cudaStream_t stream);

// out = out * each token's factor + bias. Both are optional.
cudaError_t Rescale(const float* factors, const float* bias, View out,
                    cudaStream_t stream);

// Adds each token's products to `out` in the order of its choices. `products`
// is [jobs, rows.size()], and holds those of `rows` that a job's matrix has.
cudaError_t AddChoices(const Jobs& jobs, const float* products, Range rows,
                       View out, cudaStream_t stream);

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_PRODUCT_H_
