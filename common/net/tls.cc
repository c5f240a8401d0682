#include "common/net/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <chrono>
#include <ctime>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/base/units.h"

namespace anyshard::net {
namespace {

constexpr int64_t kMaxFileBytes = 4 * kMiB;
constexpr std::chrono::seconds kRetryInterval{1};

struct Free {
  void operator()(BIO* bio) const { BIO_free(bio); }
  void operator()(EVP_PKEY* key) const { EVP_PKEY_free(key); }
  void operator()(X509* certificate) const { X509_free(certificate); }
  void operator()(X509_STORE* store) const { X509_STORE_free(store); }
  void operator()(X509_STORE_CTX* check) const { X509_STORE_CTX_free(check); }
  void operator()(STACK_OF(X509) * stack) const { sk_X509_free(stack); }
};
template <typename T>
using Owned = std::unique_ptr<T, Free>;

// Errors that were left in the thread's queue would be blamed on its next read.
absl::Status Refusal(absl::string_view message) {
  ERR_clear_error();
  return absl::FailedPreconditionError(message);
}

std::string LastReason() {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

Owned<BIO> Reader(absl::string_view text) {
  return Owned<BIO>(BIO_new_mem_buf(text.empty() ? "" : text.data(),
                                    static_cast<int>(text.size())));
}

std::string TextOf(BIO* memory) {
  std::string text(BIO_ctrl_pending(memory), '\0');
  BIO_read(memory, text.data(), static_cast<int>(text.size()));
  return text;
}

// In place of OpenSSL's question on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* asked) {
  if (asked != nullptr) *static_cast<bool*>(asked) = true;
  return -1;
}

absl::StatusOr<std::vector<Owned<X509>>> ParseCertificates(
    absl::string_view text) {
  ERR_clear_error();
  const Owned<BIO> reader = Reader(text);
  std::vector<Owned<X509>> certificates;
  while (X509* next =
             PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr))
    certificates.emplace_back(next);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
    return Refusal("a certificate in it is damaged or cut short");
  if (certificates.empty()) {
    return Refusal(
        "it holds no certificate in PEM form (\"BEGIN CERTIFICATE\"); `openssl "
        "x509 -in FILE` converts one from DER");
  }
  ERR_clear_error();
  return certificates;
}

absl::StatusOr<Owned<EVP_PKEY>> ParseKey(absl::string_view text) {
  bool encrypted = false;
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(Reader(text).get(), nullptr,
                                              NoPassword, &encrypted));
  ERR_clear_error();
  if (key != nullptr) return key;
  return Refusal(encrypted ? "the key is encrypted; `openssl pkey -in FILE "
                             "-out NEW` removes the passphrase"
                           : "it holds no private key in PEM form (\"BEGIN "
                             "PRIVATE KEY\")");
}

absl::StatusOr<std::string> PlainCertificates(absl::string_view text) {
  ASSIGN_OR_RETURN(const std::vector<Owned<X509>> certificates,
                   ParseCertificates(text));
  const Owned<BIO> out(BIO_new(BIO_s_mem()));
  for (const Owned<X509>& certificate : certificates)
    PEM_write_bio_X509(out.get(), certificate.get());
  return TextOf(out.get());
}

absl::StatusOr<std::string> PlainKey(absl::string_view text) {
  ASSIGN_OR_RETURN(const Owned<EVP_PKEY> key, ParseKey(text));
  const Owned<BIO> out(BIO_new(BIO_s_mem()));
  PEM_write_bio_PrivateKey(out.get(), key.get(), nullptr, nullptr, 0, nullptr,
                           nullptr);
  return TextOf(out.get());
}

absl::StatusOr<std::string> ReadPem(
    absl::string_view flag, const std::string& path,
    absl::StatusOr<std::string> (*plain)(absl::string_view)) {
  if (path.empty()) return "";
  if (absl::StrContains(path, "-----BEGIN"))
    return Refusal(absl::StrCat(flag, " takes a file's path, not its content"));
  const absl::StatusOr<std::string> text = ReadTextFile(path, kMaxFileBytes);
  if (!text.ok())
    return Refusal(absl::StrCat(flag, ": ", text.status().message()));
  absl::StatusOr<std::string> pem = plain(*text);
  if (!pem.ok()) return Annotate(pem.status(), absl::StrCat(flag, " ", path));
  return pem;
}

absl::StatusOr<TlsPem> ReadTls(const TlsFiles& files,
                               absl::string_view authority_flag) {
  TlsPem pem;
  ASSIGN_OR_RETURN(pem.certificate,
                   ReadPem("--tls-cert", files.certificate, PlainCertificates));
  ASSIGN_OR_RETURN(pem.key, ReadPem("--tls-key", files.key, PlainKey));
  ASSIGN_OR_RETURN(pem.authority,
                   ReadPem(authority_flag, files.authority, PlainCertificates));
  RETURN_IF_ERROR(Annotate(NewSslContext(pem).status(),
                           absl::StrCat("--tls-cert ", files.certificate,
                                        " with --tls-key ", files.key)));
  return pem;
}

