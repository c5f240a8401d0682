#include "coordinator/text/chat/rearrange.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/text/chat/call_id.h"

namespace anyshard::chat {
namespace {

using jinja::Arena;
using jinja::Value;

absl::string_view TextOf(Value value) {
  return value.is_string() ? value.text() : "";
}

bool HasRole(Value message, absl::string_view role) {
  return message["role"].text() == role;
}

void JoinSystemMessages(std::vector<Value>& messages, Arena& arena) {
  const auto others =
      std::stable_partition(messages.begin(), messages.end(),
                            [](Value one) { return HasRole(one, "system"); });
  if (others - messages.begin() < 2) return;
  std::string joined;
  for (const Value message : std::span(messages.begin(), others)) {
    const Value content = message["content"];
    if (!joined.empty() && content.size() > 0) joined += "\n\n";
    absl::StrAppend(&joined, TextOf(content));
    if (!content.is_list()) continue;
    for (const Value part : content.items())
      absl::StrAppend(&joined, TextOf(part["text"]));
  }
  messages[0] =
      WithEntry(messages[0], "content", arena.NewString(joined), arena);
  messages.erase(messages.begin() + 1, others);
}

// The last message stays, since the model may be asked to continue it.
void DropEmptyAnswers(std::vector<Value>& messages) {
  const Value last = messages.back();
  std::erase_if(messages, [&](Value message) {
    return HasRole(message, "assistant") && message["content"].size() == 0 &&
           TextOf(message["reasoning"]).empty() &&
           message["tool_calls"].is_nothing() &&
           message.address() != last.address();
  });
}

std::vector<Value> SplitCalls(const std::vector<Value>& messages,
                              Arena& arena) {
  std::vector<Value> split;
  for (size_t next = 0; next < messages.size();) {
    Value message = messages[next++];
    const Value calls = message["tool_calls"];
    if (!calls.is_list() || calls.size() < 2) {
      split.push_back(message);
      continue;
    }
    std::multimap<absl::string_view, Value> results;
    for (; next < messages.size() && HasRole(messages[next], "tool"); ++next)
      results.emplace(TextOf(messages[next]["tool_call_id"]), messages[next]);
    for (const Value& call : calls.items()) {
      split.push_back(
          WithEntry(message, "tool_calls", Value::List({&call, 1}), arena));
      jinja::Dict& bare = arena.NewDict();
      arena.Set(bare, "role", message["role"]);
      arena.Set(bare, "content", Value::String(""));
      message = Value::Object(bare);
      const auto result = results.lower_bound(TextOf(call["id"]));
      if (result == results.end() || result->first != TextOf(call["id"]))
        continue;
      split.push_back(result->second);
      results.erase(result);
    }
    for (const auto& [id, result] : results) split.push_back(result);
  }
  return split;
}

// A result goes with the first call that has its id and no result yet, among
// those of the last message with calls. Clients use ids again in later turns.
void NumberCalls(std::vector<Value>& messages, Arena& arena) {
  int count = 0;
  std::multimap<absl::string_view, Value> new_ids;
  for (Value& message : messages) {
    if (const Value calls = message["tool_calls"]; calls.is_list()) {
      new_ids.clear();
      std::vector<Value> numbered;
      for (const Value call : calls.items()) {
        const Value id = arena.NewString(
            NumberedCallId(call["function"]["name"].text(), count++));
        new_ids.emplace(TextOf(call["id"]), id);
        numbered.push_back(WithEntry(call, "id", id, arena));
      }
      message =
          WithEntry(message, "tool_calls", arena.NewList(numbered), arena);
    } else if (HasRole(message, "tool")) {
      const absl::string_view given = TextOf(message["tool_call_id"]);
      const auto id = new_ids.lower_bound(given);
      if (id == new_ids.end() || id->first != given) continue;
      message = WithEntry(message, "tool_call_id", id->second, arena);
      new_ids.erase(id);
    }
  }
}

}  // namespace

std::vector<Value> Rearrange(std::vector<Value> messages,
                             const MessageStyle& style, Arena& arena) {
  if (style.one_system_message) JoinSystemMessages(messages, arena);
  if (style.no_empty_answers) DropEmptyAnswers(messages);
  if (style.numbered_call_ids) NumberCalls(messages, arena);
  return style.one_call_per_message ? SplitCalls(messages, arena)
                                    : std::move(messages);
}

}  // namespace anyshard::chat
