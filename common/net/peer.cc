#include "common/net/peer.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace anyshard::net {

std::string PeerAddress(absl::string_view peer) {
  if (!absl::ConsumePrefix(&peer, "ipv4:") &&
      !absl::ConsumePrefix(&peer, "ipv6:"))
    return "";
  const std::string address = absl::StrReplaceAll(
      peer.substr(0, peer.rfind(':')),
      {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}, {"%25", "%"}});
  return absl::StrContains(address, '.')
             ? std::string(absl::StripPrefix(address, "::ffff:"))
             : address;
}

bool IsLoopback(absl::string_view numeric_address) {
  return numeric_address == "::1" || absl::StartsWith(numeric_address, "127.");
}

}  // namespace anyshard::net
