#include <algorithm>
#include <cmath>

#include "common/model/limits.h"
#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// A page is [place][head][key | value].
View CachedKey(CacheView page_rows, const Heads& heads, int64_t place,
               int64_t head) {
  return HeadOf(page_rows, 2 * (place * heads.kv().size() + head), heads.dim);
}
View CachedValue(CacheView page_rows, const Heads& heads, int64_t place,
                 int64_t head) {
  return HeadOf(page_rows, 2 * (place * heads.kv().size() + head) + 1,
                heads.dim);
}

Vector Attend(const ops::Attention& args, const Vector& query, int64_t kv_head,
              int64_t page_table, Range visible) {
  const int64_t dim = args.heads.dim;
  Vector scores;
  std::vector<Vector> values;
  for (int64_t j = visible.begin; j < visible.end; ++j) {
    const int32_t page =
        args.pages.Record<int32_t>(page_table + j / model::kPageTokens);
    const int64_t place = j % model::kPageTokens;
    const Vector key =
        GetRow(CachedKey(args.cache, args.heads, place, kv_head), page);
    scores.push_back(Dot(query, key, {0, dim}) / std::sqrt(dim));
    values.push_back(
        GetRow(CachedValue(args.cache, args.heads, place, kv_head), page));
  }
  return Blend(Softmax(scores), values);
}

}  // namespace

void Execute(const ops::RopeAndCache& args) {
  const Heads& heads = args.heads;
  const int64_t queries = heads.queries.size();
  if (queries == 0) return;
  const int64_t kv_heads = heads.kv().size();
  for (int64_t row = 0; row < args.qkv.rows; ++row) {
    const auto turned = [&](int64_t head, View norm) {
      Vector x = GetRow(HeadOf(args.qkv, head, heads.dim), row);
      if (norm) x = Normalized(x, norm, args.epsilon);
      return Rotated(x, GetRow(args.angles, row), args.interleaved);
    };
    for (int64_t head = 0; head < queries; ++head) {
      SetRow(HeadOf(args.qkv, head, heads.dim), row,
             turned(head, args.query_norm));
    }
    const int64_t page = args.slots.Record<int32_t>(row) / model::kPageTokens;
    const int64_t place = args.slots.Record<int32_t>(row) % model::kPageTokens;
    for (int64_t head = 0; head < kv_heads; ++head) {
      const View values =
          HeadOf(args.qkv, queries + kv_heads + head, heads.dim);
      SetRow(CachedKey(args.cache, heads, place, head), page,
             turned(queries + head, args.key_norm));
      SetRow(CachedValue(args.cache, heads, place, head), page,
             GetRow(values, row));
    }
  }
}

void Execute(const ops::Attention& args) {
  const Heads& heads = args.heads;
  for (int64_t c = 0; c < args.chunks.rows; ++c) {
    const ChunkInfo chunk = args.chunks.Record<ChunkInfo>(c);
    for (int64_t i = 0; i < chunk.tokens; ++i) {
      const int64_t row = chunk.first_token + i;
      Range visible = {0, chunk.position + i + 1};
      if (args.window > 0)
        visible.begin = std::max<int64_t>(0, visible.end - args.window);
      for (int64_t head = 0; head < heads.queries.size(); ++head) {
        const int64_t kv_head =
            (heads.queries.begin + head) / heads.group - heads.kv().begin;
        const Vector query = GetRow(HeadOf(args.queries, head, heads.dim), row);
        SetRow(HeadOf(args.out, head, heads.dim), row,
               Attend(args, query, kv_head, chunk.page_table, visible));
      }
    }
  }
}

}  // namespace anyshard::reference
