#include "coordinator/text/tokenizer/token_classes.h"

#include <utf8proc.h>

#include <algorithm>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"

namespace anyshard::text {
namespace {

// Text as code points, after `options`.
std::u32string Decomposed(absl::string_view text, int options) {
  const auto decompose = [&](std::u32string& out) {
    return utf8proc_decompose(
        reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
        reinterpret_cast<int32_t*>(out.data()), std::ssize(out),
        static_cast<utf8proc_option_t>(options));
  };
  std::u32string out;
  out.resize(std::max<int64_t>(0, decompose(out)));
  decompose(out);
  return out;
}

std::u32string Simplified(absl::string_view text) {
  // Unicode's White_Space, but for what decomposes into a space.
  constexpr char32_t kWhiteSpace[] = U" \v\f\x85\u1680\u2028\u2029";
  std::u32string simple;
  for (const char32_t c : Decomposed(
           text, UTF8PROC_COMPAT | UTF8PROC_DECOMPOSE | UTF8PROC_STRIPMARK)) {
    if (c != ' ' && c != '\t' && c != '\r' && c != '\n') {
      simple +=
          static_cast<char32_t>(utf8proc_tolower(static_cast<int32_t>(c)));
    } else if (!simple.ends_with(U' ')) {
      simple += U' ';
    }
  }
  if (simple == U" ") return simple;
  simple.erase(0, simple.find_first_not_of(kWhiteSpace));
  simple.erase(simple.find_last_not_of(kWhiteSpace) + 1);
  return simple.empty() ? Decomposed(text, 0) : simple;
}

}  // namespace

std::vector<int32_t> ClassifyTokens(const Tokenizer& tokenizer) {
  absl::flat_hash_map<std::u32string, int32_t> numbers;
  std::vector<int32_t> classes;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const std::string text =
        tokenizer.Decode({&id, 1}, /*skip_special_tokens=*/false);
    // Part of a character has no text to go by.
    const std::u32string key = absl::StrContains(text, "\uFFFD")
                                   ? Decomposed(tokenizer.Spelling(id), 0)
                                   : Simplified(text);
    classes.push_back(
        numbers.try_emplace(key, static_cast<int32_t>(numbers.size()))
            .first->second);
  }
  return classes;
}

}  // namespace anyshard::text
