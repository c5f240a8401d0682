#include <algorithm>
#include <numeric>

#include "common/model/limits.h"
#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// A page is [place][channel].
View PlaceOf(CacheView cache, int64_t place, int64_t pool) {
  const int64_t room = RoomOfPool(pool);
  return HeadOf(cache, place / room, room * cache.columns / model::kPageTokens);
}

// A token of a step.
struct Token {
  // The vector of the pool `index` of its sequence.
  Vector Cached(CacheView cache, View pages, int64_t index, int64_t pool,
                float scale) const {
    const int64_t last = (index + 1) * pool - 1;
    return GetCached(
        PlaceOf(cache, last % model::kPageTokens, pool),
        pages.Record<int32_t>(page_table + last / model::kPageTokens), scale);
  }

  int64_t row;
  int64_t position;
  int64_t page_table;
};

std::vector<Token> TokensOf(View chunks) {
  std::vector<Token> tokens;
  for (int64_t c = 0; c < chunks.rows; ++c) {
    const ChunkInfo chunk = chunks.Record<ChunkInfo>(c);
    for (int64_t i = 0; i < chunk.tokens; ++i)
      tokens.push_back(
          {chunk.first_token + i, chunk.position + i, chunk.page_table});
  }
  return tokens;
}

// The token's row of `list`, or else `all`.
std::vector<int32_t> Listed(View list, const Token& token, Range all) {
  if (list) {
    const int32_t* first = list.Row<int32_t>(token.row);
    return {first, std::find(first, first + list.columns, -1)};
  }
  std::vector<int32_t> numbers(all.size());
  std::iota(numbers.begin(), numbers.end(), all.begin);
  return numbers;
}

std::vector<Vector> SeenBy(const ops::LatentAttention& args,
                           const Token& token) {
  const auto& [summaries, pages, pool] = args.summaries;
  const int64_t end = token.position + 1;
  const Range window = {
      args.window > 0 ? std::max<int64_t>(0, end - args.window) : 0, end};
  std::vector<Vector> seen;
  for (const int32_t at :
       Listed(summaries ? View() : args.selected, token, window))
    seen.push_back(
        token.Cached(args.cache, args.pages, at, 1, args.cache_scale));
  if (!summaries) return seen;
  for (const int32_t at : Listed(args.selected, token, {0, end / pool}))
    seen.push_back(token.Cached(summaries, pages, at, pool, args.cache_scale));
  return seen;
}

double ScoreOfKey(const ops::Select& args, const Token& token, int64_t index) {
  const int64_t dim = args.dim();
  const Vector key = token.Cached(args.cache, args.pages, index, args.pool, 1);
  double score = 0;
  for (int64_t head = 0; head * dim < args.queries.columns; ++head) {
    const double dot =
        Dot(GetRow(HeadOf(args.queries, head, dim), token.row), key, {0, dim});
    score += (args.weights ? Get(args.weights, token.row, head) : 1) *
             (args.rectifies && dot < 0 ? 0 : dot);
  }
  return score;
}

// For each key or block, whether the token takes it.
std::vector<bool> Choose(const ops::Select& args, const Token& token) {
  const int64_t keys = (token.position + 1) / args.pool;
  const int64_t units = CeilDiv(keys, args.block);
  const std::vector<int32_t> among = Listed(args.among, token, {0, keys});
  Vector scores(keys);
  for (int64_t key = 0; key < keys; ++key)
    scores[key] = ScoreOfKey(args, token, key);
  std::vector<int32_t> order = Ranking(Rounded(scores));
  if (args.block > 1 && keys > 0)
    order.insert(order.begin(), static_cast<int32_t>(keys - 1));
  int64_t left =
      args.out.columns / (args.lists_positions ? args.pool * args.block : 1);
  std::vector<bool> chosen(units);
  for (const int32_t key : order) {
    if (left == 0 || chosen[key / args.block] ||
        !std::binary_search(among.begin(), among.end(), key / args.among_block))
      continue;
    chosen[key / args.block] = true;
    --left;
  }
  return chosen;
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
      const View values =
          HeadOf(args.x, head, args.dim).Columns({args.first, args.dim});
      SetRow(values, row,
             Rotated(GetRow(values, row), GetRow(args.angles, row),
                     args.interleaved));
    }
  }
}

void Execute(const ops::Store& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    const int32_t slot = args.slots.Record<int32_t>(row);
    if ((slot + 1) % RoomOfPool(args.pool) != 0) continue;
    SetCached(PlaceOf(args.cache, slot % model::kPageTokens, args.pool),
              slot / model::kPageTokens, GetRow(args.x, row), args.cache_scale);
  }
}

void Execute(const ops::Select& args) {
  for (const Token& token : TokensOf(args.chunks)) {
    std::vector<bool> chosen = Choose(args, token);
    int32_t* out = args.out.Row<int32_t>(token.row);
    std::fill_n(out, args.out.columns, -1);
    if (!args.lists_positions) {
      for (int32_t unit = 0; unit < std::ssize(chosen); ++unit) {
        if (chosen[unit]) *out++ = unit;
      }
      continue;
    }
    chosen.push_back(true);  // The unfinished pool.
    for (int32_t at = 0; at <= token.position; ++at) {
      if (chosen[at / (args.pool * args.block)]) *out++ = at;
    }
  }
}

void Execute(const ops::LatentAttention& args) {
  if (args.heads == 0) return;
  const int64_t rank = args.queries.columns / args.heads;
  const int64_t rope = args.rope_queries.columns / args.heads;
  for (const Token& token : TokensOf(args.chunks)) {
    std::vector<Vector> cached = SeenBy(args, token);
    if (args.sinks) cached.emplace_back(rank + rope);
    for (int64_t head = 0; head < args.heads; ++head) {
      Vector query = GetRow(HeadOf(args.queries, head, rank), token.row);
      for (const double value :
           GetRow(HeadOf(args.rope_queries, head, rope), token.row))
        query.push_back(value);
      Vector scores(cached.size());
      for (size_t j = 0; j < cached.size(); ++j)
        scores[j] = args.scale * Dot(query, cached[j], {0, rank + rope});
      if (args.sinks) scores.back() = Get(args.sinks, 0, head);
      SetRow(HeadOf(args.out, head, rank), token.row,
             Blend(Softmax(scores), cached));
    }
  }
}

}  // namespace anyshard::reference
