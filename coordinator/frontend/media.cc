#include "coordinator/frontend/media.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"

namespace anyshard::frontend {
namespace {

// Of SGLang, vLLM, llama.cpp, Ollama and OpenAI.
constexpr const char* kMediaFields[] = {
    "image_data",      "video_data", "audio_data", "multi_modal_data",
    "multimodal_data", "images",     "videos",     "audio"};

absl::Status RefuseFields(const Json& object, const std::string& place) {
  for (const char* name : kMediaFields) {
    const auto field = object.find(name);
    if (field == object.end() || field->empty() || *field == "" ||
        *field == false)
      continue;
    return absl::InvalidArgumentError(
        absl::StrCat(place, name,
                     " is not supported: this server takes and gives no "
                     "images, audio or video, only text"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RefuseMedia(const Json& request) {
  RETURN_IF_ERROR(RefuseFields(request, ""));
  if (const auto prompt = request.find("prompt"); prompt != request.end())
    RETURN_IF_ERROR(RefuseFields(*prompt, "prompt."));
  const auto messages = request.find("messages");
  if (messages == request.end() || !messages->is_array())
    return absl::OkStatus();
  for (size_t i = 0; i < messages->size(); ++i)
    RETURN_IF_ERROR(
        RefuseFields((*messages)[i], absl::StrCat("messages[", i, "].")));
  return absl::OkStatus();
}

}  // namespace anyshard::frontend
