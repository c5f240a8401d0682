// Reading and checking certificates, for both ends of HTTP and gRPC.

#ifndef ANYSHARD_COMMON_NET_TLS_H_
#define ANYSHARD_COMMON_NET_TLS_H_

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/base/clock.h"
#include "common/net/tls_files.h"

struct ssl_ctx_st;  // OpenSSL's SSL_CTX.

namespace anyshard::net {

// What TlsFiles name, as plain PEM with nothing around it.
struct TlsPem {
  std::string certificate;
  std::string key;
  std::string authority;

  bool operator==(const TlsPem&) const = default;
};

// FailedPrecondition, naming the flag and the file, if one cannot be read or
// holds the wrong thing, or if the key is encrypted, weak or not the
// certificate's. No message holds any of a file's content.
absl::StatusOr<TlsPem> ReadClientTls(const TlsFiles& files);
absl::StatusOr<TlsPem> ReadServerTls(const TlsFiles& files);

// A context for TLS 1.2 and later that presents the certificate, if any, and
// trusts the authority, if any. It verifies nothing until it is told to.
using SslContext = std::shared_ptr<ssl_ctx_st>;
absl::StatusOr<SslContext> NewSslContext(const TlsPem& pem);

// Whether the first certificate of `chain` is valid now, is meant for a client,
// and leads through the others to one in `authority`. The message is OpenSSL's.
absl::Status VerifyClientCertificate(absl::string_view chain,
                                     absl::string_view authority);

// A server's files as they are now, so that renewing them needs no restart.
// Thread-safe.
class ServerTls {
 public:
  static absl::StatusOr<std::shared_ptr<ServerTls>> Open(const TlsFiles& files);

  // Reads the files again if they have changed. While they are unusable, as in
  // the middle of a renewal, the last good ones stay. The pointer changes only
  // when the content does.
  std::shared_ptr<const TlsPem> Current();

  // Says until when the certificate is valid, as a renewal does.
  void LogExpiry();

  const TlsFiles& files() const { return files_; }

 private:
  explicit ServerTls(TlsFiles files) : files_(std::move(files)) {}

  const TlsFiles files_;
  std::mutex mutex_;
  std::shared_ptr<const TlsPem> pem_;
  std::string stamp_;  // Of the files when they were last read.
  TimePoint read_at_;
  absl::Status last_read_;
};

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_TLS_H_
