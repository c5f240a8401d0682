#include "worker/model/fusion.h"

#include "worker/model/branch.h"

namespace anyshard::runner {

absl::StatusOr<Fusion> Fusion::Create(const RankContext& rank,
                                      const loader::LoadedBlock& block,
                                      Workspace& memory) {
  const int64_t tokens = rank.plan.capacity.step_tokens;
  Fusion fusion(rank, block);
  ASSIGN_OR_RETURN(
      fusion.joined_,
      memory.Make(DType::kF32, tokens,
                  rank.model.hidden + rank.model.residual_width()));
  ASSIGN_OR_RETURN(fusion.embedded_,
                   memory.Make(DType::kF32, tokens, block.owned.size()));
  return fusion;
}

absl::Status Fusion::Run(const Batch& batch, View overflows) const {
  Backend& backend = rank_.backend;
  const Range hidden = {0, rank_.model.hidden};
  const float epsilon = block_->spec->norm_epsilon;
  const View residual = batch.residual;
  const View joined = joined_.Rows({0, residual.rows});
  const View state = states(residual.rows);
  backend.Run(ops::RmsNorm{residual.Columns(hidden),
                           block_->vector(model::Role::kInputNorm), epsilon,
                           joined.Columns(hidden)});
  backend.Run(ops::RmsNorm{state, block_->vector(model::Role::kStateNorm),
                           epsilon, state, hidden.size()});
  // Adding zeros is exact, and unlike an all-gather it takes unequal parts.
  backend.Zero(residual);
  if (!block_->owned.empty()) Project(joined, residual, overflows);
  return rank_.collective.AllReduce(rank_.group, residual.dtype,
                                    residual.address, residual.size());
}

void Fusion::Project(View joined, View residual, View overflows) const {
  Backend& backend = rank_.backend;
  const loader::Linear& input = block_->linear(model::Role::kInput);
  if (rank_.model.streams.count == 1)
    return Multiply(backend, input, joined, {},
                    residual.Columns(block_->owned));
  const int64_t hidden = rank_.model.hidden;
  ColumnCursor parts(joined);
  const View embedded = embedded_.Rows({0, joined.rows});
  Multiply(backend, input, parts.Take(hidden), {}, embedded);
  for (int64_t stream = 0; stream < rank_.model.streams.count; ++stream) {
    const View out = residual.Columns(block_->owned.Shifted(stream * hidden));
    Multiply(backend, block_->linear(model::Role::kStateInput),
             parts.Take(hidden), {}, out);
    backend.Run(ops::AddToResidual{embedded, {}, out, overflows, {}});
  }
}

}  // namespace anyshard::runner
