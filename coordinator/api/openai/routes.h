// The routes of docs/http-api.md.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_

#include <memory>
#include <string>

#include "coordinator/api/http/http_server.h"
#include "coordinator/frontend/admin.h"
#include "coordinator/frontend/frontend.h"

namespace anyshard::api {

// All three must outlive the handler.
std::unique_ptr<HttpHandler> MakeHttpApi(frontend::Frontend& frontend,
                                         engine::Engine& engine,
                                         frontend::Admin& admin);

// A shell command that gets a completion or an embedding from the server at
// `url`. It holds no API key, but reads one, if needed, from the environment.
std::string ExampleCurlCommand(const frontend::Frontend& frontend,
                               const std::string& url);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_
