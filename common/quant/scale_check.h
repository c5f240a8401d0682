#ifndef ANYSHARD_COMMON_QUANT_SCALE_CHECK_H_
#define ANYSHARD_COMMON_QUANT_SCALE_CHECK_H_

#include <span>

#include "absl/status/status.h"
#include "common/checkpoint/checkpoint.h"
#include "common/quant/stored_layout.h"

namespace anyshard::quant {

// Reads the scales of `layouts`, which were found in `checkpoint`.
// InvalidArgument, naming the tensor and its file, if one of them would make a
// weight NaN or infinite.
absl::Status CheckScales(const checkpoint::Checkpoint& checkpoint,
                         std::span<const StoredLayout* const> layouts);

// The same for one tensor of E8M0 scales.
absl::Status CheckExponents(const checkpoint::Checkpoint& checkpoint,
                            const StoredPart& part);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_SCALE_CHECK_H_
