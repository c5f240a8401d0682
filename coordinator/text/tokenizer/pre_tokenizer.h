#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_PRE_TOKENIZER_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_PRE_TOKENIZER_H_

#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/base/json_field.h"

namespace anyshard::text {

// The "pre_tokenizer" stage of tokenizer.json: cuts text into the words within
// which the model merges, and spells them as its vocabulary does.
class PreTokenizer {
 public:
  struct Piece {
    absl::string_view text;
    bool starts_input = false;  // Nothing precedes it, not even an added token.
  };
  using Sink = absl::FunctionRef<absl::Status(Piece)>;
  using Step = std::function<absl::Status(Piece, Sink)>;

  // Errors are recorded in `config`.
  explicit PreTokenizer(const JsonField& config);

  // Passes each word to `sink`, in order, until it fails. No word is empty, and
  // none outlives that call.
  absl::Status Split(Piece piece, Sink sink) const {
    return RunFrom(0, piece, sink);
  }

 private:
  absl::Status RunFrom(size_t step, Piece piece, Sink sink) const;

  std::vector<Step> steps_;
};

enum class PrependScheme { kAlways, kFirst, kNever };

// Reads the scheme of a Metaspace step, which the decoder has as well.
PrependScheme ReadPrependScheme(const JsonField& step);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_PRE_TOKENIZER_H_
