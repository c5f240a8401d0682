#ifndef ANYSHARD_COORDINATOR_FRONTEND_WORK_POOL_H_
#define ANYSHARD_COORDINATOR_FRONTEND_WORK_POOL_H_

#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/base/queue.h"

namespace anyshard::frontend {

// A few threads that begin tasks in order of arrival. Thread-safe.
class WorkPool {
 public:
  // Unfinished tasks may hold `max_bytes` together.
  WorkPool(int threads, int64_t max_bytes);
  // Runs the tasks that are left.
  ~WorkPool();

  // ResourceExhausted, and the task is dropped, if there is no room for the
  // `bytes` that it holds.
  absl::Status Post(int64_t bytes, std::function<void()> task);

 private:
  struct Task {
    int64_t bytes = 0;
    std::function<void()> run;  // None ends a thread.
  };

  void Main();

  const int64_t max_bytes_;
  std::mutex mutex_;
  int64_t bytes_ = 0;
  Queue<Task> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_WORK_POOL_H_
