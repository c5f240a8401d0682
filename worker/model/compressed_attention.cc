// Attention to a window of tokens and to summaries of those before it. Every
// rank makes the same vectors and the same choices, for its own heads.

#include <cmath>

#include "common/model/limits.h"
#include "common/model/slicing.h"
#include "worker/model/branch.h"

namespace anyshard::runner {
namespace {

class CompressedAttention final : public Branch {
 public:
  CompressedAttention(const RankContext& rank, Blocks blocks)
      : Branch(rank, blocks.front()),
        spec_(std::get<model::CompressedAttention>(block_.spec->parameters)),
        summaries_(spec_.summaries),
        follower_(summaries_.pool > 0 ? &blocks[1] : nullptr),
        selects_(model::Selects(summaries_, limits())) {}

  absl::Status Run(const Pass& pass) const override {
    ColumnCursor projected(ProjectIn(pass, block_));
    const View latent = projected.Take(spec_.query_rank);
    const View entry = projected.Take(spec_.dim);
    Normalize(latent, block_.vector(model::Role::kQueryNorm), epsilon());
    Normalize(entry, block_.vector(model::Role::kKeyNorm), epsilon());
    Turn(pass, spec_.rope, entry, spec_.dim);
    backend_.Run(ops::Store{entry, PlacesIn(pass.batch).slots, block_.cache});
    if (follower_ != nullptr) RunFollower(pass, latent);
    if (!block_.owned.empty()) Attend(pass, latent);
    return ProjectGroups(pass);
  }

 private:
  float epsilon() const { return spec_.norm.epsilon; }
  model::StepLimits limits() const { return rank_.plan.capacity.limits(); }

  // The follower's cache has the summaries, and then the indexer's keys.
  int64_t SummaryColumns() const {
    return spec_.dim / RoomOfPool(summaries_.pool) * model::kPageTokens;
  }
  CacheView SummaryCache() const {
    return follower_->cache.Columns({0, SummaryColumns()});
  }
  CacheView KeyCache() const {
    return follower_->cache.Columns(
        {SummaryColumns(), follower_->cache.columns});
  }

  View Selected(const Pass& pass) const {
    if (!selects_) return {};
    return summaries_.indexer.carried ? pass.Carried(pass.carried.selected)
                                      : pass.Scratch(model::Scratch::kSelected);
  }

  // Turns the last channels of each run of `dim`.
  void Turn(const Pass& pass, const model::Rope& rope, View x,
            int64_t dim) const {
    backend_.Run(ops::Rotate{x, dim, pass.Angles(rope), rope->interleaved,
                             dim - rope->channels()});
  }

  void RunFollower(const Pass& pass, View query_latent) const {
    const View projected = pass.Scratch(model::Scratch::kIndexProjected);
    if (projected.columns > 0)
      Project(pass, *follower_, model::Role::kInput, pass.input, projected);
    if (summaries_.own) {
      Summarize(pass, projected);
    } else if (follower_->fills_cache) {
      ColumnCursor carried(pass.Carried(pass.carried.summary, DType::kF32));
      const View summary = carried.Take(spec_.dim);
      Keep(pass, summary, carried.Take(summaries_.indexer.dim));
    }
    if (const int64_t heads = summaries_.indexer.heads; selects_ && heads > 0)
      Select(pass, query_latent,
             projected.Columns({projected.columns - heads, projected.columns}));
  }

  // A token's results mean something only if it ends a pool.
  void Summarize(const Pass& pass, View projected) const {
    ColumnCursor inputs(projected);
    ColumnCursor state(follower_->state);
    const auto pool = [&](int64_t dim, model::Role bias) {
      const View values = inputs.Take(summaries_.overlaps ? 2 * dim : dim);
      if (summaries_.pool == 1) return values;
      RunWithState(pass, ops::PoolKeys{.keys = values,
                                       .gates = inputs.Take(values.columns),
                                       .bias = follower_->vector(bias),
                                       .state = state.Take(model::kPoolState *
                                                           values.columns),
                                       .pool = summaries_.pool,
                                       .overlaps = summaries_.overlaps});
      return values.Columns({values.columns - dim, values.columns});
    };
    const View summary = pool(spec_.dim, model::Role::kPoolBias);
    Normalize(summary, follower_->vector(model::Role::kKeyNorm), epsilon());
    View key = pass.Scratch(model::Scratch::kIndexKey);
    if (selects_) {
      if (summaries_.keys_from_summaries) {
        Project(pass, *follower_, model::Role::kKeyUp, summary, key);
      } else {
        key = pool(key.columns, model::Role::kIndexPoolBias);
      }
      Normalize(key, follower_->vector(model::Role::kIndexNorm), epsilon());
      Turn(pass, summaries_.rope, key, key.columns);
    }
    Turn(pass, summaries_.rope, summary, spec_.dim);
    Keep(pass, summary, key);
    if (!summaries_.carried) return;
    ColumnCursor carried(pass.Carried(pass.carried.summary, DType::kF32));
    backend_.Copy(summary, carried.Take(summary.columns));
    if (selects_) backend_.Copy(key, carried.Take(key.columns));
  }

