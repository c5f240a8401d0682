// The one way JSON enters the program. Include "nlohmann/json.hpp" as well to
// look inside a value; it is slow to compile, so headers do not.

#ifndef ANYSHARD_COMMON_BASE_JSON_H_
#define ANYSHARD_COMMON_BASE_JSON_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/base/units.h"
#include "nlohmann/json_fwd.hpp"

namespace anyshard {

// Objects keep their keys sorted, so look-up is logarithmic whatever the input.
using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 64;
inline constexpr int64_t kMaxConfigBytes = 16 * kMiB;

// Parses a JSON document, with or without a byte-order mark, nested at most
// kMaxJsonDepth deep. Errors begin with `name` and give line and column.
absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view name);

// Reads a file as ReadTextFile does, and parses the object that it must hold.
// NotFound if absent. Also takes Python's NaN and Infinity, which it writes as
// transformers does: {"__float__": "NaN"}.
absl::StatusOr<Json> ReadJsonObject(const std::string& path, int64_t max_bytes);

// Writes compact JSON. Invalid UTF-8 in strings becomes U+FFFD.
std::string DumpJson(const Json& value);

// Replaces invalid UTF-8 by U+FFFD, as a string in a wire message needs.
std::string ToValidUtf8(absl::string_view text);

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_JSON_H_
