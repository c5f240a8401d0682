// What a toolkit must be able to compile, with this machine's host compiler,
// before it is trusted with the kernels.

#include <cublas_v2.h>
#include <cuda_bf16.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/cuda/nccl_version.h"

__global__ void Probe(const __grid_constant__ std::span<float> values) {
  values[0] = __bfloat162float(__float2bfloat16(std::max(values[1], 0.0F)));
}
