#include "coordinator/text/chat/messages.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/text/chat/call_id.h"
#include "coordinator/text/chat/rearrange.h"
#include "coordinator/text/jinja/from_json.h"
#include "coordinator/text/jinja/template.h"

namespace anyshard::chat {
namespace {

using jinja::Arena;
using jinja::Dict;
using jinja::Value;

bool IsText(Value value, absl::string_view text) {
  return value.is_string() && value.text() == text;
}

absl::StatusOr<Value> PartText(Value part, const std::string& field) {
  if (part.is_string()) return part;
  const Value type = part["type"];
  if (!type.is_string())
    return MustBe(field, "an object with a type, such as \"text\"");
  const bool is_text = IsText(type, "text") || IsText(type, "input_text") ||
                       IsText(type, "output_text");
  if (!is_text && !IsText(type, "refusal") && !IsText(type, "thinking")) {
    return absl::InvalidArgumentError(
        absl::StrCat(field,
                     ".type must be \"text\": images, audio, video and files "
                     "are not supported"));
  }
  const absl::string_view key = is_text ? "text" : type.text();
  if (!part[key].is_string())
    return MustBe(absl::StrCat(field, ".", key), "a string");
  return part[key];
}

bool TakesParts(const MessageStyle::Parts& takes, Value role, bool has_calls) {
  if (IsText(role, "system") || IsText(role, "developer")) return takes.system;
  if (IsText(role, "assistant"))
    return has_calls ? takes.beside_calls : takes.assistant;
  return IsText(role, "user") ? takes.user : IsText(role, "tool") && takes.tool;
}

Value NewPart(absl::string_view type, Value text, Arena& arena) {
  Dict& part = arena.NewDict();
  arena.Set(part, "type", Value::String(type));
  arena.Set(part, type, text);
  return Value::Object(part);
}

// `content` is a string or a list of parts, and may have its reasoning already.
Value WithThinkingPart(Value content, Value reasoning, Arena& arena) {
  std::vector<Value> parts = {NewPart("thinking", reasoning, arena)};
  if (content.is_string()) {
    parts.push_back(NewPart("text", content, arena));
  } else if (IsText(content.item(0)["type"], "thinking")) {
    return content;
  } else {
    parts.insert(parts.end(), content.items().begin(), content.items().end());
  }
  return arena.NewList(parts);
}

absl::StatusOr<Value> PrepareContent(Value content, const std::string& field,
                                     bool as_parts, bool keeps_thinking,
                                     Arena& arena) {
  if (content.is_nothing()) return Value::String("");
  if (content.is_string()) return content;
  if (!content.is_list())
    return MustBe(field, "a string or a list of text parts");
  std::string joined;
  std::vector<Value> parts;
  for (size_t i = 0; i < content.size(); ++i) {
    const Value given = content.items()[i];
    ASSIGN_OR_RETURN(const Value text,
                     PartText(given, absl::StrCat(field, "[", i, "]")));
    if (!as_parts) {
      absl::StrAppend(&joined, i > 0 ? "\n" : "", text.text());
      continue;
    }
    const absl::string_view type =
        keeps_thinking && IsText(given["type"], "thinking") ? "thinking"
                                                            : "text";
    parts.push_back(NewPart(type, text, arena));
    RETURN_IF_ERROR(CheckMemory(arena));
  }
  return parts.empty() ? arena.NewString(joined) : arena.NewList(parts);
}

Value PrepareCallId(Value id, const MessageStyle& style, Arena& arena) {
  if (!style.short_call_ids) return id;
  return arena.NewString(ShortenCallId(id.is_string() ? id.text() : ""));
}

// Checks what tools and calls have in common.
absl::Status CheckFunction(Value entry, const std::string& field) {
  if (!entry.is_dict()) return MustBe(field, "an object");
  if (!entry["type"].is_nothing() && !IsText(entry["type"], "function"))
    return MustBe(field + ".type", "\"function\"");
  if (!entry["function"].is_dict())
    return MustBe(field + ".function", "an object");
  const Value name = entry["function"]["name"];
  if (!name.is_string() || name.size() == 0)
    return MustBe(field + ".function.name", "a string that is not empty");
  return absl::OkStatus();
}

absl::StatusOr<Value> PrepareArguments(Value arguments,
                                       const std::string& field, bool as_text,
                                       Arena& arena) {
  if (arguments.is_dict()) return arguments;
  if (!arguments.is_string() && !arguments.is_nothing())
    return MustBe(field, "a string that holds a JSON object");
  const absl::string_view trimmed =
      arguments.is_string() ? absl::StripAsciiWhitespace(arguments.text()) : "";
  if (trimmed.empty() || trimmed == "null") arguments = Value::String("{}");
  // A call that was cut off, or that the model got wrong, begins like this too.
  if (absl::StartsWith(trimmed, "{"))
    return as_text ? arguments : jinja::SalvageJsonObject(trimmed, arena);
  ASSIGN_OR_RETURN(const Value parsed,
                   jinja::ValueFromJson(arguments.text(), field, arena));
  if (!parsed.is_dict())
    return MustBe(field, "a string that holds a JSON object");
  return as_text ? arguments : parsed;
}

absl::StatusOr<Value> PrepareCalls(Value calls, const std::string& list_field,
                                   const MessageStyle& style, Arena& arena) {
  const bool as_text = style.arguments_are_text || style.calls_are_messages;
  if (calls.is_nothing()) return Value::List({});
  if (!calls.is_list()) return MustBe(list_field, "a list");
  std::vector<Value> prepared;
  for (const Value call : calls.items()) {
    const std::string field =
        absl::StrCat(list_field, "[", prepared.size(), "]");
    RETURN_IF_ERROR(CheckFunction(call, field));
    if (!call["id"].is_nothing() && !call["id"].is_string())
      return MustBe(field + ".id", "a string");
    ASSIGN_OR_RETURN(
        const Value arguments,
        PrepareArguments(call["function"]["arguments"],
                         field + ".function.arguments", as_text, arena));
    // Some templates print this whole, and models have learnt the name first.
    Dict& function = arena.NewDict();
    arena.Set(function, "name", call["function"]["name"]);
    arena.Set(function, "arguments", arguments);
    Dict& out = arena.NewDict();
    if (const Value id = PrepareCallId(call["id"], style, arena);
        id.is_string())
      arena.Set(out, "id", id);
    arena.Set(out, "type", Value::String("function"));
    arena.Set(out, "function", Value::Object(function));
    prepared.push_back(Value::Object(out));
  }
  return arena.NewList(prepared);
}

absl::Status AddMessage(Value message, const std::string& field,
                        const MessageStyle& style, Arena& arena,
                        std::vector<Value>& out) {
  if (!message.is_dict()) return MustBe(field, "an object");
  Value role = message["role"];
  if (!role.is_string() || role.size() == 0)
    return MustBe(field + ".role", "a string, such as \"user\"");
  for (const char* key :
       {"name", "tool_call_id", "reasoning", "reasoning_content"}) {
    if (!message[key].is_nothing() && !message[key].is_string())
      return MustBe(absl::StrCat(field, ".", key), "a string");
  }
  if (!message["function_call"].is_nothing()) {
    return absl::InvalidArgumentError(
        field + ".function_call is not supported: use tool_calls");
  }
  ASSIGN_OR_RETURN(
      const Value calls,
      PrepareCalls(message["tool_calls"], field + ".tool_calls", style, arena));
  ASSIGN_OR_RETURN(
      Value content,
      PrepareContent(message["content"], field + ".content",
                     TakesParts(style.takes_parts, role, calls.size() > 0),
                     style.takes_parts.thinking && IsText(role, "assistant"),
                     arena));
  if (style.no_text_beside_calls && calls.size() > 0)
    content = Value::String("");
  Value reasoning =
      message[message["reasoning"].is_string() ? "reasoning"
                                               : "reasoning_content"];
  const bool has_reasoning = reasoning.is_string() && reasoning.size() > 0;
  if (style.reasoning_is_a_part && has_reasoning && IsText(role, "assistant")) {
    content = WithThinkingPart(content, reasoning, arena);
  } else if (style.text_joins_reasoning && calls.size() > 0 &&
             content.size() > 0) {
    reasoning = has_reasoning ? arena.NewString(absl::StrCat(
                                    reasoning.text(), "\n", content.text()))
                              : content;
    content = Value::String("");
  }
  if (IsText(role, "developer") && !style.has_developer_role)
    role = Value::String("system");
  if (IsText(role, "tool") && style.calls_are_messages)
    role = Value::String("observation");

  const auto add = [&](Value text) -> Dict& {
    Dict& dict = arena.NewDict();
    arena.Set(dict, "role", role);
    arena.Set(dict, "content", text);
    out.push_back(Value::Object(dict));
    return dict;
  };
  if (style.calls_are_messages && calls.size() > 0) {
    if (content.size() > 0) add(content);
    for (const Value call : calls.items())
      arena.Set(add(call["function"]["arguments"]), "metadata",
                call["function"]["name"]);
    return absl::OkStatus();
  }
  Dict& prepared = add(content);
  if (calls.size() > 0) arena.Set(prepared, "tool_calls", calls);
  if (message["name"].is_string()) arena.Set(prepared, "name", message["name"]);
  if (const Value id = message["tool_call_id"];
      id.is_string() || (IsText(role, "tool") && style.short_call_ids))
    arena.Set(prepared, "tool_call_id", PrepareCallId(id, style, arena));
  if (reasoning.is_string()) {
    // Templates differ in which of these they read.
    for (const char* key : {"reasoning", "reasoning_content", "thinking"})
      arena.Set(prepared, key, reasoning);
  }
  return absl::OkStatus();
}

// Nothing if no default has to change.
std::optional<Value> WithTextDefaults(Value properties, Arena& arena) {
  if (!properties.is_dict()) return std::nullopt;
  Dict& all = arena.NewDict();
  bool changed = false;
  for (auto [name, schema] : properties.dict().entries()) {
    const Value given = schema["default"];
    if (!given.is(jinja::Kind::kUndefined) && !given.is_string() &&
        (schema["enum"].is_list() || schema["oneOf"].is_list())) {
      // A template keeps to the limits of a rendering, whatever the value is.
      static const auto& to_json = *new jinja::Template(
          jinja::Template::Parse("{{ default | tojson }}").value());
      const absl::StatusOr<std::string> text =
          to_json.Render(schema.dict(), arena);
      if (!text.ok()) return std::nullopt;
      schema = WithEntry(schema, "default", arena.NewString(*text), arena);
      changed = true;
    }
    arena.Set(all, name, schema);
  }
  return changed ? std::optional(Value::Object(all)) : std::nullopt;
}

}  // namespace

absl::Status CheckMemory(const Arena& arena) {
  if (arena.bytes() <= jinja::kMaxMemoryBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("messages take more memory than the limit of ",
                   FormatBytes(jinja::kMaxMemoryBytes)));
}

absl::Status MustBe(absl::string_view field, absl::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(field, " must be ", what));
}

