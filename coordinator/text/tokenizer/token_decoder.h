#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_DECODER_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_DECODER_H_

#include <string>

#include "absl/strings/string_view.h"
#include "common/base/json_field.h"

namespace anyshard::text {

// The "decoder" stage of tokenizer.json, as a rule for one token at a time so
// that it can stream.
class TokenDecoder {
 public:
  struct Decoded {
    std::string bytes;
    bool is_fallback_byte = false;  // Spelled like "<0x0A>".
  };

  // Errors are recorded in `config`.
  explicit TokenDecoder(const JsonField& config);

  // `is_first` says that no token precedes this one.
  Decoded Decode(absl::string_view spelling, bool is_first) const;

  // Up to strip_count() times strip_character() is dropped from a text's start.
  absl::string_view strip_character() const { return strip_character_; }
  int strip_count() const { return strip_count_; }

 private:
  bool join_with_spaces_ = false;
  std::string space_mark_;  // What stands for a space, if anything.
  bool first_token_has_no_spaces_ = false;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  std::string strip_character_;
  int strip_count_ = 0;
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_DECODER_H_
