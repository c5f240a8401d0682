// Writes JSON straight into a string, several times faster than building a
// document and dumping it. The caller writes the brackets.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_JSON_TEXT_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_JSON_TEXT_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace anyshard::api {

// Returns a JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string Quoted(absl::string_view text);

// Appends one list item or object member, made of `pieces`, after a comma
// unless `out` is empty or has just opened a bracket.
template <typename... Pieces>
void AppendItem(std::string& out, const Pieces&... pieces) {
  if (!out.empty() && out.back() != '[' && out.back() != '{') out += ',';
  absl::StrAppend(&out, pieces...);
}

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_JSON_TEXT_H_
