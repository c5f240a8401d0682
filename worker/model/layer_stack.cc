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
  View sums = pass.sums;
  View bias = block.vector(model::Role::kOutputBias);
  RETURN_IF_ERROR(rank_.collective.AllReduce(
      rank_.group, sums.dtype, sums.address,
      sums.size() + (adapters != nullptr ? adapters->partials() : 0)));
  if (const View norm = block.vector(model::Role::kOutputNorm)) {
    const View total = pass.Scratch(model::Scratch::kTotal);
    const View normed = pass.Scratch(model::Scratch::kNormed);
    backend.Zero(total);
    if (adapters != nullptr) adapters->Finish(total, overflows_);
    backend.Run(ops::AddToResidual{sums,
                                   bias,
                                   total,
                                   overflows_,
                                   {norm, block.spec->norm_epsilon, normed}});
    sums = normed;
    bias = {};
  } else if (adapters != nullptr) {
    adapters->Finish(pass.batch.residual, overflows_);
  }
  backend.Run(
      ops::AddToResidual{sums, bias, pass.batch.residual, overflows_, next});
  return absl::OkStatus();
}

}  // namespace anyshard::runner
