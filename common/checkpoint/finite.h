#ifndef ANYSHARD_COMMON_CHECKPOINT_FINITE_H_
#define ANYSHARD_COMMON_CHECKPOINT_FINITE_H_

#include <set>
#include <string>

#include "absl/status/status.h"
#include "common/checkpoint/checkpoint.h"

namespace anyshard::checkpoint {

// Reads those of `tensors` that the checkpoint has and that are floating-point.
// InvalidArgument, naming the tensor and its file, if one holds NaN or
// infinity.
absl::Status CheckFinite(const Checkpoint& checkpoint,
                         const std::set<std::string>& tensors);

}  // namespace anyshard::checkpoint

#endif  // ANYSHARD_COMMON_CHECKPOINT_FINITE_H_
