#include "kernels/cpu/cpu_attention.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/status.h"
#include "kernels/cache_reading.h"

namespace anyshard::cpu {
namespace {

// An item's tiles all use a segment while it is in the second-level cache.
constexpr int64_t kMaxItemRows = 8 * kAttentionRows;
// With fewer pieces of work for each, some threads would mostly wait.
constexpr int64_t kItemsPerThread = 4;
// How many results of segments each thread may leave to be merged.
constexpr int64_t kResultsPerThread = 16;

// The columns of every page that hold local KV head `head`.
template <typename Args>
CacheView HeadOf(const Args& args, int64_t head) {
  return args.cache.Columns(Range{head, head + 1}.Scaled(
      (args.heads.dim + args.value_dim) * model::kPageTokens));
}

// Null unless positions are selected.
const int32_t* ListOf(const ops::Attention& args, int64_t row, int64_t head) {
  if (!args.selected) return nullptr;
  return args.selected.Row<int32_t>(row) + head * args.selected_step;
}

// Positions, or places in the token's list of them.
Range VisibleTo(const ops::Attention& args, const ChunkInfo& chunk,
                int64_t token, int64_t head) {
  if (const int32_t* list = ListOf(args, chunk.first_token + token, head)) {
    return {0, std::partition_point(list, list + args.selected.columns,
                                    [](int32_t at) { return at >= 0; }) -
                   list};
  }
  const int64_t end = chunk.position + token + 1;
  return {args.window > 0 ? std::max<int64_t>(0, end - args.window) : 0, end};
}

}  // namespace

// The steps of one item.
class PagedAttention::Job {
 public:
  using Pages = std::array<const void*, kSegmentPages>;

  Job(const KernelSet& kernels, const ops::Attention& args, const Item& item)
      : kernels_(kernels),
        item_(item),
        dim_(args.heads.dim),
        value_dim_(args.value_dim),
        scale_(args.scale * ReadingScales(args.cache, args.scales).key),
        value_scale_(ReadingScales(args.cache, args.scales).value),
        cache_(HeadOf(args, item.head)) {
    const ChunkInfo& chunk = args.chunks.Record<ChunkInfo>(item.chunk);
    const Range queries = args.heads.QueriesOf(item.head);
    page_table_ = args.pages.Row<int32_t>(chunk.page_table);
    list_ = ListOf(args, chunk.first_token + item.rows.begin / queries.size(),
                   item.head);
    for (int64_t i = 0; i < item.rows.size(); ++i) {
      const int64_t row = item.rows.begin + i;
      const int64_t token = row / queries.size();
      const int64_t head = queries.begin + row % queries.size();
      rows_[i] = {
          args.queries.Row<float>(chunk.first_token + token) + head * dim_,
          VisibleTo(args, chunk, token, item.head)};
      outs_[i] =
          args.out.Row<float>(chunk.first_token + token) + head * value_dim_;
      sinks_[i] = args.sinks ? args.sinks.Row<float>(0) + head : nullptr;
    }
  }

  // The nearest page that the item sees stands in for any other. With a list,
  // these are the pages at which each sixteen of its positions start.
  Pages PagesOf(int64_t segment) const {
    Pages pages = {};
    for (int64_t i = 0; i < kSegmentPages; ++i) {
      const int64_t first =
          std::clamp((segment * kSegmentPages + i) * model::kPageTokens,
                     item_.positions.begin, item_.positions.end - 1);
      pages[i] = PageOf(list_ != nullptr ? list_[first] : first);
    }
    return pages;
  }

  // Makes pages of its own, in `room`, for listed positions that fill none.
  Pages Gather(int64_t segment, Pages pages, Scratch& room) const {
    if (list_ == nullptr) return pages;
    const int64_t page_bytes = cache_.columns * SizeOf(cache_.dtype);
    auto* own = room.Take<std::byte>(kSegmentPages * page_bytes + kCacheSlack);
    for (int64_t i = 0; i < kSegmentPages; ++i, own += page_bytes) {
      const int64_t first = (segment * kSegmentPages + i) * model::kPageTokens;
      const int64_t count =
          std::min<int64_t>(model::kPageTokens, item_.positions.end - first);
      if (count <= 0) break;
      const int32_t* positions = list_ + first;
      if (positions[0] % model::kPageTokens == 0 &&
          positions[count - 1] - positions[0] == count - 1)
        continue;
      pages[i] = own;
      for (int64_t begin = 0, end = 1; begin < count; ++end) {
        if (end < count && positions[end] == positions[end - 1] + 1 &&
            positions[end] % model::kPageTokens != 0)
          continue;
        CopyTokens(positions[begin], {begin, end}, own);
        begin = end;
      }
    }
    return pages;
  }

