// Launchers of the operations that work on one token's row at a time. Each is
// described in kernels/backend.h or kernels/latent.h.

#ifndef ANYSHARD_KERNELS_CUDA_ROWS_H_
#define ANYSHARD_KERNELS_CUDA_ROWS_H_

#include "common/model/router.h"
#include "kernels/cuda/queue.h"
#include "kernels/operands.h"

namespace anyshard::cuda {

cudaError_t GatherRows(const Queue& queue, View x, View indices, View out);
cudaError_t RmsNorm(const Queue& queue, View x, View weight, float epsilon,
                    View out);
cudaError_t LayerNorm(const Queue& queue, View x, View weight, View bias,
                      float epsilon, View out);
cudaError_t AddToResidual(const Queue& queue, View sum, View bias,
                          View residual, View overflows, const NextNorm& next);
cudaError_t SiluGate(const Queue& queue, View gate_up, View out);
cudaError_t Gate(const Queue& queue, Activation activation, View gate, View x);

cudaError_t RopeAngles(const Queue& queue, View positions, View frequencies,
                       float magnitude, View out);
cudaError_t RopeAndCache(const Queue& queue, const RopeAndCacheArgs& args);
cudaError_t Rotate(const Queue& queue, View x, int64_t dim, View angles,
                   bool interleaved);
cudaError_t Store(const Queue& queue, View x, View slots, CacheView cache);

cudaError_t Route(const Queue& queue, const model::RouterSpec& router,
                  View logits, View bias, View experts, View weights);

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_ROWS_H_
