#include <algorithm>
#include <cmath>

#include "common/model/limits.h"
#include "kernels/reference/reference_ops.h"
#include "kernels/reference/values.h"

namespace anyshard::reference {
namespace {

// A page is [place][head][key | value].
struct CachedHead {
  template <typename Args>
  CachedHead(const Args& args, int64_t place, int64_t head) {
    const int64_t dim = args.heads.dim;
    const View both = HeadOf(args.cache, place * args.heads.kv().size() + head,
                             dim + args.value_dim);
    key = both.Columns({0, dim});
    value = both.Columns({dim, both.columns});
  }

  View key, value;
};

Vector Attend(const ops::Attention& args, const Vector& query, int64_t head,
              int64_t page_table, int64_t row, Range visible) {
  const Heads& heads = args.heads;
  const int64_t kv_head =
      (heads.queries.begin + head) / heads.group - heads.kv().begin;
  Vector scores;
  std::vector<Vector> values;
  for (int64_t j = visible.begin; j < visible.end; ++j) {
    if (args.selected) {
      const int32_t* list =
          args.selected.Row<int32_t>(row) + kv_head * args.selected_step;
      if (std::count(list, list + args.selected.columns, j) == 0) continue;
    }
    const int32_t page =
        args.pages.Record<int32_t>(page_table + j / model::kPageTokens);
    const CachedHead cached(args, j % model::kPageTokens, kv_head);
    const Vector key = GetCached(cached.key, page, args.scales.key);
    scores.push_back(args.scale * Dot(query, key, {0, heads.dim}));
    values.push_back(GetCached(cached.value, page, args.scales.value));
  }
  if (args.sinks) {
    scores.push_back(Get(args.sinks, 0, head));
    values.emplace_back(args.value_dim);
  }
  return Blend(Softmax(scores), values);
}

}  // namespace

void Execute(const ops::RopeAndCache& args) {
  const Heads& heads = args.heads;
  const int64_t queries = heads.queries.size();
  if (queries == 0) return;
  const int64_t kv_heads = heads.kv().size();
  const View values =
      args.qkv.Columns({(queries + kv_heads) * heads.dim, args.qkv.columns});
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
      Vector value = GetRow(HeadOf(values, head, args.value_dim), row);
      if (args.value_norm) value = Normalized(value, {}, args.epsilon);
      const CachedHead cached(args, place, head);
      SetCached(cached.key, page, turned(queries + head, args.key_norm),
                args.scales.key);
      SetCached(cached.value, page, value, args.scales.value);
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
        const Vector query = GetRow(HeadOf(args.queries, head, heads.dim), row);
        SetRow(HeadOf(args.out, head, args.value_dim), row,
               Attend(args, query, head, chunk.page_table, row, visible));
      }
    }
  }
}

}  // namespace anyshard::reference
