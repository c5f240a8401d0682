#ifndef ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REPLY_H_
#define ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REPLY_H_

#include <memory>

#include "coordinator/api/anthropic/messages_request.h"
#include "coordinator/api/dialect/reply_writer.h"

namespace anyshard::api {

// Writes a message of Anthropic's, or the events that add up to it.
std::unique_ptr<ReplyWriter> MakeMessageWriter(const MessagesCall& call);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REPLY_H_
