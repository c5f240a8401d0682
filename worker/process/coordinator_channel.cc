#include "worker/process/coordinator_channel.h"

#include <utility>

#include "common/base/status.h"
#include "common/net/tls.h"
#include "common/net/tls_diagnosis.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace anyshard::worker {

absl::StatusOr<std::shared_ptr<grpc::Channel>> NewCoordinatorChannel(
    const WorkerOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // Pings notice a coordinator that has gone silent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetMaxReceiveMessageSize(-1);
  if (!options.tls.enabled) {
    return grpc::CreateCustomChannel(
        options.coordinator, grpc::InsecureChannelCredentials(), arguments);
  }
  ASSIGN_OR_RETURN(net::TlsPem pem, net::ReadClientTls(options.tls));
  if (!options.tls.server_name.empty())
    arguments.SetSslTargetNameOverride(options.tls.server_name);
  return grpc::CreateCustomChannel(
      options.coordinator,
      grpc::SslCredentials({.pem_root_certs = std::move(pem.authority),
                            .pem_private_key = std::move(pem.key),
                            .pem_cert_chain = std::move(pem.certificate)}),
      arguments);
}

void AddCredentials(const WorkerOptions& options,
                    grpc::ClientContext& context) {
  if (!options.cluster_token.empty())
    context.AddMetadata("authorization", "Bearer " + options.cluster_token);
}

// The coordinator itself words the refusal of a token or a certificate.
absl::Status ExplainFailure(const WorkerOptions& options,
                            const grpc::Status& status) {
  return net::DiagnoseTls({static_cast<absl::StatusCode>(status.error_code()),
                           status.error_message()},
                          options.coordinator, options.tls);
}

}  // namespace anyshard::worker
