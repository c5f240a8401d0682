#include "coordinator/api/http/browser_guard.h"

#include <arpa/inet.h>

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/host/limits.h"

namespace anyshard::api {
namespace {

// "Node0.:80" gives "node0", and "[::1]:80" gives "::1".
std::string NameIn(absl::string_view host) {
  const char end = absl::ConsumePrefix(&host, "[") ? ']' : ':';
  return absl::AsciiStrToLower(
      absl::StripSuffix(host.substr(0, host.find(end)), "."));
}

bool IsAddress(const std::string& name) {
  in6_addr address;
  return inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

// No browser leaves the header out.
bool IsOwnHost(absl::string_view host, const HttpOptions& options) {
  const std::string name = NameIn(host);
  return host.empty() || IsAddress(name) || name == "localhost" ||
         absl::EndsWith(name, ".localhost") || name == "host.docker.internal" ||
         name == NameIn(options.host) || name == NameIn(host::HostName()) ||
         std::ranges::any_of(options.allowed_hosts,
                             [&](const std::string& allowed) {
                               return allowed == "*" || NameIn(allowed) == name;
                             });
}

// Either scheme will do, since a proxy may have ended TLS.
bool IsPageOf(absl::string_view origin, absl::string_view host) {
  return (absl::ConsumePrefix(&origin, "http://") ||
          absl::ConsumePrefix(&origin, "https://")) &&
         absl::EqualsIgnoreCase(origin, host);
}

}  // namespace

absl::Status CheckCaller(const HttpRequest& head, const HttpOptions& options,
                         bool listens_on_loopback) {
  const absl::string_view host = head.Header("Host");
  const absl::string_view origin = head.Header("Origin");
  const bool unlisted_page =
      !origin.empty() && !IsAllowedOrigin(origin, options.allowed_origins);
  if (unlisted_page && !IsPageOf(origin, host)) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "pages from %.200s may not call this server: start it with "
        "--allowed-origins, or with an API key",
        origin));
  }
  if ((listens_on_loopback || unlisted_page ||
       !options.allowed_hosts.empty()) &&
      !IsOwnHost(host, options)) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "this server does not go by the name %.200s: start it with "
        "--allowed-hosts, or with an API key",
        NameIn(host)));
  }
  return absl::OkStatus();
}

}  // namespace anyshard::api
