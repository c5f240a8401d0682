#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_REGEX_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_REGEX_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct pcre2_real_code_8;

namespace anyshard::text {

// A pattern from tokenizer.json. Those are written for Oniguruma; this class
// runs them on PCRE2 with the same meaning. Thread-safe.
class Regex {
 public:
  // Refuses, by name, syntax that it cannot carry over between the two.
  static absl::StatusOr<Regex> Compile(absl::string_view pattern);

  // Matches just `text`.
  static absl::StatusOr<Regex> Literal(absl::string_view text);

  // Calls `visit(begin, end)` for each match in `text`, which must be valid
  // UTF-8, from left to right until it fails.
  absl::Status ForEachMatch(
      absl::string_view text,
      absl::FunctionRef<absl::Status(size_t, size_t)> visit) const;

 private:
  Regex(std::shared_ptr<const pcre2_real_code_8> code, bool has_properties)
      : code_(std::move(code)), has_properties_(has_properties) {}

  std::shared_ptr<const pcre2_real_code_8> code_;
  bool has_properties_;
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_REGEX_H_
