// Reads the bodies of Anthropic's Messages API, by the rules of request_body.h.

#ifndef ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REQUEST_H_
#define ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REQUEST_H_

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/api/dialect/chat_builder.h"

namespace anyshard::api {

struct MessagesCall : BlockCall {
  bool omits_thinking = false;  // Thinking blocks have only their signature.
  // FitToContext sets these two.
  int prompt_tokens = 0;
  bool ends_with_context = false;
};

// Also for count_tokens.
absl::StatusOr<MessagesCall> ParseMessages(const std::string& body);

// Lowers max_tokens to what the context has left. The API requires that field,
// so clients send what Claude could write, whatever the model. InvalidArgument
// if the prompt leaves no room at all.
absl::Status FitToContext(int prompt_tokens, int context_tokens,
                          MessagesCall& call);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_ANTHROPIC_MESSAGES_REQUEST_H_
