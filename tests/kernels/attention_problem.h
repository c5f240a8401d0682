// Runs RopeAndCache and Attention over whole sequences.

#ifndef ANYSHARD_TESTS_KERNELS_ATTENTION_PROBLEM_H_
#define ANYSHARD_TESTS_KERNELS_ATTENTION_PROBLEM_H_

#include <cmath>
#include <numeric>
#include <vector>

#include "tests/kernels/steps.h"

namespace anyshard {

struct Geometry {
  int64_t dim;
  int64_t heads;
  int64_t group;
  int64_t window;
  std::vector<int32_t> lengths;  // Of the sequences.
  int64_t unturned = 0;          // Channels that rope leaves alone.
  bool interleaved = false;
  int64_t value_dim = dim;
  float scale = 1 / std::sqrt(static_cast<float>(dim));
  bool has_sinks = false;
  bool value_norm = false;
};

// One layer's inputs for all heads, with a row for each token of each sequence.
struct Problem : Geometry {
  // With `exact`, there are no norms and angles are quarter turns, so that
  // queries, keys and values are computed without rounding.
  Problem(const Geometry& geometry, DType cache_dtype, bool exact)
      : Geometry(geometry), cache(cache_dtype) {
    Random random(dim);
    const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    queries = random.Uniform(tokens, heads * dim);
    keys = random.Uniform(tokens, heads / group * dim);
    values = random.Uniform(tokens, heads / group * value_dim);
    Table cos = random.Uniform(tokens, (dim - unturned) / 2, 3), sin = cos;
    for (double& x : cos.values) x = exact ? x > 0 : std::cos(x);
    for (double& x : sin.values) x = exact ? x <= 0 : std::sin(x);
    angles = cos.Beside(sin);
    if (!exact) norms = random.Uniform(2, dim);
    if (exact) value_norm = false;
    if (has_sinks) sinks = random.Uniform(1, heads, 5);
  }

  DType cache;
  CacheScales scales = {0.03F, 0.7F};
  Table queries, keys, values, angles, norms, sinks;
};

struct Result {
  Table queries;  // As rotated.
  Table out;
};

// Runs the heads `held`, in steps of up to `chunk` tokens of every sequence.
inline Result Attend(Device& device, const Problem& problem, Range held,
                     int32_t chunk) {
  const Heads heads{
      .dim = problem.dim, .queries = held, .group = problem.group};
  const Range kv = held.empty() ? Range{} : heads.kv();
  const Table qkv =
      problem.queries.Columns(held.Scaled(heads.dim))
          .Beside(problem.keys.Columns(kv.Scaled(heads.dim)))
          .Beside(problem.values.Columns(kv.Scaled(problem.value_dim)));
  const Steps steps(device, problem.lengths, chunk);
  const View inputs = steps.Put(qkv);
  const View angles = steps.Put(problem.angles);
  const View norms = device.Put(problem.norms);
  const CacheView cache = device.BlankCache(
      steps.pages().rows, kv.size() * (heads.dim + problem.value_dim),
      problem.cache);
  const View out = device.Blank(qkv.rows, held.size() * problem.value_dim);
  const View queries = inputs.Columns({0, held.size() * heads.dim});
  const View sinks =
      problem.has_sinks ? device.Put(problem.sinks.Columns(held)) : View{};
  for (const auto& [rows, chunks] : steps) {
    device->Run(ops::RopeAndCache{
        .qkv = inputs.Rows(rows),
        .heads = heads,
        .query_norm = norms.rows > 0 ? norms.Rows({0, 1}) : View{},
        .key_norm = norms.rows > 0 ? norms.Rows({1, 2}) : View{},
        .epsilon = 1e-3F,
        .angles = angles.Rows(rows),
        .interleaved = problem.interleaved,
        .slots = steps.slots().Rows(rows),
        .cache = cache,
        .value_dim = problem.value_dim,
        .value_norm = problem.value_norm,
        .scales = problem.scales});
    device->Run(ops::Attention{.queries = queries.Rows(rows),
                               .heads = heads,
                               .cache = cache,
                               .chunks = chunks,
                               .pages = steps.pages(),
                               .window = problem.window,
                               .out = out.Rows(rows),
                               .value_dim = problem.value_dim,
                               .scale = problem.scale,
                               .sinks = sinks,
                               .scales = problem.scales});
  }
  return {steps.Get(queries), steps.Get(out)};
}

inline Table AttendAll(Device& device, const Problem& problem,
                       int32_t chunk = 1000) {
  return Attend(device, problem, {0, problem.heads}, chunk).out;
}

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_KERNELS_ATTENTION_PROBLEM_H_
