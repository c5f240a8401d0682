#include "coordinator/api/dialect/json_text.h"

#include <charconv>

#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/unicode.h"

namespace anyshard::api {
namespace {

// The parser has bounded the depth.
void AppendJson(jinja::Value value, std::string& out) {
  if (value.is_list()) {
    out += '[';
    for (const jinja::Value item : value.items()) {
      AppendItem(out);
      AppendJson(item, out);
    }
    out += ']';
  } else if (value.is_dict()) {
    out += '{';
    for (const auto& [key, item] : value.dict().entries()) {
      AppendItem(out, Quoted(key.text()), ":");
      AppendJson(item, out);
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

std::string ExactNumber(double number) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), number).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string JsonText(jinja::Value value) {
  std::string out;
  AppendJson(value, out);
  return out;
}

}  // namespace anyshard::api
