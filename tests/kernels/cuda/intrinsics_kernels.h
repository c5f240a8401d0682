// Kernels that use each function of kernels/cuda/intrinsics.cuh. They run on
// the default stream.

#ifndef ANYSHARD_TESTS_KERNELS_CUDA_INTRINSICS_KERNELS_H_
#define ANYSHARD_TESTS_KERNELS_CUDA_INTRINSICS_KERNELS_H_

#include <cuda_runtime.h>

#include <cstdint>

namespace anyshard::cuda {

enum class Element { kF16, kBf16, kInt8 };

enum class Feed {
  kByHand,  // Each lane indexes the operands as the documentation says.
  kLoadMatrices,
  kTransposed,  // B is stored by rows. Not for kInt8.
};

// D[16][16] += A * B with rows of A and columns of B that are 32 bytes long.
// D is F32, or I32 for kInt8.
cudaError_t MultiplyTile(Element element, Feed feed, const void* a,
                         const void* b, void* d);

// Moves 32 words in pieces of each size through shared memory, in three groups
// of copies. Words from `valid` on, a multiple of 4, become zero.
cudaError_t CopyThroughShared(const uint32_t* in, int valid, uint32_t* out);

// out[i] = 2^in[i] for 128 values.
cudaError_t Exp2(const float* in, float* out);

inline constexpr int kWarpResults = 12;
// Lane i gives the value 100 + i to each warp function, and writes row i.
cudaError_t UseWarpFunctions(int* out);

}  // namespace anyshard::cuda

#endif  // ANYSHARD_TESTS_KERNELS_CUDA_INTRINSICS_KERNELS_H_
