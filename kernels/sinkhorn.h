#ifndef ANYSHARD_KERNELS_SINKHORN_H_
#define ANYSHARD_KERNELS_SINKHORN_H_

namespace anyshard {

// Divides the `count` values that lie `step` apart by their sum plus `epsilon`.
// Being constexpr, it can also be called by a CUDA kernel.
constexpr void DivideBySum(float* values, int count, int step, float epsilon) {
  float sum = 0;
  for (int at = 0; at < count * step; at += step) sum += values[at];
  for (int at = 0; at < count * step; at += step) values[at] /= sum + epsilon;
}

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_SINKHORN_H_
