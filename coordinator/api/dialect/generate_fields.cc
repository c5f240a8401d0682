#include "coordinator/api/dialect/generate_fields.h"

#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "coordinator/api/dialect/constraint_fields.h"

namespace anyshard::api {
namespace {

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

}  // namespace

v1::GenerateRequest ReadSettings(const RequestField& body) {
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
  request.set_keep_special_tokens(
      !body["skip_special_tokens"].AsBool().value_or(true));
  if (std::optional<v1::Constraint> constraint = ReadConstraint(body))
    *request.mutable_constraint() = *std::move(constraint);
  ForEachItem(body["bad_words"], [&](const RequestField& word) {
    request.add_bad_words(std::string(word.String()));
  });
  ReadIds(body["allowed_token_ids"], *request.mutable_allowed_token_ids());
  ReadAdmission(body, request);
  return request;
}

frontend::Prompt EmptyPrompt(const RequestField& body) {
  frontend::Prompt prompt;
  if (const auto v = body["add_special_tokens"].AsBool())
    prompt.message.set_add_special_tokens(*v);
  return prompt;
}

frontend::Prompt ReadChatPrompt(const RequestBody& body) {
  if (!body["messages"].is_list()) body["messages"].Expected("a list");
  absl::StatusOr<frontend::Prompt> prompt =
      frontend::PromptOfChat(body.value(), body.arena);
  body.error.Update(prompt.status());
  if (!prompt.ok()) return {};
  prompt->message = EmptyPrompt(body).message;
  prompt->conversation_bytes = body.bytes;
  return *std::move(prompt);
}

std::vector<frontend::Prompt> ReadPrompts(const RequestField& body,
                                          absl::string_view name) {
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
  const RequestField field = body[name];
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

void ReadIds(const RequestField& list,
             google::protobuf::RepeatedField<int32_t>& ids) {
  ForEachItem(list, [&](const RequestField& item) {
    if (!item.present()) item.Expected("a whole number");
    ids.Add(item.AsInt().value_or(0));
  });
}

}  // namespace anyshard::api
