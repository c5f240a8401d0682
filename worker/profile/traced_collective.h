#ifndef ANYSHARD_WORKER_PROFILE_TRACED_COLLECTIVE_H_
#define ANYSHARD_WORKER_PROFILE_TRACED_COLLECTIVE_H_

#include <cstdint>

#include "kernels/collective.h"
#include "worker/profile/traced_backend.h"

namespace anyshard::profile {

// Gives a span to each call of another Collective that involves another rank.
class TracedCollective final : public Collective {
 public:
  // Borrows both arguments. The calls are on the queue of `backend`.
  TracedCollective(Collective& inner, TracedBackend& backend)
      : inner_(inner), backend_(backend) {}

  absl::Status AllReduce(Range group, DType dtype, void* data,
                         int64_t count) override;
  bool CanOverlap(Range group) const override;
  absl::Status StartAllReduce(Range group, DType dtype, void* data,
                              int64_t count) override;
  absl::Status AwaitAllReduces(int64_t spared) override;
  absl::Status AllGather(Range group, const void* mine, int64_t bytes,
                         void* all) override;
  absl::Status Send(int peer, const void* data, int64_t bytes) override;
  absl::Status Receive(int peer, void* data, int64_t bytes) override;
  void Abort(absl::Status reason) override;

 private:
  TracedBackend::Operation Exchange(const char* name, Timeline::Arg with,
                                    int64_t bytes);

  Collective& inner_;
  TracedBackend& backend_;
};

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_TRACED_COLLECTIVE_H_
