#ifndef ANYSHARD_COORDINATOR_TEXT_TOKENIZER_RECENT_CHARACTERS_H_
#define ANYSHARD_COORDINATOR_TEXT_TOKENIZER_RECENT_CHARACTERS_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::text {

// The regexes of `tokenizers` know Unicode 16 and PCRE2 10.42 knows 14, so they
// would split differently around recent emoji and letters. This returns `text`
// with each such character replaced by an older one of the same general
// category and length, to match against; or nothing if `text` has none.
std::optional<std::string> ReplaceRecentCharacters(absl::string_view text);

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_TOKENIZER_RECENT_CHARACTERS_H_