  void Keep(const Pass& pass, View summary, View key) const {
    const auto store = [&](View x, CacheView cache) {
      backend_.Run(ops::Store{.x = x,
                              .slots = pass.batch.caches.at(0).slots,
                              .cache = cache,
                              .pool = summaries_.pool});
    };
    store(summary, SummaryCache());
    if (selects_) store(key, KeyCache());
  }

  void Select(const Pass& pass, View query_latent, View weights) const {
    const View queries = pass.Scratch(model::Scratch::kIndexQueries);
    Project(pass, *follower_, model::Role::kQueryUp, query_latent, queries);
    Turn(pass, spec_.rope, queries, summaries_.indexer.dim);
    ops::Select select{.queries = queries,
                       .weights = weights,
                       .cache = KeyCache(),
                       .out = Selected(pass),
                       .pool = summaries_.pool,
                       .lists_positions = false};
    if (!model::HasCandidates(summaries_, limits()))
      return Choose(pass, select);

    const View candidates = pass.Carried(pass.carried.candidates);
    if (summaries_.picks_candidates) {
      ops::Select blocks = select;
      blocks.out = candidates;
      blocks.block = summaries_.candidate_block;
      Choose(pass, blocks);
    }
    // The layer that picks them is not bound by them. But if there are enough,
    // they hold its best keys, and save it a second pass over all.
    if (!summaries_.picks_candidates ||
        summaries_.candidates > summaries_.indexer.top_k) {
      select.among = candidates;
      select.among_block = summaries_.candidate_block;
    }
    Choose(pass, select);
  }

  void Attend(const Pass& pass, View query_latent) const {
    const View queries = pass.Scratch(model::Scratch::kQueries);
    const View attended = pass.Scratch(model::Scratch::kAttended);
    Project(pass, block_, model::Role::kQueryUp, query_latent, queries);
    if (spec_.query_norm) Normalize(queries, {}, epsilon(), spec_.dim);
    Turn(pass, spec_.rope, queries, spec_.dim);
    ops::LatentAttention attention{
        .heads = block_.owned.size(),
        .queries = queries,
        .rope_queries = queries.Columns({0, 0}),
        .cache = block_.cache,
        .chunks = pass.batch.chunks,
        .pages = PlacesIn(pass.batch).pages,
        .selected = Selected(pass),
        .scale = 1 / std::sqrt(static_cast<float>(spec_.dim)),
        .out = attended,
        .window = block_.spec->cache.window,
        .sinks = block_.vector(model::Role::kSinks)};
    if (follower_ != nullptr)
      attention.summaries = {SummaryCache(), pass.batch.caches.at(0).pages,
                             summaries_.pool};
    backend_.Run(attention);
    Turn(pass, spec_.rope_back, attended, spec_.dim);
  }

  // A group's projection is a sum over its heads, whichever ranks have those.
  absl::Status ProjectGroups(const Pass& pass) const {
    const model::BlockSpec& block = *block_.spec;
    const View sums = pass.InnerSums();
    const Range groups = model::GroupsTouched(block, block_.owned);
    if (groups.size() < spec_.groups) backend_.Zero(sums);
    ColumnCursor attended(pass.Scratch(model::Scratch::kAttended));
    for (const loader::Linear::Piece& piece :
         block_.linear(model::Role::kInnerOutput).pieces) {
      const Range rows = piece.rows.Shifted(groups.begin * spec_.group_rank);
      const Range heads = model::UnitsInGroup(
          block, rows.begin / spec_.group_rank, block_.owned);
      backend_.Run(ops::PartialMatMul{
          attended.Take(heads.size() * spec_.dim), *piece.matrix,
          model::AtomUnits(block) * spec_.dim, sums.Columns(rows)});
    }
    if (!block_.keeps_groups) RETURN_IF_ERROR(Reduce(sums));
    return ProjectOut(
        pass, block_,
        RoundInner(pass, sums)
            .Columns(model::SliceOf(block, model::OutputColumns(block),
                                    block_.owned)));
  }

  const model::CompressedAttention& spec_;
  const model::Summaries& summaries_;
  const loader::LoadedBlock* const follower_;  // If there are summaries.
  const bool selects_;
};

}  // namespace

std::unique_ptr<Branch> MakeCompressedAttention(const RankContext& rank,
                                                Blocks blocks) {
  return std::make_unique<CompressedAttention>(rank, blocks);
}

}  // namespace anyshard::runner
