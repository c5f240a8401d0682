#ifndef ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_
#define ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "anyshard/v1/inference.pb.h"
#include "coordinator/text/chat/conversation.h"

namespace anyshard::frontend {

// What a chat demands of calls, if its conversation may call tools. Whether a
// tool is strict is in the conversation, as `tools[i].function.strict`.
struct ToolChoice {
  bool required = false;  // The reply is one call or more, after any reasoning.
  std::vector<std::string> names;  // If there are any, no other is called.
  // If false, a reply that is constrained in any of these ways ends with its
  // first call. Any other reply is left as the model writes it.
  bool parallel = true;
};

// A prompt, as any API hands it to the frontend.
struct Prompt {
  v1::Prompt message;
  // From an API that has parsed a chat already. It takes the place of the text,
  // token ids or chat of `message`.
  std::optional<chat::Conversation> conversation;
  int64_t conversation_bytes = 0;  // As it was sent.
  ToolChoice tool_choice;          // Goes with `conversation`.
};

// Converts the body of an OpenAI chat request as chat::ConversationOf does, and
// also reads parallel_tool_calls and every form of tool_choice: "none", "auto",
// "required", a function, which is then called exactly once, and
// "allowed_tools". Sets `conversation` and `tool_choice`. Errors are
// InvalidArgument, and name the field.
absl::StatusOr<Prompt> PromptOfChat(jinja::Value request,
                                    std::shared_ptr<const jinja::Arena> arena);

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_PROMPT_H_
