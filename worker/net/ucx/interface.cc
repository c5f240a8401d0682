#include "worker/net/ucx/interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace anyshard::ucx {
namespace {

// The bytes that identify a host address. An IPv4 address has the same ones as
// its mapped IPv6 form.
std::string HostBytes(const sockaddr* address) {
  if (address == nullptr) return "";
  if (address->sa_family == AF_INET) {
    const auto* v4 = reinterpret_cast<const sockaddr_in*>(address);
    return {reinterpret_cast<const char*>(&v4->sin_addr), 4};
  }
  if (address->sa_family != AF_INET6) return "";
  const auto* v6 = reinterpret_cast<const sockaddr_in6*>(address);
  const std::string bytes(reinterpret_cast<const char*>(&v6->sin6_addr), 16);
  if (IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr)) return bytes.substr(12);
  return absl::StrCat(bytes, v6->sin6_scope_id);
}

}  // namespace

absl::StatusOr<std::string> InterfaceTowards(const std::string& ip) {
  absl::string_view bare = ip;
  if (absl::ConsumePrefix(&bare, "[") && !absl::ConsumeSuffix(&bare, "]")) {
    bare = ip;
  }
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                          .ai_socktype = SOCK_DGRAM};
  addrinfo* target = nullptr;
  if (getaddrinfo(std::string(bare).c_str(), "9", &hints, &target) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", ip, "\" is not a numeric IPv4 or IPv6 address"));
  }
  const int fd = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  ifaddrs* interfaces = nullptr;
  const absl::Cleanup release = [&] {
    if (interfaces != nullptr) freeifaddrs(interfaces);
    if (fd >= 0) close(fd);
    freeaddrinfo(target);
  };

  // Connecting a datagram socket only looks up the route and the source.
  sockaddr_storage storage = {};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  if (fd < 0 || connect(fd, target->ai_addr, target->ai_addrlen) != 0 ||
      getsockname(fd, source, &length) != 0 || getifaddrs(&interfaces) != 0) {
    const std::string cause = std::system_category().message(errno);
    return absl::UnavailableError(
        absl::StrCat("cannot find a route to ", ip, ": ", cause));
  }
  for (const ifaddrs* i = interfaces; i != nullptr; i = i->ifa_next) {
    if (HostBytes(i->ifa_addr) != HostBytes(source)) continue;
    // An address may be labelled "eth0:1"; the device is what precedes ':'.
    return std::string(i->ifa_name, std::strcspn(i->ifa_name, ":"));
  }
  return absl::NotFoundError(absl::StrCat(
      "no interface holds the source address of the route to ", ip));
}

absl::StatusOr<std::string> InterfaceAddress(const std::string& interface) {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot list the network interfaces: ",
                     std::system_category().message(errno)));
  }
  const absl::Cleanup release = [interfaces] { freeifaddrs(interfaces); };
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* i = interfaces; i != nullptr; i = i->ifa_next) {
      if (i->ifa_name != interface || i->ifa_addr == nullptr ||
          i->ifa_addr->sa_family != family) {
        continue;
      }
      const auto* v6 = reinterpret_cast<const sockaddr_in6*>(i->ifa_addr);
      if (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr)) continue;
      std::array<char, INET6_ADDRSTRLEN> text = {};
      inet_ntop(family, HostBytes(i->ifa_addr).data(), text.data(),
                text.size());
      return std::string(text.data());
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("there is no network interface \"", interface,
                   "\" with an address: choose one that `ip address` lists"));
}

}  // namespace anyshard::ucx
