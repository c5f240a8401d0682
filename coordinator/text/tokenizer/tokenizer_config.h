// What transformers takes from the files beside tokenizer.json.

#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_CONFIG_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_CONFIG_H_

#include <string>

#include "absl/status/status.h"
#include "common/base/json.h"

namespace anyshard::text {

// Changes `settings`, the object of tokenizer.json, as AutoTokenizer does when
// it loads `folder`. It adds the tokens that only tokenizer_config.json,
// special_tokens_map.json or added_tokens.json name. And the tokenizer classes
// of Llama, Gemma, GPT-2 and Qwen put their own stages in place of the file's.
absl::Status ApplyTokenizerConfig(const std::string& folder, Json& settings);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_CONFIG_H_
