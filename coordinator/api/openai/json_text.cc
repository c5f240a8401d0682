#include "coordinator/api/openai/json_text.h"

#include "coordinator/text/unicode.h"

namespace anyshard::api {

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

}  // namespace anyshard::api
