#include "coordinator/text/chat/plain_tools.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "coordinator/text/chat/rearrange.h"
#include "coordinator/text/jinja/template.h"

namespace anyshard::chat {
namespace {

using jinja::Arena;
using jinja::Value;

constexpr absl::string_view kDescription = R"jinja(# Tools

You can call these tools:
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}

To call one, write its name and its arguments in JSON, like this:
<tool_call>
{"name": "NAME", "arguments": {"KEY": "VALUE"}}
</tool_call>
Its result will come between <tool_response> and </tool_response>. If you need no tool, answer as usual.)jinja";

constexpr absl::string_view kAnswerWithCalls = R"jinja(
{{- content }}
{%- for call in tool_calls %}
  {{- '\n' if content or not loop.first }}
  {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
{%- endfor %})jinja";

constexpr absl::string_view kResults = R"jinja(
{%- for result in results %}
  {{- '\n' if not loop.first }}
  {{- '<tool_response>\n' + result.content + '\n</tool_response>' }}
{%- endfor %})jinja";

// A message whose text is what the template `Source` makes of `variables`.
template <const absl::string_view& Source>
absl::StatusOr<Value> Written(absl::string_view role, Value variables,
                              Arena& arena) {
  static const auto& program =
      *new jinja::Template(jinja::Template::Parse(Source).value());
  ASSIGN_OR_RETURN(const std::string text,
                   program.Render(variables.dict(), arena));
  jinja::Dict& message = arena.NewDict();
  arena.Set(message, "role", Value::String(role));
  arena.Set(message, "content", arena.NewString(text));
  return Value::Object(message);
}

absl::StatusOr<Value> WithCallsAsText(Value message, Arena& arena) {
  ASSIGN_OR_RETURN(const Value text,
                   Written<kAnswerWithCalls>("assistant", message, arena));
  jinja::Dict& answer = arena.NewDict();
  for (const auto& [key, value] : message.dict().entries()) {
    if (key.text() != "tool_calls") arena.Set(answer, key, value);
  }
  arena.Set(answer, "content", text["content"]);
  return Value::Object(answer);
}

absl::Status AddDescription(Value tools, const MessageStyle& style,
                            std::vector<Value>& messages, Arena& arena) {
  const absl::string_view role = style.no_system_role ? "user" : "system";
  ASSIGN_OR_RETURN(
      const Value description,
      Written<kDescription>(role, WithEntry({}, "tools", tools, arena), arena));
  if (messages[0]["role"].text() != role) {
    messages.insert(messages.begin(), description);
    return absl::OkStatus();
  }
  // It follows the system's own words, but precedes a user's question.
  Value both[] = {messages[0], description};
  if (style.no_system_role) std::swap(both[0], both[1]);
  messages[0] = JoinMessages(both, arena);
  return absl::OkStatus();
}

}  // namespace

absl::string_view PlainToolsSource() { return kDescription; }

MessageStyle StyleForPlainTools(MessageStyle style) {
  style.takes_parts.beside_calls = style.takes_parts.tool = false;
  return {.takes_parts = style.takes_parts,
          .has_developer_role = style.has_developer_role,
          .one_system_message = style.one_system_message,
          .no_system_role = style.no_system_role,
          .plain_tools = true,
          .results_in_call_order = true,
          .joins_user_messages = style.joins_user_messages,
          .no_empty_answers = style.no_empty_answers,
          .reasoning_efforts = style.reasoning_efforts,
          .has_thinking_mode = style.has_thinking_mode};
}

absl::StatusOr<std::vector<Value>> WithPlainTools(Value::Items messages,
                                                  Value tools,
                                                  const MessageStyle& style,
                                                  Arena& arena) {
  std::vector<Value> plain;
  const auto is_result = [](Value one) { return one["role"].text() == "tool"; };
  for (auto next = messages.begin(); next != messages.end();) {
    const auto end = std::find_if_not(next, messages.end(), is_result);
    Value message = *next;
    if (end != next) {
      const Value results =
          WithEntry({}, "results", Value::List({next, end}), arena);
      ASSIGN_OR_RETURN(message, Written<kResults>("user", results, arena));
    } else if (message["role"].text() == "assistant" &&
               message["tool_calls"].is_list()) {
      ASSIGN_OR_RETURN(message, WithCallsAsText(message, arena));
    }
    plain.push_back(message);
    next = std::max(end, next + 1);
  }
  if (tools.is_list())
    RETURN_IF_ERROR(AddDescription(tools, style, plain, arena));
  // Results may now stand beside a user's own message.
  return Rearrange(std::move(plain), style, arena);
}

}  // namespace anyshard::chat
