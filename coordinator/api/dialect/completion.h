#ifndef ANYSHARD_COORDINATOR_API_DIALECT_COMPLETION_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_COMPLETION_H_

#include <memory>

#include "coordinator/api/dialect/generate_fields.h"
#include "coordinator/api/dialect/reply_writer.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/frontend/frontend.h"

namespace anyshard::api {

// Starts the requests of `call`, and returns. Their output goes through
// `writer` to `exchange`. If one of them fails, or the client leaves, all are
// cancelled.
void StartCompletion(frontend::Frontend& frontend, GenerateCall call,
                     frontend::Tenant tenant,
                     std::unique_ptr<ReplyWriter> writer,
                     std::shared_ptr<HttpExchange> exchange);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_COMPLETION_H_
