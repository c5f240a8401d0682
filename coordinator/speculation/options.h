#ifndef ANYSHARD_COORDINATOR_SPECULATION_OPTIONS_H_
#define ANYSHARD_COORDINATOR_SPECULATION_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "common/net/limits.h"
#include "coordinator/speculation/drafter.h"

namespace anyshard::speculation {

// Only limits: each draft is as long as pays.
struct Options {
  int most_guesses = net::kMaxDraftTokens;    // That one chunk checks.
  int most_proposals = net::kMaxDraftTokens;  // From the model's drafter.
  // A sequence's own drafter. Null: Lookup.
  std::function<std::unique_ptr<Drafter>(uint64_t sequence)> make_drafter;
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_OPTIONS_H_
