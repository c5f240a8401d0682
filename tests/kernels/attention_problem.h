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
};

// One layer's inputs for all heads, with a row for each token of each sequence.
struct Problem : Geometry {
  // With `exact`, there is no norm and angles are quarter turns, so that
  // queries and keys are computed without rounding.
  Problem(const Geometry& geometry, DType cache_dtype, bool exact)
      : Geometry(geometry), cache(cache_dtype) {
    Random random(dim);
    const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    queries = random.Uniform(tokens, heads * dim);
    keys = random.Uniform(tokens, heads / group * dim);
    values = random.Uniform(tokens, heads / group * dim);
    Table cos = random.Uniform(tokens, (dim - unturned) / 2, 3), sin = cos;
    for (double& x : cos.values) x = exact ? x > 0 : std::cos(x);
    for (double& x : sin.values) x = exact ? x <= 0 : std::sin(x);
    angles = cos.Beside(sin);
    if (!exact) norms = random.Uniform(2, dim);
  }

  DType cache;
  Table queries, keys, values, angles, norms;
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
  const Range kv = held.empty() ? Range{} : heads.kv().Scaled(heads.dim);
  const Table qkv = problem.queries.Columns(held.Scaled(heads.dim))
                        .Beside(problem.keys.Columns(kv))
                        .Beside(problem.values.Columns(kv));
  const Steps steps(device, problem.lengths, chunk);
  const View inputs = steps.Put(qkv);
  const View angles = steps.Put(problem.angles);
  const View norms = device.Put(problem.norms);
  const CacheView cache =
      device.BlankCache(steps.pages().rows, heads, problem.cache);
  const View out = device.Blank(qkv.rows, held.size() * heads.dim);
  const View queries = inputs.Columns({0, out.columns});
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
        .cache = cache});
    device->Run(ops::Attention{.queries = queries.Rows(rows),
                               .heads = heads,
                               .cache = cache,
                               .chunks = chunks,
                               .pages = steps.pages(),
                               .window = problem.window,
                               .out = out.Rows(rows)});
  }
  return {steps.Get(queries), steps.Get(out)};
}

inline Table AttendAll(Device& device, const Problem& problem,
                       int32_t chunk = 1000) {
  return Attend(device, problem, {0, problem.heads}, chunk).out;
}

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_KERNELS_ATTENTION_PROBLEM_H_
