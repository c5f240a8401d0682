// Views and single numbers, as kernels use them.

#ifndef ANYSHARD_KERNELS_CUDA_ELEMENTS_CUH_
#define ANYSHARD_KERNELS_CUDA_ELEMENTS_CUH_

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/view.h"

namespace anyshard::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T = float>
__device__ __forceinline__ T* Row(const View& view, int64_t row) {
  return static_cast<T*>(view.address) + row * view.stride;
}

template <typename T>
__device__ __forceinline__ T& Record(const View& view, int64_t row) {
  return *reinterpret_cast<T*>(Row<int32_t>(view, row));
}

__device__ __forceinline__ float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ __forceinline__ float Silu(float x) { return x / (1 + expf(-x)); }

__device__ __forceinline__ float Softplus(float x) {
  return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

// Into the finite range of F16. NaN stays.
__device__ __forceinline__ float Saturate(float x) {
  return fabsf(x) > kMaxF16 ? copysignf(kMaxF16, x) : x;
}

// NaN for what is beyond that range.
__device__ __forceinline__ float WithinF16(float x) {
  return fabsf(x) > kMaxF16 ? __uint_as_float(0x7FC00000) : x;
}

// As a register of a tensor-core operand.
__device__ __forceinline__ uint32_t PackHalves(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  uint32_t bits;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

// Sorts as `x` does, with NaN below every number and both zeros alike.
__device__ __forceinline__ uint32_t Ordered(float x) {
  constexpr uint32_t kSign = 0x80000000;
  if (x != x) return 0;
  const uint32_t bits = x == 0 ? 0 : __float_as_uint(x);
  return bits < kSign ? bits | kSign : ~bits;
}

// A count of blocks or threads. One that no grid can have fails the launch.
inline unsigned Extent(int64_t count) {
  return static_cast<unsigned>(
      std::min<int64_t>(count, std::numeric_limits<unsigned>::max()));
}

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_ELEMENTS_CUH_
