// Tools under a template that never mentions them. They are described in the
// system turn, and calls and their results become the text of the assistant's
// and the user's messages. Calls have the form of ToolCallFormat::kHermes.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_PLAIN_TOOLS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_PLAIN_TOOLS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/message_style.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

// The template that describes the tools, which has all of the format's tags.
absl::string_view PlainToolsSource();

// `style` for a template that is to see no calls, whatever it makes of them.
MessageStyle StyleForPlainTools(MessageStyle style);

// Takes messages that were prepared in such a style, and a list of tools or
// none. Has the errors of jinja::Template::Render.
absl::StatusOr<std::vector<jinja::Value>> WithPlainTools(
    jinja::Value::Items messages, jinja::Value tools, const MessageStyle& style,
    jinja::Arena& arena);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_PLAIN_TOOLS_H_
