// A branch leads from the normalized residual to this rank's partial sums of
// what is added to it. Each kind is written once, for every device and every
// number of ranks.

#ifndef ANYSHARD_WORKER_MODEL_BRANCH_H_
#define ANYSHARD_WORKER_MODEL_BRANCH_H_

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/model/scratch.h"
#include "worker/adapters/products.h"
#include "worker/model/batch.h"
#include "worker/weights/loader.h"

namespace anyshard::runner {

// The memory of one pass through a branch.
struct Pass {
  const Batch& batch;
  View input;    // [tokens, hidden]
  View sums;     // Likewise. F64 under exact numerics.
  View scratch;  // Has a row for each token of the largest step.
  const model::ScratchLayout* layout = nullptr;

  // These two have a row for each token, and are dense.
  View Scratch(model::Scratch use) const;
  View Angles(const model::Rope& rope) const;
};

// The product of a matrix weight.
void Multiply(Backend& backend, const loader::Linear& linear, View x, View bias,
              View out);

class Branch {
 public:
  virtual ~Branch() = default;

  // Makes what the branch needs on the device besides weights and scratch.
  virtual absl::Status Prepare(Workspace& /*memory*/) {
    return absl::OkStatus();
  }

  // Overwrites the sums. Fails only if the data plane does.
  virtual absl::Status Run(const Pass& pass) const = 0;

  // The one with the branch's norms and bias.
  const loader::LoadedBlock& block() const { return block_; }

 protected:
  Branch(const RankContext& rank, const loader::LoadedBlock& block)
      : rank_(rank), backend_(rank.backend), block_(block) {}

  // Applies the weight of `block` in `role` with its adapters, and the bias if
  // that is kInput.
  void Project(const Pass& pass, const loader::LoadedBlock& block,
               model::Role role, View x, View out) const;
  // The product of kInput with the pass's input, in the scratch memory.
  View ProjectIn(const Pass& pass, const loader::LoadedBlock& block) const;
  // Overwrites the sums with the product of kOutput.
  absl::Status ProjectOut(const Pass& pass, const loader::LoadedBlock& block,
                          View x) const;

  // Makes queries grow with their position, if the rope says so.
  void ScaleQueries(const Pass& pass, const model::RopeSpec& rope,
                    View queries) const;

  // The heads that this rank holds, if each has `dim` channels.
  Heads HeadsOf(int64_t dim) const;
  // Those of the block's cache group.
  const CachePlaces& PlacesIn(const Batch& batch) const {
    return batch.caches.at(block_.spec->cache.window);
  }

  const RankContext rank_;
  Backend& backend_;
  const loader::LoadedBlock& block_;
};

// Hands out the columns of a view, from left to right.
class ColumnCursor {
 public:
  explicit ColumnCursor(View view) : view_(view) {}

  View Take(int64_t columns) {
    next_ += columns;
    return view_.Columns({next_ - columns, next_});
  }

 private:
  View view_;
  int64_t next_ = 0;
};

// All arguments must outlive the branch.
std::unique_ptr<Branch> MakeAttention(const RankContext& rank,
                                      const loader::LoadedBlock& block);
std::unique_ptr<Branch> MakeLatentAttention(const RankContext& rank,
                                            const loader::LoadedBlock& block);
std::unique_ptr<Branch> MakeDeltaNet(const RankContext& rank,
                                     const loader::LoadedBlock& block);
std::unique_ptr<Branch> MakeKimiDelta(const RankContext& rank,
                                      const loader::LoadedBlock& block);
std::unique_ptr<Branch> MakeMlp(const RankContext& rank,
                                const loader::LoadedBlock& block);
// `blocks` start with a router and its experts.
std::unique_ptr<Branch> MakeMixture(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks);

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_BRANCH_H_
