#ifndef ANYSHARD_KERNELS_CUDA_GRAPHS_H_
#define ANYSHARD_KERNELS_CUDA_GRAPHS_H_

#include <cuda_runtime.h>

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/context.h"

namespace anyshard::cuda {

// Backend::Repeat. Work is queued as usual the first time, when libraries load
// their kernels and NCCL connects. The second time it becomes a CUDA graph.
class Graphs {
 public:
  // Beyond so many keys, the one unused for longest is forgotten. Drivers
  // before 550 take 64 KiB of device memory for each kernel in a graph.
  static constexpr int kMostKeys = 64;

  explicit Graphs(Context& context) : context_(context) {}
  Graphs(const Graphs&) = delete;
  Graphs& operator=(const Graphs&) = delete;
  ~Graphs() { Forget(); }

  absl::Status Repeat(uint64_t key, absl::FunctionRef<absl::Status()> queue);
  // Launches that are under way run to their end.
  void Forget();
  bool empty() const { return entries_.empty(); }
  int64_t replays() const { return replays_; }

  // See CudaBackend::CountSent.
  void CountSent(int64_t bytes) { bytes_sent_ += bytes; }
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  struct Entry {
    cudaGraphExec_t graph = nullptr;
    uint64_t last_use = 0;
    int64_t bytes_sent = 0;
  };

  absl::StatusOr<cudaGraphExec_t> Capture(
      absl::FunctionRef<absl::Status()> queue);
  void Destroy(const Entry& entry);
  int64_t Captured() const;

  Context& context_;
  std::map<uint64_t, Entry> entries_;
  int64_t most_captured_ = kMostKeys;  // Lower once memory has run out.
  uint64_t uses_ = 0;
  int64_t replays_ = 0;
  int64_t bytes_sent_ = 0;
};

}  // namespace anyshard::cuda

#endif  // ANYSHARD_KERNELS_CUDA_GRAPHS_H_
