#include "coordinator/text/chat/rearrange.h"

#include <algorithm>
#include <map>
#include <numeric>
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
  return TextOf(message["role"]) == role;
}

Value NewAnswer(absl::string_view text, Arena& arena) {
  jinja::Dict& answer = arena.NewDict();
  arena.Set(answer, "role", Value::String("assistant"));
  arena.Set(answer, "content", Value::String(text));
  return Value::Object(answer);
}

void JoinSystemMessages(std::vector<Value>& messages, Arena& arena) {
  const auto others =
      std::stable_partition(messages.begin(), messages.end(),
                            [](Value one) { return HasRole(one, "system"); });
  if (others == messages.begin()) return;
  messages[0] = JoinMessages({messages.begin(), others}, arena);
  messages.erase(messages.begin() + 1, others);
}

void JoinUserMessages(std::vector<Value>& messages, Arena& arena) {
  const auto is_user = [](Value one) { return HasRole(one, "user"); };
  std::vector<Value> joined;
  for (auto next = messages.begin(); next != messages.end();) {
    const auto end = is_user(*next)
                         ? std::find_if_not(next, messages.end(), is_user)
                         : next + 1;
    joined.push_back(JoinMessages({next, end}, arena));
    next = end;
  }
  messages = std::move(joined);
}

// To the templates that need this, a message with calls is no answer.
void AnswerAfterCalls(std::vector<Value>& messages, Arena& arena) {
  std::vector<Value> answered;
  bool has_calls = false, has_answer = false;  // Since the user last spoke.
  for (const Value message : messages) {
    if (HasRole(message, "user")) {
      if (has_calls && !has_answer) answered.push_back(NewAnswer("OK.", arena));
      has_calls = has_answer = false;
    } else if (HasRole(message, "assistant")) {
      (message["tool_calls"].is_list() ? has_calls : has_answer) = true;
    }
    answered.push_back(message);
  }
  messages = std::move(answered);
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
      message = NewAnswer("", arena);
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

Value JoinMessages(Value::Items messages, Arena& arena) {
  if (messages.size() == 1) return messages[0];
  std::string joined;
  for (const Value message : messages) {
    const Value content = message["content"];
    if (!joined.empty() && content.size() > 0) joined += "\n\n";
    absl::StrAppend(&joined, TextOf(content));
    if (!content.is_list()) continue;
    for (const Value part : content.items())
      absl::StrAppend(&joined, TextOf(part["text"]));
  }
  return WithEntry(messages[0], "content", arena.NewString(joined), arena);
}

// Within each run of results, those that name one of the calls before it change
// places among themselves. The calls may be spread over several messages.
std::vector<size_t> MessageOrder(Value::Items messages,
                                 const MessageStyle& style) {
  std::vector<size_t> order(messages.size());
  std::iota(order.begin(), order.end(), 0);
  if (!style.results_in_call_order) return order;
  std::multimap<absl::string_view, size_t> open_calls;  // With their positions.
  for (size_t next = 0; next < messages.size();) {
    if (!HasRole(messages[next], "tool")) {
      if (!HasRole(messages[next], "assistant")) open_calls.clear();
      const Value calls = messages[next++]["tool_calls"];
      for (const Value call : calls.is_list() ? calls.items() : Value::Items())
        open_calls.emplace(TextOf(call["id"]), open_calls.size());
      continue;
    }
    std::vector<size_t> places;
    std::map<size_t, size_t> by_call;
    for (; next < messages.size() && HasRole(messages[next], "tool"); ++next) {
      const absl::string_view id = TextOf(messages[next]["tool_call_id"]);
      const auto call = open_calls.lower_bound(id);
      if (call == open_calls.end() || call->first != id) continue;
      places.push_back(next);
      by_call.emplace(call->second, next);
      open_calls.erase(call);
    }
    auto place = places.begin();
    for (const auto& [position, index] : by_call) order[*place++] = index;
    open_calls.clear();
  }
  return order;
}

std::vector<Value> Rearrange(std::vector<Value> messages,
                             const MessageStyle& style, Arena& arena) {
  if (style.one_system_message) JoinSystemMessages(messages, arena);
  if (style.no_empty_answers) DropEmptyAnswers(messages);
  if (style.joins_user_messages) JoinUserMessages(messages, arena);
  if (style.answers_after_calls) AnswerAfterCalls(messages, arena);
  if (style.numbered_call_ids) NumberCalls(messages, arena);
  return style.one_call_per_message ? SplitCalls(messages, arena)
                                    : std::move(messages);
}

}  // namespace anyshard::chat