absl::StatusOr<Value> PrepareMessages(Value messages, const MessageStyle& style,
                                      Arena& arena) {
  if (!messages.is_list() || messages.size() == 0)
    return MustBe("messages", "a list of at least one message");
  std::vector<Value> prepared;
  for (const size_t i : MessageOrder(messages.items(), style)) {
    RETURN_IF_ERROR(AddMessage(messages.items()[i],
                               absl::StrCat("messages[", i, "]"), style, arena,
                               prepared));
    RETURN_IF_ERROR(CheckMemory(arena));
  }
  return arena.NewList(Rearrange(std::move(prepared), style, arena));
}

absl::StatusOr<Value> PrepareTools(Value tools) {
  if (tools.is_nothing()) return Value::None();
  if (!tools.is_list()) return MustBe("tools", "a list");
  for (size_t i = 0; i < tools.size(); ++i) {
    const std::string field = absl::StrCat("tools[", i, "]");
    RETURN_IF_ERROR(CheckFunction(tools.items()[i], field));
    const Value function = tools.items()[i]["function"];
    if (!function["description"].is_nothing() &&
        !function["description"].is_string()) {
      return MustBe(field + ".function.description", "a string");
    }
    if (!function["parameters"].is_nothing() &&
        !function["parameters"].is_dict()) {
      return MustBe(field + ".function.parameters", "an object");
    }
  }
  return tools.size() > 0 ? tools : Value::None();
}

std::optional<Value> WithTextFields(Value tools, Arena& arena) {
  if (!tools.is_list()) return std::nullopt;
  std::vector<Value> all(tools.items().begin(), tools.items().end());
  bool changed = false;
  for (Value& tool : all) {
    Value function = tool["function"];
    if (function["description"].is_nothing())
      function = WithEntry(function, "description", Value::String(""), arena);
    const Value schema = function["parameters"];
    if (const auto properties = WithTextDefaults(schema["properties"], arena)) {
      function =
          WithEntry(function, "parameters",
                    WithEntry(schema, "properties", *properties, arena), arena);
    }
    if (function.address() == tool["function"].address()) continue;
    tool = WithEntry(tool, "function", function, arena);
    changed = true;
  }
  return changed ? std::optional(arena.NewList(all)) : std::nullopt;
}

}  // namespace anyshard::chat
