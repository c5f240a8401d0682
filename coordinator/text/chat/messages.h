// Checks the messages and tools of a request, and puts them in the form that
// templates expect. Errors are InvalidArgument, and name the field.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGES_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGES_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/message_style.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

absl::StatusOr<jinja::Value> PrepareMessages(jinja::Value messages,
                                             const MessageStyle& style,
                                             jinja::Arena& arena);

// Returns the tools as they are, or none if there are none.
absl::StatusOr<jinja::Value> PrepareTools(jinja::Value tools);

// Prepared tools with a string wherever gpt-oss's template needs one: a missing
// description is empty, and a default beside enum or oneOf is its JSON text.
// Nothing if that changes none of them.
std::optional<jinja::Value> WithTextFields(jinja::Value tools,
                                           jinja::Arena& arena);

absl::Status CheckMemory(const jinja::Arena& arena);

// "`field` must be `what`".
absl::Status MustBe(absl::string_view field, absl::string_view what);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGES_H_
