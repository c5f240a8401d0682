// Where tokens stand in the text of a completion, counted in characters. A
// token that adds nothing to the text, such as a BOS, stands where the next
// begins.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_TEXT_OFFSETS_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_TEXT_OFFSETS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/tokenizer/detokenizer.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace anyshard::api {

int64_t CountCharacters(absl::string_view text);

// Follows a text that is decoded from tokens.
class DecodedOffsets {
 public:
  // The text goes on from `prompt`, and its first character has `offset`.
  DecodedOffsets(const text::Tokenizer& tokenizer,
                 std::span<const int32_t> prompt, bool skip_special_tokens,
                 int64_t offset)
      : tokenizer_(tokenizer),
        detokenizer_(tokenizer, prompt, skip_special_tokens),
        end_(offset) {}

  // Returns the offset of the next token.
  int64_t Push(int32_t id);

 private:
  const text::Tokenizer& tokenizer_;
  text::Detokenizer detokenizer_;
  int64_t end_;
};

// The offset of each of `ids` in the `text` from which they were encoded. They
// may decode to another text, by normalization and added or stripped spaces.
std::vector<int64_t> EncodedOffsets(const text::Tokenizer& tokenizer,
                                    absl::string_view text,
                                    std::span<const int32_t> ids,
                                    bool add_special_tokens);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_TEXT_OFFSETS_H_
