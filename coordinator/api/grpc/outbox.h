#ifndef ANYSHARD_COORDINATOR_API_GRPC_OUTBOX_H_
#define ANYSHARD_COORDINATOR_API_GRPC_OUTBOX_H_

#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "common/base/json.h"
#include "grpcpp/support/status.h"

namespace anyshard::api {

inline grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, which clients limit to 8 KiB once escaped.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          ToValidUtf8(status.message().substr(0, kMaxMessageBytes))};
}

// Lets any thread write to a gRPC stream without waiting: a stream takes one
// write at a time, and must be finished exactly once, after its last write.
//
// gRPC is called with no lock held. That is safe because the reactor lives
// until it has been finished, and after that the outbox leaves it alone.
template <typename Reactor, typename Message>
class Outbox {
 public:
  explicit Outbox(Reactor& reactor) : reactor_(reactor) {}

  // Does nothing after Close.
  void Push(Message message) {
    std::unique_lock lock(mutex_);
    if (closing_) return;
    queue_.push_back(std::move(message));
    Pump(lock);
  }

  // Finishes the stream after what is queued. Only the first call counts.
  void Close(const absl::Status& status) {
    std::unique_lock lock(mutex_);
    if (closing_) return;
    closing_ = ToGrpc(status);
    Pump(lock);
  }

  // Messages that are not yet written.
  size_t size() {
    const std::lock_guard lock(mutex_);
    return queue_.size();
  }

  // Pass on the reactor's call of this name.
  void OnWriteDone(bool ok) {
    std::unique_lock lock(mutex_);
    busy_ = false;
    queue_.pop_front();
    if (!ok) {
      queue_.clear();
      closing_ = grpc::Status::CANCELLED;
    }
    Pump(lock);
  }

 private:
  void Pump(std::unique_lock<std::mutex>& lock) {
    if (busy_ || (queue_.empty() && !closing_)) return;
    busy_ = true;
    const Message* next = queue_.empty() ? nullptr : &queue_.front();
    const std::optional<grpc::Status> status = closing_;
    Reactor& reactor = reactor_;
    lock.unlock();
    if (next != nullptr) {
      reactor.StartWrite(next);
    } else {
      reactor.Finish(*status);
    }
  }

  Reactor& reactor_;
  std::mutex mutex_;
  std::deque<Message> queue_;  // Its front is being written.
  std::optional<grpc::Status> closing_;
  bool busy_ = false;  // Writing, or finished.
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_GRPC_OUTBOX_H_
