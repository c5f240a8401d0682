// The routes that change weights, in the shapes of vLLM and SGLang.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/frontend/admin.h"
#include "coordinator/frontend/credentials.h"

namespace anyshard::api {

// A browser or a proxy on this machine may be acting for anyone, and so does
// not count as being on it.
absl::Status AuthorizeOperator(const HttpRequest& head,
                               const frontend::AccessPolicy& access);

// Each answers the client in time, or returns the error that is to be the
// answer.
absl::Status ServeLoadAdapter(frontend::Admin& admin, const std::string& body,
                              const std::shared_ptr<HttpExchange>& client);
absl::Status ServeUnloadAdapter(frontend::Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client);
absl::Status ServeUpdateWeights(frontend::Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_
