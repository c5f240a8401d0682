#ifndef ANYSHARD_COMMON_HUB_ENVIRONMENT_H_
#define ANYSHARD_COMMON_HUB_ENVIRONMENT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace anyshard::hub {

enum class Hub { kHuggingFace, kModelScope };

// The settings that huggingface_hub takes from environment variables. If vLLM's
// or SGLang's switch asks for ModelScope, its endpoint, token and cache.
struct HubEnvironment {
  static absl::StatusOr<HubEnvironment> Read();

  // Those that errors tell the user to set.
  struct Variables {
    const char* endpoint = "HF_ENDPOINT";
    const char* token = "HF_TOKEN";
    const char* cache = "HF_HOME";
  };

  Hub hub = Hub::kHuggingFace;
  Variables variables;
  std::string endpoint;  // Without a final slash.
  std::string token;
  std::vector<std::string> own_origins;  // To which the token may be sent.
  std::string cache;                     // Absolute.
  bool offline = false;
  bool hide_progress = false;
  int64_t metadata_timeout_s = 0;  // For a whole request.
  int64_t download_timeout_s = 0;  // For a silence within a download.
  std::string ca_file;
  std::string ca_folder;
};

}  // namespace anyshard::hub

#endif  // ANYSHARD_COMMON_HUB_ENVIRONMENT_H_
