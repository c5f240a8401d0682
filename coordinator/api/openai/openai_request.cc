#include "coordinator/api/openai/openai_request.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/net/conversions.h"
#include "coordinator/api/openai/foreign_fields.h"
#include "coordinator/api/openai/request_fields.h"
#include "coordinator/frontend/media.h"
#include "coordinator/text/json_field.h"
#include "nlohmann/json.hpp"

namespace anyshard::api {
namespace {

// Unlike JsonField::Items, this holds no field for each of a million items.
template <typename Visit>
void ForEachItem(const text::JsonField& list, Visit visit) {
  if (!list.present()) return;
  if (!list.is_list()) return list.Expected("a list");
  for (size_t i = 0; i < list.value()->size() && list.ok(); ++i)
    visit(list.Item(i));
}

void ReadIds(const text::JsonField& list,
             google::protobuf::RepeatedField<int32_t>& ids) {
  ForEachItem(list, [&](const text::JsonField& item) {
    if (!item.present()) item.Expected("a whole number");
    ids.Add(Integer(item).value_or(0));
  });
}

void ReadLogitBias(const text::JsonField& bias, v1::SamplingParams& sampling) {
  if (!bias.present()) return;
  if (!bias.is_object()) return bias.Expected("an object");
  for (const auto& entry : bias.value()->items()) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(entry.key(), &id)) {
      return bias.Fail(absl::StrFormat(
          "must have token ids as keys, but has \"%.40s\"", entry.key()));
    }
    if (const std::optional<float> amount = Real(bias[entry.key()]))
      (*sampling.mutable_logit_bias())[id] = *amount;
  }
}

v1::SamplingParams ReadSampling(const text::JsonField& body) {
  v1::SamplingParams sampling;
  if (const auto v = Real(body["temperature"])) sampling.set_temperature(*v);
  if (const auto v = Integer(body["top_k"])) sampling.set_top_k(*v);
  if (const auto v = Real(body["top_p"])) sampling.set_top_p(*v);
  if (const auto v = Real(body["min_p"])) sampling.set_min_p(*v);
  if (const auto v = Real(body["repetition_penalty"]))
    sampling.set_repetition_penalty(*v);
  sampling.set_presence_penalty(Real(body["presence_penalty"]).value_or(0));
  sampling.set_frequency_penalty(Real(body["frequency_penalty"]).value_or(0));
  ReadLogitBias(body["logit_bias"], sampling);
  if (const auto v = Seed(body["seed"])) sampling.set_seed(*v);
  return sampling;
}

// Reads what completions and chats have in common.
v1::GenerateRequest ReadParameters(const text::JsonField& body,
                                   ReplyShape& shape) {
  shape.stream = Flag(body["stream"]).value_or(false);
  const text::JsonField options = body["stream_options"];
  shape.usage_at_end = Flag(options["include_usage"]).value_or(false);
  shape.usage_in_every_chunk =
      Flag(options["continuous_usage_stats"]).value_or(false) &&
      shape.usage_at_end && shape.stream;
  shape.choices_per_prompt = Integer(body["n"], 1).value_or(1);
  shape.prompt_logprobs = Integer(body["prompt_logprobs"]);
  shape.echo = Flag(body["echo"]).value_or(false);
  shape.keep_special_tokens = !Flag(body["skip_special_tokens"]).value_or(true);
  shape.token_ids = Flag(body["return_token_ids"]).value_or(false);
  shape.tokens_as_ids =
      Flag(body["return_tokens_as_token_ids"]).value_or(false);

  v1::GenerateRequest request;
  *request.mutable_sampling() = ReadSampling(body);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto v = Integer(body[name])) request.set_max_tokens(*v);
  }
  request.set_min_tokens(Integer(body["min_tokens"]).value_or(0));
  // An empty stop string is how some clients say that they have none.
  const auto add_stop = [&](const text::JsonField& stop) {
    if (!stop.String().empty()) request.add_stop(Text(stop));
  };
  if (const text::JsonField stop = body["stop"]; stop.is_list()) {
    ForEachItem(stop, add_stop);
  } else if (stop.present()) {
    add_stop(stop);
  }
  ReadIds(body["stop_token_ids"], *request.mutable_stop_token_ids());
  request.set_ignore_eos(Flag(body["ignore_eos"]).value_or(false));
  request.set_include_stop_in_output(
      Flag(body["include_stop_str_in_output"]).value_or(false));
  request.set_keep_special_tokens(shape.keep_special_tokens);
  request.set_n(shape.choices_per_prompt);
  if (shape.logprobs) request.set_logprobs(*shape.logprobs);
  if (shape.prompt_logprobs)
    request.set_prompt_logprobs(*shape.prompt_logprobs);
  request.set_return_prompt_token_ids(shape.token_ids || shape.echo ||
                                      shape.usage_in_every_chunk);
  if (const auto v = Integer(body["truncate_prompt_tokens"]))
    request.set_truncate_prompt_tokens(*v);
  request.set_priority(Integer(body["priority"]).value_or(0));
  request.set_cache_salt(Text(body["cache_salt"]));
  request.set_request_id(Text(body["request_id"]));
  return request;
}

