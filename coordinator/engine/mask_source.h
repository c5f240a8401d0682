#ifndef ANYSHARD_COORDINATOR_ENGINE_MASK_SOURCE_H_
#define ANYSHARD_COORDINATOR_ENGINE_MASK_SOURCE_H_

#include <functional>

#include "absl/status/statusor.h"
#include "coordinator/scheduler/token_masks.h"

namespace anyshard::engine {

// Says which tokens one sequence may draw. A mask must be a function of the
// output and the guesses before it, so that it is the same whenever and however
// often it is asked for.
class MaskSource {
 public:
  using Callback = std::function<void(absl::StatusOr<scheduler::MaskAnswer>)>;

  virtual ~MaskSource() = default;

  // Runs on the engine's thread, so it must not block. Calls `done` once, on
  // any thread. An error fails the sequence.
  virtual void Ask(scheduler::MaskQuery query, Callback done) = 0;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_MASK_SOURCE_H_
