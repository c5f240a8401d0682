#ifndef ANYSHARD_TESTS_WORKER_MODEL_THREAD_COLLECTIVE_H_
#define ANYSHARD_TESTS_WORKER_MODEL_THREAD_COLLECTIVE_H_

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "kernels/collective.h"

namespace anyshard::runner {

// One of several ranks that are threads of this process, with their buffers in
// host memory. Send never waits.
class ThreadCollective final : public Collective {
 public:
  // What all the ranks share.
  struct Mail {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::pair<int, int>, std::deque<std::string>>
        letters;  // From, to.
    absl::Status status;
  };

  ThreadCollective(Mail& mail, int rank) : mail_(mail), rank_(rank) {}

  absl::Status AllReduce(Range group, DType dtype, void* data,
                         int64_t count) override;
  absl::Status AllGather(Range group, const void* mine, int64_t bytes,
                         void* all) override;
  absl::Status Send(int peer, const void* data, int64_t bytes) override;
  absl::Status Receive(int peer, void* data, int64_t bytes) override;
  void Abort(absl::Status reason) override;

  int reductions() const { return reductions_; }
  // Each reduction makes one too.
  int gathers() const { return gathers_; }

 private:
  template <typename T>
  absl::Status Sum(Range group, T* data, int64_t count);

  Mail& mail_;
  const int rank_;
  int reductions_ = 0;
  int gathers_ = 0;
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_TESTS_WORKER_MODEL_THREAD_COLLECTIVE_H_