v1::Prompt EmptyPrompt(const text::JsonField& body) {
  v1::Prompt prompt;
  if (const auto v = Flag(body["add_special_tokens"]))
    prompt.set_add_special_tokens(*v);
  return prompt;
}

// The text itself is passed on, which keeps the order of keys in tool schemas.
v1::Prompt ChatPrompt(const text::JsonField& body, std::string text) {
  if (!body["messages"].is_list()) body["messages"].Expected("a list");
  v1::Prompt prompt = EmptyPrompt(body);
  prompt.mutable_chat()->set_openai_json(std::move(text));
  return prompt;
}

std::vector<v1::Prompt> ReadPrompts(const text::JsonField& body) {
  std::vector<v1::Prompt> prompts;
  const auto add = [&](const text::JsonField& field) {
    v1::Prompt& prompt = prompts.emplace_back(EmptyPrompt(body));
    if (IsString(field)) {
      prompt.set_text(Text(field));
    } else if (field.is_list()) {
      ReadIds(field, *prompt.mutable_token_ids()->mutable_ids());
    } else {
      field.Expected("a string or a list of token ids");
    }
  };
  const text::JsonField field = body["prompt"];
  if (!field.is_list() || field.value()->empty() ||
      field.value()->front().is_number()) {
    add(field);
  } else if (field.value()->size() > kMaxPromptsPerRequest) {
    field.Fail(absl::StrFormat("lists %d prompts, but the limit is %d",
                               field.value()->size(), kMaxPromptsPerRequest));
  } else {
    ForEachItem(field, add);
  }
  return prompts;
}

absl::StatusOr<Json> ParseObject(const std::string& text) {
  ASSIGN_OR_RETURN(Json json, ParseJson(text, "the body"));
  if (!json.is_object())
    return absl::InvalidArgumentError("the body must be a JSON object");
  return json;
}

template <typename Call, typename Reader>
absl::StatusOr<Call> Read(const Json& json, Reader read) {
  RETURN_IF_ERROR(frontend::RefuseMedia(json));
  absl::Status error;
  const text::JsonField body(json, error);
  Call call;
  if constexpr (requires { call.model; }) call.model = Text(body["model"]);
  read(body, call);
  RETURN_IF_ERROR(error);
  return call;
}

template <typename Call, typename Reader>
absl::StatusOr<Call> Parse(const std::string& text, Reader read) {
  ASSIGN_OR_RETURN(const Json json, ParseObject(text));
  return Read<Call>(json, read);
}

// For a request with a prompt, which may be in other servers' words.
template <typename Call, typename Reader>
absl::StatusOr<Call> ParseTranslated(std::string& text, Reader read) {
  ASSIGN_OR_RETURN(Json json, ParseObject(text));
  RETURN_IF_ERROR(TranslateForeignFields(json, text));
  return Read<Call>(json, read);
}

void ReadCompletion(const text::JsonField& body, CompletionCall& call) {
  ReplyShape& shape = call.shape;
  shape.logprobs = Integer(body["logprobs"]);
  v1::GenerateRequest& settings = call.settings = ReadParameters(body, shape);
  // What a token adds to the text, and so its offset, depends on the prompt.
  if (shape.logprobs) settings.set_return_prompt_token_ids(true);
  if (shape.echo && shape.logprobs && settings.prompt_logprobs() >= 0) {
    settings.set_prompt_logprobs(
        std::max(*shape.logprobs, settings.prompt_logprobs()));
  }
  call.prompts = ReadPrompts(body);
  if (!shape.echo || settings.has_truncate_prompt_tokens()) return;
  shape.add_special_tokens = Flag(body["add_special_tokens"]).value_or(true);
  for (const v1::Prompt& prompt : call.prompts)
    shape.prompt_texts.push_back(prompt.text());
}

}  // namespace

