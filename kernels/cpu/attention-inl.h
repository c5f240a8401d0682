// Paged attention with one arithmetic for prefill and decode. Scores are
// vectorized across tokens, for which keys are stored transposed, and outputs
// across channels, so no sum depends on the vector width or on the other rows.
// Memory is kept busy throughout: scoring fetches the segment's values, and
// adding those up fetches the next segment's keys.

#ifndef ANYSHARD_KERNELS_CPU_ATTENTION_INL_H_
#define ANYSHARD_KERNELS_CPU_ATTENTION_INL_H_

#include "kernels/cpu/cache-inl.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anyshard::cpu {
inline namespace HWY_NAMESPACE {

static_assert(model::kPageTokens == kStrands &&
              kSegmentTokens % model::kPageTokens == 0);
static_assert(TileVectors(kAttentionRows, 4) >= 2, "vectors load in pairs");

// Scores, and then weights. From here on, positions count from the segment's
// first.
using Scores = float[kAttentionRows][kSegmentTokens + SegmentResult::kSlack];

// Scores the pages that hold `positions` against all kRows queries.
template <typename T, int kRows>
HWY_NOINLINE void Score(const AttentionTask& task, Range positions,
                        Scores& scores) {
  constexpr int kVectors = TileVectors(kRows, 4);
  const int64_t last_page = (positions.end - 1) / model::kPageTokens;
  const int64_t dim = task.dim;
  // The elements of a page's values that are fetched with each channel.
  const int64_t fetch_step = CeilDiv(task.value_dim * model::kPageTokens, dim);
  const float* queries[kRows];
  ANYSHARD_UNROLL
  for (int r = 0; r < kRows; ++r) queries[r] = task.rows[r].query;
  for (int64_t first =
           positions.begin / model::kPageTokens * model::kPageTokens;
       first < positions.end; first += kVectors * kLanes) {
    const T* keys[kVectors];
    ANYSHARD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t position = first + v * kLanes;
      keys[v] =
          static_cast<const T*>(
              task.pages[std::min(last_page, position / model::kPageTokens)]) +
          position % model::kPageTokens;
    }
    Floats sums[kRows * kVectors];
    ANYSHARD_UNROLL
    for (Floats& sum : sums) sum = hn::Zero(kF);
    int64_t ahead = dim * model::kPageTokens;
    for (int64_t i = 0; i < dim; ++i, ahead += fetch_step) {
      Floats key[kVectors];
      ANYSHARD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const T* channel = keys[v] + i * model::kPageTokens;
        if constexpr (kLanes == model::kPageTokens) {
          key[v] = LoadCached(channel);
        } else if (v % 2 == 0) {
          LoadTwoCached(channel, key[v], key[v + 1]);
        }
        if (v * kLanes % model::kPageTokens == 0)
          __builtin_prefetch(keys[v] + ahead, 0, 2);
      }
      ANYSHARD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats query = Splat(queries[r][i]);
        ANYSHARD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r * kVectors + v] = Fma(key[v], query, sums[r * kVectors + v]);
      }
    }
    ANYSHARD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      StoreFloats(sums[i],
                  &scores[i / kVectors][first + i % kVectors * kLanes]);
  }
}

// Turns the `visible` entries of `scores` into weights.
inline Softmax Exponentiate(float* scores, Range visible, float scale) {
  const Range padded = {visible.begin / kStrands * kStrands,
                        RoundUp(visible.end, kStrands)};
  std::fill(scores + padded.begin, scores + visible.begin, -kInfinity);
  std::fill(scores + visible.end, scores + padded.end, -kInfinity);
  Floats peaks = Splat(-kInfinity);
  for (int64_t i = padded.begin; i < padded.end; i += kLanes)
    peaks = hn::Max(peaks, LoadFloats(scores + i));
  const float peak = MaxLane(peaks);

  Floats totals[kStrandVectors];
  for (Floats& strand : totals) strand = hn::Zero(kF);
  for (int64_t first = padded.begin; first < padded.end; first += kStrands) {
    ANYSHARD_UNROLL
    for (int v = 0; v < kStrandVectors; ++v) {
      float* at = scores + first + v * kLanes;
      const Floats weights = ExpOfNonPositive(
          hn::Mul(hn::Sub(LoadFloats(at), Splat(peak)), Splat(scale)));
      StoreFloats(weights, at);
      totals[v] = hn::Add(totals[v], weights);
    }
  }
  return {peak, SumStrands(totals)};
}

