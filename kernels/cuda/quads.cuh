// Dot products in F32 of one cached vector with several queries. Each is summed
// by one thread in the order of the channels.

#ifndef ANYSHARD_KERNELS_CUDA_QUADS_CUH_
#define ANYSHARD_KERNELS_CUDA_QUADS_CUH_

#include "kernels/cuda/elements.cuh"

namespace anyshard::cuda {

// One number for each of four rows, which one load from shared memory brings.
inline constexpr int kQuadRows = 4;
struct alignas(16) Quad {
  float of_row[kQuadRows];
};

inline constexpr int kMaxQuads = 4;

// `queries` is [quads][dim], in shared memory.
template <typename T>
__device__ __forceinline__ void DotQuads(const Quad* queries, int quads,
                                         const T* key, int dim,
                                         Quad (&dots)[kMaxQuads]) {
  const auto add = [&](int quad, int channel, float value) {
    const Quad query = queries[quad * dim + channel];
#pragma unroll
    for (int i = 0; i < kQuadRows; ++i)
      dots[quad].of_row[i] = fmaf(query.of_row[i], value, dots[quad].of_row[i]);
  };
#pragma unroll
  for (Quad& dot : dots) dot = {};

  // Neighbouring threads read different vectors, so each takes whole sectors.
  constexpr int kPiece = 32 / sizeof(T);
  int channel = 0;
  if (reinterpret_cast<uintptr_t>(key) % sizeof(uint4) == 0) {
    for (; channel + kPiece <= dim; channel += kPiece) {
      const auto* from = reinterpret_cast<const uint4*>(key + channel);
      const uint4 bits[2] = {from[0], from[1]};
      T piece[kPiece];
      memcpy(static_cast<void*>(piece), bits, sizeof(piece));
#pragma unroll
      for (int quad = 0; quad < kMaxQuads; ++quad) {
        if (quad >= quads) break;
#pragma unroll
        for (int i = 0; i < kPiece; ++i)
          add(quad, channel + i, static_cast<float>(piece[i]));
      }
    }
  }
  for (; channel < dim; ++channel) {
    const auto value = static_cast<float>(key[channel]);
#pragma unroll
    for (int quad = 0; quad < kMaxQuads; ++quad) {
      if (quad < quads) add(quad, channel, value);
    }
  }
}

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_QUADS_CUH_
