// Grouped-query attention over the paged cache.

#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class Attention final : public Branch {
 public:
  Attention(const RankContext& rank, Blocks blocks)
      : Branch(rank, blocks.front()),
        spec_(std::get<model::Attention>(block_.spec->parameters)),
        heads_(HeadsOf(spec_.heads.dim)),
        indexer_(spec_.indexer.top_k > 0 ? &blocks[1] : nullptr) {}

  absl::Status Run(const Pass& pass) const override {
    const View out = pass.Scratch(model::Scratch::kMixed);
    const View projected =
        block_.owned.empty() ? View() : ProjectIn(pass, block_);
    if (spec_.norms_span_heads)
      RETURN_IF_ERROR(NormalizeAcrossHeads(pass, projected));
    if (!block_.owned.empty()) Attend(pass, projected, out);
    return ProjectOut(pass, block_, out);
  }

 private:
  // Where they lie in the product of kInput.
  Range QueryColumns() const { return {0, heads_.queries.size() * heads_.dim}; }
  Range KeyColumns() const {
    return Range{0, heads_.kv().size() * heads_.dim}.Shifted(
        QueryColumns().end);
  }

  // One rank gives each head's sum of squares, and the others zero. So all get
  // the same sums on every layout, and add them in the same order.
  absl::Status NormalizeAcrossHeads(const Pass& pass, View projected) const {
    const View squares = pass.Scratch(model::Scratch::kSquares);
    const View of_queries = squares.Columns({0, spec_.heads.query});
    const View of_keys = squares.Columns({spec_.heads.query, squares.columns});
    const View queries = projected.Columns(QueryColumns());
    const View keys = projected.Columns(KeyColumns());
    backend_.Zero(squares);
    if (projected) {
      backend_.Run(ops::SumSquares{queries, of_queries.Columns(block_.owned)});
      // A KV head counts for the rank that has the first of its query heads.
      const Range counted = {CeilDiv(block_.owned.begin, heads_.group),
                             heads_.kv().end};
      backend_.Run(ops::SumSquares{
          keys.Columns(counted.Shifted(-heads_.kv().begin).Scaled(heads_.dim)),
          of_keys.Columns(counted)});
    }
    RETURN_IF_ERROR(Reduce(squares));
    const auto normalize = [&](View x, View sums, model::Role role) {
      backend_.Run(ops::PartialRmsNorm{x, sums, sums.columns * heads_.dim,
                                       block_.vector(role),
                                       spec_.norm.epsilon});
    };
    normalize(queries, of_queries, model::Role::kQueryNorm);
    normalize(keys, of_keys, model::Role::kKeyNorm);
    return absl::OkStatus();
  }

  View HeadNorm(model::Role role) const {
    return spec_.norms_span_heads ? View() : block_.vector(role);
  }

  void Attend(const Pass& pass, View projected, View out) const {
    const CachePlaces& places = PlacesIn(pass.batch);
    const Range values = Range{0, heads_.kv().size() * spec_.value_dim}.Shifted(
        KeyColumns().end);
    if (spec_.values_from_keys)
      backend_.Copy(projected.Columns(KeyColumns()), projected.Columns(values));
    if (spec_.value_scale != 1)
      backend_.Run(ops::Scale{projected.Columns(values), spec_.value_scale});
    backend_.Run(ops::RopeAndCache{
        .qkv = projected.Columns({0, values.end}),
        .heads = heads_,
        .query_norm = HeadNorm(model::Role::kQueryNorm),
        .key_norm = HeadNorm(model::Role::kKeyNorm),
        .epsilon = spec_.norm.epsilon,
        .angles = spec_.rope ? pass.Angles(spec_.rope) : View(),
        .interleaved = spec_.rope && spec_.rope->interleaved,
        .slots = places.slots,
        .cache = block_.cache,
        .value_dim = spec_.value_dim,
        .value_norm = spec_.value_norm,
        .scales = block_.cache_scales});
    const View queries = projected.Columns(QueryColumns());
    if (spec_.rope) ScaleQueries(pass, *spec_.rope, queries);
    const View lists = pass.Scratch(model::Scratch::kSelected);
    const int64_t listed = spec_.indexer.most_positions();
    if (lists.columns > 0) Select(pass, lists);
    backend_.Run(ops::Attention{
        .queries = queries,
        .heads = heads_,
        .cache = block_.cache,
        .chunks = pass.batch.chunks,
        .pages = places.pages,
        .window = block_.spec->cache.window,
        .out = out,
        .value_dim = spec_.value_dim,
        .scale = spec_.scale,
        .sinks = block_.vector(model::Role::kSinks),
        .scales = block_.cache_scales,
        .selected = lists.columns > 0 ? lists.Columns({0, listed}) : View(),
        .selected_step = lists.columns > listed ? listed : 0});
    // What follows the values is a gate for each channel, or for each head.
    if (values.end < projected.columns) {
      backend_.Run(ops::Gate{Activation::kSigmoid,
                             projected.Columns({values.end, projected.columns}),
                             out});
    }
  }

  // Fills one list for all heads, or one for each KV head.
  void Select(const Pass& pass, View lists) const {
    const model::KeyIndexer& indexer = spec_.indexer;
    const View projected = pass.Scratch(model::Scratch::kIndexProjected);
    Project(pass, *indexer_, model::Role::kInput, pass.input, projected);
    ColumnCursor parts(projected);
    const View queries = parts.Take(indexer.heads * indexer.dim);
    const View key = parts.Take(indexer.dim);
    if (indexer.pool > 1) {
      RunWithState(pass, ops::PoolKeys{.keys = key,
                                       .state = indexer_->state,
                                       .pool = indexer.pool});
    }
    const auto finish = [&](View x, model::Role norm, const model::Rope& rope) {
      Normalize(x, indexer_->vector(norm), spec_.norm.epsilon, indexer.dim);
      backend_.Run(
          ops::Rotate{x, indexer.dim, pass.Angles(rope), rope->interleaved});
    };
    finish(queries, model::Role::kQueryNorm, spec_.rope);
    finish(key, model::Role::kKeyNorm, indexer.pool_rope);
    backend_.Run(ops::Store{.x = key,
                            .slots = PlacesIn(pass.batch).slots,
                            .cache = indexer_->cache,
                            .pool = indexer.pool});
    if (indexer.block == 1) {
      return Choose(pass, {.queries = queries,
                           .cache = indexer_->cache,
                           .out = lists,
                           .pool = indexer.pool});
    }
    ColumnCursor list(lists);
    for (int64_t head = heads_.kv().begin; head < heads_.kv().end; ++head) {
      Choose(pass, {.queries = queries.Columns(
                        Range{head, head + 1}.Scaled(indexer.dim)),
                    .cache = indexer_->cache,
                    .out = list.Take(indexer.most_positions()),
                    .block = indexer.block,
                    .rectifies = false});
    }
  }

  const model::Attention& spec_;
  const Heads heads_;
  const loader::LoadedBlock* const indexer_;
};

}  // namespace

std::unique_ptr<Branch> MakeAttention(const RankContext& rank, Blocks blocks) {
  return std::make_unique<Attention>(rank, blocks);
}

}  // namespace anyshard::runner
