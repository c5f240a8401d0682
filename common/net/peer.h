#ifndef ANYSHARD_COMMON_NET_PEER_H_
#define ANYSHARD_COMMON_NET_PEER_H_

#include <string>

#include "absl/strings/string_view.h"

namespace anyshard::net {

// The numeric address in a gRPC peer name, such as "ipv4:10.0.0.2:5000" or
// "ipv6:%5B::1%5D:5000". An IPv4 address mapped into IPv6 is given as IPv4.
std::string PeerAddress(absl::string_view peer);

bool IsLoopback(absl::string_view numeric_address);

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_PEER_H_
