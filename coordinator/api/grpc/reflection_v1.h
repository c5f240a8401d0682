#ifndef ANYSHARD_COORDINATOR_API_GRPC_REFLECTION_V1_H_
#define ANYSHARD_COORDINATOR_API_GRPC_REFLECTION_V1_H_

#include <memory>
#include <mutex>

#include "grpcpp/channel.h"
#include "grpcpp/generic/async_generic_service.h"

namespace anyshard::api {

// Serves grpc.reflection.v1, which the packaged gRPC lacks, by asking the same
// server's v1alpha: the two differ in name alone. Being the generic service, it
// also answers every unknown method, with UNIMPLEMENTED.
class ReflectionV1 final : public grpc::CallbackGenericService {
 public:
  // Takes a channel to the server. Until then v1 is unknown too.
  void Connect(std::shared_ptr<grpc::Channel> channel);

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override;

 private:
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_GRPC_REFLECTION_V1_H_