// Adds the weighted values of `positions` to kRows rows, from `row`.
template <typename T, int kRows>
HWY_NOINLINE void AddValues(const AttentionTask& task, int row, Range positions,
                            const Scores& weights, SegmentResult& result) {
  constexpr int kVectors = TileVectors(kRows, 4);
  const int64_t dim = task.value_dim;
  // All passes together fetch as many pages of keys as they read, in order.
  const void* const* next_page = task.next_pages;
  int64_t fetched = 0;
  for (int64_t channel = 0; channel < dim; channel += kVectors * kLanes) {
    Floats sums[kRows * kVectors];
    ANYSHARD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] = LoadFloats(
          &result.values[row + i / kVectors][channel + i % kVectors * kLanes]);
    for (int64_t position = positions.begin; position < positions.end;) {
      const int64_t page = position / model::kPageTokens;
      const int64_t place = position % model::kPageTokens;
      const T* values = static_cast<const T*>(task.pages[page]) +
                        model::kPageTokens * task.dim + place * dim + channel;
      const T* ahead = static_cast<const T*>(*next_page) + fetched;
      fetched += model::kPageTokens * kVectors * kLanes;
      if (fetched >= model::kPageTokens * dim) {
        fetched = 0;
        ++next_page;
      }
      const int64_t page_end =
          std::min(positions.end, RoundUp(position + 1, model::kPageTokens));
      for (; position < page_end; ++position, values += dim) {
        ANYSHARD_UNROLL
        for (int64_t i = 0; i < kVectors * kLanes; i += kCacheLine / sizeof(T))
          __builtin_prefetch(ahead + i, 0, 2);
        ahead += kVectors * kLanes;
        Floats value[kVectors];
        ANYSHARD_UNROLL
        for (int v = 0; v < kVectors; v += 2)
          LoadTwoCached(values + v * kLanes, value[v], value[v + 1]);
        ANYSHARD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = Splat(weights[row + r][position]);
          ANYSHARD_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r * kVectors + v] =
                Fma(value[v], weight, sums[r * kVectors + v]);
        }
      }
    }
    ANYSHARD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      StoreFloats(
          sums[i],
          &result.values[row + i / kVectors][channel + i % kVectors * kLanes]);
  }
}

// Folds one segment into a row's running result.
inline void Merge(Softmax part, const float* values, float scale, int64_t dim,
                  Softmax& whole, float* out) {
  if (whole.total == 0) {
    whole = part;
    std::copy_n(values, dim, out);
    return;
  }
  const float peak = std::max(whole.peak, part.peak);
  const Floats old_share = ExpOfNonPositive(Splat((whole.peak - peak) * scale));
  const Floats new_share = ExpOfNonPositive(Splat((part.peak - peak) * scale));
  whole = {peak, whole.total * hn::GetLane(old_share) +
                     part.total * hn::GetLane(new_share)};
  for (int64_t i = 0; i < dim; i += kLanes) {
    StoreSome(Fma(LoadSome(out + i, dim - i), old_share,
                  hn::Mul(LoadFloats(values + i), new_share)),
              dim - i, out + i);
  }
}

template <typename T, int kRows = kAttentionRows>
void AttendAs(const AttentionTask& task, SegmentResult& result) {
  if constexpr (kRows > 1) {
    if (task.row_count < kRows) return AttendAs<T, kRows - 1>(task, result);
  }
  const auto within = [&](Range positions) {
    return positions.Shifted(-task.first_position)
        .Intersect({0, kSegmentTokens});
  };
  const Range first = task.rows[0].visible;
  const Range last = task.rows[kRows - 1].visible;
  const Range any = within({first.begin, last.end});
  if (any.empty()) return;
  alignas(kCacheLine) Scores scores;
  Score<T, kRows>(task, any, scores);

  // Rows share the positions that all of them see. Each takes its others
  // alone, since a zero weight would not hide a value that is not finite.
  const Range shared = within(first.Intersect(last));
  for (int r = 0; r < kRows; ++r) {
    const Range visible = within(task.rows[r].visible);
    if (visible.empty()) continue;
    result.parts[r] = Exponentiate(scores[r], visible, task.scale);
    std::fill_n(result.values[r],
                RoundUp(task.value_dim, SegmentResult::kSlack), 0.0F);
    const Range before = {visible.begin,
                          shared.empty() ? visible.end : shared.begin};
    if (!before.empty()) AddValues<T, 1>(task, r, before, scores, result);
  }
  if (shared.empty()) return;
  AddValues<T, kRows>(task, 0, shared, scores, result);
  for (int r = 0; r < kRows; ++r) {
    const Range after = {shared.end, within(task.rows[r].visible).end};
    if (!after.empty()) AddValues<T, 1>(task, r, after, scores, result);
  }
}

inline void Attend(const AttentionTask& task, SegmentResult& result) {
  WithCacheElement(task.dtype, [&](auto element) HWY_ATTR {
    AttendAs<decltype(element)>(task, result);
  });
}

}  // namespace HWY_NAMESPACE
}  // namespace anyshard::cpu
HWY_AFTER_NAMESPACE();

#endif  // ANYSHARD_KERNELS_CPU_ATTENTION_INL_H_
