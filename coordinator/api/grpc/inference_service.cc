#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "anyshard/v1/inference.grpc.pb.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/net/peer.h"
#include "coordinator/api/grpc/outbox.h"
#include "coordinator/api/grpc/services.h"

namespace anyshard::api {
namespace {

// Generation never waits for a reader, so one that has stopped must be dropped.
constexpr size_t kMaxUnreadMessages = 1 << 17;

// By this header a client knows a stream that broke before its first message
// from one that was refused, or never arrived.
constexpr char kAcceptedHeader[] = "anyshard-accepted";

using GenerateReactor = grpc::ServerWriteReactor<v1::GenerateResponse>;

// Keeps itself alive until gRPC is done with it; the frontend may hold it
// longer.
class GenerateStream final : public GenerateReactor,
                             public frontend::ResponseSink {
 public:
  explicit GenerateStream(grpc::CallbackServerContext& context)
      : context_(context) {}

  static GenerateStream* Open(frontend::Frontend& frontend,
                              grpc::CallbackServerContext& context,
                              const v1::GenerateRequest& request,
                              const absl::StatusOr<frontend::Tenant>& tenant) {
    const auto stream = std::make_shared<GenerateStream>(context);
    stream->self_ = stream;
    if (tenant.ok()) {
      frontend::CancelFunction cancel =
          frontend.Generate(request, stream, *tenant);
      const std::lock_guard lock(stream->mutex_);
      stream->cancel_ = std::move(cancel);
    } else {
      stream->Finish(tenant.status());
    }
    return stream.get();
  }

 private:
  // gRPC forbids this once the stream is finished, as a cancellation may have
  // it at any time. So a Finish that comes meanwhile is put off.
  void Start() override {
    std::unique_lock lock(start_mutex_);
    if (ending_) return;
    starting_ = true;
    lock.unlock();
    context_.AddInitialMetadata(kAcceptedHeader, "1");
    StartSendInitialMetadata();
    lock.lock();
    starting_ = false;
    const std::optional<absl::Status> put_off = ending_;
    lock.unlock();
    if (put_off) outbox_.Close(*put_off);
  }
  void Write(v1::GenerateResponse response) override {
    if (outbox_.size() < kMaxUnreadMessages)
      return outbox_.Push(std::move(response));
    Finish(absl::ResourceExhaustedError(absl::StrCat(
        "the client fell ", kMaxUnreadMessages, " messages behind")));
    Cancel();
  }
  void Finish(absl::Status status) override {
    {
      const std::lock_guard lock(start_mutex_);
      if (ending_) return;
      ending_ = status;
      if (starting_) return;
    }
    outbox_.Close(status);
  }

  void OnWriteDone(bool ok) override { outbox_.OnWriteDone(ok); }
  void OnCancel() override { Finish(absl::CancelledError()); }
  void OnDone() override {
    const auto self = std::move(self_);
    Cancel();
  }

  void Cancel() {
    const std::lock_guard lock(mutex_);
    if (cancel_) cancel_();
  }

  grpc::CallbackServerContext& context_;  // Until the stream is finished.
  std::mutex start_mutex_;
  bool starting_ = false;
  std::optional<absl::Status> ending_;
  Outbox<GenerateReactor, v1::GenerateResponse> outbox_{*this};
  std::mutex mutex_;
  frontend::CancelFunction cancel_;
  std::shared_ptr<GenerateStream> self_;
};

// Keeps itself alive until gRPC is done with it.
class EmbedCall final : public grpc::ServerUnaryReactor {
 public:
  static EmbedCall* Open(frontend::Frontend& frontend,
                         const v1::EmbedRequest& request,
                         v1::EmbedResponse& response,
                         const absl::StatusOr<frontend::Tenant>& tenant) {
    const auto call = std::make_shared<EmbedCall>();
    call->self_ = call;
    const auto finish = [call,
                         &response](absl::StatusOr<v1::EmbedResponse> result) {
      if (result.ok()) response.Swap(&*result);
      call->Finish(ToGrpc(result.status()));
    };
    // gRPC calls nothing before this returns.
    if (tenant.ok()) {
      call->cancel_ = frontend.Embed(request, finish, *tenant);
    } else {
      finish(tenant.status());
    }
    return call.get();
  }

 private:
  void OnCancel() override {
    if (cancel_) cancel_();
  }
  void OnDone() override { const auto self = std::move(self_); }

  frontend::CancelFunction cancel_;
  std::shared_ptr<EmbedCall> self_;
};

// The other unary methods run on gRPC's own threads, where they may take their
// time.
class InferenceService final
    : public v1::Inference::WithCallbackMethod_Generate<
          v1::Inference::WithCallbackMethod_Embed<v1::Inference::Service>> {
 public:
  explicit InferenceService(frontend::Frontend& frontend)
      : frontend_(frontend) {}

  GenerateReactor* Generate(grpc::CallbackServerContext* context,
                            const v1::GenerateRequest* request) override {
    return GenerateStream::Open(frontend_, *context, *request,
                                Authorize(*context));
  }

  grpc::ServerUnaryReactor* Embed(grpc::CallbackServerContext* context,
                                  const v1::EmbedRequest* request,
                                  v1::EmbedResponse* response) override {
    return EmbedCall::Open(frontend_, *request, *response, Authorize(*context));
  }

  grpc::Status Tokenize(grpc::ServerContext* context,
                        const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    return ToGrpc([&]() -> absl::Status {
      RETURN_IF_ERROR(Authorize(*context).status());
      ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                       frontend_.Tokenize({request->prompt()}));
      response->mutable_token_ids()->Add(ids.begin(), ids.end());
      return absl::OkStatus();
    }());
  }

  grpc::Status Detokenize(grpc::ServerContext* context,
                          const v1::DetokenizeRequest* request,
                          v1::DetokenizeResponse* response) override {
    return ToGrpc([&]() -> absl::Status {
      RETURN_IF_ERROR(Authorize(*context).status());
      const auto& ids = request->token_ids();
      ASSIGN_OR_RETURN(
          *response->mutable_text(),
          frontend_.Detokenize({ids.data(), static_cast<size_t>(ids.size())},
                               request->skip_special_tokens()));
      return absl::OkStatus();
    }());
  }

  grpc::Status GetModelInfo(grpc::ServerContext* context,
                            const v1::GetModelInfoRequest* /*request*/,
                            v1::ModelInfo* response) override {
    const absl::Status authorized = Authorize(*context).status();
    if (authorized.ok()) *response = frontend_.Info();
    return ToGrpc(authorized);
  }

 private:
  absl::StatusOr<frontend::Tenant> Authorize(
      const grpc::ServerContextBase& context) const {
    absl::StatusOr<frontend::Tenant> tenant =
        frontend_.access().AdmitClient(AuthorizationOf(context));
    if (!tenant.ok()) {
      frontend_.metrics().OnRequestFailed(tenant.status());
      LogInfo("a gRPC client at %s is refused: %s",
              net::PeerAddress(context.peer()), tenant.status().message());
    }
    return tenant;
  }

  frontend::Frontend& frontend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(
    frontend::Frontend& frontend) {
  return std::make_unique<InferenceService>(frontend);
}

}  // namespace anyshard::api
