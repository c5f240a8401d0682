#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGE_STYLE_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGE_STYLE_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace anyshard::chat {

// Where a template departs from the usual form of messages.
struct MessageStyle {
  // Where content may stay a list of parts. Elsewhere newlines join them.
  struct Parts {
    bool system = false;
    bool user = false;
    bool assistant = false;
    bool beside_calls = false;
    bool tool = false;
    bool thinking = false;  // Otherwise such a part becomes a text part.
  };

  Parts takes_parts;
  // Otherwise the role "developer" becomes "system".
  bool has_developer_role = false;
  // GLM-4-0414's: each call is a message with the tool's name as its metadata,
  // and results have the role "observation".
  bool calls_are_messages = false;
  // The arguments of calls stay JSON text, instead of becoming objects.
  bool arguments_are_text = false;
  // All system messages are joined into one, which comes first.
  bool one_system_message = false;
  // The template refuses such a message, or leaves it out.
  bool no_system_role = false;
  // It never mentions tools, so it gets them as plain_tools.h describes.
  bool plain_tools = false;
  // Mistral's: an id has nine letters and digits.
  bool short_call_ids = false;
  // Kimi's: an id is made of the tool's name and a count.
  bool numbered_call_ids = false;
  // Llama 3's and gpt-oss's: each call has a message of its own, and its result
  // follows it.
  bool one_call_per_message = false;
  // Ministral's: reasoning is read only from a part of the content.
  bool reasoning_is_a_part = false;
  // Text beside a call is joined to the reasoning. gpt-oss's template takes
  // only one of the two, and Gemma 4's would put the text after the results.
  bool text_joins_reasoning = false;
  // Results show no id, so only their order tells which call each answers.
  bool results_in_call_order = false;
  // Where roles must alternate, a user's adjacent messages are joined, and a
  // short answer is added if the user would follow calls or their results.
  bool joins_user_messages = false;
  bool answers_after_calls = false;
  // What the template refuses is left out.
  bool no_text_beside_calls = false;
  bool no_empty_answers = false;
  // If the template would print any value, those that the model has learnt.
  std::vector<absl::string_view> reasoning_efforts;
  // MiniMax M3's: thinking is turned on and off by `thinking_mode` alone.
  bool has_thinking_mode = false;
};

// Learns the style of the template `source` by having `render` try short chats,
// each a JSON list of messages that call only the tool "probe".
MessageStyle ProbeMessageStyle(
    absl::string_view source,
    absl::FunctionRef<absl::StatusOr<std::string>(absl::string_view messages,
                                                  const MessageStyle& style)>
        render);

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_MESSAGE_STYLE_H_
