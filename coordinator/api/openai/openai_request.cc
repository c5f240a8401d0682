#include "coordinator/api/openai/openai_request.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <type_traits>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/net/conversions.h"
#include "coordinator/api/openai/foreign_fields.h"
#include "coordinator/frontend/media.h"

namespace anyshard::api {
namespace {

// The fields of a request, which is parsed only this once.
struct RequestBody : RequestField {
  std::shared_ptr<const jinja::Arena> arena;  // Owns them.
  int64_t bytes;                              // Of their text.
  absl::Status& error;
};

// Unlike Items, this holds no field for each of a million items.
template <typename Visit>
void ForEachItem(const RequestField& list, Visit visit) {
  for (size_t i = 0; i < list.Size() && list.ok(); ++i) visit(list.Item(i));
}

// -1 counts as absent, and other negative numbers wrap around.
std::optional<uint64_t> Seed(const RequestField& field) {
  const jinja::Value value = field.value();
  const double number = field.AsNumber();
  if (!field.present() || number == -1) return std::nullopt;
  // Not by way of a double if that can be helped: it would merge large seeds.
  if (value.is_integer()) return static_cast<uint64_t>(value.integer());
  if (value.is_string() || value.is(jinja::Kind::kBigInt)) {
    if (uint64_t seed = 0; absl::SimpleAtoi(value.text(), &seed)) return seed;
    if (int64_t seed = 0; absl::SimpleAtoi(value.text(), &seed))
      return static_cast<uint64_t>(seed);
  }
  if (number == std::trunc(number) && std::abs(number) < 0x1p63)
    return static_cast<uint64_t>(static_cast<int64_t>(number));
  field.Expected("a whole number of at most 64 bits");
  return std::nullopt;
}

void ReadIds(const RequestField& list,
             google::protobuf::RepeatedField<int32_t>& ids) {
  ForEachItem(list, [&](const RequestField& item) {
    if (!item.present()) item.Expected("a whole number");
    ids.Add(item.AsInt().value_or(0));
  });
}

void ReadLogitBias(const RequestField& bias, v1::SamplingParams& sampling) {
  for (const absl::string_view key : bias.Keys()) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(key, &id)) {
      return bias.Fail(absl::StrFormat(
          "must have token ids as keys, but has \"%.40s\"", key));
    }
    if (const std::optional<float> amount = bias[key].AsFloat())
      (*sampling.mutable_logit_bias())[id] = *amount;
  }
}

v1::SamplingParams ReadSampling(const RequestField& body) {
  v1::SamplingParams sampling;
  if (const auto v = body["temperature"].AsFloat())
    sampling.set_temperature(*v);
  if (const auto v = body["top_k"].AsInt()) sampling.set_top_k(*v);
  if (const auto v = body["top_p"].AsFloat()) sampling.set_top_p(*v);
  if (const auto v = body["min_p"].AsFloat()) sampling.set_min_p(*v);
  if (const auto v = body["repetition_penalty"].AsFloat())
    sampling.set_repetition_penalty(*v);
  sampling.set_presence_penalty(body["presence_penalty"].AsFloat().value_or(0));
  sampling.set_frequency_penalty(
      body["frequency_penalty"].AsFloat().value_or(0));
  ReadLogitBias(body["logit_bias"], sampling);
  if (const auto v = Seed(body["seed"])) sampling.set_seed(*v);
  return sampling;
}

