#ifndef ANYSHARD_TESTS_COMMON_MODEL_SMALL_MODEL_H_
#define ANYSHARD_TESTS_COMMON_MODEL_SMALL_MODEL_H_

#include "absl/strings/string_view.h"
#include "common/model/architectures.h"

namespace anyshard::model {

// Describes a small Llama after `changes`, the members of a JSON object, have
// replaced those of its config.
absl::StatusOr<ModelSpec> SmallModel(absl::string_view changes = "");

}  // namespace anyshard::model

#endif  // ANYSHARD_TESTS_COMMON_MODEL_SMALL_MODEL_H_
