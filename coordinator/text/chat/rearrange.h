// Rearranges messages for the templates that take only some orders.

#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_

#include <cstddef>
#include <vector>

#include "coordinator/text/chat/message_style.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

// The indices of a request's `messages`, which need not be valid, in the order
// in which they are to be prepared.
std::vector<size_t> MessageOrder(jinja::Value::Items messages,
                                 const MessageStyle& style);

// The first of some prepared `messages`, with the text of them all.
jinja::Value JoinMessages(jinja::Value::Items messages, jinja::Arena& arena);

// For messages that have been prepared.
std::vector<jinja::Value> Rearrange(std::vector<jinja::Value> messages,
                                    const MessageStyle& style,
                                    jinja::Arena& arena);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_REARRANGE_H_
