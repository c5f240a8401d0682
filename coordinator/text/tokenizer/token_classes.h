#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_CLASSES_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_CLASSES_H_

#include <cstdint>
#include <vector>

#include "coordinator/text/tokenizer/tokenizer.h"

namespace anyshard::text {

// The class of each token. Tokens are of one class if their texts differ only
// in case, accents, compatibility forms and white space around them. Classes
// are numbered in the order of their first tokens.
std::vector<int32_t> ClassifyTokens(const Tokenizer& tokenizer);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_TOKEN_CLASSES_H_
