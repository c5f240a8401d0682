#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_DETOKENIZER_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_DETOKENIZER_H_

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/text/tokenizer/tokenizer.h"

namespace anyshard::text {

// Turns the tokens of one completion into text as they arrive, in constant time
// per token. Every chunk is valid UTF-8, and together they are what
// Tokenizer::Decode adds to the prompt's text. So a completion keeps its
// leading space, and may finish a character that the prompt began.
//
// One thing differs from `tokenizers`. When a run of SentencePiece byte tokens
// goes wrong, that library replaces all its bytes by U+FFFD; here, characters
// that were complete by then have been sent, and stay.
//
// For use by one thread at a time.
class Detokenizer {
 public:
  // `tokenizer` must outlive this object; `prompt` need not.
  Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
              bool skip_special_tokens);

  // Returns the text that `id` completes, which may be none.
  std::string Push(int32_t id);

  // Ends the text, and returns U+FFFD if it stops inside a character.
  std::string Finish();

 private:
  // Moves to `text` what is decided of the pending bytes, or if `last` all.
  void Drain(bool last, std::string& text);
  std::string StripStart(std::string text);

  const TokenizerParts* parts_;
  bool skip_special_tokens_;
  int strips_left_;
  bool is_first_ = true;
  bool in_byte_run_ = false;
  bool byte_run_broken_ = false;
  std::string pending_;  // The start of a character.
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_DETOKENIZER_H_
