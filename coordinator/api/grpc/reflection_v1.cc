#include "coordinator/api/grpc/reflection_v1.h"

#include <utility>

#include "grpcpp/generic/generic_stub.h"

namespace anyshard::api {
namespace {

constexpr char kV1[] =
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
constexpr char kV1Alpha[] =
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";

// Each question has one answer and stands alone, so it can be a call of its
// own.
class Relay final : public grpc::ServerGenericBidiReactor {
 public:
  explicit Relay(std::shared_ptr<grpc::Channel> channel)
      : stub_(std::move(channel)) {
    StartRead(&question_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::OK);
    const auto call = std::make_shared<grpc::ClientContext>();
    stub_.UnaryCall(call.get(), kV1Alpha, {}, &question_, &answer_,
                    [this, call](const grpc::Status& status) {
                      status.ok() ? StartWrite(&answer_) : Finish(status);
                    });
  }
  void OnWriteDone(bool ok) override {
    ok ? StartRead(&question_) : Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

  grpc::GenericStub stub_;
  grpc::ByteBuffer question_;
  grpc::ByteBuffer answer_;
};

}  // namespace

void ReflectionV1::Connect(std::shared_ptr<grpc::Channel> channel) {
  const std::lock_guard lock(mutex_);
  channel_ = std::move(channel);
}

grpc::ServerGenericBidiReactor* ReflectionV1::CreateReactor(
    grpc::GenericCallbackServerContext* context) {
  const std::lock_guard lock(mutex_);
  if (context->method() == kV1 && channel_ != nullptr)
    return new Relay(channel_);
  return CallbackGenericService::CreateReactor(context);
}

}  // namespace anyshard::api
