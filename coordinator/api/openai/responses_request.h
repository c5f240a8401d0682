// Reads the bodies of OpenAI's Responses API, by the rules of request_body.h.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_RESPONSES_REQUEST_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_RESPONSES_REQUEST_H_

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "coordinator/api/dialect/chat_builder.h"
#include "coordinator/api/openai/response_store.h"

namespace anyshard::api {

struct NamespacedFunction {
  std::string space;
  std::string name;
};

struct ResponsesCall : BlockCall {
  bool store = true;
  std::string input;  // As in StoredResponse, if the response is to be stored.
  // The JSON members with which a response repeats its request.
  std::string echo;
  // Models know no namespaces, so they call these by one joined name.
  absl::flat_hash_map<std::string, NamespacedFunction> namespaced;
};

// Also for input_tokens. It takes time in proportion to the body and to what it
// recalls from `store`, and fails with NotFound if that is not there.
absl::StatusOr<ResponsesCall> ParseResponses(const std::string& body,
                                             ResponseStore& store,
                                             frontend::Tenant tenant);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_RESPONSES_REQUEST_H_
