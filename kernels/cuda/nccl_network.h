// Collectives on GPU memory, over NCCL.

#ifndef ANYSHARD_KERNELS_CUDA_NCCL_NETWORK_H_
#define ANYSHARD_KERNELS_CUDA_NCCL_NETWORK_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/device.h"

namespace anyshard::cuda {

// Its operations are queued on the stream of `backend`, which must outlive it,
// and may be captured. So a lost peer shows in a later call or in the back
// end's next wait, as Unavailable. A plan of one rank makes no call to NCCL.
absl::StatusOr<std::unique_ptr<Network>> MakeNcclNetwork(
    CudaBackend& backend, int device, const Topology& topology,
    absl::Duration wait_timeout);

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_NCCL_NETWORK_H_
