// The activations that a branch needs while it runs. The worker lays out its
// scratch memory by this, and the planner sets memory aside by it.

#ifndef ANYSHARD_COMMON_MODEL_SCRATCH_H_
#define ANYSHARD_COMMON_MODEL_SCRATCH_H_

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "common/base/range.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// What a part of the scratch memory holds.
enum class Scratch {
  kProjected,  // The product of kInput. In a mixture, the shared expert's.
  kMixed,      // This rank's inputs of kOutput, likewise.
  kGathered,   // All ranks', if the block GathersOutputInputs.
  kTotal,      // The branch's result, if it has a kOutputNorm or streams,
  kNormed,     // and that norm of it.
  kWaiting,    // A result that waits for the next branch, which finds it there.
  kSquares,    // The sum of squares of each query and KV head of the model.

  kStreamWeights,  // If the residual has several streams.
  kDecays,         // Of each key channel.

  kQueries,   // The product of kQueryUp.
  kAbsorbed,  // The queries in the latent space,
  kAttended,  // and their results there.
  kSelected,  // The indexer's positions, unless it would choose them all,
  kScores,    // and room to score the context for a few tokens at a time.

  kRouterInput,
  kLogits,
  kChoices,
  kChoiceWeights,
  kChoiceScales,
  kTokenBias,        // The weighted sum of the chosen experts' output biases.
  kChosenProjected,  // Each choice has room for the widest slice of an expert.
  kChosenMixed,
  kSharedWeight,
};

struct StepLimits {
  int64_t tokens = 0;
  int64_t context = 0;  // Of one sequence.
};

// The words of each token that blocks hand on to later ones, also from stage to
// stage: the positions that a shared indexer chose.
int64_t CarriedColumns(const ModelSpec& model, StepLimits limits);

// A branch is a block and the experts that follow it. Branches take turns, so a
// rank needs the largest of their layouts for each token of a step.
class ScratchLayout {
 public:
  // In 32-bit words for each token.
  struct Part {
    int64_t offset = 0;
    int64_t columns = 0;
    DType dtype = DType::kF32;
  };

  // Of the branch that starts with block `first`, on a rank that has `owned` of
  // each of its blocks. Empty for a block that starts none.
  ScratchLayout(const ModelSpec& model, int first,
                absl::FunctionRef<Range(int block)> owned, StepLimits limits);

  // It has no columns if the branch has no such part.
  Part Of(Scratch use) const;
  int64_t columns() const { return columns_; }
  // The most columns that one matrix product reads from it, or from the
  // streams.
  int64_t widest_input() const;

 private:
  void Add(Scratch use, int64_t columns, DType dtype = DType::kF32);
  void AddProjections(const BlockSpec& block, Range owned, int64_t spare = 0);
  void AddAttention(const BlockSpec& block, Range owned);
  void AddLatent(const BlockSpec& block, Range owned, StepLimits limits);
  void AddMixture(const ModelSpec& model, int first,
                  absl::FunctionRef<Range(int)> owned);

  std::map<Scratch, Part> parts_;
  int64_t columns_ = 0;
  int64_t streams_width_ = 0;  // If a product reads them all.
};

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_SCRATCH_H_
