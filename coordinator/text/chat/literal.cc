#include "coordinator/text/chat/literal.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/json.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::chat {
namespace {

class Reader {
 public:
  explicit Reader(absl::string_view text) : rest_(text) {}

  absl::string_view rest() const { return rest_; }
  std::string& json() { return json_; }

  bool ReadValue(int depth) {
    if (depth > kMaxJsonDepth) return false;
    if (Take("[")) return ReadItems("]", depth);
    if (Take("(")) return ReadItems(")", depth);
    if (Take("{")) return ReadItems("}", depth);
    for (const char* quote : {"'''", R"(""")", "'", "\""}) {
      if (Take(quote)) return ReadString(quote);
    }
    return ReadWord() || ReadNumber();
  }

 private:
  bool Take(absl::string_view prefix) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, prefix);
  }

  absl::string_view TakeDigits() {
    size_t size = 0;
    while (size < rest_.size() && absl::ascii_isdigit(rest_[size])) ++size;
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  bool ReadItems(absl::string_view close, int depth) {
    const bool is_dict = close == "}";
    json_ += is_dict ? '{' : '[';
    for (const char* comma = ""; !Take(close); comma = ", ") {
      json_ += comma;
      if ((is_dict && !ReadKey(depth + 1)) || !ReadValue(depth + 1))
        return false;
      if (!Take(",") && !absl::StartsWith(rest_, close)) return false;
    }
    json_ += is_dict ? '}' : ']';
    return true;
  }

  bool ReadKey(int depth) {
    const size_t start = json_.size();
    if (!ReadValue(depth)) return false;
    if (json_[start] != '"') json_.insert(start, "\"") += '"';
    json_ += ": ";
    return Take(":");
  }

  bool ReadString(absl::string_view quote) {
    json_ += '"';
    while (!absl::ConsumePrefix(&rest_, quote)) {
      const bool is_escape = absl::ConsumePrefix(&rest_, "\\");
      if (rest_.empty()) return false;
      const char c = rest_[0];
      rest_.remove_prefix(1);
      if (!is_escape) {
        AppendJsonEscaped({&c, 1}, json_);
      } else if (!ReadEscape(c)) {
        return false;
      }
    }
    json_ += '"';
    return true;
  }

  bool ReadEscape(char c) {
    if (c == 'x' || c == 'U') return ReadCodePoint(c == 'x' ? 2 : 8);
    if (absl::StrContains("\"\\/bfnrtu", c)) {
      json_ += {'\\', c};
    } else if (c == '\'') {
      json_ += c;
    } else {  // As in Python, the backslash stays.
      AppendJsonEscaped(std::string{'\\', c}, json_);
    }
    return true;
  }

  bool ReadCodePoint(size_t digits) {
    uint32_t c = 0;
    if (rest_.size() < digits ||
        !absl::SimpleHexAtoi(rest_.substr(0, digits), &c) || c > 0x10FFFF)
      return false;
    rest_.remove_prefix(digits);
    if (c > 0xFFFF) {
      absl::StrAppendFormat(&json_, "\\u%04x", 0xD7C0 + (c >> 10));
      c = 0xDC00 + (c & 0x3FF);
    }
    absl::StrAppendFormat(&json_, "\\u%04x", c);
    return true;
  }

  bool ReadWord() {
    for (const absl::string_view word : {"true", "false", "null", "none"}) {
      if (!absl::StartsWithIgnoreCase(rest_, word)) continue;
      rest_.remove_prefix(word.size());
      absl::StrAppend(&json_, word == "none" ? "null" : word);
      return true;
    }
    return false;
  }

  // Keeps the digits as they are, so that none is lost to rounding.
  bool ReadNumber() {
    if (!absl::ConsumePrefix(&rest_, "+") && absl::ConsumePrefix(&rest_, "-"))
      json_ += '-';
    absl::string_view whole = TakeDigits();
    const bool has_point = absl::ConsumePrefix(&rest_, ".");
    const absl::string_view fraction = TakeDigits();
    if (whole.empty() && fraction.empty()) return false;
    whole.remove_prefix(std::min(whole.size(), whole.find_first_not_of('0')));
    absl::StrAppend(&json_, whole.empty() ? "0" : whole);
    if (has_point)
      absl::StrAppend(&json_, ".", fraction.empty() ? "0" : fraction);
    for (const char* start : {"e+", "e-", "e"}) {
      if (!absl::StartsWithIgnoreCase(rest_, start)) continue;
      rest_.remove_prefix(absl::string_view(start).size());
      absl::StrAppend(&json_, start, TakeDigits());
      break;
    }
    return true;
  }

  absl::string_view rest_;
  std::string json_;
};

}  // namespace

std::optional<std::string> ConsumeLiteral(absl::string_view& text) {
  Reader reader(text);
  jinja::Arena arena;
  // The reader leaves exponents, \u escapes and keys for JSON's rules to judge.
  if (!reader.ReadValue(0) ||
      !jinja::ValueFromJson(reader.json(), "", arena).ok())
    return std::nullopt;
  text = reader.rest();
  return std::move(reader.json());
}

void AppendJsonEscaped(absl::string_view text, std::string& out) {
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') {
      out += {'\\', c == '\n' ? 'n' : c};
    } else if (static_cast<uint8_t>(c) < ' ') {
      absl::StrAppendFormat(&out, "\\u%04x", static_cast<uint8_t>(c));
    } else {
      out += c;
    }
  }
}

}  // namespace anyshard::chat
