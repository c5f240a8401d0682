#include <iostream>

#include "cli/options.h"
#include "common/base/status.h"

namespace anyshard::cli {

absl::Status DrainCommand(const Options& options) {
  ASSIGN_OR_RETURN(const Client client, Client::Create(options.client));
  v1::DrainWorkerRequest request;
  request.set_id(options.worker_id);
  RETURN_IF_ERROR(
      client.DrainWorker(request, {.timeout = kQueryTimeout}).status());
  std::cout << "Worker " << options.worker_id
            << " is handing over its work, and will then exit.\n";
  return absl::OkStatus();
}

}  // namespace anyshard::cli
