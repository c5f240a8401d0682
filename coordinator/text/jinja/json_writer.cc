#include "coordinator/text/jinja/json_writer.h"

#include "absl/strings/str_cat.h"
#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/unicode.h"

namespace anyshard::jinja {
namespace {

// The parser has bounded the depth.
void AppendCompact(Value value, std::string& out) {
  if (value.is_list()) {
    out += '[';
    for (const Value item : value.items()) {
      if (out.back() != '[') out += ',';
      AppendCompact(item, out);
    }
    out += ']';
  } else if (value.is_dict()) {
    out += '{';
    for (const auto& [key, item] : value.dict().entries()) {
      if (out.back() != '{') out += ',';
      absl::StrAppend(&out, Quoted(key.text()), ":");
      AppendCompact(item, out);
    }
    out += '}';
  } else {
    out += value.is_string() ? Quoted(value.text()) : Spelling(value);
  }
}

}  // namespace

std::string Quoted(absl::string_view text) {
  std::string out = "\"";
  while (!text.empty()) {
    const text::Utf8Prefix next = text::ScanUtf8(text);
    const absl::string_view c = text.substr(0, next.size);
    text.remove_prefix(next.size);
    if (next.kind != text::Utf8Prefix::kCharacter) {
      out += "\uFFFD";
    } else if (c == "\"" || c == "\\") {
      absl::StrAppend(&out, "\\", c);
    } else if (c == "\n") {
      out += "\\n";
    } else if (static_cast<uint8_t>(c[0]) < ' ' || c == "\xC2\x85" ||
               c == "\u2028" || c == "\u2029") {
      // Clients that use Python's splitlines end a line at the last three too.
      size_t at = 0;
      absl::StrAppend(
          &out, "\\u",
          absl::Hex(uint32_t{text::NextChar(c, at)}, absl::kZeroPad4));
    } else {
      out.append(c.data(), c.size());
    }
  }
  out += '"';
  return out;
}

std::string JsonText(Value value) {
  std::string out;
  AppendCompact(value, out);
  return out;
}

}  // namespace anyshard::jinja
