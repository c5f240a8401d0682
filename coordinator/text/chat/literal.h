#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_LITERAL_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_LITERAL_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::chat {

// Takes one value, in JSON or as Python writes it, off the start of `text`, and
// returns it as JSON. Tuples become arrays. On failure `text` is unchanged.
std::optional<std::string> ConsumeLiteral(absl::string_view& text);

// Appends `text` as it stands between the quotes of a JSON string.
void AppendJsonEscaped(absl::string_view text, std::string& out);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_LITERAL_H_
