#include "worker/process/connection.h"

#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "anyshard/v1/cluster.grpc.pb.h"
#include "common/base/clock.h"
#include "common/base/queue.h"
#include "common/base/status.h"
#include "common/net/conversions.h"
#include "common/net/peer.h"
#include "worker/process/coordinator_channel.h"

namespace anyshard::worker {
namespace {

constexpr std::chrono::seconds kRedialInterval{1};
constexpr std::chrono::seconds kDialTimeout{10};
constexpr std::chrono::milliseconds kDialTurn{50};

// Waits a moment for `channel` to connect, or to fail to.
bool HasSettled(grpc::Channel& channel) {
  const auto deadline = std::chrono::system_clock::now() + kDialTurn;
  while (true) {
    const grpc_connectivity_state state =
        channel.GetState(/*try_to_connect=*/true);
    if (state != GRPC_CHANNEL_IDLE && state != GRPC_CHANNEL_CONNECTING)
      return true;
    if (!channel.WaitForStateChange(state, deadline)) return false;
  }
}

// TCP tries ever more rarely, so a fresh attempt is the first to find that a
// partition has healed. The first goes on beside it, in case it is only slow.
absl::StatusOr<std::shared_ptr<grpc::Channel>> Connect(
    const WorkerOptions& options) {
  ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> first,
                   NewCoordinatorChannel(options));
  std::shared_ptr<grpc::Channel> fresh;
  const TimePoint start = Clock::now();
  for (TimePoint dialed = start; Clock::now() - start < kDialTimeout;) {
    if (HasSettled(*first)) return first;
    if (fresh != nullptr && HasSettled(*fresh)) return fresh;
    if (Clock::now() - dialed < kRedialInterval) continue;
    ASSIGN_OR_RETURN(fresh, NewCoordinatorChannel(options));
    dialed = Clock::now();
  }
  return absl::UnavailableError("it does not answer");
}

class GrpcConnection final : public Connection {
 public:
  GrpcConnection(const WorkerOptions& options,
                 std::shared_ptr<grpc::Channel> channel)
      : options_(options), channel_(std::move(channel)) {
    AddCredentials(options_, context_);
  }

  void Start(v1::WorkerMessage registration, Callbacks callbacks) override {
    callbacks_ = std::move(callbacks);
    reader_ = std::thread(&GrpcConnection::Read, this, std::move(registration));
  }

  void Send(const v1::WorkerMessage& message) override {
    const std::lock_guard lock(write_mutex_);
    WritePosted();
    Write(message);
  }

  void Post(v1::WorkerMessage message) override {
    outbox_.Push(std::move(message));
    calls_.Push(Call::kWrite);
  }

  std::string peer() const override {
    return net::PeerAddress(context_.peer());
  }

  void Finish() override {
    context_.TryCancel();
    reader_.join();
  }

  absl::Status Explain() const override {
    return status_.ok() ? absl::UnavailableError("the coordinator has stopped")
                        : ExplainFailure(options_, status_);
  }

 private:
  enum class Call { kWrite, kEnd };

  // Both need `write_mutex_`. A failed write also ends the reads, so it needs
  // no handling here.
  void Write(const v1::WorkerMessage& message) {
    if (open_) stream_->Write(message);
  }
  void WritePosted() {
    while (!outbox_.empty()) Write(outbox_.Pop());
  }

  void SetOpen(bool open) {
    const std::lock_guard lock(write_mutex_);
    open_ = open;
  }

  void Read(const v1::WorkerMessage& registration) {
    const auto stub = v1::Cluster::NewStub(channel_);
    stream_ = stub->Join(&context_);
    stream_->Write(registration);
    SetOpen(true);
    std::thread heart(&GrpcConnection::Beat, this);
    for (v1::CoordinatorMessage message; stream_->Read(&message);)
      callbacks_.receive(std::exchange(message, {}));
    SetOpen(false);
    calls_.Push(Call::kEnd);
    heart.join();
    status_ = stream_->Finish();
    callbacks_.ended();
  }

  void Beat() {
    for (TimePoint next = Clock::now() + net::kHeartbeatInterval;;) {
      const std::optional<Call> call = calls_.PopUntil(next);
      if (call == Call::kEnd) return;
      if (call) {
        const std::lock_guard lock(write_mutex_);
        WritePosted();
      }
      if (Clock::now() < next) continue;
      Send(callbacks_.heartbeat());
      next = Clock::now() + net::kHeartbeatInterval;
    }
  }

  const WorkerOptions& options_;
  const std::shared_ptr<grpc::Channel> channel_;
  Callbacks callbacks_;
  grpc::ClientContext context_;
  std::unique_ptr<
      grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>>
      stream_;
  std::mutex write_mutex_;
  bool open_ = false;
  Queue<v1::WorkerMessage> outbox_;
  Queue<Call> calls_;  // To the thread that beats.
  grpc::Status status_;
  std::thread reader_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Dial(
    const WorkerOptions& options) {
  ASSIGN_OR_RETURN(std::shared_ptr<grpc::Channel> channel, Connect(options));
  return std::make_shared<GrpcConnection>(options, std::move(channel));
}

}  // namespace anyshard::worker
