#include "coordinator/frontend/reply_form.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "coordinator/grammar/limits.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/jinja/json_writer.h"

namespace anyshard::frontend {
namespace {

using grammar::Form;

void SetAnswer(const v1::Constraint& constraint, Form& form) {
  if (constraint.json_object()) form.set_json_schema(R"({"type":"object"})");
  if (constraint.has_json_schema())
    form.set_json_schema(constraint.json_schema());
  if (constraint.has_regex()) form.set_regex(constraint.regex());
  if (constraint.has_grammar()) form.set_grammar(constraint.grammar());
  if (constraint.has_choice())
    *form.mutable_choice()->mutable_texts() = constraint.choice().texts();
}

bool IsStrict(jinja::Value tool) {
  // Some clients put the flag beside the function.
  return std::ranges::any_of(
      std::array{tool["function"]["strict"], tool["strict"]},
      [](jinja::Value flag) { return flag.is_bool() && flag.integer() != 0; });
}

// Those that the choice allows, each with a name.
absl::StatusOr<std::vector<jinja::Value>> CallableTools(
    const chat::Conversation& chat, const ToolChoice& choice) {
  std::vector<jinja::Value> tools;
  if (!chat.may_call_tools) return tools;
  const absl::flat_hash_set<absl::string_view> allowed(choice.names.begin(),
                                                       choice.names.end());
  absl::flat_hash_set<absl::string_view> found;
  for (const jinja::Value tool :
       chat.tools.is_list() ? chat.tools.items() : jinja::Value::Items()) {
    const jinja::Value name = tool["function"]["name"];
    if (name.is_string() &&
        (allowed.empty() || allowed.contains(name.text())) &&
        found.insert(name.text()).second)
      tools.push_back(tool);
  }
  for (const std::string& name : choice.names) {
    if (found.contains(name)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "tool_choice names %.200s, which is not among the tools", name));
  }
  if (choice.required && tools.empty())
    return absl::InvalidArgumentError(
        "tool_choice forces a call, but there are no tools");
  return tools;
}

// Without their descriptions, so that more requests share a grammar.
absl::Status SetTools(std::span<const jinja::Value> tools, Form& form) {
  constexpr size_t kMaxNameBytes = 128;
  std::string& json = *form.mutable_tools();
  for (const jinja::Value tool : tools) {
    const absl::string_view name = tool["function"]["name"].text();
    if (name.empty() || name.size() > kMaxNameBytes ||
        std::ranges::any_of(name, [](unsigned char c) {
          return c <= ' ' || absl::StrContains("\"'&<>[]{}", c);
        })) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "a call to the tool %.200s cannot be enforced: its name must have 1 "
          "to %d bytes, without spaces, quotes, brackets or &",
          name, kMaxNameBytes));
    }
    absl::StrAppend(&json, json.empty() ? "[" : ",", R"({"function":{"name":)",
                    jinja::Quoted(name), R"(,"strict":)",
                    IsStrict(tool) ? "true" : "false", R"(,"parameters":)");
    if (const jinja::Value parameters = tool["function"]["parameters"];
        parameters.is_nothing()) {
      json += R"({"properties":{}})";
    } else {
      json += jinja::JsonText(parameters);
    }
    json += "}}";
  }
  json += ']';
  return absl::OkStatus();
}

// As chat::OutputParser sees it.
Form::Start StartOf(const EncodedPrompt& prompt, chat::OutputFormat format) {
  const absl::string_view text = prompt.chat_text;
  if (chat::IsHarmony(format)) {
    const absl::string_view message =
        text.substr(std::min(text.rfind(chat::harmony::kStart), text.size()));
    const size_t body = message.find(chat::harmony::kMessage);
    if (body == message.npos) return Form::START_OF_TURN;
    return absl::StrContains(message.substr(0, body), "analysis")
               ? Form::IN_REASONING
               : Form::IN_ANSWER;
  }
  if (prompt.conversation->continue_final_message) return Form::IN_ANSWER;
  const auto ends_with = [end = absl::StripTrailingAsciiWhitespace(text)](
                             absl::string_view marker) {
    return !marker.empty() && absl::EndsWith(end, marker);
  };
  const chat::ReasoningMarkers think = chat::MarkersOf(format.reasoning);
  if (ends_with(think.open)) return Form::IN_REASONING;
  if (ends_with(think.open_answer) ||
      (think.open_answer.empty() && ends_with(think.close)))
    return Form::IN_ANSWER;
  const absl::string_view heading =
      chat::MarkersOf(format.tool_calls).new_message;
  return !heading.empty() && absl::EndsWith(text, heading)
             ? Form::IN_HEADING
             : Form::START_OF_TURN;
}

