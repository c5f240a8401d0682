#include "coordinator/frontend/media.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/text/jinja/operators.h"

namespace anyshard::frontend {
namespace {

// Of SGLang, vLLM, llama.cpp, Ollama and OpenAI.
constexpr const char* kMediaFields[] = {
    "image_data",      "video_data", "audio_data", "multi_modal_data",
    "multimodal_data", "images",     "videos",     "audio"};

absl::Status RefuseFields(jinja::Value object, const std::string& place) {
  for (const char* name : kMediaFields) {
    if (!jinja::IsTrue(object[name])) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(place, name,
                     " is not supported: this server takes and gives no "
                     "images, audio or video, only text"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RefuseMedia(jinja::Value request) {
  RETURN_IF_ERROR(RefuseFields(request, ""));
  RETURN_IF_ERROR(RefuseFields(request["prompt"], "prompt."));
  const jinja::Value messages = request["messages"];
  for (size_t i = 0; messages.is_list() && i < messages.size(); ++i)
    RETURN_IF_ERROR(
        RefuseFields(messages.item(i), absl::StrCat("messages[", i, "].")));
  return absl::OkStatus();
}

}  // namespace anyshard::frontend
