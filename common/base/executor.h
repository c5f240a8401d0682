#ifndef ANYSHARD_COMMON_BASE_EXECUTOR_H_
#define ANYSHARD_COMMON_BASE_EXECUTOR_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/base/clock.h"

namespace anyshard {

// Threads that begin tasks in the order in which those become due. With one
// thread, each task ends before the next begins. Thread-safe, and no call but
// Stop waits.
class Executor {
 public:
  using Task = std::function<void()>;

  // The unfinished tasks of TryPost may hold `max_bytes` together.
  explicit Executor(int threads, int64_t max_bytes = 0);
  ~Executor() { Stop(); }

  void Post(Task task) { PostAt(Clock::now(), std::move(task)); }
  void PostAt(TimePoint due, Task task);
  // ResourceExhausted, and the task is dropped, if there is no room for the
  // `bytes` that it holds.
  absl::Status TryPost(int64_t bytes, Task task);

  // Runs the tasks that are due, with any that they post, and ends the threads.
  // No other task ever runs. For the owner to call, and not from a task.
  void Stop();

 private:
  struct Entry {
    Task task;
    int64_t bytes = 0;
  };

  void Main();

  const int64_t max_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<TimePoint, Entry> entries_;
  int64_t bytes_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace anyshard

#endif  // ANYSHARD_COMMON_BASE_EXECUTOR_H_