// Reads what completions and chats have in common.
v1::GenerateRequest ReadParameters(const RequestField& body,
                                   ReplyShape& shape) {
  shape.stream = body["stream"].AsBool().value_or(false);
  const RequestField options = body["stream_options"];
  shape.usage_at_end = options["include_usage"].AsBool().value_or(false);
  shape.usage_in_every_chunk =
      options["continuous_usage_stats"].AsBool().value_or(false) &&
      shape.usage_at_end && shape.stream;
  shape.choices_per_prompt = body["n"].AsInt(1).value_or(1);
  shape.prompt_logprobs = body["prompt_logprobs"].AsInt();
  shape.echo = body["echo"].AsBool().value_or(false);
  shape.keep_special_tokens =
      !body["skip_special_tokens"].AsBool().value_or(true);
  shape.token_ids = body["return_token_ids"].AsBool().value_or(false);
  shape.tokens_as_ids =
      body["return_tokens_as_token_ids"].AsBool().value_or(false);

  v1::GenerateRequest request;
  *request.mutable_sampling() = ReadSampling(body);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto v = body[name].AsInt()) request.set_max_tokens(*v);
  }
  request.set_min_tokens(body["min_tokens"].AsInt().value_or(0));
  // An empty stop string is how some clients say that they have none.
  const auto add_stop = [&](const RequestField& stop) {
    if (!stop.String().empty()) request.add_stop(stop.Text());
  };
  if (const RequestField stop = body["stop"]; stop.is_list()) {
    ForEachItem(stop, add_stop);
  } else if (stop.present()) {
    add_stop(stop);
  }
  ReadIds(body["stop_token_ids"], *request.mutable_stop_token_ids());
  request.set_ignore_eos(body["ignore_eos"].AsBool().value_or(false));
  request.set_include_stop_in_output(
      body["include_stop_str_in_output"].AsBool().value_or(false));
  request.set_keep_special_tokens(shape.keep_special_tokens);
  request.set_n(shape.choices_per_prompt);
  if (shape.logprobs) request.set_logprobs(*shape.logprobs);
  if (shape.prompt_logprobs)
    request.set_prompt_logprobs(*shape.prompt_logprobs);
  request.set_return_prompt_token_ids(shape.token_ids || shape.echo ||
                                      shape.usage_in_every_chunk);
  if (const auto v = body["truncate_prompt_tokens"].AsInt())
    request.set_truncate_prompt_tokens(*v);
  request.set_priority(body["priority"].AsInt().value_or(0));
  request.set_cache_salt(body["cache_salt"].Text());
  request.set_request_id(body["request_id"].Text());
  return request;
}

frontend::Prompt EmptyPrompt(const RequestField& body) {
  frontend::Prompt prompt;
  if (const auto v = body["add_special_tokens"].AsBool())
    prompt.message.set_add_special_tokens(*v);
  return prompt;
}

frontend::Prompt ChatPrompt(const RequestBody& body) {
  if (!body["messages"].is_list()) body["messages"].Expected("a list");
  frontend::Prompt prompt = EmptyPrompt(body);
  const absl::StatusOr<chat::Conversation> conversation =
      chat::ConversationOf(body.value(), body.arena);
  body.error.Update(conversation.status());
  if (conversation.ok()) prompt.conversation = *conversation;
  prompt.conversation_bytes = body.bytes;
  return prompt;
}

std::vector<frontend::Prompt> ReadPrompts(const RequestField& body) {
  std::vector<frontend::Prompt> prompts;
  const auto add = [&](const RequestField& field) {
    v1::Prompt& prompt = prompts.emplace_back(EmptyPrompt(body)).message;
    if (field.is_string()) {
      prompt.set_text(field.Text());
    } else if (field.is_list()) {
      ReadIds(field, *prompt.mutable_token_ids()->mutable_ids());
    } else {
      field.Expected("a string or a list of token ids");
    }
  };
  const RequestField field = body["prompt"];
  if (!field.is_list() || field.Size() == 0 || field.Item(0).is_number()) {
    add(field);
  } else if (field.Size() > kMaxPromptsPerRequest) {
    field.Fail(absl::StrFormat("lists %d prompts, but the limit is %d",
                               field.Size(), kMaxPromptsPerRequest));
  } else {
    ForEachItem(field, add);
  }
  return prompts;
}

// Parses `text`, and has `read` fill in a call from its fields. Those of a call
// with a prompt may be in other servers' words.
template <typename Call, typename Reader>
absl::StatusOr<Call> Parse(const std::string& text, Reader read) {
  const auto arena = std::make_shared<jinja::Arena>();
  ASSIGN_OR_RETURN(jinja::Value fields,
                   jinja::ObjectFromJson(text, "the body", *arena));
  if constexpr (std::is_same_v<Call, CompletionCall> ||
                std::is_same_v<Call, TokenizeCall>) {
    ASSIGN_OR_RETURN(fields, TranslateForeignFields(fields, *arena));
  }
  RETURN_IF_ERROR(frontend::RefuseMedia(fields));
  absl::Status error;
  const RequestBody body = {{fields, error}, arena, std::ssize(text), error};
  Call call;
  if constexpr (requires { call.model; }) call.model = body["model"].Text();
  read(body, call);
  RETURN_IF_ERROR(error);
  return call;
}

