// Reads tiktoken.model, which Kimi's checkpoints have instead of
// tokenizer.json.

#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TIKTOKEN_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TIKTOKEN_H_

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/text/tokenizer/tokenizer_json.h"

namespace anyshard::text {

// Returns the tokenizer in `folder` as a tokenizer.json would describe it. The
// file has only the vocabulary, and tokenizer_config.json names the tokens that
// follow. The rest is in the publisher's code, so any other tokenizer_class
// than Kimi's is Unimplemented.
absl::StatusOr<TokenizerJson> ReadTiktoken(const std::string& folder);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TIKTOKEN_H_
