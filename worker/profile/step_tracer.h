#ifndef ANYSHARD_WORKER_PROFILE_STEP_TRACER_H_
#define ANYSHARD_WORKER_PROFILE_STEP_TRACER_H_

#include <cstdint>
#include <map>

#include "common/model/model_spec.h"
#include "worker/model/step.h"
#include "worker/profile/timeline.h"

namespace anyshard::profile {

// Describes one epoch's steps for a timeline.
class StepTracer {
 public:
  // Borrows `timeline`. If that is null, it does nothing.
  explicit StepTracer(Timeline* timeline) : timeline_(timeline) {}

  // A step is "decode" if it has one token of each sequence, else "prefill".
  // It `continues` if a sequence goes on from an earlier step: then a wait
  // before it was not for want of requests.
  Timeline::Span Trace(const runner::Step& step);

 private:
  Timeline* const timeline_;
  std::map<int32_t, int64_t> ends_;  // By slot: the next position.
};

const char* SpanNameOf(model::BlockKind kind);

}  // namespace anyshard::profile

#endif  // ANYSHARD_WORKER_PROFILE_STEP_TRACER_H_
