// The context length and the number of sequences that requests are promised.
// They do not shrink when workers are lost, since answers depend on them.

#ifndef ANYSHARD_COORDINATOR_ENGINE_PROMISED_LIMITS_H_
#define ANYSHARD_COORDINATOR_ENGINE_PROMISED_LIMITS_H_

#include <algorithm>
#include <optional>

#include "anyshard/v1/cluster.pb.h"

namespace anyshard::engine {

class PromisedLimits {
 public:
  // Returns whether the promise has risen.
  bool Raise(int context_tokens, int slots) {
    if (context_tokens <= promise_.context_tokens() &&
        slots <= promise_.slots())
      return false;
    promise_.set_context_tokens(
        std::max(context_tokens, promise_.context_tokens()));
    promise_.set_slots(std::max(slots, promise_.slots()));
    return true;
  }
  // For weights that have another context.
  void Reset() { promise_.Clear(); }

  // Puts an epoch's capacity in force, as far as it is not below the promise.
  // Returns whether that has risen.
  bool OnEpochBegin(const v1::Capacity& capacity) {
    const bool risen = Raise(capacity.context_tokens(), capacity.slots());
    in_force_ = capacity;
    in_force_->set_context_tokens(promise_.context_tokens());
    in_force_->set_slots(promise_.slots());
    return risen;
  }
  // No request is taken until the next epoch, for which the promise holds.
  void Suspend() { in_force_.reset(); }

  const v1::Catalog::Limits& promise() const { return promise_; }
  const std::optional<v1::Capacity>& in_force() const { return in_force_; }

 private:
  v1::Catalog::Limits promise_;
  std::optional<v1::Capacity> in_force_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_PROMISED_LIMITS_H_
