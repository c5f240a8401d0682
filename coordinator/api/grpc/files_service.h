#ifndef ANYSHARD_COORDINATOR_API_GRPC_FILES_SERVICE_H_
#define ANYSHARD_COORDINATOR_API_GRPC_FILES_SERVICE_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "coordinator/weights/shared_files.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server_context.h"

namespace anyshard::api {

// Borrows `files`, and reads them on threads of its own. A call for which
// `authorize` fails ends with that status. The service must outlive its server.
std::unique_ptr<grpc::Service> MakeFilesService(
    const weights::SharedFiles& files,
    std::function<absl::Status(const grpc::ServerContextBase&)> authorize);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_GRPC_FILES_SERVICE_H_
