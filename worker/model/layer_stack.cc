#include "worker/model/layer_stack.h"

#include <algorithm>
#include <utility>

namespace anyshard::runner {
namespace {

// The branch that starts with the first of `blocks`, if one does.
std::unique_ptr<Branch> MakeBranch(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks) {
  switch (blocks.front().spec->kind) {
    case model::BlockKind::kAttention:
      return MakeAttention(rank, blocks.front());
    case model::BlockKind::kLatentAttention:
      return MakeLatentAttention(rank, blocks.front());
    case model::BlockKind::kDeltaNet:
      return MakeDeltaNet(rank, blocks.front());
    case model::BlockKind::kMlp:
      return MakeMlp(rank, blocks.front());
    case model::BlockKind::kRouter:
      return MakeMixture(rank, blocks);
    case model::BlockKind::kEmbedding:
    case model::BlockKind::kExpert:
    case model::BlockKind::kSharedExpert:
    case model::BlockKind::kHead:
      break;
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LayerStack>> LayerStack::Create(
    const RankContext& rank, std::span<const loader::LoadedBlock> blocks,
    int64_t spare_words, Workspace& memory) {
  std::unique_ptr<LayerStack> layers(new LayerStack(rank));
  layers->AddBranches(blocks);
  RETURN_IF_ERROR(layers->Allocate(spare_words, memory));
  return layers;
}

void LayerStack::AddBranches(std::span<const loader::LoadedBlock> blocks) {
  if (blocks.front().spec->kind == model::BlockKind::kEmbedding)
    embedding_ = &blocks.front();
  const Capacity& capacity = rank_.plan.capacity;
  const model::StepLimits limits = {capacity.step_tokens,
                                    capacity.context_tokens};
  const auto owned = [&](int block) {
    return blocks[block - blocks.front().index].owned;
  };
  for (size_t i = 0; i < blocks.size(); ++i) {
    std::unique_ptr<Branch> branch = MakeBranch(rank_, blocks.subspan(i));
    if (branch == nullptr) continue;
    branches_.push_back(std::move(branch));
    layouts_.emplace_back(rank_.model, blocks[i].index, owned, limits);
  }
}

absl::Status LayerStack::Allocate(int64_t spare_words, Workspace& memory) {
  const int64_t tokens = rank_.plan.capacity.step_tokens;
  const int64_t hidden = rank_.model.hidden;
  for (const std::unique_ptr<Branch>& branch : branches_)
    RETURN_IF_ERROR(branch->Prepare(memory));
  int64_t scratch_columns = 0;
  for (const model::ScratchLayout& layout : layouts_)
    scratch_columns = std::max(scratch_columns, layout.columns());
  ASSIGN_OR_RETURN(input_, memory.Make(DType::kF32, tokens, hidden));
  ASSIGN_OR_RETURN(
      sums_, memory.Make(rank_.plan.exact ? DType::kF64 : DType::kF32, tokens,
                         hidden, tokens * spare_words * SizeOf(DType::kF32)));
  ASSIGN_OR_RETURN(scratch_, memory.Make(DType::kF32, tokens, scratch_columns));
  ASSIGN_OR_RETURN(overflows_, memory.Make(DType::kI32, 1, 1));
  return absl::OkStatus();
}

NextNorm LayerStack::NormOf(size_t branch, View input) const {
  if (branch == branches_.size()) return {};
  const loader::LoadedBlock& block = branches_[branch]->block();
  return {block.vector(model::Role::kInputNorm), block.spec->norm_epsilon,
          input};
}

absl::Status LayerStack::Run(const Batch& batch,
                             const Observer& observer) const {
  Backend& backend = rank_.backend;
  const Range tokens = {0, batch.residual.rows};
  Pass pass{batch, input_.Rows(tokens), sums_.Rows(tokens), scratch_};
  const NextNorm first = NormOf(0, pass.input);
  if (embedding_ != nullptr) {
    backend.Zero(batch.residual);
    backend.Run(ops::Embed{embedding_->matrix(model::Role::kEmbedding),
                           embedding_->owned, batch.tokens, batch.last_tokens,
                           pass.sums});
    if (batch.adapters != nullptr) {
      batch.adapters->Begin(*embedding_, pass.sums);
      batch.adapters->Embed(*embedding_, batch);
    }
    RETURN_IF_ERROR(Join(*embedding_, pass, first));
    if (observer) RETURN_IF_ERROR(observer(embedding_->index));
  } else {
    backend.Run(
        ops::RmsNorm{batch.residual, first.weight, first.epsilon, first.out});
  }
  for (size_t i = 0; i < branches_.size(); ++i) {
    const loader::LoadedBlock& block = branches_[i]->block();
    pass.layout = &layouts_[i];
    if (batch.adapters != nullptr) batch.adapters->Begin(block, pass.sums);
    RETURN_IF_ERROR(branches_[i]->Run(pass));
    RETURN_IF_ERROR(Join(block, pass, NormOf(i + 1, pass.input)));
    if (observer) RETURN_IF_ERROR(observer(block.index));
  }
  return absl::OkStatus();
}

absl::Status LayerStack::Join(const loader::LoadedBlock& block,
                              const Pass& pass, const NextNorm& next) const {
  Backend& backend = rank_.backend;
  const lora::AdapterProducts* adapters = pass.batch.adapters;
  const View residual = pass.batch.residual;
  View result = pass.sums;
  RETURN_IF_ERROR(rank_.collective.AllReduce(
      rank_.group, result.dtype, result.address,
      result.size() + (adapters != nullptr ? adapters->partials() : 0)));
  View bias = block.vector(model::Role::kExpertBiases)
                  ? pass.Scratch(model::Scratch::kTokenBias)
                  : block.vector(model::Role::kOutputBias);
  if (block.vector(model::Role::kOutputNorm)) {
    result = Normalize(block, pass, std::exchange(bias, {}));
  } else if (adapters != nullptr) {
    adapters->Finish(residual, overflows_);
  }

  const auto* embedding =
      std::get_if<model::Embedding>(&block.spec->parameters);
  const float factor = embedding != nullptr ? embedding->scale : 1;
  const View scale = block.vector(model::Role::kResidualScale);
  const bool waits = block.spec->waits_for_next;
  // The next norm goes with the addition, unless something comes between them.
  const bool at_once = !waits && !scale && factor == 1;
  if (!waits) {
    backend.Run(ops::AddToResidual{result, bias, residual, overflows_,
                                   at_once ? next : NextNorm()});
  }
  if (factor != 1) backend.Run(ops::Scale{residual, factor});
  if (scale) {
    backend.Run(
        ops::Gate{Activation::kNone, scale.Repeated(residual.rows), residual});
  }
  if (!at_once && next.weight)
    backend.Run(ops::RmsNorm{residual, next.weight, next.epsilon, next.out});
  return absl::OkStatus();
}

View LayerStack::Normalize(const loader::LoadedBlock& block, const Pass& pass,
                           View bias) const {
  Backend& backend = rank_.backend;
  const float epsilon = block.spec->norm_epsilon;
  const View total = pass.Scratch(model::Scratch::kTotal);
  const View waiting = pass.Scratch(model::Scratch::kWaiting);
  const View normed = block.spec->waits_for_next
                          ? waiting
                          : pass.Scratch(model::Scratch::kNormed);
  backend.Zero(total);
  if (const lora::AdapterProducts* adapters = pass.batch.adapters)
    adapters->Finish(total, overflows_);
  backend.Run(ops::AddToResidual{
      pass.sums,
      bias,
      total,
      overflows_,
      {block.vector(model::Role::kOutputNorm), epsilon, normed}});
  const View joint = block.vector(model::Role::kJointNorm);
  if (!joint) return normed;
  backend.Run(ops::AddToResidual{
      normed, {}, waiting, overflows_, {joint, epsilon, total}});
  return total;
}

}  // namespace anyshard::runner
