#include "coordinator/text/chat/conversation.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/text/chat/messages.h"
#include "coordinator/text/jinja/from_json.h"

namespace anyshard::chat {
namespace {

using jinja::Value;

absl::StatusOr<bool> ReadFlag(Value request, absl::string_view name,
                              bool fallback) {
  if (request[name].is_nothing()) return fallback;
  if (!request[name].is_bool()) return MustBe(name, "true or false");
  return request[name].integer() != 0;
}

absl::Status CheckTemplateVariables(const Conversation& chat) {
  const Value variables = chat.template_variables;
  if (variables.is_nothing()) return absl::OkStatus();
  if (!variables.is_dict()) return MustBe("chat_template_kwargs", "an object");
  for (const auto& [key, value] : variables.dict().entries()) {
    const absl::string_view name = key.text();
    const auto differs = [given = value](bool flag) {
      return !given.is_bool() || (given.integer() != 0) != flag;
    };
    if (name == "messages" || name == "tools" ||
        (name == "add_generation_prompt" &&
         differs(chat.add_generation_prompt)) ||
        (name == "continue_final_message" &&
         differs(chat.continue_final_message))) {
      return MustBe(absl::StrCat("chat_template_kwargs.", name),
                    "given at the top level of the request instead");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Conversation> ConversationOf(
    Value request, std::shared_ptr<const jinja::Arena> arena) {
  Conversation chat = {.arena = std::move(arena),
                       .messages = request["messages"],
                       .tools = request["tools"],
                       .template_variables = request["chat_template_kwargs"]};
  const Value choice = request["tool_choice"];
  chat.may_call_tools = !choice.is_string() || choice.text() != "none";
  ASSIGN_OR_RETURN(chat.continue_final_message,
                   ReadFlag(request, "continue_final_message", false));
  ASSIGN_OR_RETURN(
      chat.add_generation_prompt,
      ReadFlag(request, "add_generation_prompt", !chat.continue_final_message));
  if (chat.continue_final_message && chat.add_generation_prompt) {
    return absl::InvalidArgumentError(
        "continue_final_message and add_generation_prompt cannot both be true");
  }
  if (const Value effort = request["reasoning_effort"]; !effort.is_nothing()) {
    if (!effort.is_string()) return MustBe("reasoning_effort", "a string");
    chat.reasoning_effort = effort.text();
  }
  RETURN_IF_ERROR(CheckTemplateVariables(chat));
  return chat;
}

absl::StatusOr<Conversation> ParseConversation(absl::string_view request_json) {
  const auto arena = std::make_shared<jinja::Arena>();
  ASSIGN_OR_RETURN(const Value request,
                   jinja::ObjectFromJson(request_json, "the request", *arena));
  return ConversationOf(request, arena);
}

}  // namespace anyshard::chat
