#ifndef ANYSHARD_COORDINATOR_FRONTEND_TOKEN_RULES_H_
#define ANYSHARD_COORDINATOR_FRONTEND_TOKEN_RULES_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "anyshard/v1/inference.pb.h"
#include "coordinator/engine/mask_source.h"
#include "coordinator/scheduler/sequence.h"
#include "coordinator/weights/served_model.h"

namespace anyshard::grammar {
class Grammar;
}

namespace anyshard::frontend {

// All that rules out tokens in the sequences of one request.
struct TokenRules {
  // Tokenizes the bad words of a request that has passed CheckSettings.
  // `settings` are its shared ones. InvalidArgument if no token is left.
  static absl::StatusOr<TokenRules> Of(
      const v1::GenerateRequest& request,
      const scheduler::SequenceRequest& settings,
      const weights::ServedModel& model);

  bool empty() const { return allowed.empty() && grammar == nullptr; }

  int64_t vocabulary = 0;
  // A mask of what allowed_token_ids and bad words of one token leave. Empty if
  // the request has neither list.
  std::vector<uint32_t> allowed;
  // The last token of each must not follow the others.
  std::vector<std::vector<int32_t>> bad_phrases;
  scheduler::SharedList<int32_t> stop_ids;
  int min_tokens = 0;
  std::shared_ptr<grammar::Grammar> grammar;  // If any. It is compiled.
};

// The masks of one sequence, or null if the rules are empty.
std::shared_ptr<engine::MaskSource> MakeMaskSource(
    std::shared_ptr<const TokenRules> rules);

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_TOKEN_RULES_H_
