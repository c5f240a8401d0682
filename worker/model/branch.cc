#include "worker/model/branch.h"

#include "common/model/slicing.h"

namespace anyshard::runner {

void Multiply(Backend& backend, const loader::Linear& linear, View x, View bias,
              View out) {
  for (const loader::Linear::Piece& piece : linear.pieces) {
    backend.MatMul(x, *piece.matrix, bias ? bias.Columns(piece.rows) : View(),
                   out.Columns(piece.rows));
  }
}

View Branch::Room::In(const Pass& pass) const {
  return View::Dense(pass.scratch.Row<float>(0) + offset * pass.scratch.rows,
                     dtype, pass.input.rows, columns);
}

Branch::Branch(const RankContext& rank, const loader::LoadedBlock& block)
    : rank_(rank), backend_(rank.backend), block_(block) {
  if (model::GathersOutputInputs(*block.spec))
    all_inputs_ = Reserve(model::OutputColumns(*block.spec).size());
}

Branch::Room Branch::Reserve(int64_t columns, DType dtype) {
  constexpr int64_t kAlignment = 64;
  const Room room{scratch_columns_, columns, dtype};
  scratch_columns_ += RoundUp(columns, kAlignment);
  return room;
}

void Branch::Project(const Pass& pass, const loader::LoadedBlock& block,
                     model::Role role, View x, View out) const {
  Multiply(backend_, block.linear(role), x,
           role == model::Role::kInput ? block.vector(model::Role::kInputBias)
                                       : View(),
           out);
  if (const lora::AdapterProducts* adapters = pass.batch.adapters)
    adapters->Project(block, role, x, out);
}

absl::Status Branch::ProjectOut(const Pass& pass,
                                const loader::LoadedBlock& block,
                                View x) const {
  if (const lora::AdapterProducts* adapters = pass.batch.adapters)
    adapters->ProjectOut(block, x);
  if (all_inputs_.columns > 0) {
    // Adding zeros is exact, and unlike an all-gather it takes unequal parts.
    const View all = all_inputs_.In(pass);
    backend_.Zero(all);
    backend_.Copy(
        x, all.Columns(model::SliceOf(
               *block.spec, model::OutputColumns(*block.spec), block.owned)));
    RETURN_IF_ERROR(rank_.collective.AllReduce(rank_.group, all.dtype,
                                               all.address, all.size()));
    if (!block.owned.empty()) x = all;
  }
  backend_.PartialMatMul(x, block.matrix(model::Role::kOutput),
                         model::AtomInputs(*block.spec), pass.sums);
  return absl::OkStatus();
}

Heads Branch::HeadsOf(int64_t dim) const {
  return {.dim = dim,
          .queries = block_.owned,
          .group = block_.spec->owned.units / block_.spec->shared.units};
}

}  // namespace anyshard::runner
