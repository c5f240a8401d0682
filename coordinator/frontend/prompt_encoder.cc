#include "coordinator/frontend/prompt_encoder.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "coordinator/frontend/media.h"
#include "nlohmann/json.hpp"

namespace anyshard::frontend {
namespace {

absl::Status CheckTools(const Json& request,
                        const chat::ChatTemplate& chat_template) {
  const auto choice = request.find("tool_choice");
  if (choice != request.end() && *choice == "none") return absl::OkStatus();
  if (const auto tools = request.find("tools");
      tools != request.end() && tools->is_array() && !tools->empty() &&
      !absl::StrContains(chat_template.source(), "tools")) {
    return absl::InvalidArgumentError(
        "tools is not supported by this model's chat template, which never "
        "reads it: leave it out, set tool_choice to \"none\", or start the "
        "server with another --chat-template");
  }
  if (choice == request.end() || choice->is_null() || *choice == "auto")
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "tool_choice must be \"auto\" or \"none\": forcing a call needs "
      "constrained decoding, which is not implemented");
}

// Joins the two parts of a chat into the body of one OpenAI request.
absl::StatusOr<std::string> ChatJson(const v1::Chat& chat,
                                     const chat::ChatTemplate& chat_template) {
  const absl::string_view given =
      chat.openai_json().empty() ? absl::string_view("{}") : chat.openai_json();
  ASSIGN_OR_RETURN(const Json fields, ParseJson(given, "openai_json"));
  if (!fields.is_object())
    return absl::InvalidArgumentError("openai_json must be a JSON object");
  RETURN_IF_ERROR(RefuseMedia(fields));
  RETURN_IF_ERROR(CheckTools(fields, chat_template));
  if (chat.messages().empty()) return std::string(given);
  if (fields.contains("messages")) {
    return absl::InvalidArgumentError(
        "the chat has messages both as a list and in openai_json: keep one");
  }
  Json messages = Json::array();
  for (const v1::ChatMessage& message : chat.messages())
    messages.push_back(
        {{"role", message.role()}, {"content", message.content()}});
  // Joined as text, since the order of a tool's keys shows in the prompt.
  return absl::StrCat("{\"messages\":", DumpJson(messages),
                      fields.empty() ? "" : ",",
                      given.substr(given.find('{') + 1));
}

}  // namespace

absl::StatusOr<std::unique_ptr<PromptEncoder>> PromptEncoder::Create(
    const weights::ServedModel& model, const FrontendOptions& options) {
  std::unique_ptr<PromptEncoder> self(new PromptEncoder(model));
  auto& chat = self->template_;
  if (model.tokenizer.ok() || !options.chat_template.empty()) {
    chat = chat::ChatTemplate::Load(model.folder, options.chat_template);
  } else {
    chat = model.tokenizer.status();
  }
  if (chat.ok()) {
    self->format_ = chat::DetectOutputFormat(chat->source());
  } else if (!options.chat_template.empty()) {
    return chat.status();
  } else if (!absl::IsNotFound(chat.status())) {
    LogWarning("chats will be refused, unless you give --chat-template: %s",
               chat.status().message());
  }
  if (!options.reasoning_parser.empty()) {
    ASSIGN_OR_RETURN(self->format_.reasoning,
                     chat::ParseReasoningFormat(options.reasoning_parser));
  }
  if (!options.tool_call_parser.empty()) {
    ASSIGN_OR_RETURN(self->format_.tool_calls,
                     chat::ParseToolCallFormat(options.tool_call_parser));
  }
  if (chat.ok() && model.tokenizer.ok()) {
    self->control_tokens_.emplace(
        **model.tokenizer,
        std::vector<absl::string_view>{chat->source(), chat->plain_source()},
        self->format_);
  }
  return self;
}

absl::StatusOr<const text::Tokenizer*> PromptEncoder::tokenizer() const {
  if (model_.tokenizer.ok()) return model_.tokenizer->get();
  return absl::InvalidArgumentError(
      absl::StrCat("this model takes and gives only token ids: ",
                   model_.tokenizer.status().message()));
}

absl::StatusOr<EncodedPrompt> PromptEncoder::Encode(
    const v1::Prompt& prompt, std::optional<int> context_tokens) const {
  EncodedPrompt encoded;
  if (prompt.kind_case() == v1::Prompt::KIND_NOT_SET)
    return absl::InvalidArgumentError("the prompt is missing");
  if (prompt.has_token_ids()) {
    const auto& ids = prompt.token_ids().ids();
    encoded.ids.assign(ids.begin(), ids.end());
    RETURN_IF_ERROR(CheckTokenIds(encoded.ids, model_.spec, "the prompt"));
    return encoded;
  }

  ASSIGN_OR_RETURN(const text::Tokenizer* const words, tokenizer());
  std::string mark, marked_text;
  if (prompt.has_chat()) {
    if (!template_.ok())
      return absl::InvalidArgumentError(template_.status().message());
    ASSIGN_OR_RETURN(encoded.chat_json, ChatJson(prompt.chat(), *template_));
    mark = chat::ControlTokens::NewMark();
    ASSIGN_OR_RETURN(marked_text, template_->Render(encoded.chat_json,
                                                    *control_tokens_, mark));
    encoded.chat_text = absl::StrReplaceAll(marked_text, {{mark, ""}});
  }
  const std::string& text =
      prompt.has_chat() ? encoded.chat_text : prompt.text();
  if (context_tokens &&
      std::ssize(text) > *context_tokens * words->max_token_bytes()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "this model's maximum context length is %d tokens, but the prompt has "
        "%d bytes and no token more than %d",
        *context_tokens, text.size(), words->max_token_bytes()));
  }
  absl::StatusOr<std::vector<int32_t>> ids = words->Encode(
      prompt.has_chat() ? marked_text : text,
      prompt.has_add_special_tokens() ? prompt.add_special_tokens()
                                      : !prompt.has_chat(),
      mark);
  if (!ids.ok()) return absl::InvalidArgumentError(ids.status().message());
  encoded.ids = *std::move(ids);
  // A tokenizer may have added tokens for which the model has no row.
  RETURN_IF_ERROR(CheckTokenIds(encoded.ids, model_.spec, "the prompt"));
  return encoded;
}

std::optional<chat::OutputParser> PromptEncoder::MakeParser(
    const EncodedPrompt& prompt) const {
  if (prompt.chat_json.empty() ||
      (format_.reasoning == chat::ReasoningFormat::kNone &&
       format_.tool_calls == chat::ToolCallFormat::kNone))
    return std::nullopt;
  return chat::OutputParser(format_, prompt.chat_json, prompt.chat_text);
}

absl::Status CheckTokenIds(std::span<const int32_t> ids,
                           const model::ModelSpec& model,
                           absl::string_view field) {
  for (const int32_t id : ids) {
    if (id >= 0 && id < model.vocabulary) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("token id %d in %s is outside the vocabulary, 0 to %d",
                        id, field, model.vocabulary - 1));
  }
  return absl::OkStatus();
}

}  // namespace anyshard::frontend
