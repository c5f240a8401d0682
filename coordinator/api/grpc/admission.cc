#include "coordinator/api/grpc/admission.h"

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "common/net/peer.h"
#include "common/net/tls.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/frontend/credentials.h"
#include "grpc/grpc_security_constants.h"

namespace anyshard::api {
namespace {

constexpr std::chrono::seconds kLogInterval{1};

bool IsOnThisMachine(const grpc::ServerContextBase& call) {
  return net::IsLoopback(net::PeerAddress(call.peer()));
}

// The caller's own certificate first, or nothing. The handshake has proved that
// the caller holds its key, and no more.
std::string CertificatesOf(const grpc::ServerContextBase& call) {
  const std::shared_ptr<const grpc::AuthContext> peer = call.auth_context();
  std::string pem;
  if (peer == nullptr) return pem;
  for (const char* property : {GRPC_X509_PEM_CERT_PROPERTY_NAME,
                               GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME}) {
    for (const grpc::string_ref& value : peer->FindPropertyValues(property))
      pem.append(value.data(), value.size());
    if (pem.empty()) break;
  }
  return pem;
}

absl::Status CheckCertificate(const grpc::ServerContextBase& call,
                              net::ServerTls& tls) {
  const std::string presented = CertificatesOf(call);
  if (presented.empty()) {
    return absl::UnauthenticatedError(
        "no certificate was presented: give the worker --tls-cert and "
        "--tls-key, signed by the coordinator's --tls-client-ca");
  }
  const absl::Status verdict =
      net::VerifyClientCertificate(presented, tls.Current()->authority);
  if (verdict.ok()) return verdict;
  return absl::UnauthenticatedError(absl::StrCat(
      "the worker's certificate is refused (", verdict.message(),
      "): --tls-cert must be a current one for clients, signed by the "
      "coordinator's --tls-client-ca"));
}

}  // namespace

absl::Status Admission::AdmitWorker(const grpc::ServerContextBase& call) {
  absl::Status verdict = CheckWorker(call);
  if (const TimePoint now = Clock::now();
      !verdict.ok() && now >= quiet_until_.load()) {
    quiet_until_ = now + kLogInterval;
    LogWarning("a worker at %s is refused: %s", net::PeerAddress(call.peer()),
               verdict.message());
  }
  return verdict;
}

absl::Status Admission::CheckWorker(const grpc::ServerContextBase& call) const {
  const absl::string_view header = AuthorizationOf(call);
  if (frontend::Presents(header, options_.own_token) ||
      frontend::Presents(header, options_.cluster_token))
    return absl::OkStatus();

  std::vector<std::string> reasons;
  if (!options_.cluster_token.empty()) {
    reasons.push_back(absl::StrCat(
        header.empty() ? "no cluster token was presented"
                       : "the cluster token is wrong",
        ": give the worker the coordinator's, in ANYSHARD_CLUSTER_TOKEN or "
        "--cluster-token-file"));
  }
  if (options_.AdmitsByCertificate()) {
    const absl::Status verdict = CheckCertificate(call, *options_.tls);
    if (verdict.ok()) return verdict;
    reasons.emplace_back(verdict.message());
  }
  if (!reasons.empty())
    return absl::UnauthenticatedError(absl::StrJoin(reasons, "; or else, "));
  if (options_.allow_unauthenticated_workers) return absl::OkStatus();
  if (IsOnThisMachine(call)) {
    if (!access_.has_secrets()) return absl::OkStatus();
    return absl::UnauthenticatedError(
        "the server has secrets but no cluster token, so it takes only the "
        "workers that it starts: set ANYSHARD_CLUSTER_TOKEN for it and for "
        "this worker");
  }
  return absl::UnauthenticatedError(
      "the coordinator takes no workers from other machines: start it with "
      "ANYSHARD_CLUSTER_TOKEN set as for its workers, with --tls-client-ca, or "
      "on a trusted network with --allow-unauthenticated-workers");
}

absl::Status Admission::AdmitOperator(
    const grpc::ServerContextBase& call) const {
  return access_.AdmitOperator(IsOnThisMachine(call), AuthorizationOf(call));
}

}  // namespace anyshard::api
