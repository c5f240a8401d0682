// Where adapters act on one rank, whichever of them are loaded.

#ifndef ANYSHARD_WORKER_ADAPTERS_SITES_H_
#define ANYSHARD_WORKER_ADAPTERS_SITES_H_

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "worker/model/batch.h"
#include "worker/weights/loader.h"

namespace anyshard::lora {

// A block and a role. The experts of a layer share the sites of the first.
using SiteId = std::pair<int, model::Role>;

inline SiteId SiteOf(const loader::LoadedBlock& block, model::Role role) {
  return {block.index - block.spec->expert, role};
}

// A rank without any of a block still applies its output's second factor.
inline bool HasSite(const loader::LoadedBlock& block,
                    const model::WeightSpec& weight) {
  return weight.is_adaptable() &&
         (!block.owned.empty() || block.spec->owned.units == 0 ||
          weight.role == model::Role::kOutput ||
          (block.spec->shared_by_all && weight.form == model::Form::kMatrix));
}

// A weight that adapters may add to. It has a lane for each segment, for each
// head that is a matrix of its own, or for each expert. In a lane, an adapter's
// first factor takes the input to r values, and its second takes those to the
// output.
struct Site {
  // Lanes of equal width, whose second factors go in one product.
  struct Run {
    Range lanes;
    Range outputs;
  };

  int64_t lanes = 0;
  int64_t chosen = 0;  // Of experts: a token uses this many lanes, not all.
  bool own_inputs = false;  // Each lane that it uses has an input of its own.
  std::vector<Run> runs;
  // Where, in 32-bit words for each token, the room of its branch has the r
  // values, and for an output their partial sums.
  int64_t values = 0;
  int64_t partials = 0;

  // How many of `some` of its lanes one token uses.
  int64_t Used(int64_t some) const { return chosen > 0 ? chosen : some; }
};

// What the sites of one branch need behind its sums, for each token.
struct BranchRoom {
  std::vector<SiteId> outputs;
  // Partial sums come first, so that the same reduction carries them. All ranks
  // of a stage have as many, whatever they have loaded.
  int64_t partial_words = 0;
  int64_t words = 0;
};

struct Sites {
  // `blocks` are all of this rank's.
  Sites(const runner::RankContext& rank,
        std::span<const loader::LoadedBlock> blocks);

  int64_t pitch = 0;  // Columns from one lane's r values to the next's.
  std::map<SiteId, Site> sites;
  std::map<int, BranchRoom> rooms;  // By the first block of the branch.
};

}  // namespace anyshard::lora

#endif  // ANYSHARD_WORKER_ADAPTERS_SITES_H_
