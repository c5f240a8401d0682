// Listening within --data-ports.

#ifndef ANYSHARD_WORKER_NET_UCX_PORTS_H_
#define ANYSHARD_WORKER_NET_UCX_PORTS_H_

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/base/range.h"

namespace anyshard::ucx {

struct SocketAddress {
  sockaddr_storage storage = {};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int port() const;
};

// Empty unless `ip` is a numeric IPv4 or IPv6 address and `port` is a port.
std::optional<SocketAddress> ToSocketAddress(const std::string& ip,
                                             int64_t port);

// Whether binding to it would fail because a TCP socket holds it.
bool PortInUse(const std::string& ip, int64_t port);

// A connection that is closed in the usual way keeps its port for a minute, so
// a few epochs or restarts would use up a small range. One that is reset does
// not. Connections inherit this from the socket that accepts them.
void ResetOnClose(int socket);

// The same, for sockets of this process that listen on `port`.
void ResetOnCloseAtPort(int64_t port);

absl::Status NoFreePortError(Range ports);

}  // namespace anyshard::ucx

#endif  // ANYSHARD_WORKER_NET_UCX_PORTS_H_
