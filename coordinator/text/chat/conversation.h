#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::chat {

// A chat, as every API converts it, and as templates and output parsers read
// it. Copies are cheap, share their values, and may be read by several threads.
struct Conversation {
  // Owns all that the other members refer to.
  std::shared_ptr<const jinja::Arena> arena;

  // In the form of OpenAI's chat requests, which is the one that templates
  // know. Keys keep their order and integers their digits, since both show in a
  // prompt. Both are checked when they are rendered.
  jinja::Value messages;
  jinja::Value tools;
  bool may_call_tools = true;  // Otherwise the tools are only shown.

  // At most one of these two is set.
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  std::optional<absl::string_view> reasoning_effort;
  jinja::Value template_variables;  // A dict, or nothing.
};

// Converts the body of an OpenAI chat request, an object that `arena` owns.
// Reads only messages, tools, tool_choice, chat_template_kwargs,
// add_generation_prompt, continue_final_message and reasoning_effort. Errors
// are InvalidArgument, and name the field.
absl::StatusOr<Conversation> ConversationOf(
    jinja::Value request, std::shared_ptr<const jinja::Arena> arena);

// The same from the text of that body.
absl::StatusOr<Conversation> ParseConversation(absl::string_view request_json);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_CONVERSATION_H_
