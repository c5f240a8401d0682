// What the program and libanyshard_cuda.so know of each other.

#ifndef ANYSHARD_KERNELS_CUDA_MODULE_H_
#define ANYSHARD_KERNELS_CUDA_MODULE_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/device.h"

namespace anyshard {

// A GPU, or one of `parts` equal shares of it that count as GPUs of their own.
struct GpuShare {
  int index = 0;
  int part = 0;
  int parts = 1;
};

inline Gpu PartOf(Gpu gpu, GpuShare share) {
  if (share.parts == 1) return gpu;
  absl::StrAppend(&gpu.uuid, "/", share.part);
  gpu.total_bytes /= share.parts;
  gpu.free_bytes /= share.parts;
  gpu.bytes_per_second /= share.parts;
  return gpu;
}

inline absl::Status CheckCapability(const Gpu& gpu) {
  if (gpu.capability >= 80) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("GPU ", gpu.index, " (", gpu.name, ") is sm_",
                   gpu.capability, ", and sm_80 or later is needed"));
}

class CudaModule {
 public:
  // The visible GPUs, of which there is at least one. It makes no context, and
  // so takes all memory to be free.
  virtual absl::StatusOr<std::vector<Gpu>> ListGpus() const = 0;

  // Once in a process, before ListGpus or anything else starts threads: this
  // sets NCCL's environment.
  virtual absl::StatusOr<std::unique_ptr<Device>> OpenGpu(
      GpuShare share) const = 0;

 protected:
  ~CudaModule() = default;
};

}  // namespace anyshard

// The module's entry. C++ types cross the boundary, so it gives null unless
// `build` is its own ANYSHARD_BUILD_ID.
extern "C" const anyshard::CudaModule* AnyshardCudaModule(const char* build);

#endif  // ANYSHARD_KERNELS_CUDA_MODULE_H_
