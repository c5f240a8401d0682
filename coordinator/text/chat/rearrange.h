// Rearranges prepared messages for the templates that take only some orders.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_

#include <vector>

#include "coordinator/text/chat/message_style.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

std::vector<jinja::Value> Rearrange(std::vector<jinja::Value> messages,
                                    const MessageStyle& style,
                                    jinja::Arena& arena);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_
