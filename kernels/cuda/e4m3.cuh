// The elements of an E4M3 cache, which are read as cache_reading.h says. GPUs
// before compute capability 8.9 have no instructions for them.

#ifndef ANYSHARD_KERNELS_CUDA_E4M3_CUH_
#define ANYSHARD_KERNELS_CUDA_E4M3_CUH_

#include "kernels/cuda/elements.cuh"

namespace anyshard::cuda {

// From codes in the upper byte of each half of `codes` to a pair of F16. Only
// NaN's magnitude carries when one is added to it, which fills the exponent.
__device__ __forceinline__ uint32_t CodesAsHalves(uint32_t codes) {
  const uint32_t magnitudes = codes >> 1 & 0x3F803F80U;
  return (codes & 0x80008000U) | magnitudes |
         ((magnitudes + 0x00800080U) & 0x40004000U);
}

// Eight codes as F16, in order.
__device__ __forceinline__ uint4 CodesAsHalves(uint2 codes) {
  const auto pair = [](uint32_t four, uint32_t selector) {
    return CodesAsHalves(__byte_perm(four, 0, selector));
  };
  return make_uint4(pair(codes.x, 0x1404), pair(codes.x, 0x3424),
                    pair(codes.y, 0x1404), pair(codes.y, 0x3424));
}

struct CachedE4M3 {
  // Rounds as FloatToE4M3 does.
  __device__ static CachedE4M3 Of(float x) {
    if (x != x) return {0x7F};
    const float magnitude = fminf(fabsf(x), kMaxE4M3);
    const uint32_t normal = __float_as_uint(magnitude) - ((127 - 7) << 23);
    // Next to 2^14, floats are as far apart as subnormal codes are.
    const uint32_t code = magnitude < 0x1p-6F
                              ? __float_as_uint(magnitude + 0x1p14F) & 0xF
                              : (normal + 0x7FFFF + (normal >> 20 & 1)) >> 20;
    return {static_cast<uint8_t>((__float_as_uint(x) >> 24 & 0x80) | code)};
  }

  __device__ explicit operator float() const {
    return __half2float(__ushort_as_half(
        static_cast<uint16_t>(CodesAsHalves(uint32_t{bits} << 8))));
  }

  uint8_t bits;
};

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_E4M3_CUH_
