#ifndef ANYSHARD_COORDINATOR_API_HTTP_HTTP_OPTIONS_H_
#define ANYSHARD_COORDINATOR_API_HTTP_HTTP_OPTIONS_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/base/units.h"

namespace anyshard::net {
class ServerTls;
}

namespace anyshard::api {

struct HttpLimits {
  int64_t body_bytes = 16 * kMiB;
  // Of all requests whose reply has not begun.
  int64_t all_bodies_bytes = 2 * kGiB;
  // Of a stream, waiting behind what is being written.
  int64_t backlog_bytes = 16 * kMiB;
  // Fewer, if the process may not open that many files.
  int64_t connections = 16384;
  // For a request's headers to arrive, and for a body or a reply to make any
  // progress. Above the minute for which load balancers keep a connection.
  Clock::duration idle = std::chrono::seconds(75);
  // From connecting to the end of the TLS handshake.
  Clock::duration handshake = std::chrono::seconds(20);
  // A stream that is silent for this long gets its heartbeat.
  Clock::duration silence = std::chrono::seconds(15);
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // Zero picks a free one.
  // Pages from these origins, or from any if one is "*", may call the API.
  std::vector<std::string> allowed_origins;
  // Names that a Host header may have, as CheckCaller describes.
  std::vector<std::string> allowed_hosts;
  HttpLimits limits;
  std::shared_ptr<net::ServerTls> tls;  // Null for plain HTTP.
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_HTTP_HTTP_OPTIONS_H_
