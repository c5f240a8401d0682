#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_NORMALIZER_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_NORMALIZER_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "common/base/json_field.h"

namespace anyshard::text {

// The most that Prepend and Replace steps together may multiply a length by.
// Llama 2's come to 12.
inline constexpr double kMaxNormalizerGrowth = 64;

// The "normalizer" stage of tokenizer.json: rewrites text before it is split.
class Normalizer {
 public:
  // Errors are recorded in `config`.
  explicit Normalizer(const JsonField& config);

  bool empty() const { return steps_.empty(); }
  std::string Apply(absl::string_view text) const;

 private:
  std::vector<std::function<std::string(absl::string_view)>> steps_;
};

// Reads the pattern of a Replace step, which the decoder has as well.
std::string ReadReplacePattern(const JsonField& step);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_NORMALIZER_H_
