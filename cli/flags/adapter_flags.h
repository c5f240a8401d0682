#ifndef ANYSHARD_CLI_FLAGS_ADAPTER_FLAGS_H_
#define ANYSHARD_CLI_FLAGS_ADAPTER_FLAGS_H_

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/weights/admin_options.h"

namespace anyshard::cli {

// One value of --lora-modules or --lora-paths: NAME=PATH, a JSON object as vLLM
// or SGLang takes it, or a path, which is then the name too.
absl::StatusOr<weights::NamedAdapter> ParseNamedAdapter(
    const std::string& text);

}  // namespace anyshard::cli

#endif  // ANYSHARD_CLI_FLAGS_ADAPTER_FLAGS_H_