absl::StatusOr<CompletionCall> ParseCompletion(std::string body) {
  return ParseTranslated<CompletionCall>(body, ReadCompletion);
}

absl::StatusOr<CompletionCall> ParseChatCompletion(std::string body) {
  return ParseTranslated<CompletionCall>(body, [&](const text::JsonField& root,
                                                   CompletionCall& call) {
    ReplyShape& shape = call.shape;
    shape.chat = true;
    shape.reasoning = Flag(root["include_reasoning"]).value_or(true);
    shape.parallel_tool_calls =
        Flag(root["parallel_tool_calls"]).value_or(true);
    const int alternatives = Integer(root["top_logprobs"], 0).value_or(0);
    if (alternatives > net::kMaxAlternatives) {
      root["top_logprobs"].Fail(absl::StrFormat(
          "must be from 0 to %d, not %d", net::kMaxAlternatives, alternatives));
    } else if (Flag(root["logprobs"]).value_or(false)) {
      shape.logprobs = alternatives;
    } else if (alternatives > 0) {
      root["top_logprobs"].Fail("needs logprobs to be true");
    }
    call.settings = ReadParameters(root, shape);
    call.prompts.push_back(ChatPrompt(root, std::move(body)));
    if (shape.echo) root["echo"].Refuse("only /v1/completions echoes");
  });
}

absl::StatusOr<TokenizeCall> ParseTokenize(std::string body) {
  return ParseTranslated<TokenizeCall>(
      body, [&](const text::JsonField& root, TokenizeCall& call) {
        call.spellings = Flag(root["return_token_strs"]).value_or(false);
        if (root["messages"].present()) {
          call.prompt = ChatPrompt(root, std::move(body));
        } else {
          call.prompt = EmptyPrompt(root);
          call.prompt.set_text(std::string(root["prompt"].String()));
        }
      });
}

absl::StatusOr<DetokenizeCall> ParseDetokenize(const std::string& body) {
  return Parse<DetokenizeCall>(
      body, [](const text::JsonField& root, DetokenizeCall& call) {
        if (!root["tokens"].present()) root["tokens"].Expected("a list");
        google::protobuf::RepeatedField<int32_t> ids;
        ReadIds(root["tokens"], ids);
        call.ids.assign(ids.begin(), ids.end());
        call.skip_special_tokens =
            Flag(root["skip_special_tokens"]).value_or(false);
      });
}

absl::StatusOr<v1::LoadAdapterRequest> ParseLoadAdapter(
    const std::string& body) {
  return Parse<v1::LoadAdapterRequest>(
      body, [](const text::JsonField& root, v1::LoadAdapterRequest& call) {
        call.set_name(std::string(root["lora_name"].String()));
        call.set_path(std::string(root["lora_path"].String()));
        call.set_replace(root["load_inplace"].Bool(false));
      });
}

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnloadAdapter(
    const std::string& body) {
  return Parse<v1::UnloadAdapterRequest>(
      body, [](const text::JsonField& root, v1::UnloadAdapterRequest& call) {
        call.set_name(std::string(root["lora_name"].String()));
      });
}

absl::StatusOr<v1::UpdateWeightsRequest> ParseUpdateWeights(
    const std::string& body) {
  return Parse<v1::UpdateWeightsRequest>(
      body, [](const text::JsonField& root, v1::UpdateWeightsRequest& call) {
        call.set_path(std::string(root["model_path"].String()));
        call.set_adapter(Text(root["lora_name"]));
        call.set_version(Text(root["weight_version"]));
        call.set_abort_running(root["abort_all_requests"].Bool(false));
        call.set_allow_partial(root["allow_partial"].Bool(false));
        if (const std::string format = Text(root["load_format"]);
            !format.empty() && format != "auto" && format != "safetensors")
          root["load_format"].Refuse("weights are read from safetensors files");
        if (AsksForSomething(root["keep_pause"]))
          root["keep_pause"].Refuse(
              "requests go on once the weights are loaded");
      });
}

}  // namespace anyshard::api
