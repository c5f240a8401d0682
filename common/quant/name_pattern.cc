#include "common/quant/name_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <string>

#include "absl/strings/str_format.h"

namespace anyshard::quant {
namespace {

// Far more than any honest pattern needs for a name of some dozen characters.
constexpr char kLimit[] = "(*LIMIT_MATCH=100000)";

PCRE2_SPTR Units(absl::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

}  // namespace

absl::StatusOr<NamePattern> NamePattern::Compile(absl::string_view pattern) {
  const std::string limited = kLimit + std::string(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(Units(limited), limited.size(),
                                   PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) {
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(error, message, sizeof(message));
    return absl::InvalidArgumentError(
        absl::StrFormat("\"%.200s\" is not a regular expression: %s", pattern,
                        reinterpret_cast<const char*>(message)));
  }
  // If this fails, the interpreter does the matching.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return NamePattern(std::shared_ptr<pcre2_code>(code, pcre2_code_free));
}

bool NamePattern::MatchesStart(absl::string_view name) const {
  thread_local const std::unique_ptr<pcre2_match_data,
                                     void (*)(pcre2_match_data*)>
      match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return pcre2_match(code_.get(), Units(name), name.size(), 0, 0, match.get(),
                     nullptr) >= 0;
}

}  // namespace anyshard::quant
