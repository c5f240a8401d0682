// Multi-head latent attention in its absorbed form: each head's query is taken
// into the latent space and its result back out, so that only the latent is
// cached.

#include <vector>

#include "common/model/slicing.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

// The norms inside the block have this one, whatever the config says.
constexpr float kInnerEpsilon = 1e-6F;

class LatentAttention final : public Branch {
 public:
  LatentAttention(const RankContext& rank, const loader::LoadedBlock& block)
      : Branch(rank, block),
        spec_(rank.model.latent),
        heads_(block.owned.size()),
        rope_dim_(2 * std::ssize(rank.model.rope.frequencies)),
        projected_(Reserve(block.linear(model::Role::kInput).rows)),
        queries_(Reserve(spec_.query_rank > 0
                             ? block.linear(model::Role::kQueryUp).rows
                             : 0)),
        absorbed_(Reserve(heads_ * spec_.rank)),
        attended_(Reserve(heads_ * spec_.rank)),
        values_(Reserve(heads_ * spec_.value_dim)),
        selected_(Reserve(selects() ? spec_.index_top_k : 0, DType::kI32)),
        scores_(Reserve(
            selects() ? model::IndexScoreColumns(capacity().context_tokens(),
                                                 capacity().step_tokens())
                      : 0)) {}

  absl::Status Prepare(Workspace& memory) override {
    if (heads_ == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(key_up_, SetOf(model::Role::kKeyUp));
    ASSIGN_OR_RETURN(value_up_, SetOf(model::Role::kValueUp));
    ASSIGN_OR_RETURN(
        every_head_,
        memory.Make(DType::kI32, capacity().step_tokens(), heads_));
    std::vector<int32_t> choices(every_head_.size());
    for (int64_t i = 0; i < every_head_.size(); ++i)
      choices[i] = static_cast<int32_t>(i % heads_);
    backend_.Upload(choices.data(), every_head_);
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const override {
    if (heads_ > 0) Attend(pass);
    return ProjectOut(pass, block_, values_.In(pass));
  }

 private:
  const v1::Capacity& capacity() const { return rank_.plan.capacity(); }

  // In a short context the indexer would choose every position.
  bool selects() const {
    return spec_.index_top_k > 0 &&
           spec_.index_top_k < capacity().context_tokens();
  }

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
    backend_.GroupedMatMul({.x = x,
                            .x_step = x.columns / heads_,
                            .weights = weights.get(),
                            .choices = every_head_.Rows({0, x.rows}),
                            .out = out,
                            .out_step = out.columns / heads_});
    if (const lora::AdapterProducts* adapters = pass.batch.adapters)
      adapters->Project(block_, role, x, out);
  }

  void Attend(const Pass& pass) const {
    const Batch& batch = pass.batch;
    const bool interleaved = rank_.model.rope.interleaved;
    LatentOps& ops = backend_.latent();
    Project(pass, block_, model::Role::kInput, pass.input, projected_.In(pass));
    ColumnCursor projected(projected_.In(pass));
    const View entry = projected.Take(spec_.rank + rope_dim_);
    const View index_key = projected.Take(spec_.index_dim);
    const View index_weights = projected.Take(spec_.index_heads);

    ColumnCursor caches(block_.cache);
    const CacheView cache = caches.Take(entry.columns * model::kPageTokens);
    const View latent = entry.Columns({0, spec_.rank});
    backend_.RmsNorm(latent, block_.vector(model::Role::kKeyNorm),
                     kInnerEpsilon, latent);
    ops.Rotate(entry.Columns({spec_.rank, entry.columns}), rope_dim_,
               batch.angles, interleaved);
    ops.Store(entry, batch.slots, cache);

    ColumnCursor queries =
        spec_.query_rank > 0
            ? ExpandQueries(pass, projected.Take(spec_.query_rank))
            : projected;
    ProjectHeads(pass, model::Role::kKeyUp,
                 queries.Take(heads_ * rank_.model.head_dim),
                 absorbed_.In(pass));
    const View rope_queries = queries.Take(heads_ * rope_dim_);
    ops.Rotate(rope_queries, rope_dim_, batch.angles, interleaved);

    View selected;
    if (selects()) {
      selected = Select(pass, queries.Take(spec_.index_heads * spec_.index_dim),
                        index_key, index_weights,
                        caches.Take(spec_.index_dim * model::kPageTokens));
    }
    ops.Attend({.heads = heads_,
                .queries = absorbed_.In(pass),
                .rope_queries = rope_queries,
                .cache = cache,
                .chunks = batch.chunks,
                .pages = batch.pages,
                .selected = selected,
                .scale = spec_.scale,
                .out = attended_.In(pass)});
    ProjectHeads(pass, model::Role::kValueUp, attended_.In(pass),
                 values_.In(pass));
  }

  ColumnCursor ExpandQueries(const Pass& pass, View latent) const {
    backend_.RmsNorm(latent, block_.vector(model::Role::kQueryNorm),
                     kInnerEpsilon, latent);
    Project(pass, block_, model::Role::kQueryUp, latent, queries_.In(pass));
    return ColumnCursor(queries_.In(pass));
  }

  // Every rank that has a head runs the whole indexer, and so chooses alike.
  View Select(const Pass& pass, View queries, View key, View weights,
              CacheView cache) const {
    const Batch& batch = pass.batch;
    LatentOps& ops = backend_.latent();
    ops.LayerNorm(key, block_.vector(model::Role::kIndexNorm),
                  block_.vector(model::Role::kIndexNormBias), kInnerEpsilon,
                  key);
    for (const View turned : {key, queries})
      ops.Rotate(turned, spec_.index_dim, batch.angles, /*interleaved=*/false);
    ops.Store(key, batch.slots, cache);
    const int64_t context = capacity().context_tokens();
    ops.Select({.queries = queries,
                .weights = weights,
                .cache = cache,
                .chunks = batch.chunks,
                .pages = batch.pages,
                .scores = View::Dense(
                    scores_.In(pass).address, DType::kF32,
                    scores_.columns * pass.scratch.rows / context, context),
                .out = selected_.In(pass)});
    return selected_.In(pass);
  }

  const model::LatentSpec& spec_;
  const int64_t heads_;
  const int64_t rope_dim_;
  const Room projected_;
  const Room queries_;
  const Room absorbed_;
  const Room attended_;
  const Room values_;
  const Room selected_;
  const Room scores_;
  std::unique_ptr<MatrixSet> key_up_;
  std::unique_ptr<MatrixSet> value_up_;
  View every_head_;
};

}  // namespace

std::unique_ptr<Branch> MakeLatentAttention(const RankContext& rank,
                                            const loader::LoadedBlock& block) {
  return std::make_unique<LatentAttention>(rank, block);
}

}  // namespace anyshard::runner