absl::Status Present(const TlsPem& pem, SSL_CTX* context) {
  ASSIGN_OR_RETURN(const std::vector<Owned<X509>> chain,
                   ParseCertificates(pem.certificate));
  ASSIGN_OR_RETURN(const Owned<EVP_PKEY> key, ParseKey(pem.key));
  if (X509_check_private_key(chain.front().get(), key.get()) != 1) {
    return Refusal(
        "the key does not belong to the certificate, which must be the first "
        "in its file");
  }
  bool usable = SSL_CTX_use_certificate(context, chain.front().get()) == 1 &&
                SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (size_t i = 1; usable && i < chain.size(); ++i)
    usable = SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  if (usable) return absl::OkStatus();
  return Refusal(absl::StrCat("TLS cannot use them: ", LastReason()));
}

absl::Status Trust(absl::string_view authority, X509_STORE* store) {
  ASSIGN_OR_RETURN(const std::vector<Owned<X509>> certificates,
                   ParseCertificates(authority));
  for (const Owned<X509>& certificate : certificates)
    X509_STORE_add_cert(store, certificate.get());
  return absl::OkStatus();
}

// Changes when a file is written or replaced, or a link to it is moved.
std::string StampOf(const TlsFiles& files) {
  std::string stamp;
  for (const std::string* path :
       {&files.certificate, &files.key, &files.authority}) {
    struct stat info = {};
    if (!path->empty()) stat(path->c_str(), &info);
    absl::StrAppend(&stamp, info.st_ino, " ", info.st_size, " ",
                    info.st_ctim.tv_sec, " ", info.st_ctim.tv_nsec, " ");
  }
  return stamp;
}

void LogExpiryOf(const TlsPem& pem, const std::string& path) {
  const auto chain = ParseCertificates(pem.certificate);
  if (!chain.ok()) return;
  const ASN1_TIME* const end = X509_get0_notAfter(chain->front().get());
  std::tm fields{};
  ASN1_TIME_to_tm(end, &fields);
  const std::string date =
      absl::FormatTime("%F %R UTC", absl::FromTM(fields, absl::UTCTimeZone()),
                       absl::UTCTimeZone());
  if (X509_cmp_current_time(end) < 0) {
    LogWarning("--tls-cert %s expired on %s: clients will refuse it", path,
               date);
  } else {
    LogInfo("TLS with %s, which is valid until %s", path, date);
  }
}

}  // namespace

absl::StatusOr<TlsPem> ReadClientTls(const TlsFiles& files) {
  return ReadTls(files, "--tls-ca");
}

absl::StatusOr<TlsPem> ReadServerTls(const TlsFiles& files) {
  return ReadTls(files, "--tls-client-ca");
}

absl::StatusOr<SslContext> NewSslContext(const TlsPem& pem) {
  SslContext context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (context == nullptr) return Refusal(LastReason());
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION);
  if (!pem.certificate.empty()) RETURN_IF_ERROR(Present(pem, context.get()));
  if (!pem.authority.empty())
    RETURN_IF_ERROR(
        Trust(pem.authority, SSL_CTX_get_cert_store(context.get())));
  return context;
}

absl::Status VerifyClientCertificate(absl::string_view chain,
                                     absl::string_view authority) {
  const Owned<X509_STORE> store(X509_STORE_new());
  RETURN_IF_ERROR(Trust(authority, store.get()));
  ASSIGN_OR_RETURN(const std::vector<Owned<X509>> presented,
                   ParseCertificates(chain));
  const Owned<STACK_OF(X509)> untrusted(sk_X509_new_null());
  for (const Owned<X509>& certificate : presented)
    sk_X509_push(untrusted.get(), certificate.get());

  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new());
  if (X509_STORE_CTX_init(check.get(), store.get(), presented.front().get(),
                          untrusted.get()) != 1 ||
      X509_STORE_CTX_set_default(check.get(), "ssl_client") != 1)
    return Refusal(LastReason());
  // An intermediate authority can then be trusted without its root, which may
  // vouch for much else.
  X509_STORE_CTX_set_flags(check.get(), X509_V_FLAG_PARTIAL_CHAIN);
  // No keys or signatures weaker than RSA with 2,048 bits.
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(check.get()), 2);
  if (X509_verify_cert(check.get()) == 1) return absl::OkStatus();
  return Refusal(
      X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
}

absl::StatusOr<std::shared_ptr<ServerTls>> ServerTls::Open(
    const TlsFiles& files) {
  std::shared_ptr<ServerTls> self(new ServerTls(files));
  self->stamp_ = StampOf(files);
  ASSIGN_OR_RETURN(TlsPem pem, ReadServerTls(files));
  self->pem_ = std::make_shared<const TlsPem>(std::move(pem));
  return self;
}

std::shared_ptr<const TlsPem> ServerTls::Current() {
  const std::lock_guard lock(mutex_);
  const std::string stamp = StampOf(files_);
  // A read can also fail for a passing reason, such as a lack of descriptors.
  if (std::exchange(stamp_, stamp) == stamp &&
      (last_read_.ok() || Clock::now() - read_at_ < kRetryInterval))
    return pem_;
  absl::StatusOr<TlsPem> pem = ReadServerTls(files_);
  read_at_ = Clock::now();
  if (!pem.ok() && pem.status() != last_read_)
    LogWarning("TLS goes on with the earlier files: %s",
               pem.status().message());
  last_read_ = pem.status();
  if (pem.ok() && *pem != *pem_) {
    pem_ = std::make_shared<const TlsPem>(*std::move(pem));
    LogExpiryOf(*pem_, files_.certificate);
  }
  return pem_;
}

void ServerTls::LogExpiry() { LogExpiryOf(*Current(), files_.certificate); }

}  // namespace anyshard::net
