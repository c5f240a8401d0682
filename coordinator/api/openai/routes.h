// The routes of docs/http-api.md.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_

#include <memory>
#include <string>

#include "coordinator/frontend/admin.h"
#include "coordinator/frontend/frontend.h"
#include "coordinator/api/http/http_server.h"

namespace anyshard {

// All three must outlive the handler.
std::unique_ptr<HttpHandler> MakeHttpApi(Frontend& frontend, Engine& engine,
                                         Admin& admin);

// A shell command that gets a completion from the server at `url`. It holds no
// API key, but reads one, if needed, from the environment.
std::string ExampleCurlCommand(const Frontend& frontend,
                               const std::string& url);

}  // namespace anyshard

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_ROUTES_H_