  void Compute(Range tile, int64_t segment, const Pages& pages,
               const Pages& next_pages, SegmentResult& result) const {
    kernels_.attend({.rows = rows_ + tile.begin,
                     .row_count = tile.size(),
                     .first_position = segment * kSegmentTokens,
                     .dim = dim_,
                     .value_dim = value_dim_,
                     .scale = scale_,
                     .dtype = cache_.dtype,
                     .pages = pages.data(),
                     .next_pages = next_pages.data()},
                    result);
  }

  void Merge(Range tile, int64_t segment, const SegmentResult& result,
             Softmax* wholes) const {
    const Range span = Range{segment, segment + 1}.Scaled(kSegmentTokens);
    for (int64_t row = tile.begin; row < tile.end; ++row) {
      const Range visible = rows_[row].visible;
      if (span.Intersect(visible).empty()) continue;
      kernels_.merge(result.parts[row - tile.begin],
                     result.values[row - tile.begin], scale_, value_dim_,
                     wholes[row], outs_[row]);
      if (visible.end <= span.end) Finish(row, wholes[row]);
    }
  }

 private:
  const std::byte* PageOf(int64_t position) const {
    const int64_t page = page_table_[position / model::kPageTokens];
    return static_cast<const std::byte*>(cache_.Rows({page, page + 1}).address);
  }

  // Copies tokens of one page, from `position` on, to `places` of another.
  void CopyTokens(int64_t position, Range places, std::byte* to) const {
    const int64_t size = SizeOf(cache_.dtype);
    const int64_t pitch = model::kPageTokens * size;
    const int64_t place = position % model::kPageTokens;
    const std::byte* from = PageOf(position);
    const auto copy_keys = [&](int64_t bytes) {
      for (int64_t i = 0; i < dim_; ++i)
        std::memcpy(to + i * pitch + places.begin * size,
                    from + i * pitch + place * size, bytes);
    };
    // A constant size spares the calls in the usual case: four F16 keys.
    const int64_t bytes = places.size() * size;
    bytes == 8 ? copy_keys(8) : copy_keys(bytes);
    std::memcpy(to + dim_ * pitch + places.begin * size * value_dim_,
                from + dim_ * pitch + place * size * value_dim_,
                bytes * value_dim_);
  }

  // After a row's last segment.
  void Finish(int64_t row, Softmax whole) const {
    if (sinks_[row] != nullptr)
      AddSink(kernels_, *sinks_[row], scale_, value_dim_, whole, outs_[row]);
    const float factor = value_scale_ / whole.total;
    kernels_.gate(Activation::kNone, &factor, /*shared=*/true, value_dim_,
                  outs_[row]);
  }

  const KernelSet& kernels_;
  const Item& item_;
  const int64_t dim_;
  const int64_t value_dim_;
  const float scale_;
  const float value_scale_;
  const CacheView cache_;
  const int32_t* page_table_;
  const int32_t* list_;
  AttentionTask::Row rows_[kMaxItemRows];
  float* outs_[kMaxItemRows];
  const float* sinks_[kMaxItemRows];
};

void PagedAttention::Run(const ops::RopeAndCache& args) {
  const Heads& heads = args.heads;
  if (heads.queries.empty()) return;  // Within a group, kv() is not empty.
  const int64_t tokens = args.qkv.rows;
  const int64_t kv_heads = heads.kv().size();
  const int64_t first_value = (heads.queries.size() + kv_heads) * heads.dim;
  // Storing a key touches a cache line for every other channel.
  pool_.For(
      kv_heads * tokens, heads.dim * model::kPageTokens,
      [&](int64_t item, int) {
        const int64_t head = item / tokens;
        const int64_t t = item % tokens;
        const auto turn = [&](int64_t index, View norm) {
          float* values = args.qkv.Row<float>(t) + index * heads.dim;
          if (norm)
            kernels_.rms_norm(values, norm.Row<float>(0), args.epsilon,
                              heads.dim, values);
          kernels_.rotate(args.angles.Row<float>(t), args.angles.columns,
                          args.interleaved, values);
          return values;
        };
        const Range queries = heads.QueriesOf(head);
        if (t + 1 < tokens) {
          // A thread goes down the rows, which no hardware foresees.
          const auto fetch = [&](int64_t first, int64_t count) {
            const float* next = args.qkv.Row<float>(t + 1) + first;
            for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float))
              __builtin_prefetch(next + i, 1);
          };
          fetch(queries.begin * heads.dim, queries.size() * heads.dim);
          fetch((heads.queries.size() + head) * heads.dim, heads.dim);
          fetch(first_value + head * args.value_dim, args.value_dim);
        }
        for (int64_t query = queries.begin; query < queries.end; ++query)
          turn(query, args.query_norm);
        const float* key = turn(heads.queries.size() + head, args.key_norm);
        float* value =
            args.qkv.Row<float>(t) + first_value + head * args.value_dim;
        if (args.value_norm)
          kernels_.rms_norm(value, /*weight=*/nullptr, args.epsilon,
                            args.value_dim, value);
        const int64_t slot = *args.slots.Row<int32_t>(t);
        const int64_t page = slot / model::kPageTokens;
        kernels_.store_kv(key, value, args, slot % model::kPageTokens,
                          HeadOf(args, head).Rows({page, page + 1}).address);
      });
}

