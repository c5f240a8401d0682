// HTTP messages as plain values.

#ifndef ANYSHARD_COORDINATOR_API_HTTP_MESSAGE_H_
#define ANYSHARD_COORDINATOR_API_HTTP_MESSAGE_H_

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace anyshard::api {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  // The first value of a header, or nothing. Names compare without case.
  absl::string_view Header(absl::string_view name) const;

  std::string method;
  std::string path;   // Percent-decoded, and without the query.
  std::string query;  // As it was sent, with its question mark.
  HttpHeaders headers;
  std::string id;  // What the reply gives as X-Request-Id.
  std::string body;
  bool over_loopback = false;
};

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  HttpHeaders headers;
  std::string body;
  // Why the request is refused, unless that is on record already. Not sent.
  std::string refusal;
};

// "/a%20b?c" and "http://host/a%20b" both give "/a b".
std::string PathOfTarget(absl::string_view target);

// Returns `offered` if it is 1 to 128 printable ASCII characters, and otherwise
// makes up an id.
std::string ChooseRequestId(absl::string_view offered);

// 32 hexadecimal digits. Unique, but no secret.
std::string UniqueId();

// The same, but it cannot be guessed from other ids.
std::string SecretId();

// Whether a browser asks if it may send the real request.
bool IsPreflight(const HttpRequest& request);

// Whether `origin`, or "*", is among `allowed_origins`.
bool IsAllowedOrigin(absl::string_view origin,
                     std::span<const std::string> allowed_origins);

// What tells a browser that the page behind `request` may read the reply. They
// grant nothing unless its origin, or "*", is among `allowed_origins`.
HttpHeaders CorsHeaders(const HttpRequest& request,
                        std::span<const std::string> allowed_origins);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_MESSAGE_H_
