// Multi-head latent attention in its absorbed form: each head's query is taken
// into the latent space and its result back out, so that only the latent is
// cached.

#include <vector>

#include "common/model/limits.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class LatentAttention final : public Branch {
 public:
  LatentAttention(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(std::get<model::LatentAttention>(block.spec->parameters)),
        heads_(block.owned.size()) {}

  absl::Status Prepare(Workspace& memory) override {
    if (heads_ == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(key_up_, SetOf(model::Role::kKeyUp));
    ASSIGN_OR_RETURN(value_up_, SetOf(model::Role::kValueUp));
    ASSIGN_OR_RETURN(every_head_,
                     memory.Make(DType::kI32, capacity().step_tokens, heads_));
    std::vector<int32_t> choices(every_head_.size());
    for (int64_t i = 0; i < every_head_.size(); ++i)
      choices[i] = static_cast<int32_t>(i % heads_);
    backend_.Upload(choices.data(), every_head_);
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const override {
    if (heads_ > 0 || block_.spec->shared_by_all) Attend(pass);
    return ProjectOut(pass, block_, pass.Scratch(model::Scratch::kMixed));
  }

 private:
  const Capacity& capacity() const { return rank_.plan.capacity; }

  absl::StatusOr<std::unique_ptr<MatrixSet>> SetOf(model::Role role) const {
    std::vector<const Matrix*> matrices;
    for (const loader::Linear::Piece& piece : block_.linear(role).pieces)
      matrices.push_back(piece.matrix.get());
    return backend_.MakeSet(matrices, heads_);
  }

  void ProjectHeads(const Pass& pass, model::Role role, View x,
                    View out) const {
    const auto& weights = role == model::Role::kKeyUp ? key_up_ : value_up_;
    backend_.Zero(out);
    backend_.Run(ops::GroupedMatMul{.x = x,
                                    .x_step = x.columns / heads_,
                                    .weights = weights.get(),
                                    .choices = every_head_.Rows({0, x.rows}),
                                    .out = out,
                                    .out_step = out.columns / heads_});
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Project(block_, role, x, out);
  }

  void Rotate(const Pass& pass, View x) const {
    if (spec_.rope == nullptr) return;
    backend_.Run(ops::Rotate{x, spec_.rope_dim(), pass.Angles(spec_.rope),
                             spec_.rope->interleaved});
  }

  void Attend(const Pass& pass) const {
    const Batch& batch = pass.batch;
    const model::Indexer& indexer = spec_.indexer;
    const int64_t rope_dim = spec_.rope_dim();
    ColumnCursor projected(ProjectIn(pass, block_));
    const View entry = projected.Take(spec_.rank + rope_dim);
    const View index_key = projected.Take(indexer.dim);
    const View index_weights = projected.Take(indexer.heads);

    ColumnCursor caches(block_.cache);
    const CacheView cache = caches.Take(entry.columns * model::kPageTokens);
    const View latent = entry.Columns({0, spec_.rank});
    Normalize(latent, block_.vector(model::Role::kKeyNorm),
              spec_.inner_epsilon);
    Rotate(pass, entry.Columns({spec_.rank, entry.columns}));
    backend_.Run(ops::Store{entry, PlacesIn(batch).slots, cache,
                            block_.cache_scales.key});

    ColumnCursor queries =
        spec_.query_rank > 0
            ? ExpandQueries(pass, projected.Take(spec_.query_rank))
            : projected;
    const View all = queries.Take(heads_ * (spec_.key_dim + rope_dim));
    const View selected = indexer.carried
                              ? pass.Carried(pass.carried.selected)
                              : pass.Scratch(model::Scratch::kSelected);
    if (pass.Scratch(model::Scratch::kScores).columns > 0) {
      Select(pass, queries.Take(indexer.heads * indexer.dim), index_key,
             index_weights,
             caches.Take(indexer.dim / indexer.pool * model::kPageTokens),
             selected);
    }
    if (heads_ == 0) return;

    if (spec_.rope != nullptr) ScaleQueries(pass, *spec_.rope, all);
    const View absorbed = pass.Scratch(model::Scratch::kAbsorbed);
    ProjectHeads(pass, model::Role::kKeyUp,
                 all.Columns({0, heads_ * spec_.key_dim}), absorbed);
    const View rope_queries =
        all.Columns({heads_ * spec_.key_dim, all.columns});
    Rotate(pass, rope_queries);
    const View attended = pass.Scratch(model::Scratch::kAttended);
    backend_.Run(ops::LatentAttention{
        .heads = heads_,
        .queries = absorbed,
        .rope_queries = rope_queries,
        .cache = cache,
        .chunks = batch.chunks,
        .pages = PlacesIn(batch).pages,
        .selected = selected.columns > 0 ? selected : View(),
        .scale = spec_.scale,
        .out = attended,
        .cache_scale = block_.cache_scales.key});
    const View out = pass.Scratch(model::Scratch::kMixed);
    ProjectHeads(pass, model::Role::kValueUp, attended, out);
    if (spec_.gated)
      backend_.Run(
          ops::Gate{Activation::kSigmoid, Gates(pass, out.columns), out});
  }

  // They end the product of kInput.
  static View Gates(const Pass& pass, int64_t count) {
    const View all = pass.Scratch(model::Scratch::kProjected);
    return all.Columns({all.columns - count, all.columns});
  }

  ColumnCursor ExpandQueries(const Pass& pass, View latent) const {
    const View queries = pass.Scratch(model::Scratch::kQueries);
    Normalize(latent, block_.vector(model::Role::kQueryNorm),
              spec_.inner_epsilon);
    Project(pass, block_, model::Role::kQueryUp, latent, queries);
    return ColumnCursor(queries);
  }

  // Each rank runs the whole indexer, and so chooses alike.
  void Select(const Pass& pass, View queries, View key, View weights,
              CacheView cache, View selected) const {
    const Batch& batch = pass.batch;
    backend_.Run(ops::LayerNorm{key, block_.vector(model::Role::kIndexNorm),
                                block_.vector(model::Role::kIndexNormBias),
                                /*epsilon=*/1e-6F, key});
    const int64_t pool = spec_.indexer.pool;
    if (pool > 1) {
      RunWithState(pass,
                   ops::PoolKeys{.keys = key,
                                 .gates = Gates(pass, key.columns),
                                 .bias = block_.vector(model::Role::kPoolBias),
                                 .state = block_.state,
                                 .pool = pool});
    }
    for (const View turned : {key, queries}) {
      if (spec_.rope == nullptr) continue;
      backend_.Run(ops::Rotate{turned, spec_.indexer.dim,
                               pass.Angles(spec_.rope),
                               spec_.indexer.interleaved});
    }
    backend_.Run(ops::Store{.x = key,
                            .slots = PlacesIn(batch).slots,
                            .cache = cache,
                            .pool = pool});
    Choose(pass, {.queries = queries,
                  .weights = weights,
                  .cache = cache,
                  .out = selected,
                  .pool = pool});
  }

  const model::LatentAttention& spec_;
  const int64_t heads_;
  std::unique_ptr<MatrixSet> key_up_;
  std::unique_ptr<MatrixSet> value_up_;
  View every_head_;
};

}  // namespace

std::unique_ptr<Branch> MakeLatentAttention(const RankContext& rank,
                                            Blocks blocks) {
  return std::make_unique<LatentAttention>(rank, blocks.front());
}

}  // namespace anyshard::runner
