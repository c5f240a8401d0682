// The fields that every API reads alike, under the names of OpenAI's Chat and
// vLLM. `body` has been through Translated.

#ifndef ANYSHARD_COORDINATOR_API_DIALECT_GENERATE_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_GENERATE_FIELDS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "anyshard/v1/inference.pb.h"
#include "coordinator/api/dialect/request_body.h"
#include "coordinator/frontend/prompt.h"

namespace anyshard::api {

inline constexpr int kMaxPromptsPerRequest = 2048;

// What a request asks of the frontend.
struct GenerateCall {
  std::string model;             // Empty if the request names none.
  v1::GenerateRequest settings;  // Without a prompt.
  std::vector<frontend::Prompt> prompts;
};

// Reads sampling, lengths, stops and constraints, and all of ReadAdmission.
v1::GenerateRequest ReadSettings(const RequestField& body);

// Reads what a GenerateRequest and an EmbedRequest have in common.
template <typename Request>
void ReadAdmission(const RequestField& body, Request& request) {
  if (const auto v = body["truncate_prompt_tokens"].AsInt())
    request.set_truncate_prompt_tokens(*v);
  request.set_priority(body["priority"].AsInt().value_or(0));
  request.set_cache_salt(body["cache_salt"].Text());
  request.set_request_id(body["request_id"].Text());
}

// Has only what the request says about special tokens.
frontend::Prompt EmptyPrompt(const RequestField& body);

frontend::Prompt ReadChatPrompt(const RequestBody& body);

// The field `name` holds text, token ids, or a list of either.
std::vector<frontend::Prompt> ReadPrompts(const RequestField& body,
                                          absl::string_view name);

void ReadIds(const RequestField& list,
             google::protobuf::RepeatedField<int32_t>& ids);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_GENERATE_FIELDS_H_
