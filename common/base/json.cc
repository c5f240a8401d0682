#include "common/base/json.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "nlohmann/json.hpp"

namespace anyshard {
namespace {

// Calls `visit(i)` for each position of `text` that lies outside a string.
template <typename Visit>
void ForEachOutsideStrings(absl::string_view text, Visit visit) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      visit(i);
    } else if (text[i] == '\\') {
      ++i;
    }
  }
}

bool IsTooDeep(absl::string_view text) {
  int64_t depth = 0;
  bool too_deep = false;
  ForEachOutsideStrings(text, [&](size_t i) {
    if (text[i] == '[' || text[i] == '{') too_deep |= ++depth > kMaxJsonDepth;
    if (text[i] == ']' || text[i] == '}') --depth;
  });
  return too_deep;
}

// So that no reader takes one for a number, or for an absent field.
std::string TagNonFiniteNumbers(absl::string_view text) {
  std::string out;
  size_t copied = 0;
  ForEachOutsideStrings(text, [&](size_t i) {
    if (i < copied || (text[i] != 'N' && text[i] != 'I' && text[i] != '-'))
      return;
    for (const absl::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!absl::StartsWith(text.substr(i), word)) continue;
      absl::StrAppend(&out, text.substr(copied, i - copied),
                      R"({"__float__":")", word, R"("})");
      copied = i + word.size();
    }
  });
  absl::StrAppend(&out, text.substr(copied));
  return out;
}

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view name) {
  if (IsTooDeep(text)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is nested deeper than the limit of %d levels", name,
                        kMaxJsonDepth));
  }
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    // Drop the library's "[json.exception...] " tag, and most of a long token.
    absl::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is not valid JSON: ", reason.substr(0, 240)));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::string& path,
                                    int64_t max_bytes) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, max_bytes));
  ASSIGN_OR_RETURN(Json value, ParseJson(TagNonFiniteNumbers(text), path));
  if (!value.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " must hold a JSON object, but holds a value of type ",
        value.type_name()));
  }
  return value;
}

std::string DumpJson(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string ToValidUtf8(absl::string_view text) {
  return Json::parse(DumpJson(std::string(text))).get<std::string>();
}

}  // namespace anyshard
