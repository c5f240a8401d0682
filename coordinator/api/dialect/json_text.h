// Writes JSON straight into a string, several times faster than building a
// document and dumping it. The caller writes the brackets.

#ifndef ANYSHARD_COORDINATOR_API_DIALECT_JSON_TEXT_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_JSON_TEXT_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/json_writer.h"

namespace anyshard::api {

using jinja::JsonText;
using jinja::Quoted;

// A finite number, which is read back as the same double and as no integer.
std::string ExactNumber(double number);

// Appends one list item or object member, made of `pieces`, after a comma
// unless `out` is empty or has just opened a bracket.
template <typename... Pieces>
void AppendItem(std::string& out, const Pieces&... pieces) {
  if (!out.empty() && out.back() != '[' && out.back() != '{') out += ',';
  absl::StrAppend(&out, pieces...);
}

// The members that name the weights behind a response of the frontend's, each
// after a comma.
template <typename Response>
std::string VersionMembers(const Response& response) {
  std::string members =
      R"(,"weight_version":)" + Quoted(response.weight_version());
  if (!response.adapter_version().empty())
    AppendItem(members, R"("adapter_version":)",
               Quoted(response.adapter_version()));
  return members;
}

// Appends a server-sent event that is named after its `type`. `members`, if
// any, begin with a comma.
template <typename... Pieces>
void AppendEvent(std::string& events, absl::string_view type,
                 const Pieces&... members) {
  absl::StrAppend(&events, "event: ", type, "\ndata: {\"type\":\"", type, "\"",
                  members..., "}\n\n");
}

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_JSON_TEXT_H_
