#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_ID_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_ID_H_

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::chat {

// An id as OpenAI writes it, or if `is_short` the nine letters and digits that
// Mistral's templates insist on.
std::string MakeCallId(uint64_t seed, bool is_short);

// `id` if it is a short one, and otherwise a short one that depends on all of
// it and on nothing else.
std::string ShortenCallId(absl::string_view id);

// Kimi's id, from which its templates take the tool's name. `number` counts the
// calls of the whole conversation.
std::string NumberedCallId(absl::string_view name, int number);

// The name within such an id, of which a model may leave out either end.
absl::string_view NameInCallId(absl::string_view id);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CALL_ID_H_
