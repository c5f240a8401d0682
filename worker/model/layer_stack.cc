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
      return std::holds_alternative<model::KimiDelta>(
                 blocks.front().spec->parameters)
                 ? MakeKimiDelta(rank, blocks.front())
                 : MakeDeltaNet(rank, blocks.front());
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
  is_last_ = blocks.back().spec->kind == model::BlockKind::kHead;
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
  if (branch == branches_.size() || has_streams()) return {};
  const loader::LoadedBlock& block = branches_[branch]->block();
  return {block.vector(model::Role::kInputNorm), block.spec->norm_epsilon,
          input};
}

View LayerStack::Stream(const Batch& batch, int64_t index) const {
  return batch.residual.Columns(
      Range{index, index + 1}.Scaled(rank_.model.hidden));
}

absl::Status LayerStack::Run(const Batch& batch,
                             const Observer& observer) const {
  const Range tokens = {0, batch.residual.rows};
  Pass pass{batch, input_.Rows(tokens), sums_.Rows(tokens), scratch_};
  if (embedding_ != nullptr) {
    RETURN_IF_ERROR(Embed(pass));
    if (observer) RETURN_IF_ERROR(observer(embedding_->index));
  } else if (const NextNorm first = NormOf(0, pass.input); first.weight) {
    rank_.backend.Run(
        ops::RmsNorm{batch.residual, first.weight, first.epsilon, first.out});
  }
  for (size_t i = 0; i < branches_.size(); ++i) {
    const loader::LoadedBlock& block = branches_[i]->block();
    pass.layout = &layouts_[i];
    if (batch.adapters != nullptr) batch.adapters->Begin(block, pass.sums);
    if (has_streams()) {
      RETURN_IF_ERROR(RunAmongStreams(*branches_[i], pass));
    } else {
      RETURN_IF_ERROR(branches_[i]->Run(pass));
      RETURN_IF_ERROR(
          Join(block, pass, batch.residual, NormOf(i + 1, pass.input)));
    }
    if (observer) RETURN_IF_ERROR(observer(block.index));
  }
  if (is_last_ && has_streams()) AverageStreams(batch);
  return absl::OkStatus();
}

absl::Status LayerStack::Embed(const Pass& pass) const {
  Backend& backend = rank_.backend;
  const Batch& batch = pass.batch;
  backend.Zero(batch.residual);
  backend.Run(ops::Embed{embedding_->matrix(model::Role::kEmbedding),
                         embedding_->owned, batch.tokens, batch.last_tokens,
                         pass.sums});
  if (batch.adapters != nullptr) {
    batch.adapters->Begin(*embedding_, pass.sums);
    batch.adapters->Embed(*embedding_, batch);
  }
  RETURN_IF_ERROR(
      Join(*embedding_, pass, Stream(batch, 0), NormOf(0, pass.input)));
  for (int64_t i = 1; i < rank_.model.streams.count; ++i)
    backend.Copy(Stream(batch, 0), Stream(batch, i));
  return absl::OkStatus();
}

absl::Status LayerStack::RunAmongStreams(const Branch& branch,
                                         const Pass& pass) const {
  Backend& backend = rank_.backend;
  const loader::LoadedBlock& block = branch.block();
  const float epsilon = block.spec->norm_epsilon;
  const View streams = pass.batch.residual;
  const View weights = pass.Scratch(model::Scratch::kStreamWeights);
  Multiply(backend, block.linear(model::Role::kStreamLogits), streams, {},
           weights);
  backend.Run(
      ops::ReadStreams{.spec = rank_.model.streams,
                       .streams = streams,
                       .norm_epsilon = epsilon,
                       .scales = block.vector(model::Role::kStreamScales),
                       .bases = block.vector(model::Role::kStreamBases),
                       .weights = weights,
                       .out = pass.input});
  backend.Run(ops::RmsNorm{pass.input, block.vector(model::Role::kInputNorm),
                           epsilon, pass.input});
  RETURN_IF_ERROR(branch.Run(pass));
  const View result = pass.Scratch(model::Scratch::kTotal);
  backend.Zero(result);
  RETURN_IF_ERROR(Join(block, pass, result, {}));
  backend.Run(
      ops::WriteStreams{rank_.model.streams.count, weights, result, streams});
  return absl::OkStatus();
}

void LayerStack::AverageStreams(const Batch& batch) const {
  const int64_t count = rank_.model.streams.count;
  for (int64_t i = 1; i < count; ++i)
    rank_.backend.Run(ops::AddToResidual{
        Stream(batch, i), {}, Stream(batch, 0), overflows_, {}});
  rank_.backend.Run(
      ops::Scale{Stream(batch, 0), 1 / static_cast<float>(count)});
}

absl::Status LayerStack::Join(const loader::LoadedBlock& block,
                              const Pass& pass, View residual,
                              const NextNorm& next) const {
  Backend& backend = rank_.backend;
  const lora::AdapterProducts* adapters = pass.batch.adapters;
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
