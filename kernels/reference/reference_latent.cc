#include <algorithm>
#include <numeric>

#include "common/model/limits.h"
#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// A page is [place][channel].
View PlaceOf(CacheView cache, int64_t place, int64_t pool) {
  return HeadOf(cache, place / pool, pool * cache.columns / model::kPageTokens);
}

// A token of a step, and its sequence's cache.
struct Token {
  Vector Cached(CacheView cache, int64_t at, float scale,
                int64_t pool = 1) const {
    return GetCached(PlaceOf(cache, at % model::kPageTokens, pool),
                     pages[at / model::kPageTokens], scale);
  }

  int64_t row;
  int64_t position;
  const int32_t* pages;
};

std::vector<Token> TokensOf(View chunks, View pages) {
  std::vector<Token> tokens;
  for (int64_t c = 0; c < chunks.rows; ++c) {
    const ChunkInfo chunk = chunks.Record<ChunkInfo>(c);
    for (int64_t i = 0; i < chunk.tokens; ++i)
      tokens.push_back({chunk.first_token + i, chunk.position + i,
                        pages.Row<int32_t>(chunk.page_table)});
  }
  return tokens;
}

std::vector<int32_t> Visible(View selected, const Token& token) {
  if (selected) {
    const int32_t* first = selected.Row<int32_t>(token.row);
    return {first, std::find(first, first + selected.columns, -1)};
  }
  std::vector<int32_t> all(token.position + 1);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace

void Execute(const ops::LayerNorm& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    Vector values = GetRow(args.x, row);
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) /
                        static_cast<double>(args.x.columns);
    for (double& value : values) value -= mean;
    values = Normalized(values, args.weight, args.epsilon);
    for (int64_t i = 0; i < args.x.columns; ++i)
      values[i] += Get(args.bias, 0, i);
    SetRow(args.out, row, values);
  }
}

void Execute(const ops::Rotate& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    for (int64_t head = 0; head < args.x.columns / args.dim; ++head) {
      const View values = HeadOf(args.x, head, args.dim);
      SetRow(values, row,
             Rotated(GetRow(values, row), GetRow(args.angles, row),
                     args.interleaved));
    }
  }
}

void Execute(const ops::Store& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    const int32_t slot = args.slots.Record<int32_t>(row);
    if ((slot + 1) % args.pool != 0) continue;
    SetCached(PlaceOf(args.cache, slot % model::kPageTokens, args.pool),
              slot / model::kPageTokens, GetRow(args.x, row), args.cache_scale);
  }
}

void Execute(const ops::Select& args) {
  const int64_t dim = args.pool * args.cache.columns / model::kPageTokens;
  for (const Token& token : TokensOf(args.chunks, args.pages)) {
    const int64_t keys = (token.position + 1) / args.pool;
    Vector scores(keys);
    for (int64_t at = 0; at < keys; ++at) {
      const Vector key = token.Cached(args.cache, at * args.pool, 1, args.pool);
      for (int64_t head = 0; head < args.weights.columns; ++head) {
        const double dot = Dot(
            GetRow(HeadOf(args.queries, head, dim), token.row), key, {0, dim});
        scores[at] += Get(args.weights, token.row, head) * (dot < 0 ? 0 : dot);
      }
    }
    std::vector<int32_t> best = Ranking(Rounded(scores));
    best.resize(std::min(keys, args.out.columns / args.pool));
    std::vector<bool> chosen(keys + 1);
    for (const int32_t key : best) chosen[key] = true;
    chosen.back() = true;  // The unfinished pool.
    int32_t* out = args.out.Row<int32_t>(token.row);
    std::fill_n(out, args.out.columns, -1);
    for (int32_t at = 0; at <= token.position; ++at) {
      if (chosen[at / args.pool]) *out++ = at;
    }
  }
}

void Execute(const ops::LatentAttention& args) {
  if (args.heads == 0) return;
  const int64_t rank = args.queries.columns / args.heads;
  const int64_t rope = args.rope_queries.columns / args.heads;
  for (const Token& token : TokensOf(args.chunks, args.pages)) {
    std::vector<Vector> cached;
    for (const int32_t at : Visible(args.selected, token))
      cached.push_back(token.Cached(args.cache, at, args.cache_scale));
    for (int64_t head = 0; head < args.heads; ++head) {
      Vector query = GetRow(HeadOf(args.queries, head, rank), token.row);
      for (const double value :
           GetRow(HeadOf(args.rope_queries, head, rope), token.row))
        query.push_back(value);
      Vector scores(cached.size());
      for (size_t j = 0; j < cached.size(); ++j)
        scores[j] = args.scale * Dot(query, cached[j], {0, rank + rope});
      SetRow(HeadOf(args.out, head, rank), token.row,
             Blend(Softmax(scores), cached));
    }
  }
}

}  // namespace anyshard::reference
