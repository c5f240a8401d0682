// OpenAI's Embeddings API.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_EMBEDDINGS_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_EMBEDDINGS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "anyshard/v1/inference.pb.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/frontend/frontend.h"

namespace anyshard::api {

struct EmbeddingsCall {
  std::string model;  // Empty if the request names none.
  v1::EmbedRequest settings;
  bool base64 = false;
};

// Follows the rules of request_body.h.
absl::StatusOr<EmbeddingsCall> ParseEmbeddings(const std::string& body);

// Starts `call`, and returns. It is cancelled if the client leaves.
void StartEmbeddings(frontend::Frontend& frontend, EmbeddingsCall call,
                     frontend::Tenant tenant,
                     const std::shared_ptr<HttpExchange>& client);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_EMBEDDINGS_H_
