// Taking up a stream where it broke, from what its client has kept. Pure.

#ifndef ANYSHARD_COORDINATOR_FRONTEND_RESUME_H_
#define ANYSHARD_COORDINATOR_FRONTEND_RESUME_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "anyshard/v1/inference.pb.h"
#include "common/model/model_spec.h"
#include "coordinator/frontend/choice.h"
#include "coordinator/frontend/frontend_options.h"
#include "coordinator/scheduler/sequence.h"

namespace anyshard::frontend {

// Stands for the frontend's settings that shape an answer to given tokens.
uint64_t HashOfSettings(const weights::ServedModel& model,
                        const FrontendOptions& options);

// InvalidArgument if `request.resume` cannot have come from a stream for this
// request. Reads no token, so it is quick whatever the size.
absl::Status CheckResume(const v1::GenerateRequest& request);

// Moves the sequences and choices of a request that has passed CheckResume on
// to where its stream broke. A choice that is finished afterwards has nothing
// left to run. Reads at most a context's worth of tokens for each.
//
// InvalidArgument for tokens that the request cannot have delivered, and
// FailedPrecondition if the server has changed so that it cannot go on. The
// controller has the last word on that, once it has chosen the weights.
absl::Status ApplyResume(const v1::GenerateRequest& request,
                         const model::ModelSpec& model,
                         std::span<scheduler::SequenceRequest> sequences,
                         std::span<Choice> choices);

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_RESUME_H_
