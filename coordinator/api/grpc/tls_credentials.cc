#include "coordinator/api/grpc/tls_credentials.h"

#include <mutex>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "grpc/grpc.h"
#include "grpc/grpc_security.h"

namespace anyshard::api {
namespace {

// Only gRPC's C interface can fetch certificates through a callback. The file
// watcher of its C++ interface would take up a key without its certificate.
class TlsCredentials final : public grpc::ServerCredentials {
 public:
  explicit TlsCredentials(std::shared_ptr<net::ServerTls> tls)
      : tls_(std::move(tls)) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& processor) override {
    ANYSHARD_CHECK(processor == nullptr);
  }

 private:
  int AddPortToServer(const std::string& address,
                      grpc_server* server) override {
    grpc_server_credentials* const credentials =
        grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                tls_->files().authority.empty()
                    ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                    : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY,
                Fetch, this));
    const int port =
        grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* context, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<TlsCredentials*>(context);
    const std::lock_guard lock(self.mutex_);
    const std::shared_ptr<const net::TlsPem> pem = self.tls_->Current();
    if (std::exchange(self.fetched_, pem) == pem)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair = {
        .private_key = pem->key.c_str(),
        .cert_chain = pem->certificate.c_str()};
    // gRPC insists on some authority, even if it asks nobody for a certificate.
    const std::string& authority =
        pem->authority.empty() ? pem->certificate : pem->authority;
    *config =
        grpc_ssl_server_certificate_config_create(authority.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<net::ServerTls> tls_;
  std::mutex mutex_;
  std::shared_ptr<const net::TlsPem> fetched_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(
    std::shared_ptr<net::ServerTls> tls) {
  return std::make_shared<TlsCredentials>(std::move(tls));
}

}  // namespace anyshard::api
