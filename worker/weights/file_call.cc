#include "worker/weights/file_call.h"

#include <xxhash.h>

#include <chrono>
#include <future>
#include <string>

#include "anyshard/v1/files.grpc.pb.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace anyshard::loader {
namespace {

constexpr std::chrono::milliseconds kAbortPoll{5};

absl::Status Judge(const grpc::Status& status, const v1::FileBytes& reply,
                   int64_t expected_bytes) {
  switch (status.error_code()) {
    case grpc::StatusCode::OK:
      if (std::ssize(reply.data()) == expected_bytes &&
          XXH3_64bits(reply.data().data(), reply.data().size()) ==
              reply.checksum())
        return absl::OkStatus();
      return absl::UnavailableError("a reply was damaged on its way");
    // Refusals. All else is gRPC's own, and so about the connection.
    case grpc::StatusCode::FAILED_PRECONDITION:
    case grpc::StatusCode::INVALID_ARGUMENT:
    case grpc::StatusCode::NOT_FOUND:
    case grpc::StatusCode::OUT_OF_RANGE:
    case grpc::StatusCode::PERMISSION_DENIED:
    case grpc::StatusCode::UNAUTHENTICATED:
    case grpc::StatusCode::UNIMPLEMENTED:
      return {static_cast<absl::StatusCode>(status.error_code()),
              status.error_message()};
    default:
      return absl::UnavailableError(status.error_message());
  }
}

}  // namespace

struct FileCall::State {
  std::unique_ptr<v1::Files::Stub> stub;
  grpc::ClientContext context;
  v1::FileRequest request;
  v1::FileBytes reply;
  std::shared_future<absl::Status> outcome;
};

FileCall::FileCall(const FilesLink& link, const v1::WeightsFile& file,
                   std::span<const checkpoint::Runs> runs)
    : link_(link), state_(std::make_unique<State>()) {
  State& state = *state_;
  *state.request.mutable_file() = file;
  int64_t bytes = 0;
  for (const checkpoint::Runs& some : runs) {
    v1::FileRuns& wire = *state.request.add_runs();
    wire.set_offset(some.offset);
    wire.set_bytes(some.bytes);
    wire.set_count(some.count);
    wire.set_pitch(some.pitch);
    bytes += some.total();
  }
  state.context.set_deadline(std::chrono::system_clock::now() + link.timeout);
  if (link.add_credentials) link.add_credentials(state.context);
  // The callback's own, since this object may go as soon as it is kept.
  const auto promise = std::make_shared<std::promise<absl::Status>>();
  state.outcome = promise->get_future().share();
  state.stub = v1::Files::NewStub(link.channel);
  state.stub->async()->Read(
      &state.context, &state.request, &state.reply,
      [&state, &link, bytes, promise](const grpc::Status& status) {
        link.bytes_streamed += std::ssize(state.reply.data());
        promise->set_value(Judge(status, state.reply, bytes));
      });
}

FileCall::~FileCall() {
  state_->context.TryCancel();
  state_->outcome.wait();
}

absl::Status FileCall::Wait() const {
  while (!link_.aborted) {
    if (state_->outcome.wait_for(kAbortPoll) == std::future_status::ready)
      return state_->outcome.get();
  }
  return absl::CancelledError("the epoch has ended");
}

const char* FileCall::data() const { return state_->reply.data().data(); }

}  // namespace anyshard::loader
