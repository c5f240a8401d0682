#include "coordinator/api/dialect/foreign_fields.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "coordinator/frontend/media.h"

namespace anyshard::api {
namespace {

using jinja::Value;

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

constexpr const char* kLeaveOut = "leave it out";

// Parameters of OpenAI, vLLM, SGLang, llama.cpp, TGI, Ollama and Anthropic,
// with a hint for each.
constexpr std::pair<const char*, const char*> kUnimplementedFields[] = {
    {"structural_tag", "use tools, or a grammar"},
    {"format", "use response_format"},
    {"guided_whitespace_pattern", kLeaveOut},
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

// A request whose fields are being translated.
struct Translation {
  RequestField operator[](const char* name) {
    return RequestField(Value::Object(fields), error)[name];
  }
  void Set(const char* name, Value value) { arena.Set(fields, name, value); }
  void SetAll(Value object) {
    for (const auto& [key, value] : object.dict().entries())
      arena.Set(fields, key, value);
  }

  jinja::Arena& arena;
  absl::Status& error;
  jinja::Dict& fields = arena.NewDict();
};

// One spelling for those that the readers of fields take as the same.
Value Normalized(Value value) {
  if (value.is_list() && value.size() == 1) return Normalized(value.item(0));
  double number = 0;
  return value.is_string() && absl::SimpleAtod(value.text(), &number)
             ? Value::Float(number)
             : value;
}

// No field that has a synonym takes an object.
bool AreEqual(Value a, Value b) {
  if (a.is_list() && b.is_list())
    return std::ranges::equal(a.items(), b.items(), AreEqual);
  if (a.is_number() && b.is_number() &&
      (a.is(jinja::Kind::kFloat) || b.is(jinja::Kind::kFloat)))
    return a.number() == b.number();
  return a.kind() == b.kind() && !a.is_dict() && Spelling(a) == Spelling(b);
}

// Sets our field, unless the request has it with another value.
void SetSynonym(Translation& body, const RequestField& theirs,
                const char* ours) {
  const Value own = body[ours].value();
  const auto is_empty = [](Value value) {
    return value.is_nothing() ||
           ((value.is_string() || value.is_list()) && value.size() == 0);
  };
  if (is_empty(theirs.value())) return;
  if (is_empty(own)) return body.Set(ours, theirs.value());
  if (!AreEqual(Normalized(own), Normalized(theirs.value())))
    theirs.Fail(
        absl::StrCat("means ", ours,
                     ", but the request has another value for that: keep one"));
}

void TranslateSampling(Translation& body) {
  for (const auto& [theirs, ours] : kSynonyms) {
    const RequestField field = body[theirs];
    const bool is_length = absl::string_view(ours) == "max_tokens";
    // llama.cpp and Ollama say -1 or -2 for no limit.
    if (is_length && field.AsInt().value_or(0) < 0) continue;
    constexpr const char* kNewerLength = "max_completion_tokens";
    SetSynonym(body, field,
               is_length && body[kNewerLength].present() ? kNewerLength : ours);
  }
  if (!body["do_sample"].AsBool().value_or(true))
    body.Set("temperature", Value::Int(0));
}

// Reads a switch for reasoning: a flag, or an object in the manner of Anthropic
// and Z.ai, or of OpenRouter and OpenAI.
std::optional<bool> ReadThinking(Translation& body, const RequestField& field) {
  if (!field.is_object()) return field.AsBool();
  for (const char* budget : {"budget_tokens", "max_tokens"}) {
    if (field[budget].AsksForSomething()) field[budget].Refuse(kLeaveOut);
  }
  for (const char* effort : {"effort", "reasoning_effort"})
    SetSynonym(body, field[effort], "reasoning_effort");
  if (field["exclude"].AsBool().value_or(false))
    body.Set("include_reasoning", Value::Bool(false));
  const std::string type = field["type"].Text();
  if (type == "enabled" || type == "disabled") return type == "enabled";
  if (!type.empty() && type != "adaptive" && type != "auto")
    field["type"].Expected("enabled, disabled or adaptive");
  return field[field["enabled"].present() ? "enabled" : "enable"].AsBool();
}

void TranslateChat(Translation& body) {
  std::optional<bool> thinks;
  for (const char* name :
       {"enable_thinking", "think", "thinking", "reasoning"}) {
    const RequestField field = body[name];
    const std::optional<bool> flag = ReadThinking(body, field);
    if (flag && thinks && flag != thinks)
      field.Fail("contradicts another switch for reasoning: keep one");
    if (flag) thinks = flag;
  }
  // Off wins, since clients send their usual effort beside a switch.
  if (const std::string effort = body["reasoning_effort"].Text();
      !effort.empty())
    thinks = thinks.value_or(true) && effort != "none";
  if (thinks) {
    // Templates differ in which of these they read, and the request may have
    // set one of them itself.
    const RequestField given = body["chat_template_kwargs"];
    for (const char* name : {"thinking", "enable_thinking"}) {
      if (given[name].value().is_bool()) thinks = given[name].Bool(true);
    }
    Value kwargs = given.value();
    for (const char* name : {"enable_thinking", "thinking"}) {
      if (!given[name].present())
        kwargs = WithEntry(kwargs, name, Value::Bool(*thinks), body.arena);
    }
    body.Set("chat_template_kwargs", kwargs);
  }
  // The template is stricter about types than the API.
  for (const char* name : {"add_generation_prompt", "continue_final_message",
                           "parallel_tool_calls"}) {
    if (const std::optional<bool> flag = body[name].AsBool())
      body.Set(name, Value::Bool(*flag));
  }
}

void RefuseUnimplemented(Translation& body) {
  for (const auto& [name, hint] : kUnimplementedFields) {
    if (body[name].AsksForSomething()) body[name].Refuse(hint);
  }
  if (body["best_of"].AsInt() > body["n"].AsInt().value_or(1))
    body["best_of"].Refuse("ask for n choices with logprobs, and pick one");
  if (body["num_beams"].AsInt() > 1)
    body["num_beams"].Refuse("sample with n instead");
  if (body["typical_p"].AsFloat().value_or(1) != 1)
    body["typical_p"].Refuse("use top_p or min_p");
  if (body["repeat_penalty"].AsFloat().value_or(1) != 1)
    body["repeat_penalty"].Refuse("use repetition_penalty");
  if (!body["separate_reasoning"].AsBool().value_or(true))
    body["separate_reasoning"].Refuse("join reasoning and content yourself");
  if (body["truncate"].is_number())
    body["truncate"].Refuse("use truncate_prompt_tokens");
  if (const RequestField side = body["truncation_side"];
      side.present() && side.String() != "left")
    side.Refuse("prompts are truncated on the left");
  const RequestField modalities = body["modalities"];
  for (size_t i = 0; i < modalities.Size(); ++i) {
    if (modalities.Item(i).String() != "text")
      return modalities.Item(i).Refuse("output is text");
  }
}

}  // namespace

RequestBody Translated(const RequestBody& request) {
  Translation body = {*request.arena, request.error};
  body.SetAll(request.value());
  for (const char* name : kWrappers) {
    const RequestField wrapper = body[name];
    if (!wrapper.is_object()) continue;
    body.Set(name, Value::None());
    body.SetAll(wrapper.value());
  }
  TranslateSampling(body);
  if (body["messages"].present()) TranslateChat(body);
  RefuseUnimplemented(body);
  const Value fields = Value::Object(body.fields);
  request.error.Update(frontend::RefuseMedia(fields));
  return {{fields, request.error}, request.arena, request.bytes, request.error};
}

}  // namespace anyshard::api
