// The routes that change weights, in the shapes of vLLM and SGLang.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "coordinator/frontend/admin.h"
#include "coordinator/frontend/credentials.h"
#include "coordinator/api/http/http_server.h"

namespace anyshard {

// A browser or a proxy on this machine may be acting for anyone, and so does
// not count as being on it.
absl::Status AuthorizeOperator(const HttpRequest& head,
                               const AccessPolicy& access);

// Each answers the client in time, or returns the error that is to be the
// answer.
absl::Status ServeLoadAdapter(Admin& admin, const std::string& body,
                              const std::shared_ptr<HttpExchange>& client);
absl::Status ServeUnloadAdapter(Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client);
absl::Status ServeUpdateWeights(Admin& admin, const std::string& body,
                                const std::shared_ptr<HttpExchange>& client);

}  // namespace anyshard

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_ADMIN_ROUTES_H_
