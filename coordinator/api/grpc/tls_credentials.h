#ifndef ANYSHARD_COORDINATOR_API_GRPC_TLS_CREDENTIALS_H_
#define ANYSHARD_COORDINATOR_API_GRPC_TLS_CREDENTIALS_H_

#include <memory>

#include "common/net/tls.h"
#include "grpcpp/security/server_credentials.h"

namespace anyshard::api {

// For one port, whose every handshake uses the files as they then are. If there
// is an authority it asks clients for a certificate, but leaves judging it to
// the services: they can say why they refuse one, where a failed handshake says
// nothing. The result must outlive the server.
std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(
    std::shared_ptr<net::ServerTls> tls);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_GRPC_TLS_CREDENTIALS_H_
