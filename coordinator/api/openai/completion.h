#ifndef ANYSHARD_COORDINATOR_API_OPENAI_COMPLETION_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_COMPLETION_H_

#include <memory>

#include "coordinator/api/http/http_server.h"
#include "coordinator/api/openai/openai_request.h"
#include "coordinator/frontend/frontend.h"

namespace anyshard::api {

// Starts the requests of `call`, and returns. Replies name `call.model`. Their
// output goes to `exchange`. If one of them fails, or the client leaves, all
// are cancelled.
void StartCompletion(frontend::Frontend& frontend, CompletionCall call,
                     frontend::Tenant tenant,
                     std::shared_ptr<HttpExchange> exchange);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_COMPLETION_H_
