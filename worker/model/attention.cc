// Grouped-query attention over the paged cache.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Attention final : public Branch {
 public:
  Attention(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        heads_(HeadsOf(rank.model.head_dim)),
        projected_(Reserve(block.linear(model::Role::kInput).rows)),
        attended_(Reserve(block.owned.size() * heads_.dim)) {}

  absl::Status Run(const Pass& pass) const override {
    const View out = attended_.In(pass);
    if (!block_.owned.empty()) Attend(pass, out);
    return ProjectOut(pass, block_, out);
  }

 private:
  void Attend(const Pass& pass, View out) const {
    const model::ModelSpec& model = rank_.model;
    const Batch& batch = pass.batch;
    Project(pass, block_, model::Role::kInput, pass.input, projected_.In(pass));
    ColumnCursor projected(projected_.In(pass));
    const View qkv =
        projected.Take(out.columns + 2 * heads_.kv().size() * heads_.dim);
    backend_.RopeAndCache({.qkv = qkv,
                           .heads = heads_,
                           .query_norm = block_.vector(model::Role::kQueryNorm),
                           .key_norm = block_.vector(model::Role::kKeyNorm),
                           .epsilon = model.norm_epsilon,
                           .angles = batch.angles,
                           .interleaved = model.rope.interleaved,
                           .slots = batch.slots,
                           .cache = block_.cache});
    backend_.Attention({.queries = qkv.Columns({0, out.columns}),
                        .heads = heads_,
                        .cache = block_.cache,
                        .chunks = batch.chunks,
                        .pages = batch.pages,
                        .window = block_.spec->window,
                        .out = out});
    if (model.gated_attention)
      backend_.Gate(Activation::kSigmoid, projected.Take(out.columns), out);
  }

  const Heads heads_;
  const Room projected_;
  const Room attended_;
};

}  // namespace

std::unique_ptr<Branch> MakeAttention(const RankContext& rank,
                                      const loader::LoadedBlock& block) {
  return std::make_unique<Attention>(rank, block);
}

}  // namespace anyshard::runner
