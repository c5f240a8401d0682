#include "coordinator/text/chat/argument_type.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "coordinator/text/chat/literal.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::chat {
namespace {

using jinja::Kind;
using jinja::Value;

// Undefined unless `text` is JSON with nothing around it. The library would
// pass over a byte-order mark, and stop at a zero byte.
Value ParseExactly(absl::string_view text, jinja::Arena& arena) {
  if (text.empty() || !absl::ascii_isgraph(text.front()) ||
      !absl::ascii_isgraph(text.back()) || text.find('\0') != text.npos)
    return {};
  return jinja::ValueFromJson(text, "", arena).value_or(Value());
}

// JSON for anything but a string.
std::optional<std::string> ReadFreely(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  jinja::Arena arena;
  std::optional<std::string> json(text);
  if (ParseExactly(text, arena).is(Kind::kUndefined)) {
    json = ConsumeLiteral(text);
    if (!json || !text.empty()) return std::nullopt;
  }
  // Models also put numbers and arrays in quotes.
  const Value value = ParseExactly(*json, arena);
  return value.is_string() ? ReadFreely(value.text()) : json;
}

}  // namespace

std::string ArgumentType::ToJson(absl::string_view text,
                                 bool python_words) const {
  if (Allows(Kind::kString)) {
    const absl::string_view json = !python_words     ? text
                                   : text == "True"  ? "true"
                                   : text == "False" ? "false"
                                   : text == "None"  ? "null"
                                                     : text;
    jinja::Arena arena;
    const Kind kind = ParseExactly(json, arena).kind();
    if (kind != Kind::kUndefined && kind != Kind::kString && Allows(kind))
      return std::string(json);
  } else if (const std::optional<std::string> json = ReadFreely(text)) {
    if (Allows(Kind::kBool) && !Allows(Kind::kInt) &&
        (*json == "0" || *json == "1"))
      return *json == "1" ? "true" : "false";
    return *json;
  }
  std::string quoted = "\"";
  AppendJsonEscaped(text, quoted);
  return quoted + '"';
}

}  // namespace anyshard::chat
