#include "coordinator/api/anthropic/messages_request.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/api/anthropic/signature.h"

namespace anyshard::api {
namespace {

using jinja::Value;

constexpr const char* kSendAll = "send the whole conversation in messages";
constexpr const char* kRunTools =
    "declare the tools, and run them in the client";

// What needs Anthropic's own servers, with a hint for each.
constexpr std::pair<const char*, const char*> kHostedFields[] = {
    {"mcp_servers", kRunTools},
    {"container", kRunTools},
    {"compaction", "shorten the conversation in the client"},
    {"thread", kSendAll},
    {"resumption", kSendAll},
};

void RefuseHosted(const RequestField& body) {
  for (const auto& [name, hint] : kHostedFields) {
    if (body[name].AsksForSomething()) body[name].Refuse(hint);
  }
  // Which earlier thinking the model sees is up to its chat template.
  ForEachItem(body["context_management"]["edits"],
              [](const RequestField& edit) {
                if (!absl::StartsWith(edit["type"].String(), "clear_thinking"))
                  edit["type"].Refuse("shorten the conversation in the client");
              });
}

void ReadSystem(const RequestField& system, ChatBuilder& chat) {
  for (absl::string_view text : ReadTexts(system)) {
    // Claude Code begins with this line, which is not meant for the model. It
    // changes with each request, so no prefix would ever be found in the cache.
    if (absl::StartsWith(text, "x-anthropic-billing-header:")) {
      text = absl::StripLeadingAsciiWhitespace(
          text.substr(std::min(text.find('\n'), text.size())));
    }
    if (!text.empty()) chat.Continue("system").texts.push_back(text);
  }
}

void ReadToolResult(const RequestField& block, ChatBuilder& chat) {
  std::vector<absl::string_view> texts = ReadTexts(block["content"]);
  // Chat templates have no other way to say so.
  if (block["is_error"].Bool(false) || block["status"].Text() == "failed") {
    if (texts.empty()) texts.emplace_back();
    texts.front() = chat.Keep(absl::StrCat("Error: ", texts.front()));
  }
  chat.AddResult(block["tool_use_id"].String(), std::move(texts));
}

void ReadBlock(absl::string_view role, const RequestField& block,
               ChatBuilder& chat) {
  const absl::string_view type = block["type"].String();
  const auto expect_role = [&](absl::string_view expected) {
    if (role != expected)
      block.Fail(absl::StrCat("is a ", type,
                              " block, so its message must have the role ",
                              expected));
  };
  if (type == "tool_result") {
    expect_role("user");
    ReadToolResult(block, chat);
  } else if (type == "tool_use") {
    expect_role("assistant");
    if (!block["input"].is_object()) block["input"].Expected("an object");
    chat.AddCall(block["id"].String(), ReadName(block["name"]),
                 block["input"].value());
  } else if (type == "thinking") {
    expect_role("assistant");
    const std::string thinking = block["thinking"].Text();
    chat.AddReasoning(thinking.empty() ? ThinkingIn(block["signature"].Text())
                                       : thinking);
  } else if (type != "redacted_thinking") {  // Only Claude can read that.
    chat.Continue(role).texts.push_back(ReadTextPart(block));
  }
}

// As the API has it, messages in a row with one role are one turn.
void ReadTurns(const RequestField& body, ChatBuilder& chat) {
  const RequestField messages = body["messages"];
  if (messages.Size() == 0) messages.Expected("a list of at least one message");
  ForEachItem(messages, [&](const RequestField& message) {
    const absl::string_view role = message["role"].String();
    if (role != "user" && role != "assistant" && role != "system")
      message["role"].Expected("user, assistant or system");
    const RequestField content = message["content"];
    if (content.is_list()) {
      ForEachItem(content, [&](const RequestField& block) {
        ReadBlock(role, block, chat);
      });
    } else if (!content.is_string()) {
      content.Expected("a string or a list");
    } else if (role != "assistant" || !content.String().empty()) {
      chat.Continue(role).texts.push_back(content.String());
    }
  });
  if (chat.messages().empty()) return;
  // An answer at the end is one that the model is to go on with.
  const ChatBuilder::Message& last = chat.messages().back();
  if (last.role == "assistant" && last.calls.empty() && !last.texts.empty())
    chat.Set("continue_final_message", Value::Bool(true));
}

void ReadToolUse(const RequestField& body, ChatBuilder& chat) {
  ForEachItem(body["tools"], [&](const RequestField& tool) {
    if (tool["type"].present() && tool["type"].String() != "custom")
      return tool["type"].Refuse(
          "only tools with an input_schema are, which the client runs");
    const absl::string_view name = ReadName(tool["name"]);
    const RequestField schema = tool["input_schema"];
    if (!schema.present()) schema.Expected("an object");
    chat.AddTool(name, tool, schema);
  });
  const RequestField choice = body["tool_choice"];
  if (!choice.present()) return;
  const absl::string_view type = choice["type"].String();
  if (type == "tool") {
    chat.Set("tool_choice", chat.FunctionNamed(ReadName(choice["name"])));
  } else if (type == "auto" || type == "any" || type == "none") {
    chat.Set("tool_choice", Value::String(type == "any" ? "required" : type));
  } else {
    choice["type"].Expected("auto, any, tool or none");
  }
  if (choice["disable_parallel_tool_use"].Bool(false))
    chat.Set("parallel_tool_calls", Value::Bool(false));
}

// Clients that ask for no thinking expect the answer in the first block, so the
// reasoning of a model that cannot do without it is left out.
void ReadThinkingConfig(const RequestField& thinking, ChatBuilder& chat,
                        MessagesCall& call) {
  const absl::string_view type =
      thinking.present() ? thinking["type"].String() : "disabled";
  if (type != "enabled" && type != "adaptive" && type != "disabled")
    thinking["type"].Expected("enabled, adaptive or disabled");
  for (const char* name : {"thinking", "include_reasoning"})
    chat.Set(name, Value::Bool(type != "disabled"));
  call.omits_thinking = thinking["display"].Text() == "omitted";
}

void ReadMessagesCall(const RequestBody& body, MessagesCall& call) {
  ChatBuilder chat(body);
  RefuseHosted(body);
  ReadSystem(body["system"], chat);
  chat.Clear("system");
  ReadTurns(body, chat);
  ReadToolUse(body, chat);
  ReadThinkingConfig(body["thinking"], chat, call);
  const RequestField config = body["output_config"];
  // The beta had the format at the top level.
  chat.SetFormat(config["format"].present() ? config["format"]
                                            : body["output_format"]);
  if (config["effort"].present())
    chat.Set("reasoning_effort", Value::String(config["effort"].String()));
  ForEachItem(body["stop_sequences"], [](const RequestField& stop) {
    if (!stop.is_string()) stop.Expected("a string");
  });
  chat.Finish(call);
}

}  // namespace

absl::StatusOr<MessagesCall> ParseMessages(const std::string& body) {
  return ParseBody<MessagesCall>(body, ReadMessagesCall);
}

absl::Status FitToContext(int prompt_tokens, int context_tokens,
                          MessagesCall& call) {
  call.prompt_tokens = prompt_tokens;
  if (call.settings.has_truncate_prompt_tokens()) return absl::OkStatus();
  const int room = context_tokens - prompt_tokens;
  if (room < 1) {
    // Agents look for these words, and then shorten the conversation.
    return absl::InvalidArgumentError(
        absl::StrFormat("prompt is too long: %d tokens > %d maximum",
                        prompt_tokens, context_tokens - 1));
  }
  call.ends_with_context = call.settings.max_tokens() > room;
  if (call.ends_with_context) call.settings.set_max_tokens(room);
  return absl::OkStatus();
}

}  // namespace anyshard::api
