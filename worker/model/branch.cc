#include "worker/model/branch.h"

#include "common/model/slicing.h"

namespace anyshard::runner {

void Multiply(Backend& backend, const loader::Linear& linear, View x, View bias,
              View out) {
  for (const loader::Linear::Piece& piece : linear.pieces) {
    backend.Run(ops::MatMul{x, *piece.matrix,
                            bias ? bias.Columns(piece.rows) : View(),
                            out.Columns(piece.rows)});
  }
}

View Pass::Scratch(model::Scratch use) const {
  const model::ScratchLayout::Part part = layout->Of(use);
  return View::Dense(scratch.Row<float>(0) + part.offset * scratch.rows,
                     part.dtype, input.rows, part.columns);
}

View Pass::Angles(const model::Rope& rope) const {
  return batch.angles.at(rope.get()).Rows({0, input.rows});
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

View Branch::ProjectIn(const Pass& pass,
                       const loader::LoadedBlock& block) const {
  const View out = pass.Scratch(model::Scratch::kProjected);
  Project(pass, block, model::Role::kInput, pass.input, out);
  return out;
}

absl::Status Branch::ProjectOut(const Pass& pass,
                                const loader::LoadedBlock& block,
                                View x) const {
  if (const lora::AdapterProducts* adapters = pass.batch.adapters)
    adapters->ProjectOut(block, x);
  if (const View all = pass.Scratch(model::Scratch::kGathered);
      all.columns > 0) {
    // Adding zeros is exact, and unlike an all-gather it takes unequal parts.
    backend_.Zero(all);
    backend_.Copy(
        x, all.Columns(model::SliceOf(
               *block.spec, model::OutputColumns(*block.spec), block.owned)));
    RETURN_IF_ERROR(rank_.collective.AllReduce(rank_.group, all.dtype,
                                               all.address, all.size()));
    if (!block.owned.empty()) x = all;
  }
  backend_.Run(ops::PartialMatMul{x, block.matrix(model::Role::kOutput),
                                  model::AtomInputs(*block.spec), pass.sums});
  return absl::OkStatus();
}

void Branch::ScaleQueries(const Pass& pass, const model::RopeSpec& rope,
                          View queries) const {
  if (rope.growth == 0) return;
  backend_.Run(ops::Scale{.x = queries,
                          .positions = pass.batch.positions,
                          .growth = rope.growth,
                          .period = rope.period});
}

Heads Branch::HeadsOf(int64_t dim) const {
  return {.dim = dim,
          .queries = block_.owned,
          .group = block_.spec->owned.units / block_.spec->shared.units};
}

}  // namespace anyshard::runner
