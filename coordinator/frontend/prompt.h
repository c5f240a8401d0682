#ifndef ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_
#define ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_

#include <cstdint>
#include <optional>

#include "anyshard/v1/inference.pb.h"
#include "coordinator/text/chat/conversation.h"

namespace anyshard::frontend {

// A prompt, as any API hands it to the frontend.
struct Prompt {
  v1::Prompt message;
  // From an API that has parsed a chat already. It takes the place of the text,
  // token ids or chat of `message`.
  std::optional<chat::Conversation> conversation;
  int64_t conversation_bytes = 0;  // As it was sent.
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_
