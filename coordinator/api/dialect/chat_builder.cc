#include "coordinator/api/dialect/chat_builder.h"

#include "absl/strings/str_cat.h"
#include "coordinator/api/dialect/foreign_fields.h"

namespace anyshard::api {

using jinja::Value;

absl::string_view ReadTextPart(const RequestField& part) {
  const absl::string_view type = part["type"].String();
  if (type == "text" || type == "input_text" || type == "output_text")
    return part["text"].String();
  if (type == "tool_reference") return part["tool_name"].String();
  if (type == "refusal") return part["refusal"].String();
  part["type"].Refuse(
      "this server takes only text, and no images, audio, files or hosted "
      "tools");
  return "";
}

std::vector<absl::string_view> ReadTexts(const RequestField& content) {
  if (content.is_string()) return {content.String()};
  if (content.present() && !content.is_list())
    content.Expected("a string or a list");
  std::vector<absl::string_view> texts;
  ForEachItem(content, [&](const RequestField& part) {
    texts.push_back(ReadTextPart(part));
  });
  return texts;
}

absl::string_view ReadName(const RequestField& field) {
  if (field.String().empty()) field.Fail("is empty");
  return field.String();
}

ChatBuilder::ChatBuilder(const RequestBody& body)
    : body_(body), arena_(*body.arena), fields_(arena_.NewDict()) {
  for (const auto& [key, value] : body.value().dict().entries())
    arena_.Set(fields_, key, value);
}

void ChatBuilder::Set(absl::string_view name, Value value) {
  arena_.Set(fields_, name, value);
}

Value ChatBuilder::Object(
    std::initializer_list<std::pair<const char*, Value>> members) {
  jinja::Dict& dict = arena_.NewDict();
  for (const auto& [key, value] : members) {
    if (!value.is_nothing()) arena_.Set(dict, key, value);
  }
  return Value::Object(dict);
}

absl::string_view ChatBuilder::Keep(absl::string_view text) {
  return arena_.NewString(text).text();
}

ChatBuilder::Message& ChatBuilder::Start(absl::string_view role) {
  return messages_.emplace_back(Message{.role = role});
}

ChatBuilder::Message& ChatBuilder::Continue(absl::string_view role) {
  return !messages_.empty() && messages_.back().role == role ? messages_.back()
                                                             : Start(role);
}

void ChatBuilder::AddReasoning(absl::string_view text) {
  if (text.empty()) return;
  std::string& reasoning = Continue("assistant").reasoning;
  absl::StrAppend(&reasoning, reasoning.empty() ? "" : "\n", text);
}

void ChatBuilder::AddCall(absl::string_view id, absl::string_view name,
                          Value arguments) {
  const Value function =
      Object({{"name", Value::String(name)}, {"arguments", arguments}});
  Continue("assistant")
      .calls.push_back(Object({{"id", Value::String(id)},
                               {"type", Value::String("function")},
                               {"function", function}}));
}

void ChatBuilder::AddResult(absl::string_view call_id,
                            std::vector<absl::string_view> texts) {
  messages_.push_back({.role = "tool",
                       .texts = std::move(texts),
                       .call_id = Value::String(call_id)});
}

void ChatBuilder::AddTool(absl::string_view name, const RequestField& tool,
                          const RequestField& parameters) {
  const RequestField description = tool["description"];
  if (description.present() && !description.is_string())
    description.Expected("a string");
  if (parameters.present() && !parameters.is_object())
    parameters.Expected("an object");
  const Value function = Object(
      {{"name", Value::String(name)},
       {"description", description.value()},
       {"parameters", parameters.value()},
       {"strict", tool["strict"].Bool(false) ? Value::Bool(true) : Value()}});
  tools_.push_back(
      Object({{"type", Value::String("function")}, {"function", function}}));
}

Value ChatBuilder::FunctionNamed(absl::string_view name) {
  return Object({{"type", Value::String("function")},
                 {"function", Object({{"name", Value::String(name)}})}});
}

void ChatBuilder::SetFormat(const RequestField& format) {
  if (!format.present()) return;
  const absl::string_view type = format["type"].String();
  if (type == "json_schema") {
    if (!format["schema"].is_object()) format["schema"].Expected("an object");
  } else if (type != "json_object" && type != "text") {
    format["type"].Refuse("use text, json_object or json_schema");
  }
  Set("response_format", format.value());
}

Value ChatBuilder::ValueOf(const Message& message) {
  Value content =
      Value::String(message.texts.empty() ? "" : message.texts.front());
  if (message.texts.size() > 1) {
    std::vector<Value> parts;
    for (const absl::string_view text : message.texts)
      parts.push_back(Object(
          {{"type", Value::String("text")}, {"text", Value::String(text)}}));
    content = arena_.NewList(parts);
  }
  return Object(
      {{"role", Value::String(message.role)},
       {"content", content},
       {"reasoning", message.reasoning.empty()
                         ? Value()
                         : arena_.NewString(message.reasoning)},
       {"tool_calls",
        message.calls.empty() ? Value() : arena_.NewList(message.calls)},
       {"tool_call_id", message.call_id}});
}

void ChatBuilder::Finish(BlockCall& call, int64_t more_bytes) {
  if (!body_.ok()) return;
  std::vector<Value> messages;
  for (const Message& message : messages_) messages.push_back(ValueOf(message));
  Set("messages", arena_.NewList(messages));
  Set("tools", tools_.empty() ? Value::None() : arena_.NewList(tools_));
  const RequestBody chat = Translated({{Value::Object(fields_), body_.error},
                                       body_.arena,
                                       body_.bytes + more_bytes,
                                       body_.error});

  constexpr const char* kUseChat = "use /v1/chat/completions";
  if (chat["n"].AsInt(1) > 1) chat["n"].Refuse(kUseChat);
  for (const char* name :
       {"logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"}) {
    if (chat[name].AsksForSomething()) chat[name].Refuse(kUseChat);
  }
  call.model = chat["model"].Text();
  call.settings = ReadSettings(chat);
  call.prompts.push_back(ReadChatPrompt(chat));
  call.stream = chat["stream"].AsBool().value_or(false);
  call.shows_reasoning = chat["include_reasoning"].AsBool().value_or(true);
  call.parallel_calls = chat["parallel_tool_calls"].AsBool().value_or(true);
}

}  // namespace anyshard::api
