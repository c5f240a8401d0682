#include "coordinator/text/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "coordinator/text/tokenizer/recent_characters.h"
#include "coordinator/text/unicode.h"

namespace anyshard::text {
namespace {

// Each takes a pass over all of Unicode. Kimi's pattern has four.
constexpr int kMaxIntersections = 16;

absl::Status Unsupported(absl::string_view syntax) {
  return absl::UnimplementedError(
      absl::StrCat("the regex syntax ", syntax, " is not supported"));
}

std::string ErrorText(int code) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

absl::string_view Take(absl::string_view& rest, size_t size) {
  const absl::string_view taken = rest.substr(0, size);
  rest.remove_prefix(taken.size());
  return taken;
}

absl::string_view TakeChar(absl::string_view& rest) {
  return Take(rest, rest.empty() ? 0 : ScanUtf8(rest).size);
}

// Consumes and translates what follows a backslash.
absl::StatusOr<std::string> TranslateEscape(absl::string_view& rest) {
  const absl::string_view name = TakeChar(rest);
  // PCRE2's \s would also match U+180E.
  if (name == "s") return "\\p{White_Space}";
  if (name == "S") return "\\P{White_Space}";
  if (name == "v") return "\\x0B";
  if (name == "u") return absl::StrCat("\\x{", Take(rest, 4), "}");
  if ((name == "p" || name == "P") && absl::ConsumePrefix(&rest, "{")) {
    const bool negated = absl::ConsumePrefix(&rest, "^") != (name == "P");
    const absl::string_view property = Take(rest, rest.find('}'));
    // Longer names than a general category's are scripts, by which PCRE2 alone
    // would mean the wider Script_Extensions.
    return absl::StrCat(negated ? "\\P{" : "\\p{",
                        property.size() > 2 ? "sc=" : "", property,
                        Take(rest, 1));
  }
  if (name == "x" && absl::StartsWith(rest, "{")) {
    return absl::StrCat("\\x", Take(rest, rest.find('}') + 1));
  }
  // From \x80 on, Oniguruma means a byte and PCRE2 a character.
  const bool is_ascii_code = name == "x" && !rest.empty() && rest[0] < '8';
  if (is_ascii_code || absl::StrContains("AzZdDfnrt", name) ||
      !absl::ascii_isalnum(name[0])) {
    return absl::StrCat("\\", name);
  }
  return Unsupported(absl::StrCat("\\", name));
}

// Consumes the rest of a class that has &&, and returns the operands, each as a
// class. Consumes nothing, and returns none, if the class is of another kind.
std::vector<std::string> ConsumeOperands(absl::string_view& text) {
  std::vector<std::string> operands;
  absl::string_view rest = text;
  do {
    const bool is_nested = absl::ConsumePrefix(&rest, "[");
    // Elsewhere than at the start of a class, ^ stands for itself.
    std::string members = !is_nested && absl::StartsWith(rest, "^") ? "\\" : "";
    while (!absl::StartsWith(rest, "]") && !absl::StartsWith(rest, "&&")) {
      if (rest.empty() || rest[0] == '[') return {};
      if (rest[0] == '\\') absl::StrAppend(&members, TakeChar(rest));
      absl::StrAppend(&members, TakeChar(rest));
    }
    if (members.empty() || (is_nested && !absl::ConsumePrefix(&rest, "]")))
      return {};
    operands.push_back(absl::StrCat("[", members, "]"));
  } while (absl::ConsumePrefix(&rest, "&&"));
  if (operands.size() < 2 || !absl::ConsumePrefix(&rest, "]")) return {};
  text = rest;
  return operands;
}

// The ranges of the characters that are in all of `classes`. PCRE2 has no such
// operator, and a lookahead in its place would take stack for each character of
// a word.
absl::StatusOr<std::string> Intersect(const std::vector<std::string>& classes) {
  std::string members;
  for (char32_t c = 0; c <= 0x10FFFF; ++c) {
    if (c < 0xD800 || c > 0xDFFF) AppendChar(c, members);
  }
  for (const std::string& one : classes) {
    ASSIGN_OR_RETURN(const Regex regex, Regex::Compile(one + "+"));
    std::string kept;
    RETURN_IF_ERROR(regex.ForEachMatch(members, [&](size_t begin, size_t end) {
      kept.append(members, begin, end - begin);
      return absl::OkStatus();
    }));
    members = std::move(kept);
  }
  if (members.empty()) return "\\P{Any}";
  std::string ranges;
  for (size_t at = 0; at < members.size();) {
    const uint32_t first = NextChar(members, at);
    uint32_t last = first;
    for (size_t next = at;
         next < members.size() && NextChar(members, next) == last + 1;
         at = next)
      ++last;
    absl::StrAppendFormat(&ranges, "\\x{%x}-\\x{%x}", first, last);
  }
  return ranges;
}

// Lets through only syntax whose meaning in both dialects is known.
absl::StatusOr<std::string> Translate(absl::string_view rest) {
  std::string out;
  bool in_class = false;
  int intersections = 0;
  while (!rest.empty()) {
    const absl::string_view c = TakeChar(rest);
    if (c == "\\") {
      ASSIGN_OR_RETURN(const std::string escape, TranslateEscape(rest));
      out += escape;
      continue;
    }
    absl::StrAppend(&out, c);
    if (in_class) {
      if (c == "[") return Unsupported("[ inside a class");
      if (c == "&" && absl::StartsWith(rest, "&"))
        return Unsupported("&& other than between plain classes");
      in_class = c != "]";
    } else if (c == "[") {
      if (absl::ConsumePrefix(&rest, "^")) out += '^';
      const std::vector<std::string> operands = ConsumeOperands(rest);
      in_class = operands.empty();
      if (in_class) {
        if (absl::ConsumePrefix(&rest, "]")) out += "\\]";
        continue;
      }
      intersections += static_cast<int>(operands.size()) - 1;
      if (intersections > kMaxIntersections)
        return Unsupported(
            absl::StrCat("&& more than ", kMaxIntersections, " times"));
      ASSIGN_OR_RETURN(const std::string ranges, Intersect(operands));
      absl::StrAppend(&out, ranges, "]");
    } else if (c == "(") {
      bool known = rest.empty() || (rest[0] != '?' && rest[0] != '*');
      for (const char* group : {"?:", "?i:", "?=", "?!", "?<=", "?<!", "?>"}) {
        known |= absl::StartsWith(rest, group);
      }
      if (!known) {
        const absl::string_view first = TakeChar(rest);
        return Unsupported(absl::StrCat("(", first, TakeChar(rest)));
      }
    } else if (c == "{" && absl::StartsWith(rest, ",")) {
      return Unsupported("{,n}");
    } else if (c == "}" && !rest.empty() && absl::StrContains("+?", rest[0])) {
      return Unsupported(absl::StrCat("{n}", TakeChar(rest)));
    }
  }
  return out;
}

struct Free {
  void operator()(pcre2_code* code) const { pcre2_code_free(code); }
  void operator()(pcre2_match_data* data) const { pcre2_match_data_free(data); }
  void operator()(pcre2_match_context* context) const {
    pcre2_match_context_free(context);
  }
};

}  // namespace

absl::StatusOr<Regex> Regex::Compile(absl::string_view pattern) {
  ASSIGN_OR_RETURN(const std::string translated, Translate(pattern));
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(
          reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
          PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE,
          &error, &offset, nullptr),
      Free());
  if (code == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the regex does not compile: ", ErrorText(error)));
  }
  // Where executable memory is forbidden this fails, and matching interprets.
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);
  return Regex(code, absl::StrContains(pattern, "\\p{") ||
                         absl::StrContains(pattern, "\\P{"));
}

