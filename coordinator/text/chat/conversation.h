// Rearranges prepared messages for the templates that take only some orders.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_

#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/message_style.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

std::vector<jinja::Value> Rearrange(std::vector<jinja::Value> messages,
                                    const MessageStyle& style,
                                    jinja::Arena& arena);

// A copy of `dict` with another value for `key`.
jinja::Value WithEntry(jinja::Value dict, absl::string_view key,
                       jinja::Value value, jinja::Arena& arena);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_
