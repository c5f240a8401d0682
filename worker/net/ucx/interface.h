#ifndef ANYSHARD_WORKER_NET_UCX_INTERFACE_H_
#define ANYSHARD_WORKER_NET_UCX_INTERFACE_H_

#include <string>

#include "absl/status/statusor.h"

namespace anyshard::ucx {

// Names the local interface whose address this host would use to reach `ip`, a
// numeric IPv4 or IPv6 address (brackets and a "%zone" are allowed). Sends
// nothing.
absl::StatusOr<std::string> InterfaceTowards(const std::string& ip);

// The numeric address that UCX listens on at `interface`: its first IPv4 one,
// or else its first IPv6 one that is not link-local.
absl::StatusOr<std::string> InterfaceAddress(const std::string& interface);

}  // namespace anyshard::ucx

#endif  // ANYSHARD_WORKER_NET_UCX_INTERFACE_H_
