#include "coordinator/frontend/prompt.h"

#include <utility>

#include "common/base/status.h"
#include "coordinator/text/chat/messages.h"

namespace anyshard::frontend {
namespace {

bool IsWord(jinja::Value value, absl::string_view word) {
  return value.is_string() && value.text() == word;
}

absl::Status AddFunction(jinja::Value tool, absl::string_view field,
                         ToolChoice& choice) {
  const jinja::Value name = tool["function"]["name"];
  if (!name.is_string())
    return chat::MustBe(field, "a function with a name in function.name");
  choice.names.emplace_back(name.text());
  return absl::OkStatus();
}

absl::StatusOr<ToolChoice> ReadToolChoice(jinja::Value request) {
  ToolChoice choice;
  if (const jinja::Value parallel = request["parallel_tool_calls"];
      !parallel.is_nothing()) {
    if (!parallel.is_bool())
      return chat::MustBe("parallel_tool_calls", "true or false");
    choice.parallel = parallel.integer() != 0;
  }
  const jinja::Value given = request["tool_choice"];
  if (IsWord(given["type"], "allowed_tools")) {
    const jinja::Value mode = given["allowed_tools"]["mode"];
    const jinja::Value tools = given["allowed_tools"]["tools"];
    choice.required = IsWord(mode, "required");
    if (!choice.required && !IsWord(mode, "auto")) {
      return chat::MustBe("tool_choice.allowed_tools.mode",
                          R"("auto" or "required")");
    }
    if (!tools.is_list() || tools.size() == 0)
      return chat::MustBe("tool_choice.allowed_tools.tools", "a list of tools");
    for (const jinja::Value tool : tools.items()) {
      RETURN_IF_ERROR(
          AddFunction(tool, "each of tool_choice.allowed_tools.tools", choice));
    }
  } else if (given.is_dict()) {
    choice = {.required = true, .parallel = false};
    RETURN_IF_ERROR(AddFunction(given, "tool_choice", choice));
  } else if (IsWord(given, "required")) {
    choice.required = true;
  } else if (!given.is_nothing() && !IsWord(given, "auto") &&
             !IsWord(given, "none")) {
    return chat::MustBe("tool_choice",
                        R"("none", "auto", "required" or a function)");
  }
  return choice;
}

}  // namespace

absl::StatusOr<Prompt> PromptOfChat(jinja::Value request,
                                    std::shared_ptr<const jinja::Arena> arena) {
  Prompt prompt;
  ASSIGN_OR_RETURN(prompt.tool_choice, ReadToolChoice(request));
  ASSIGN_OR_RETURN(prompt.conversation,
                   chat::ConversationOf(request, std::move(arena)));
  return prompt;
}

}  // namespace anyshard::frontend
