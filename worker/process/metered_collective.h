#ifndef ANYSHARD_WORKER_PROCESS_METERED_COLLECTIVE_H_
#define ANYSHARD_WORKER_PROCESS_METERED_COLLECTIVE_H_

#include <span>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "kernels/collective.h"
#include "worker/process/stall_detector.h"

namespace anyshard::worker {

// Measures the time spent in another Collective, notes whether it failed, and
// tells `stall_detector` whom it waits for.
class MeteredCollective final : public Collective {
 public:
  MeteredCollective(Collective& inner, int rank, StallDetector& stall_detector)
      : inner_(inner), rank_(rank), stall_detector_(stall_detector) {}

  Clock::duration elapsed() const { return elapsed_; }
  bool failed() const { return failed_; }

  absl::Status AllReduce(Range group, DType dtype, void* data,
                         int64_t count) override {
    return Meter(OthersIn(group), count * SizeOf(dtype),
                 [&] { return inner_.AllReduce(group, dtype, data, count); });
  }
  bool CanOverlap(Range group) const override {
    return inner_.CanOverlap(group);
  }
  absl::Status StartAllReduce(Range group, DType dtype, void* data,
                              int64_t count) override {
    started_group_ = group;
    started_bytes_ = count * SizeOf(dtype);
    return Meter(OthersIn(group), started_bytes_, [&] {
      return inner_.StartAllReduce(group, dtype, data, count);
    });
  }
  absl::Status AwaitAllReduces(int64_t spared) override {
    return Meter(OthersIn(started_group_), started_bytes_,
                 [&] { return inner_.AwaitAllReduces(spared); });
  }
  absl::Status AllGather(Range group, const void* mine, int64_t bytes,
                         void* all) override {
    return Meter(OthersIn(group), bytes,
                 [&] { return inner_.AllGather(group, mine, bytes, all); });
  }
  absl::Status Send(int peer, const void* data, int64_t bytes) override {
    return Meter({&peer, 1}, bytes,
                 [&] { return inner_.Send(peer, data, bytes); });
  }
  absl::Status Receive(int peer, void* data, int64_t bytes) override {
    return Meter({&peer, 1}, bytes,
                 [&] { return inner_.Receive(peer, data, bytes); });
  }
  void Abort(absl::Status reason) override { inner_.Abort(std::move(reason)); }

  // For a call that moves up to `bytes` to or from each of `peers`.
  template <typename Call>
  absl::Status Meter(std::span<const int> peers, int64_t bytes, Call call) {
    const StallDetector::Exchange exchange(stall_detector_, peers, bytes);
    const TimePoint start = Clock::now();
    absl::Status status = call();
    elapsed_ += Clock::now() - start;
    failed_ |= !status.ok();
    return status;
  }

 private:
  std::span<const int> OthersIn(Range group) {
    others_.clear();
    for (int64_t rank = group.begin; rank < group.end; ++rank) {
      if (rank != rank_) others_.push_back(static_cast<int>(rank));
    }
    return others_;
  }

  Collective& inner_;
  const int rank_;
  StallDetector& stall_detector_;
  std::vector<int> others_;
  // Of the last all-reduce that was started. Those before it are much the same.
  Range started_group_;
  int64_t started_bytes_ = 0;
  Clock::duration elapsed_{};
  bool failed_ = false;
};

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_METERED_COLLECTIVE_H_
