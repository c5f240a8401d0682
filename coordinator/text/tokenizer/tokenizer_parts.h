// What a Tokenizer consists of. For use within this folder.

#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_PARTS_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_PARTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/strings/string_view.h"
#include "common/base/json_field.h"
#include "coordinator/text/tokenizer/added_tokens.h"
#include "coordinator/text/tokenizer/bpe.h"
#include "coordinator/text/tokenizer/normalizer.h"
#include "coordinator/text/tokenizer/pre_tokenizer.h"
#include "coordinator/text/tokenizer/token_decoder.h"
#include "coordinator/text/tokenizer/tokenizer_json.h"

namespace anyshard::text {

struct TokenizerParts {
  struct Token {
    absl::string_view spelling;
    uint32_t bytes_index = 0;
    bool exists = false;
    bool is_special = false;
    bool is_normalized = false;
    bool is_fallback_byte = false;
  };

  // Errors are recorded in `settings`, and leave the parts unfit for use.
  TokenizerParts(const JsonField& settings, TokenizerJson& file);

  // Null if no token has this id.
  const Token* Find(int32_t id) const;

  TokenDecoder::Decoded Decode(const Token& token, bool is_first) const;

  // The model comes first, since its type is the error to report about a
  // tokenizer of another kind.
  Bpe model;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  TokenDecoder decoder;
  AddedTokens raw_tokens;         // Matched before the normalizer runs.
  AddedTokens normalized_tokens;  // Matched after it.
  std::vector<int32_t> prefix;    // The special tokens around a text.
  std::vector<int32_t> suffix;

  absl::node_hash_map<std::string, int32_t> added_ids;
  std::vector<Token> tokens;  // By id.
  StringTable bytes;          // What each adds in the middle of a text.
  int64_t max_token_bytes = 0;
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_PARTS_H_
