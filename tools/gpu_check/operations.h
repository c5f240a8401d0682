// Single operations of a model on random data, for timing.

#ifndef ANYSHARD_TOOLS_GPU_CHECK_OPERATIONS_H_
#define ANYSHARD_TOOLS_GPU_CHECK_OPERATIONS_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/json.h"
#include "kernels/backend.h"

namespace anyshard::gpu_check {

// Has several copies of what it reads. Running them in turn keeps that out of
// the GPU's cache, as the other layers of a model would.
struct Operation {
  std::vector<std::unique_ptr<Buffer>> buffers;
  std::vector<std::unique_ptr<Matrix>> matrices;
  // If not zero, each so many matrices make a set, and the copies take turns
  // with the sets.
  int64_t set_size = 0;
  int64_t choices = 0;  // For each token, of a set.
  View out;
  std::function<void(Backend&, const MatrixSet*, int64_t copy)> queue;
};

// `sizes` has an "operation" and "copies". tools/gpu_check/sweep.py shows the
// other members of each kind. Throws if one is missing.
absl::StatusOr<Operation> MakeOperation(const Json& sizes, Backend& backend);

}  // namespace anyshard::gpu_check

#endif  // ANYSHARD_TOOLS_GPU_CHECK_OPERATIONS_H_
