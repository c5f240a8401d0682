// Token masks, as the scheduler asks for them and passes them on.
//
// A mask depends on the last token drawn, and the next step is sent before that
// is known. So the mask follows its step, and is computed while the layers run.

#ifndef ANYSHARD_COORDINATOR_SCHEDULER_TOKEN_MASKS_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_TOKEN_MASKS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "anyshard/v1/step.pb.h"
#include "common/base/clock.h"
#include "common/base/range.h"
#include "coordinator/scheduler/sequence.h"
#include "coordinator/scheduler/shared_list.h"

namespace anyshard::scheduler {

// The tokens that may be drawn, at least one, as common/net/token_mask.h lays
// them out. A copy of a slot's last mask is not sent again.
using TokenMask = SharedList<uint32_t>;

// Asks for the mask that follows an output: the first `kept` tokens of the
// sequence's last query, and then `tokens`.
struct MaskQuery {
  SequenceId id{};
  int kept = 0;
  std::vector<int32_t> tokens;
  std::vector<int32_t> draft;  // Guesses, each with a further mask after it.
  bool wants_forced = false;

  int output_size() const { return kept + static_cast<int>(tokens.size()); }
};

struct MaskAnswer {
  // At least one. They may end early, as they do at a guess that is not
  // allowed.
  std::vector<TokenMask> masks;
  // If they do not: tokens that spell what must come after the draft.
  std::vector<int32_t> forced;
};

// The masks of a step, for the draws of its masked chunks.
struct StepMasks {
  struct Entry {
    int chunk;
    TokenMask mask;  // Empty if the slot keeps its last.
  };

  // What a rank that holds these tokens gets.
  v1::StepMasks PartFor(Range tokens) const;

  uint64_t step_id = 0;
  std::vector<Entry> entries;
};

struct MaskWork {
  std::vector<MaskQuery> queries;
  std::vector<StepMasks> masks;  // To be sent in this order.
};

// Keeps one sequence's next masks, and an account of how slow its masks are.
// The whole step waits for a mask, so a slow sequence must not keep that up.
class MaskTracker {
 public:
  // Nothing if these masks have been asked for already.
  std::optional<MaskQuery> Ask(SequenceId id, std::span<const int32_t> output,
                               std::span<const int32_t> draft, TimePoint now);
  // False if they are no longer wanted.
  bool Take(const MaskQuery& query, std::vector<TokenMask> masks,
            TimePoint now);
  // Empty until they have come.
  std::span<const TokenMask> Find(int output_size) const;

  // Whether a draw may be planned before its mask has come.
  bool is_quick() const;
  // Whether a step has waited long enough.
  bool IsOverdue(TimePoint now) const;

 private:
  std::optional<int> output_size_;  // Of the last query.
  std::vector<int32_t> draft_;      // Likewise.
  TimePoint asked_;
  std::vector<TokenMask> masks_;
  Clock::duration debt_{};  // What recent masks took beyond their allowance.
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_TOKEN_MASKS_H_