void ReadCompletion(const RequestField& body, CompletionCall& call) {
  ReplyShape& shape = call.shape;
  shape.logprobs = body["logprobs"].AsInt();
  v1::GenerateRequest& settings = call.settings = ReadParameters(body, shape);
  // What a token adds to the text, and so its offset, depends on the prompt.
  if (shape.logprobs) settings.set_return_prompt_token_ids(true);
  if (shape.echo && shape.logprobs && settings.prompt_logprobs() >= 0) {
    settings.set_prompt_logprobs(
        std::max(*shape.logprobs, settings.prompt_logprobs()));
  }
  call.prompts = ReadPrompts(body);
  if (!shape.echo || settings.has_truncate_prompt_tokens()) return;
  shape.add_special_tokens = body["add_special_tokens"].AsBool().value_or(true);
  for (const frontend::Prompt& prompt : call.prompts)
    shape.prompt_texts.push_back(prompt.message.text());
}

}  // namespace

absl::StatusOr<CompletionCall> ParseCompletion(const std::string& body) {
  return Parse<CompletionCall>(body, ReadCompletion);
}

absl::StatusOr<CompletionCall> ParseChatCompletion(const std::string& body) {
  return Parse<CompletionCall>(body, [](const RequestBody& root,
                                        CompletionCall& call) {
    ReplyShape& shape = call.shape;
    shape.chat = true;
    shape.reasoning = root["include_reasoning"].AsBool().value_or(true);
    shape.parallel_tool_calls =
        root["parallel_tool_calls"].AsBool().value_or(true);
    const int alternatives = root["top_logprobs"].AsInt(0).value_or(0);
    if (alternatives > net::kMaxAlternatives) {
      root["top_logprobs"].Fail(absl::StrFormat(
          "must be from 0 to %d, not %d", net::kMaxAlternatives, alternatives));
    } else if (root["logprobs"].AsBool().value_or(false)) {
      shape.logprobs = alternatives;
    } else if (alternatives > 0) {
      root["top_logprobs"].Fail("needs logprobs to be true");
    }
    call.settings = ReadParameters(root, shape);
    call.prompts.push_back(ChatPrompt(root));
    if (shape.echo) root["echo"].Refuse("only /v1/completions echoes");
  });
}

absl::StatusOr<TokenizeCall> ParseTokenize(const std::string& body) {
  return Parse<TokenizeCall>(
      body, [](const RequestBody& root, TokenizeCall& call) {
        call.spellings = root["return_token_strs"].AsBool().value_or(false);
        if (root["messages"].present()) {
          call.prompt = ChatPrompt(root);
        } else {
          call.prompt = EmptyPrompt(root);
          call.prompt.message.set_text(std::string(root["prompt"].String()));
        }
      });
}

absl::StatusOr<DetokenizeCall> ParseDetokenize(const std::string& body) {
  return Parse<DetokenizeCall>(
      body, [](const RequestField& root, DetokenizeCall& call) {
        if (!root["tokens"].present()) root["tokens"].Expected("a list");
        google::protobuf::RepeatedField<int32_t> ids;
        ReadIds(root["tokens"], ids);
        call.ids.assign(ids.begin(), ids.end());
        call.skip_special_tokens =
            root["skip_special_tokens"].AsBool().value_or(false);
      });
}

absl::StatusOr<v1::LoadAdapterRequest> ParseLoadAdapter(
    const std::string& body) {
  return Parse<v1::LoadAdapterRequest>(
      body, [](const RequestField& root, v1::LoadAdapterRequest& call) {
        call.set_name(std::string(root["lora_name"].String()));
        call.set_path(std::string(root["lora_path"].String()));
        call.set_replace(root["load_inplace"].Bool(false));
      });
}

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnloadAdapter(
    const std::string& body) {
  return Parse<v1::UnloadAdapterRequest>(
      body, [](const RequestField& root, v1::UnloadAdapterRequest& call) {
        call.set_name(std::string(root["lora_name"].String()));
      });
}

absl::StatusOr<v1::UpdateWeightsRequest> ParseUpdateWeights(
    const std::string& body) {
  return Parse<v1::UpdateWeightsRequest>(
      body, [](const RequestField& root, v1::UpdateWeightsRequest& call) {
        call.set_path(std::string(root["model_path"].String()));
        call.set_adapter(root["lora_name"].Text());
        call.set_version(root["weight_version"].Text());
        call.set_abort_running(root["abort_all_requests"].Bool(false));
        call.set_allow_partial(root["allow_partial"].Bool(false));
        if (const std::string format = root["load_format"].Text();
            !format.empty() && format != "auto" && format != "safetensors")
          root["load_format"].Refuse("weights are read from safetensors files");
        if (root["keep_pause"].AsksForSomething())
          root["keep_pause"].Refuse(
              "requests go on once the weights are loaded");
      });
}

}  // namespace anyshard::api
