// Grouped-query attention over the paged cache.

#include <cmath>

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Attention final : public Branch {
 public:
  Attention(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(std::get<model::Attention>(block.spec->parameters)),
        heads_(HeadsOf(spec_.heads.dim)) {}

  absl::Status Run(const Pass& pass) const override {
    const View out = pass.Scratch(model::Scratch::kMixed);
    if (!block_.owned.empty()) Attend(pass, out);
    return ProjectOut(pass, block_, out);
  }

 private:
  void Attend(const Pass& pass, View out) const {
    const Batch& batch = pass.batch;
    const CachePlaces& places = PlacesIn(batch);
    ColumnCursor projected(ProjectIn(pass, block_));
    const View qkv =
        projected.Take(out.columns + 2 * heads_.kv().size() * heads_.dim);
    backend_.Run(
        ops::RopeAndCache{.qkv = qkv,
                          .heads = heads_,
                          .query_norm = block_.vector(model::Role::kQueryNorm),
                          .key_norm = block_.vector(model::Role::kKeyNorm),
                          .epsilon = spec_.norm.epsilon,
                          .angles = pass.Angles(spec_.rope),
                          .interleaved = spec_.rope->interleaved,
                          .slots = places.slots,
                          .cache = block_.cache,
                          .value_dim = heads_.dim,
                          .scales = block_.cache_scales});
    backend_.Run(
        ops::Attention{.queries = qkv.Columns({0, out.columns}),
                       .heads = heads_,
                       .cache = block_.cache,
                       .chunks = batch.chunks,
                       .pages = places.pages,
                       .window = block_.spec->cache.window,
                       .out = out,
                       .value_dim = heads_.dim,
                       .scale = 1 / std::sqrt(static_cast<float>(heads_.dim)),
                       .scales = block_.cache_scales});
    if (spec_.gated)
      backend_.Run(
          ops::Gate{Activation::kSigmoid, projected.Take(out.columns), out});
  }

  const model::Attention& spec_;
  const Heads heads_;
};

}  // namespace

std::unique_ptr<Branch> MakeAttention(const RankContext& rank,
                                      const loader::LoadedBlock& block) {
  return std::make_unique<Attention>(rank, block);
}

}  // namespace anyshard::runner
