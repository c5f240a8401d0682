// Keeps web pages from using a server that asks for no key. Any page can post
// to such a server, and by pointing its own name at the server's address (DNS
// rebinding) it can read the replies too.

#ifndef ANYSHARD_COORDINATOR_API_HTTP_BROWSER_GUARD_H_
#define ANYSHARD_COORDINATOR_API_HTTP_BROWSER_GUARD_H_

#include "absl/status/status.h"
#include "coordinator/api/http/http_options.h"
#include "coordinator/api/http/message.h"

namespace anyshard::api {

// PermissionDenied, naming the cure, if the request comes from a page that is
// neither allowed nor the server's own, or has a Host that a stranger may
// control. On a network a server has names that it cannot know, so there the
// Host of a program is checked only if `options` lists any.
absl::Status CheckCaller(const HttpRequest& head, const HttpOptions& options,
                         bool listens_on_loopback);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_BROWSER_GUARD_H_