absl::StatusOr<Regex> Regex::Literal(absl::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (absl::ascii_ispunct(c)) pattern += '\\';
    pattern += c;
  }
  return Compile(pattern);
}

absl::Status Regex::ForEachMatch(
    absl::string_view text,
    absl::FunctionRef<absl::Status(size_t, size_t)> visit) const {
  const std::optional<std::string> substitute =
      has_properties_ ? ReplaceRecentCharacters(text) : std::nullopt;
  if (substitute) text = *substitute;

  const std::unique_ptr<pcre2_match_data, Free> data(
      pcre2_match_data_create(1, nullptr));
  const std::unique_ptr<pcre2_match_context, Free> context(
      pcre2_match_context_create(nullptr));
  ANYSHARD_CHECK(data != nullptr && context != nullptr);
  // Enough steps to back out of a run as long as the text several times, and
  // too few for a pattern that backtracks exponentially.
  pcre2_set_match_limit(
      context.get(), std::min<size_t>(100'000 + 32 * text.size(), INT32_MAX));
  const PCRE2_SIZE* match = pcre2_get_ovector_pointer(data.get());

  size_t last_end = absl::string_view::npos;
  for (size_t at = 0; at < text.size();) {
    const int result = pcre2_match(
        code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
        PCRE2_NO_UTF_CHECK, data.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("a regex in tokenizer.json gave up on this text: ",
                       ErrorText(result)));
    }
    if (match[1] == last_end) {  // An empty match, right after the last one.
      NextChar(text, at);
      continue;
    }
    at = last_end = match[1];
    RETURN_IF_ERROR(visit(match[0], match[1]));
  }
  return absl::OkStatus();
}

}  // namespace anyshard::text
