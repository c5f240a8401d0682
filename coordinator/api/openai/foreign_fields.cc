#include "coordinator/api/openai/foreign_fields.h"

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "coordinator/api/openai/request_fields.h"
#include "coordinator/text/json_field.h"
#include "nlohmann/json.hpp"

namespace anyshard::api {
namespace {

// Objects whose fields count as the request's own, and replace those.
constexpr const char* kWrappers[] = {"extra_body", "sampling_params",
                                     "parameters", "options",
                                     "generation_config"};

// Their name, and ours.
constexpr std::pair<const char*, const char*> kSynonyms[] = {
    {"max_new_tokens", "max_tokens"},
    {"max_output_tokens", "max_tokens"},
    {"max_tokens_to_sample", "max_tokens"},
    {"max_gen_len", "max_tokens"},
    {"n_predict", "max_tokens"},
    {"num_predict", "max_tokens"},
    {"min_new_tokens", "min_tokens"},
    {"stop_sequences", "stop"},
    {"stop_strings", "stop"},
    {"random_seed", "seed"},
    {"sampling_seed", "seed"},
    {"num_return_sequences", "n"},
    {"n_cmpl", "n"},
    {"return_full_text", "echo"},
    {"extra_key", "cache_salt"},
};

constexpr const char* kNoConstraints =
    "constrained decoding is not implemented";
constexpr const char* kLeaveOut = "leave it out";

// Parameters of OpenAI, vLLM, SGLang, llama.cpp, TGI, Ollama and Anthropic,
// with a hint for each.
constexpr std::pair<const char*, const char*> kUnimplementedFields[] = {
    {"structured_outputs", kNoConstraints},
    {"structural_tag", kNoConstraints},
    {"guided_choice", kNoConstraints},
    {"guided_grammar", kNoConstraints},
    {"guided_json", kNoConstraints},
    {"guided_regex", kNoConstraints},
    {"ebnf", kNoConstraints},
    {"grammar", kNoConstraints},
    {"json_schema", kNoConstraints},
    {"regex", kNoConstraints},
    {"allowed_token_ids", "use logit_bias"},
    {"bad_words", "use logit_bias"},
    {"logits_processors", "use logit_bias"},
    {"custom_logit_processor", "use logit_bias"},
    {"use_beam_search", "sample with n instead"},
    {"stop_regex", "use stop"},
    {"no_stop_trim", "use include_stop_str_in_output"},
    {"functions", "use tools"},
    {"function_call", "use tools"},
    {"chat_template", "start the server with --chat-template"},
    {"documents", "put them in chat_template_kwargs"},
    {"suffix", "write the model's fill-in-the-middle tokens in the prompt"},
    {"prompt_embeds", "send text or token ids"},
    {"logprob_token_ids", "use logprobs"},
    {"thinking_token_budget", kLeaveOut},
    {"repetition_detection", kLeaveOut},
    {"lora_path", "name the adapter in model"},
    {"mirostat", kLeaveOut},
    {"dry_multiplier", "use repetition_penalty or frequency_penalty"},
    {"web_search_options", kLeaveOut},
    {"thinking_budget", kLeaveOut},
    {"no_repeat_ngram_size", "use repetition_penalty or frequency_penalty"},
    {"dynatemp_range", "use temperature"},
    {"top_a", "use top_p or min_p"},
    {"xtc_probability", kLeaveOut},
    {"max_length", "use max_tokens, which leaves out the prompt"},
    {"n_probs", "use logprobs"},
    {"top_n_tokens", "use logprobs"},
    {"input_ids", "send token ids as the prompt of /v1/completions"},
    {"system", "send a message with the role system"},
    {"instructions", "send a message with the role system"},
    {"lora", "name the adapter in model"},
    {"adapter_id", "name the adapter in model"},
    {"extra_body", "put its fields at the top level"},
};

// The text of the last member called `name`, which the valid `object` has.
absl::string_view MemberText(absl::string_view object, const char* name) {
  absl::string_view found;
  size_t key = 0;
  size_t value = 0;  // Zero until the member's colon.
  int depth = 0;
  for (size_t at = 0; at < object.size(); ++at) {
    const char c = object[at];
    if (c == '"') {
      while (object[++at] != '"') at += object[at] == '\\' ? 1 : 0;
    } else if (c == '{' || c == '[') {
      if (++depth == 1) key = at + 1;
    } else if (depth == 1 && c == ':') {
      value = at + 1;
    } else if (depth == 1 && (c == ',' || c == '}')) {
      if (value > 0 && Json::parse(object.substr(key, value - 1 - key)) == name)
        found = object.substr(value, at - value);
      if (c == '}') break;
      key = at + 1;
      value = 0;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return absl::StripAsciiWhitespace(found);
}

// The text of a request and its parsed form, kept alike.
class Body {
 public:
  Body(Json& json, std::string& text) : json_(json), text_(text) {
    // The parser also stops at a null byte, whatever follows that.
    text_.resize(text_.rfind('}', text_.find('\0')) + 1);
  }

  // Valid until the field is set.
  text::JsonField operator[](const char* name) {
    return text::JsonField(json_, error_)[name];
  }
  const absl::Status& error() const { return error_; }

  void Set(const char* name, Json value) {
    AddMembers(absl::StrCat("\"", name, "\":", DumpJson(value)));
    json_[name] = std::move(value);
  }

  void Unwrap(const char* name) {
    if (!(*this)[name].is_object() || json_[name].empty()) return;
    const absl::string_view inner = MemberText(text_, name);
    AddMembers(std::string(inner.substr(1, inner.size() - 2)));
    json_.update(std::exchange(json_[name], nullptr));
  }

  // Unless the request's chat_template_kwargs has it.
  void SetTemplateFlag(const char* name, bool flag) {
    constexpr const char* kKwargs = "chat_template_kwargs";
    if ((*this)[kKwargs][name].present() || !error_.ok()) return;
    std::string kwargs = "{";
    if (AsksForSomething((*this)[kKwargs])) {
      kwargs = std::string(MemberText(text_, kKwargs));
      kwargs.back() = ',';
    }
    AddMembers(absl::StrCat("\"", kKwargs, "\":", kwargs, "\"", name,
                            "\":", flag ? "true" : "false", "}"));
    json_[kKwargs][name] = flag;
  }

 private:
  // The body has one already, or nothing would call for more.
  void AddMembers(const std::string& members) {
    text_.back() = ',';
    absl::StrAppend(&text_, members, "}");
  }

  Json& json_;
  std::string& text_;
  absl::Status error_;
};

// One spelling for those that the readers of fields take as the same.
Json Normalized(const Json& value) {
  if (value.is_array() && value.size() == 1) return Normalized(value.front());
  double number = 0;
  return value.is_string() &&
                 absl::SimpleAtod(value.get<std::string>(), &number)
             ? Json(number)
             : value;
}

// Sets our field, unless the request has it with another value.
void SetSynonym(Body& body, const text::JsonField& theirs, const char* ours) {
  const text::JsonField own = body[ours];
  const auto is_empty = [](const Json& value) {
    return value == "" || value == Json::array();
  };
  if (!theirs.present() || is_empty(*theirs.value())) return;
  if (!own.present() || is_empty(*own.value()))
    return body.Set(ours, *theirs.value());
  if (Normalized(*own.value()) != Normalized(*theirs.value()))
    theirs.Fail(
        absl::StrCat("means ", ours,
                     ", but the request has another value for that: keep one"));
}

void TranslateSampling(Body& body) {
  for (const auto& [theirs, ours] : kSynonyms) {
    const text::JsonField field = body[theirs];
    const bool is_length = absl::string_view(ours) == "max_tokens";
    // llama.cpp and Ollama say -1 or -2 for no limit.
    if (is_length && Integer(field).value_or(0) < 0) continue;
    constexpr const char* kNewerLength = "max_completion_tokens";
    SetSynonym(body, field,
               is_length && body[kNewerLength].present() ? kNewerLength : ours);
  }
  if (!Flag(body["do_sample"]).value_or(true)) body.Set("temperature", 0);
}

// Reads a switch for reasoning: a flag, or an object in the manner of Anthropic
// and Z.ai, or of OpenRouter and OpenAI.
std::optional<bool> ReadThinking(Body& body, const text::JsonField& field) {
  if (!field.is_object()) return Flag(field);
  for (const char* budget : {"budget_tokens", "max_tokens"}) {
    if (AsksForSomething(field[budget])) field[budget].Refuse(kLeaveOut);
  }
  for (const char* effort : {"effort", "reasoning_effort"})
    SetSynonym(body, field[effort], "reasoning_effort");
  if (Flag(field["exclude"]).value_or(false))
    body.Set("include_reasoning", false);
  const std::string type = Text(field["type"]);
  if (type == "enabled" || type == "disabled") return type == "enabled";
  if (!type.empty() && type != "adaptive" && type != "auto")
    field["type"].Expected("enabled, disabled or adaptive");
  return Flag(field[field["enabled"].present() ? "enabled" : "enable"]);
}

void TranslateChat(Body& body) {
  std::optional<bool> thinks;
  for (const char* name :
       {"enable_thinking", "think", "thinking", "reasoning"}) {
    const text::JsonField field = body[name];
    const std::optional<bool> flag = ReadThinking(body, field);
    if (flag && thinks && flag != thinks)
      field.Fail("contradicts another switch for reasoning: keep one");
    if (flag) thinks = flag;
  }
  // Off wins, since clients send their usual effort beside a switch.
  if (const std::string effort = Text(body["reasoning_effort"]);
      !effort.empty())
    thinks = thinks.value_or(true) && effort != "none";
  if (thinks) {
    // Templates differ in which of these they read, and the request may have
    // set one of them itself.
    for (const char* name : {"thinking", "enable_thinking"}) {
      const text::JsonField own = body["chat_template_kwargs"][name];
      if (own.present() && own.value()->is_boolean()) thinks = own.Bool(true);
    }
    for (const char* name : {"enable_thinking", "thinking"})
      body.SetTemplateFlag(name, *thinks);
  }
  // The template is stricter about types than the API.
  for (const char* name : {"add_generation_prompt", "continue_final_message"}) {
    const text::JsonField field = body[name];
    if (field.present() && !field.value()->is_boolean())
      body.Set(name, Flag(field).value_or(false));
  }
}

void RefuseUnimplemented(Body& body) {
  for (const auto& [name, hint] : kUnimplementedFields) {
    if (AsksForSomething(body[name])) body[name].Refuse(hint);
  }
  if (const text::JsonField type = body["response_format"]["type"];
      type.present() && type.String() != "text")
    type.Refuse(kNoConstraints);
  if (const text::JsonField choice = body["tool_choice"];
      choice.present() && *choice.value() != "auto" &&
      *choice.value() != "none")
    choice.Refuse(absl::StrCat(kNoConstraints, ", so use auto or none"));
  if (Integer(body["best_of"]) > Integer(body["n"]).value_or(1))
    body["best_of"].Refuse("ask for n choices with logprobs, and pick one");
  if (Integer(body["num_beams"]) > 1)
    body["num_beams"].Refuse("sample with n instead");
  if (Real(body["typical_p"]).value_or(1) != 1)
    body["typical_p"].Refuse("use top_p or min_p");
  if (Real(body["repeat_penalty"]).value_or(1) != 1)
    body["repeat_penalty"].Refuse("use repetition_penalty");
  if (!Flag(body["separate_reasoning"]).value_or(true))
    body["separate_reasoning"].Refuse("join reasoning and content yourself");
  if (const text::JsonField tokens = body["truncate"];
      tokens.present() && tokens.value()->is_number())
    tokens.Refuse("use truncate_prompt_tokens");
  if (const text::JsonField side = body["truncation_side"];
      side.present() && side.String() != "left")
    side.Refuse("prompts are truncated on the left");
  const text::JsonField modalities = body["modalities"];
  if (modalities.present() && !modalities.is_list())
    return modalities.Expected("a list");
  for (size_t i = 0; modalities.present() && i < modalities.value()->size();
       ++i) {
    if (modalities.Item(i).String() != "text")
      return modalities.Item(i).Refuse("output is text");
  }
}

}  // namespace

absl::Status TranslateForeignFields(Json& body, std::string& text) {
  Body both(body, text);
  for (const char* wrapper : kWrappers) both.Unwrap(wrapper);
  TranslateSampling(both);
  if (both["messages"].present()) TranslateChat(both);
  RefuseUnimplemented(both);
  return both.error();
}

}  // namespace anyshard::api
