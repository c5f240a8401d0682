#include "common/base/executor.h"

#include "absl/strings/str_format.h"
#include "common/base/units.h"

namespace anyshard {

Executor::Executor(int threads, int64_t max_bytes) : max_bytes_(max_bytes) {
  for (int i = 0; i < threads; ++i)
    threads_.emplace_back(&Executor::Main, this);
}

void Executor::PostAt(TimePoint due, Task task) {
  const std::lock_guard lock(mutex_);
  entries_.emplace(due, Entry{std::move(task)});
  changed_.notify_one();
}

absl::Status Executor::TryPost(int64_t bytes, Task task) {
  const std::lock_guard lock(mutex_);
  if (bytes_ + bytes > max_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue is full: %s of requests wait, this one has %s, and the "
        "limit "
        "is %s",
        FormatBytes(bytes_), FormatBytes(bytes), FormatBytes(max_bytes_)));
  }
  bytes_ += bytes;
  entries_.emplace(Clock::now(), Entry{std::move(task), bytes});
  changed_.notify_one();
  return absl::OkStatus();
}

void Executor::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void Executor::Main() {
  std::unique_lock lock(mutex_);
  while (true) {
    const auto next = entries_.begin();
    if (next != entries_.end() && next->first <= Clock::now()) {
      Entry entry = std::move(entries_.extract(next).mapped());
      // This thread may have been the only one to wait for a later task's time.
      if (!entries_.empty()) changed_.notify_one();
      lock.unlock();
      // What it holds is released without the lock too.
      std::exchange(entry.task, nullptr)();
      lock.lock();
      bytes_ -= entry.bytes;
    } else if (stopping_) {
      return;
    } else if (next == entries_.end()) {
      changed_.wait(lock);
    } else {
      const TimePoint due = next->first;
      changed_.wait_until(lock, due);
    }
  }
}

}  // namespace anyshard
