#ifndef ANYSHARD_WORKER_WEIGHTS_FILES_LINK_H_
#define ANYSHARD_WORKER_WEIGHTS_FILES_LINK_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace anyshard::loader {

// How to reach the coordinator's Files service.
struct FilesLink {
  std::shared_ptr<grpc::Channel> channel;
  // Called for every request, on any thread.
  std::function<void(grpc::ClientContext&)> add_credentials;
  // Once it is set, reads fail with Cancelled within milliseconds. It is looked
  // at only during a call or a read.
  const std::atomic<bool>& aborted;
  // Grows as bytes arrive. Must outlive whatever has been opened.
  std::atomic<int64_t>& bytes_streamed;
  // Called, on any thread, as the hashing of a local file gets on. Optional.
  std::function<void()> on_progress;
  // For one request, which may queue behind those of every other worker.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_FILES_LINK_H_
