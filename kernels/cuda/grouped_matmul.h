#ifndef ANYSHARD_KERNELS_CUDA_GROUPED_MATMUL_H_
#define ANYSHARD_KERNELS_CUDA_GROUPED_MATMUL_H_

#include "absl/status/status.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/weights.h"
#include "kernels/ops.h"

namespace anyshard::cuda {

// Makes room for all products with `set`.
absl::Status ReserveScratchFor(const CudaSet& set, Context& context);

// See ops::GroupedMatMul. What is launched depends on shapes alone, and the
// results have the same bits in both modes.
absl::Status MultiplyGrouped(const ops::GroupedMatMul& args,
                             const Context& context);

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_GROUPED_MATMUL_H_