void PagedAttention::Run(const ops::Attention& args) {
  ANYSHARD_CHECK(args.pages.stride == 1);
  const int64_t wanted =
      pool_.threads() > 1 ? kItemsPerThread * pool_.threads() : 1;
  const int64_t tiles =
      args.out.rows * args.heads.queries.size() / (wanted * kAttentionRows);
  ListItems(args, std::clamp<int64_t>(tiles * kAttentionRows, kAttentionRows,
                                      kMaxItemRows));
  int64_t most_segments = 0;
  for (const Item& item : items_)
    most_segments = std::max(most_segments, item.segments().size());
  if (tiles == 0 && std::ssize(items_) < wanted && pool_.threads() > 1 &&
      most_segments > 1)
    return RunBySegment(args, most_segments);
  RunByItem(args);
}

void PagedAttention::ListItems(const ops::Attention& args,
                               int64_t rows_in_item) {
  items_.clear();
  for (int64_t head = 0; head < args.heads.kv().size(); ++head) {
    const int64_t group = args.heads.QueriesOf(head).size();
    for (int64_t index = 0; index < args.chunks.rows; ++index) {
      const ChunkInfo& chunk = args.chunks.Record<ChunkInfo>(index);
      // Tokens with lists of their own share no item.
      const int64_t count = args.selected ? group : chunk.tokens * group;
      // Whole tiles are fastest, but a lone row beside one is slower than two
      // halves.
      const int64_t step =
          count > 2 * rows_in_item
              ? rows_in_item
              : CeilDiv(count,
                        std::max<int64_t>(1, CeilDiv(count, rows_in_item)));
      for (Range rows; rows.end < chunk.tokens * group;) {
        rows = {rows.end,
                std::min(RoundUp(rows.end + 1, count), rows.end + step)};
        items_.push_back(
            {head,
             index,
             rows,
             {VisibleTo(args, chunk, rows.begin / group, head).begin,
              VisibleTo(args, chunk, (rows.end - 1) / group, head).end}});
      }
    }
  }
}

void PagedAttention::RunByItem(const ops::Attention& args) {
  const int64_t items = std::ssize(items_);
  pool_.For(items, args.heads.dim * kSegmentTokens, [&](int64_t i, int thread) {
    const Item& item = items_[i];
    const Job job(kernels_, args, item);
    const int64_t rows = item.rows.size();
    const int64_t tiles = CeilDiv(rows, kAttentionRows);
    const Range segments = item.segments();
    Softmax wholes[kMaxItemRows];
    SegmentResult result;
    Job::Pages next = job.PagesOf(segments.begin);
    for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
      const Job::Pages pages = job.Gather(segment, next, gathered_[thread]);
      if (segment + 1 < segments.end) {
        next = job.PagesOf(segment + 1);
      } else if (i + 1 < items) {
        next = Job(kernels_, args, items_[i + 1])
                   .PagesOf(items_[i + 1].segments().begin);
      }
      for (int64_t t = 0; t < tiles; ++t) {
        const Range tile = {rows * t / tiles, rows * (t + 1) / tiles};
        job.Compute(tile, segment, pages, next, result);
        job.Merge(tile, segment, result, wholes);
      }
    }
  });
}

void PagedAttention::RunBySegment(const ops::Attention& args,
                                  int64_t most_segments) {
  const int64_t items = std::ssize(items_);
  const int64_t wave = std::min(
      most_segments, CeilDiv(kResultsPerThread * pool_.threads(), items));
  results_.resize(std::max<size_t>(results_.size(), items * wave));
  std::vector<std::array<Softmax, kAttentionRows>> wholes(items);
  for (int64_t done = 0; done < most_segments; done += wave) {
    const auto segments_of = [&](const Item& item) {
      const Range all = item.segments();
      return all.Intersect({all.begin + done, all.begin + done + wave});
    };
    pool_.For(items * wave, args.heads.dim * kSegmentTokens,
              [&](int64_t i, int thread) {
                const Item& item = items_[i / wave];
                const int64_t segment = segments_of(item).begin + i % wave;
                if (!segments_of(item).Contains(segment)) return;
                const Job job(kernels_, args, item);
                job.Compute({0, item.rows.size()}, segment,
                            job.Gather(segment, job.PagesOf(segment),
                                       gathered_[thread]),
                            job.PagesOf(segment + 1), results_[i]);
              });
    pool_.For(items, args.heads.dim * wave * kAttentionRows,
              [&](int64_t i, int) {
                const Item& item = items_[i];
                const Job job(kernels_, args, item);
                const Range segments = segments_of(item);
                for (int64_t j = 0; j < segments.size(); ++j)
                  job.Merge({0, item.rows.size()}, segments.begin + j,
                            results_[i * wave + j], wholes[i].data());
              });
  }
}

}  // namespace anyshard::cpu
