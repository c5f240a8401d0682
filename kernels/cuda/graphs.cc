#include "kernels/cuda/graphs.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "kernels/cuda/status.h"

namespace anyshard::cuda {

absl::Status Graphs::Repeat(uint64_t key,
                            absl::FunctionRef<absl::Status()> queue) {
  if (!entries_.contains(key)) {
    if (entries_.size() == kMostKeys) {
      const auto oldest = std::ranges::min_element(
          entries_, {},
          [](const auto& entry) { return entry.second.last_use; });
      Destroy(oldest->second);
      entries_.erase(oldest);
    }
    entries_[key].last_use = ++uses_;
    return queue();
  }
  // No reference is held across `queue`, in which a collective that fails may
  // have everything forgotten.
  Entry entry = entries_[key];
  if (entry.graph == nullptr) {
    if (Captured() >= most_captured_) return queue();
    const int64_t before = bytes_sent_;
    absl::StatusOr<cudaGraphExec_t> graph = Capture(queue);
    // Peers have to replay the same steps, so a rank that has any cannot do
    // without. Half the room is left to kernels that have yet to be loaded.
    if (absl::IsResourceExhausted(graph.status()) && !context_.has_peers()) {
      most_captured_ = Captured() / 2;
      Forget();
      return queue();
    }
    ASSIGN_OR_RETURN(entry.graph, std::move(graph));
    entry.bytes_sent = bytes_sent_ - before;
  } else {
    bytes_sent_ += entry.bytes_sent;
  }
  entry.last_use = ++uses_;
  entries_[key] = entry;
  ++replays_;
  return CUDA_STATUS(cudaGraphLaunch(entry.graph, context_.stream()));
}

absl::StatusOr<cudaGraphExec_t> Graphs::Capture(
    absl::FunctionRef<absl::Status()> queue) {
  // Other threads, such as NCCL's, may go on using the runtime.
  RETURN_IF_ERROR(CUDA_STATUS(cudaStreamBeginCapture(
      context_.stream(), cudaStreamCaptureModeThreadLocal)));
  absl::Status earlier = context_.TakeStatus();
  absl::Status status = queue();
  // A graph that lacks an operation must not be kept.
  status.Update(context_.TakeStatus());
  context_.Check(std::move(earlier));

  cudaGraph_t captured = nullptr;
  status.Update(
      CUDA_STATUS(cudaStreamEndCapture(context_.stream(), &captured)));
  cudaGraphExec_t graph = nullptr;
  if (status.ok())
    status = CUDA_STATUS(cudaGraphInstantiateWithFlags(&graph, captured, 0));
  if (captured != nullptr)
    context_.Check(CUDA_STATUS(cudaGraphDestroy(captured)));
  if (!status.ok()) return status;
  return graph;
}

void Graphs::Destroy(const Entry& entry) {
  if (entry.graph != nullptr)
    context_.Check(CUDA_STATUS(cudaGraphExecDestroy(entry.graph)));
}

int64_t Graphs::Captured() const {
  return std::ranges::count_if(entries_, [](const auto& entry) {
    return entry.second.graph != nullptr;
  });
}

void Graphs::Forget() {
  for (const auto& [key, entry] : entries_) Destroy(entry);
  entries_.clear();
}

}  // namespace anyshard::cuda
