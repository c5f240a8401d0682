#include "coordinator/frontend/work_pool.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/units.h"

namespace anyshard::frontend {

WorkPool::WorkPool(int threads, int64_t max_bytes) : max_bytes_(max_bytes) {
  for (int i = 0; i < threads; ++i)
    threads_.emplace_back(&WorkPool::Main, this);
}

WorkPool::~WorkPool() {
  for (size_t i = 0; i < threads_.size(); ++i) tasks_.Push({});
  for (std::thread& thread : threads_) thread.join();
}

absl::Status WorkPool::Post(int64_t bytes, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (bytes_ + bytes > max_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue is full: %s of requests wait to be tokenized, this one has "
        "%s, and the limit is %s",
        FormatBytes(bytes_), FormatBytes(bytes), FormatBytes(max_bytes_)));
  }
  bytes_ += bytes;
  tasks_.Push({bytes, std::move(task)});
  return absl::OkStatus();
}

void WorkPool::Main() {
  while (true) {
    const Task task = tasks_.Pop();
    if (!task.run) return;
    task.run();
    const std::lock_guard lock(mutex_);
    bytes_ -= task.bytes;
  }
}

}  // namespace anyshard::frontend