absl::Status AddChat(const EncodedPrompt& prompt, chat::OutputFormat format,
                     Form& form) {
  const ToolChoice& choice = prompt.tool_choice;
  const bool has_answer = form.answer_case() != Form::ANSWER_NOT_SET;
  ASSIGN_OR_RETURN(const std::vector<jinja::Value> tools,
                   CallableTools(*prompt.conversation, choice));
  const bool restricts = choice.required || !choice.names.empty() ||
                         std::ranges::any_of(tools, IsStrict);
  if (format.tool_calls == chat::ToolCallFormat::kNone) {
    if (restricts) {
      return absl::InvalidArgumentError(
          "tool_choice and strict cannot be enforced, since the format of this "
          "model's calls is unknown: start the server with --tool-call-parser");
    }
  } else if (!tools.empty() && (restricts || has_answer)) {
    RETURN_IF_ERROR(SetTools(tools, form));
    form.set_must_call(choice.required);
    form.set_single_call(!choice.parallel);
  }
  if (prompt.conversation->continue_final_message &&
      (has_answer || choice.required)) {
    return absl::InvalidArgumentError(
        "a message that is continued cannot be given a form or a forced call, "
        "since it has begun already");
  }
  form.set_reasoning_format(static_cast<int>(format.reasoning));
  form.set_call_format(static_cast<int>(format.tool_calls));
  form.set_start(StartOf(prompt, format));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<Form>> FormOf(const v1::GenerateRequest& request,
                                           const EncodedPrompt& prompt,
                                           chat::OutputFormat format,
                                           const weights::ServedModel& model) {
  Form form;
  SetAnswer(request.constraint(), form);
  if (prompt.conversation) RETURN_IF_ERROR(AddChat(prompt, format, form));
  if (form.answer_case() == Form::ANSWER_NOT_SET && form.tools().empty())
    return std::nullopt;
  if (!model.tokenizer.ok())
    return absl::InvalidArgumentError(
        "a constraint needs a tokenizer, and this model has none");
  if (request.stop_token_ids().empty() &&
      (request.ignore_eos() || model.generation.stop_ids.empty())) {
    return absl::InvalidArgumentError(
        "a constrained reply must be able to end: leave out ignore_eos, or "
        "give stop_token_ids");
  }
  if (form.ByteSizeLong() > grammar::kMaxFormBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the constraint is too large: with the tools' parameters it has %d "
        "bytes, but the limit is %s",
        form.ByteSizeLong(), FormatBytes(grammar::kMaxFormBytes)));
  }
  return form;
}

grammar::Vocabulary VocabularyOf(const weights::ServedModel& model,
                                 chat::OutputFormat format) {
  const text::Tokenizer& tokenizer = **model.tokenizer;
  grammar::Vocabulary vocabulary;
  // A special token would vanish from the text that was to have the form.
  for (int32_t id = 0; id < model.spec.vocabulary; ++id)
    vocabulary.add_tokens(
        tokenizer.IsSpecial(id) ? "" : std::string(tokenizer.Bytes(id)));
  const std::vector<absl::string_view> only_tokens = chat::TokenMarkers(format);
  for (const absl::string_view marker : chat::UnitMarkers(format)) {
    const std::optional<int32_t> id = tokenizer.IdOf(marker);
    if (!id || *id >= model.spec.vocabulary ||
        std::ranges::count(vocabulary.marker_ids(), *id) > 0 ||
        (!tokenizer.IsSpecial(*id) &&
         std::ranges::count(only_tokens, marker) == 0))
      continue;
    vocabulary.set_tokens(*id, std::string(marker));
    vocabulary.add_marker_ids(*id);
  }
  return vocabulary;
}

}  // namespace anyshard::frontend
