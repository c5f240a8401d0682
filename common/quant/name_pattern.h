#ifndef ANYSHARD_COMMON_QUANT_NAME_PATTERN_H_
#define ANYSHARD_COMMON_QUANT_NAME_PATTERN_H_

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct pcre2_real_code_8;

namespace anyshard::quant {

// A Python regular expression by which a config picks modules. Thread-safe.
class NamePattern {
 public:
  static absl::StatusOr<NamePattern> Compile(absl::string_view pattern);

  // As re.match. A search that backtracks beyond reason counts as no match.
  bool MatchesStart(absl::string_view name) const;

 private:
  explicit NamePattern(std::shared_ptr<const pcre2_real_code_8> code)
      : code_(std::move(code)) {}

  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_NAME_PATTERN_H_
