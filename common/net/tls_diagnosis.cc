#include "common/net/tls_diagnosis.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>
#include <unistd.h>

#include <memory>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/net/tls.h"

namespace anyshard::net {
namespace {

constexpr timeval kPatience = {.tv_sec = 3, .tv_usec = 0};
constexpr unsigned char kHttp2[] = {2, 'h', '2'};

// Returns a socket whose every wait ends, or -1.
int Connect(const std::string& host, const std::string& port) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), port.c_str(), &wanted, &found) != 0) return -1;
  const absl::Cleanup cleanup = [&] { freeaddrinfo(found); };
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    const int link = socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (link < 0) continue;
    for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
      setsockopt(link, SOL_SOCKET, option, &kPatience, sizeof(kPatience));
    if (connect(link, next->ai_addr, next->ai_addrlen) == 0) return link;
    close(link);
  }
  return -1;
}

std::string NamesIn(const X509* certificate) {
  auto* const all = static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr));
  std::vector<std::string> names;
  for (int i = 0; i < sk_GENERAL_NAME_num(all); ++i) {
    const GENERAL_NAME* const name = sk_GENERAL_NAME_value(all, i);
    if (name->type == GEN_DNS) {
      names.emplace_back(reinterpret_cast<const char*>(name->d.dNSName->data),
                         name->d.dNSName->length);
    } else if (name->type == GEN_IPADD) {
      const ASN1_OCTET_STRING& bytes = *name->d.iPAddress;
      char text[INET6_ADDRSTRLEN];
      if ((bytes.length == 4 || bytes.length == 16) &&
          inet_ntop(bytes.length == 4 ? AF_INET : AF_INET6, bytes.data, text,
                    sizeof(text)) != nullptr)
        names.emplace_back(text);
    }
  }
  GENERAL_NAMES_free(all);
  return names.empty() ? "no subjectAltName"
                       : ToValidUtf8(absl::StrJoin(names, ", "));
}

// Empty if there is nothing wrong with it.
std::string CertificateProblem(const SSL* session, const TlsFiles& files,
                               const std::string& name) {
  const auto verdict = SSL_get_verify_result(session);
  switch (verdict) {
    case X509_V_OK:
      return "";
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return absl::StrCat("the coordinator's certificate is not for ", name,
                          " (it has ",
                          NamesIn(SSL_get0_peer_certificate(session)),
                          "): give one of its names as --tls-server-name");
    case X509_V_ERR_CERT_HAS_EXPIRED:
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return absl::StrCat("the coordinator's certificate is refused (",
                          X509_verify_cert_error_string(verdict),
                          "): renew it, or set this machine's clock");
    default:
      return absl::StrCat(
          "the coordinator's certificate is not trusted by ",
          files.authority.empty() ? "this machine" : files.authority, " (",
          X509_verify_cert_error_string(verdict),
          "): give the authority that signed it as --tls-ca");
  }
}

// Empty unless it is sure.
std::string HandshakeProblem(const std::string& address, const TlsFiles& files,
                             const SslContext& context) {
  const size_t colon = address.rfind(':');
  const std::string host(absl::StripSuffix(
      absl::StripPrefix(absl::string_view(address).substr(0, colon), "["),
      "]"));
  const int link = Connect(host, address.substr(colon + 1));
  if (link < 0) return "";
  const std::unique_ptr<SSL, decltype(&SSL_free)> session(
      SSL_new(context.get()), SSL_free);
  const absl::Cleanup cleanup = [&] {
    close(link);
    ERR_clear_error();
  };
  if (session == nullptr) return "";
  const std::string& name =
      files.server_name.empty() ? host : files.server_name;
  SSL_set_fd(session.get(), link);
  SSL_set1_host(session.get(), name.c_str());
  SSL_set_tlsext_host_name(session.get(), name.c_str());
  SSL_set_alpn_protos(session.get(), kHttp2, sizeof(kHttp2));

  // It goes on whatever the certificate, and sends nothing afterwards.
  if (SSL_connect(session.get()) != 1) {
    const bool plain =
        ERR_GET_REASON(ERR_peek_error()) == SSL_R_WRONG_VERSION_NUMBER;
    return plain && files.enabled
               ? "the coordinator does not use TLS: start it with --tls-cert "
                 "and --tls-key, or leave out the --tls flags here"
               : "";
  }
  if (!files.enabled) {
    return "the coordinator uses TLS: add --tls, or --tls-ca FILE if this "
           "machine does not know who signed its certificate";
  }
  const unsigned char* protocol = nullptr;
  unsigned int length = 0;
  SSL_get0_alpn_selected(session.get(), &protocol, &length);
  if (length == 0)
    return "this port has TLS but no gRPC: use the coordinator's --grpc-port";
  return CertificateProblem(session.get(), files, name);
}

}  // namespace

absl::Status DiagnoseTls(const absl::Status& failure,
                         const std::string& address, const TlsFiles& files) {
  const absl::string_view message = failure.message();
  if (!absl::IsUnavailable(failure) ||
      !absl::StrContains(message, "failed to connect to all addresses") ||
      absl::StrContains(message, "Failed to connect to remote host"))
    return failure;
  ASSIGN_OR_RETURN(const TlsPem pem,
                   ReadClientTls({.authority = files.authority}));
  ASSIGN_OR_RETURN(const SslContext context, NewSslContext(pem));
  if (pem.authority.empty()) SSL_CTX_set_default_verify_paths(context.get());
  const std::string problem = HandshakeProblem(address, files, context);
  return problem.empty() ? failure : absl::FailedPreconditionError(problem);
}

}  // namespace anyshard::net
