#include "cli/flags/adapter_flags.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/json_field.h"
#include "common/base/status.h"
#include "nlohmann/json.hpp"

namespace anyshard::cli {

absl::StatusOr<weights::NamedAdapter> ParseNamedAdapter(
    const std::string& text) {
  weights::NamedAdapter adapter;
  if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), "{")) {
    ASSIGN_OR_RETURN(const Json json, ParseJson(text, text));
    const auto either = [&](const std::string& key) {
      return std::string(
          JsonView(json)[json.contains(key) ? key : "lora_" + key].text());
    };
    adapter = {either("name"), either("path")};
  } else if (const size_t equals = text.find('=');
             equals != std::string::npos) {
    adapter = {text.substr(0, equals), text.substr(equals + 1)};
  } else {
    adapter = {text, text};
  }
  if (!adapter.name.empty() && !adapter.path.empty()) return adapter;
  return absl::InvalidArgumentError(
      text + R"( is neither NAME=PATH nor {"name": NAME, "path": PATH})");
}

}  // namespace anyshard::cli
