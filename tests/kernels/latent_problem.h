// Runs Store, Select and Attend over whole sequences.

#ifndef ANYSHARD_TESTS_KERNELS_LATENT_PROBLEM_H_
#define ANYSHARD_TESTS_KERNELS_LATENT_PROBLEM_H_

#include <cmath>
#include <numeric>
#include <vector>

#include "tests/kernels/steps.h"

namespace anyshard {

struct LatentGeometry {
  int64_t heads;
  int64_t rank;
  int64_t rope;
  std::vector<int32_t> lengths;  // Of the sequences.
  int64_t top_k = 0;             // Zero: there is no indexer.
  int64_t index_heads = 3;
  int64_t index_dim = 5;
  int64_t pool = 1;  // With more, `top_k` counts the unfinished pool too.
};

struct LatentProblem : LatentGeometry {
  // The indexer's inputs are small integers, so its scores are exact and often
  // equal.
  LatentProblem(const LatentGeometry& geometry, DType cache_dtype)
      : LatentGeometry(geometry), cache(cache_dtype) {
    Random random(rank);
    const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    entries = random.Uniform(tokens, rank + rope);
    queries = random.Uniform(tokens, heads * rank);
    rope_queries = random.Uniform(tokens, heads * rope);
    index_keys = random.Uniform(tokens, index_dim, 3);
    index_queries = random.Uniform(tokens, index_heads * index_dim, 3);
    index_weights = random.Uniform(tokens, index_heads, 3);
    for (Table* table : {&index_keys, &index_queries, &index_weights}) {
      for (double& value : table->values) value = std::round(value);
    }
  }

  DType cache;
  float scale = 0.3F;
  float cache_scale = 0.03F;
  Table entries, queries, rope_queries;
  Table index_keys, index_queries, index_weights;
};

struct LatentResult {
  Table selected;
  Table out;
};

// Runs the heads `held`, in steps of up to `chunk` tokens of every sequence.
inline LatentResult AttendLatent(Device& device, const LatentProblem& problem,
                                 Range held, int32_t chunk) {
  const Steps steps(device, problem.lengths, chunk);
  const View entries = steps.Put(problem.entries);
  const View queries =
      steps.Put(problem.queries.Columns(held.Scaled(problem.rank)));
  const View rope_queries =
      steps.Put(problem.rope_queries.Columns(held.Scaled(problem.rope)));
  const View index_keys = steps.Put(problem.index_keys);
  const View index_queries = steps.Put(problem.index_queries);
  const View index_weights = steps.Put(problem.index_weights);
  const CacheView both = device.BlankCache(
      steps.pages().rows, entries.columns + problem.index_dim / problem.pool,
      problem.cache);
  const CacheView cache =
      both.Columns({0, entries.columns * model::kPageTokens});
  const CacheView index_cache = both.Columns({cache.columns, both.columns});
  const View scores = device.Blank(
      7, *std::max_element(problem.lengths.begin(), problem.lengths.end()));
  const View selected = device.Blank(entries.rows, problem.top_k, DType::kI32);
  const View out = device.Blank(queries.rows, queries.columns);
  for (const auto& [rows, chunks] : steps) {
    device->Run(ops::Store{entries.Rows(rows), steps.slots().Rows(rows), cache,
                           problem.cache_scale});
    if (problem.top_k > 0) {
      device->Run(ops::Store{index_keys.Rows(rows), steps.slots().Rows(rows),
                             index_cache, 1, problem.pool});
      device->Run(ops::Select{
          index_queries.Rows(rows), index_weights.Rows(rows), index_cache,
          chunks, steps.pages(), scores, selected.Rows(rows), problem.pool});
    }
    device->Run(ops::LatentAttention{
        held.size(), queries.Rows(rows), rope_queries.Rows(rows), cache, chunks,
        steps.pages(), problem.top_k > 0 ? selected.Rows(rows) : View{},
        problem.scale, out.Rows(rows), problem.cache_scale});
  }
  return {steps.Get(selected), steps.Get(out)};
}

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_KERNELS_LATENT_PROBLEM_H_
