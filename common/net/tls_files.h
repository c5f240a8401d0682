#ifndef ANYSHARD_COMMON_NET_TLS_FILES_H_
#define ANYSHARD_COMMON_NET_TLS_FILES_H_

#include <string>

namespace anyshard::net {

// One end of a TLS connection. Files are PEM, and any may be left empty.
struct TlsFiles {
  bool enabled = false;
  std::string certificate;  // Its own, with the chain behind it.
  std::string key;
  // Who vouches for the other end. A client without it trusts the system's.
  std::string authority;
  std::string server_name;  // What a client expects, if not the host's name.
};

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_TLS_FILES_H_
