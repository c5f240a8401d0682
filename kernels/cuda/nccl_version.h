// The oldest NCCL that will do. Our communicators are non-blocking, a mode in
// which 2.26 hangs at random: https://github.com/pytorch/pytorch/issues/153960.
// CMake compiles this file to try a toolkit, so it includes nothing of ours.

#ifndef ANYSHARD_KERNELS_CUDA_NCCL_VERSION_H_
#define ANYSHARD_KERNELS_CUDA_NCCL_VERSION_H_

#include <nccl.h>

namespace anyshard::cuda {

inline constexpr int kLeastNcclVersion = NCCL_VERSION(2, 27, 0);
static_assert(NCCL_VERSION_CODE >= kLeastNcclVersion,
              "NCCL 2.27 or later is needed");

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_NCCL_VERSION_H_
