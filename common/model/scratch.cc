#include "common/model/scratch.h"

#include <algorithm>

#include "common/model/slicing.h"

namespace anyshard::model {

int64_t CarriedColumns(const ModelSpec& model, StepLimits limits) {
  for (const BlockSpec& block : model.blocks) {
    const auto* latent = std::get_if<LatentAttention>(&block.parameters);
    if (latent != nullptr && latent->indexer.carried &&
        latent->indexer.most_positions() < limits.context)
      return latent->indexer.most_positions();
  }
  return 0;
}

ScratchLayout::ScratchLayout(const ModelSpec& model, int first,
                             absl::FunctionRef<Range(int)> owned,
                             StepLimits limits) {
  const BlockSpec& block = model.blocks[first];
  // This comes first, so that it has the same place in both branches.
  if (block.waits_for_next || block.Find(Role::kJointNorm) != nullptr)
    Add(Scratch::kWaiting, model.hidden);
  switch (block.kind) {
    case BlockKind::kAttention:
      AddAttention(block, owned(first));
      break;
    case BlockKind::kLatentAttention:
      AddLatent(block, owned(first), limits);
      [[fallthrough]];
    case BlockKind::kDeltaNet:
    case BlockKind::kMlp:
      AddProjections(block, owned(first));
      break;
    case BlockKind::kRouter:
      AddMixture(model, first, owned);
      break;
    case BlockKind::kEmbedding:
    case BlockKind::kExpert:
    case BlockKind::kSharedExpert:
    case BlockKind::kHead:
      return;
  }
  if (const WeightSpec* up = block.Find(Role::kDecayUp))
    Add(Scratch::kDecays, RowsHeld(block, *up, owned(first)));
  const bool normed = block.Find(Role::kOutputNorm) != nullptr;
  if (normed || model.streams.count > 1) Add(Scratch::kTotal, model.hidden);
  if (normed) Add(Scratch::kNormed, model.hidden);
  if (model.streams.count > 1) {
    Add(Scratch::kStreamWeights, model.streams.weights());
    streams_width_ = model.residual_width();
  }
}

ScratchLayout::Part ScratchLayout::Of(Scratch use) const {
  const auto found = parts_.find(use);
  return found == parts_.end() ? Part() : found->second;
}

int64_t ScratchLayout::widest_input() const {
  return std::max({Of(Scratch::kMixed).columns, Of(Scratch::kAttended).columns,
                   Of(Scratch::kChosenMixed).columns, streams_width_});
}

void ScratchLayout::Add(Scratch use, int64_t columns, DType dtype) {
  constexpr int64_t kAlignment = 64;
  parts_[use] = {columns_, columns, dtype};
  columns_ += RoundUp(columns, kAlignment);
}

void ScratchLayout::AddProjections(const BlockSpec& block, Range owned,
                                   int64_t spare) {
  const Dim& mixed = OutputColumns(block);
  Add(Scratch::kProjected,
      RowsHeld(block, *block.Find(Role::kInput), owned) + spare);
  Add(Scratch::kMixed, SliceOf(block, mixed, owned).size());
  if (GathersOutputInputs(block)) Add(Scratch::kGathered, mixed.size());
}

void ScratchLayout::AddAttention(const BlockSpec& block, Range owned) {
  const auto& attention = std::get<Attention>(block.parameters);
  const int64_t values = SharedUnits(block, owned).size() * attention.value_dim;
  AddProjections(block, owned, attention.values_from_keys ? values : 0);
  if (attention.norms_span_heads)
    Add(Scratch::kSquares, attention.heads.query + attention.heads.kv);
}

void ScratchLayout::AddLatent(const BlockSpec& block, Range owned,
                              StepLimits limits) {
  const auto& latent = std::get<LatentAttention>(block.parameters);
  if (const WeightSpec* up = block.Find(Role::kQueryUp))
    Add(Scratch::kQueries, RowsHeld(block, *up, owned));
  Add(Scratch::kAbsorbed, owned.size() * latent.rank);
  Add(Scratch::kAttended, owned.size() * latent.rank);
  const Indexer& indexer = latent.indexer;
  if (indexer.heads == 0 || indexer.most_positions() >= limits.context) return;
  const int64_t scored_at_once = std::min<int64_t>(64, limits.tokens);
  if (!indexer.carried)
    Add(Scratch::kSelected, indexer.most_positions(), DType::kI32);
  Add(Scratch::kScores,
      CeilDiv(scored_at_once * (limits.context / indexer.pool), limits.tokens));
}

void ScratchLayout::AddMixture(const ModelSpec& model, int first,
                               absl::FunctionRef<Range(int)> owned) {
  const auto& experts = std::get<Experts>(model.blocks[first].parameters);
  const int64_t chosen = experts.router.chosen;
  const int end = first + 1 + static_cast<int>(experts.count);
  int64_t widest = 0;
  for (int expert = first + 1; expert < end; ++expert)
    widest = std::max(widest, owned(expert).size());
  Add(Scratch::kLogits, experts.count);
  Add(Scratch::kChoices, chosen, DType::kI32);
  Add(Scratch::kChoiceWeights, chosen);
  if (experts.router_norm != nullptr) Add(Scratch::kRouterInput, model.hidden);
  if (experts.expert_scales != nullptr) Add(Scratch::kChoiceScales, chosen);
  if (experts.bias) Add(Scratch::kTokenBias, model.hidden);
  Add(Scratch::kChosenProjected, chosen * 2 * widest);
  Add(Scratch::kChosenMixed, chosen * widest);
  if (experts.shared_width == 0) return;
  AddProjections(model.blocks[end], owned(end));
  Add(Scratch::kSharedWeight, 1);
}

}  // namespace anyshard::model
